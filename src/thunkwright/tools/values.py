"""The arguments and results of a program: making, reading, showing, comparing and saving them."""

import contextlib
import itertools
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from thunkwright.errors import ArgumentError, Error
from thunkwright.ir import Module, Shape, dtypes
from thunkwright.runtime.arguments import Array, dims_of, is_numpy_type, nest, storable

_TOLERANCES = {dtypes.F64: 1e-9, dtypes.F32: 1e-3}  # narrower floats get four of their own steps
_drafts = itertools.count()


def arguments(module: Module, paths: Sequence[str], seed: int) -> list[Any]:
    """One argument for each parameter: from the files, or random if there are none."""
    parameters = module.entry.parameters
    shapes = [leaf for parameter in parameters for _, leaf in parameter.shape.leaves()]
    if paths:
        stored = [item for path in paths for item in _read(path)]
        if len(stored) != len(shapes):
            raise ArgumentError(
                f"the program takes {len(shapes)} arrays, but the --input files hold {len(stored)}",
                remedy=f"give {', '.join(f'{p.name}: {p.shape}' for p in parameters[:20]) or 'no --input'}",
            )
        stored = _in_order(stored, [parameter.name for parameter in parameters])
        arrays = (_retyped(array, shape) for (_, array), shape in zip(stored, shapes, strict=True))
    else:
        generator = np.random.default_rng(seed)
        arrays = (_random(generator, shape) for shape in shapes)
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


def _read(path: str) -> list[tuple[str, Array]]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return [("", loaded)] if isinstance(loaded, np.ndarray) else [(k, np.asarray(v)) for k, v in loaded.items()]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}", cause="file") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        remedy = "write it with numpy.save or numpy.savez"
        raise Error(f"{path} is not a whole .npy or .npz file of numbers", cause="file", remedy=remedy) from None


def _in_order(stored: list[tuple[str, Array]], names: list[str]) -> list[tuple[str, Array]]:
    """An array that has a parameter's name goes to that parameter, and the others fill the gaps in order."""
    named = {key: array for key, array in stored if key in names}
    if len(stored) != len(names) or len(named) != sum(key in named for key, _ in stored):
        return stored
    others = (item for item in stored if item[0] not in named)
    return [(name, named[name]) if name in named else next(others) for name in names]


def _retyped(array: Array, shape: Shape) -> Array:
    """NumPy's files hold the types of `ml_dtypes` as raw bytes."""
    expected = shape.dtype.numpy
    is_raw = array.dtype.kind == "V" and array.dtype.itemsize == expected.itemsize and not is_numpy_type(expected)
    return array.view(expected) if is_raw else array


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
        if (wrong := ~_agrees(got, wanted, tolerance)).any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            raise Error(
                f"result {number} differs from that of {whose} in {wrong.sum()} of {wrong.size} elements: "
                f"at {list(first)} it is {got[first]!s}, not {wanted[first]!s}",
                cause="check",
            )


def _agrees(got: Array, wanted: Array, tolerance: float | None) -> Array:
    """Sums may be taken in any order, so an element that cancels is judged against the typical size."""
    dtype = dtypes.from_numpy(wanted.dtype).real
    if not dtype.is_float:
        return np.asarray(got == wanted)
    if tolerance is None:
        tolerance = _TOLERANCES.get(dtype) or min(0.25, 4 * float(ml_dtypes.finfo(dtype.numpy).eps))
    with np.errstate(all="ignore"):
        got, wanted = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, wanted))
        sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        typical = float(np.median(sizes)) if sizes.size else 1.0
        close = np.asarray(np.isclose(got, wanted, tolerance, tolerance * typical, equal_nan=True))
    return close if tolerance else close & ((wanted != 0) | (np.signbit(got.real) == np.signbit(wanted.real)))


def save(file: IO[bytes], results: Sequence[Array]) -> None:
    np.savez(file, *map(storable, results))


@contextlib.contextmanager
def replacing(path: str, keep: str = "") -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block ends well. `keep` is a file that it may not replace."""
    target = Path(os.path.realpath(path))
    exists = os.path.exists(target)
    if exists and (not target.is_file() or not os.access(target, os.W_OK)):
        raise Error(f"cannot write {path}: it is not a file that may be written", cause="file")
    if exists and os.path.exists(keep) and target.samefile(keep):
        raise Error(f"writing {path} would overwrite the program", cause="file", remedy="name another file")
    draft = target.with_name(f".thunkwright-{os.getpid()}-{next(_drafts)}.partial")
    try:
        draft.touch()
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", cause="file") from None
    try:
        with draft.open("wb") as file:
            yield file
        if exists:
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
