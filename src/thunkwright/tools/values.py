"""The arguments and results of a program: making, showing, comparing and saving them."""

from collections.abc import Sequence
from typing import IO, Any

import ml_dtypes
import numpy as np

from thunkwright.errors import Error
from thunkwright.ir import Module, Shape, dtypes
from thunkwright.runtime.arguments import Array, dims_of, nest, storable
from thunkwright.tools.inputs import read_inputs

_TOLERANCES = {dtypes.F64: 1e-9, dtypes.F32: 1e-3}  # narrower floats get four of their own steps


def arguments(module: Module, paths: Sequence[str], seed: int) -> list[Any]:
    """One argument for each parameter: from the files, or random if there are none."""
    parameters = module.entry.parameters
    if paths:
        arrays = iter(read_inputs(module, paths))
    else:
        generator = np.random.default_rng(seed)
        arrays = (_random(generator, leaf) for parameter in parameters for _, leaf in parameter.shape.leaves())
    return [nest(parameter.shape, arrays) for parameter in parameters]


def random_value(shape: Shape, seed: int) -> Any:
    generator = np.random.default_rng(seed)
    return nest(shape, (_random(generator, leaf) for _, leaf in shape.leaves()))


def _random(generator: np.random.Generator, shape: Shape) -> Array:
    """Small positive floats and integers 0 or 1, which keep most programs finite and their indices in range."""
    dims, dtype = dims_of(shape), shape.dtype
    if not dtype.real.is_float:
        return generator.integers(0, 2, dims, np.uint8).astype(dtype.numpy)
    scale, wide = (1.0 if dtype.bits <= 8 else 0.1), (np.float64 if dtype.real is dtypes.F64 else np.float32)
    parts = (1 - generator.random((1 + dtype.is_complex, shape.size), wide)) * scale
    return np.asarray(parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]).astype(dtype.numpy).reshape(dims)


def flatten(value: Any) -> list[Array]:
    return [leaf for element in value for leaf in flatten(element)] if isinstance(value, tuple) else [value]


def describe(results: Sequence[Array], title: str = "result") -> str:
    lines = []
    for number, array in enumerate(results):
        shown = np.array2string(array, max_line_width=120, threshold=200, separator=", ")
        lines.append(f"{title} {number}: {Shape(dtypes.from_numpy(array.dtype), array.shape)}\n{shown}\n")
    return "".join(lines)


def require_agreement(
    results: Sequence[Array], expected: Sequence[Array], whose: str, tolerance: float | None = None
) -> None:
    """`tolerance` is relative, and by default suits each type. With 0, even the sign of a zero counts."""
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in expected]:
        raise Error(f"the results have other shapes or types than those of {whose}", cause="check")
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if (wrong := ~agrees(got, wanted, tolerance)).any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            raise Error(
                f"result {number} differs from that of {whose} in {wrong.sum()} of {wrong.size} elements: "
                f"at {list(first)} it is {got[first]!s}, not {wanted[first]!s}",
                cause="check",
            )


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def agrees(got: Array, wanted: Array, tolerance: float | None = None) -> Array:
    """Sums may be taken in any order, so an element that cancels is judged against the typical size."""
    dtype = dtypes.from_numpy(wanted.dtype).real
    if not dtype.is_float:
        return np.asarray(got == wanted)
    if tolerance is None:
        tolerance = _TOLERANCES.get(dtype) or min(0.25, 4 * float(ml_dtypes.finfo(dtype.numpy).eps))
    with np.errstate(all="ignore"):
        got, wanted = widened(got), widened(wanted)
        sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        typical = float(np.median(sizes)) if sizes.size else 1.0
        close = np.asarray(np.isclose(got, wanted, tolerance, tolerance * typical, equal_nan=True))
    return close if tolerance else close & ((wanted != 0) | (np.signbit(got.real) == np.signbit(wanted.real)))


def save(file: IO[bytes], results: Sequence[Array]) -> None:
    np.savez(file, *map(storable, results))
