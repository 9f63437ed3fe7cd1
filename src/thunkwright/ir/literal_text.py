"""The text of a constant, in the fewest digits that read back as the same bits."""

import re
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import DType
from thunkwright.ir.ops import Literal

BARE_MINUS_ZERO = re.compile(r"-0(?![\w.])")


class WithBareMinusZero(Literal):
    """XLA prints negative zero as `-0`, but reads that as +0. We read what was meant, and keep the spelling."""

    __slots__ = ()


def payload_mask(dtype: DType) -> int:
    """The bits in which one NaN differs from another. The `fn` types have no choice of NaN."""
    return 0 if "fn" in dtype.name else (1 << int(ml_dtypes.finfo(dtype.numpy).nmant)) - 1


def write_literal(literal: Literal) -> str:
    text = _write_array(literal.array)
    return text if isinstance(literal, WithBareMinusZero) else BARE_MINUS_ZERO.sub("-0.0", text)


def _write_array(array: NDArray[Any]) -> str:
    if not array.size:
        empty = array.shape.index(0)
        words, dims = ["{}"] * int(np.prod(array.shape[:empty])), array.shape[:empty]
    else:
        words, dims = _to_words(array.reshape(-1), dtypes.from_numpy(array.dtype)), array.shape
    for size in reversed(dims):
        words = ["{" + ", ".join(words[i : i + size]) + "}" for i in range(0, len(words), size)]
    return words[0]


def _to_words(values: NDArray[Any], dtype: DType) -> list[str]:
    if dtype.is_complex:
        parts = _to_words(values.view(dtype.real.numpy), dtype.real)
        # The shortest digits of the largest f32 lie just above it, which XLA refuses in a complex number.
        parts = [part.replace("3.4028235e+38", "3.4028234e+38") for part in parts] if dtype.bits == 64 else parts
        return [f"({real}, {imaginary})" for real, imaginary in zip(parts[::2], parts[1::2], strict=True)]
    if dtype is dtypes.PRED:
        return ["true" if value else "false" for value in values.tolist()]
    if not dtype.is_float:
        return list(map(str, values.tolist()))
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        words = list(map(str, wide.tolist() if dtype.bits == 64 else values.astype(np.float32)))
        # Readers round twice, through f64, which can take the shortest digits to the wrong neighbour.
        inexact = np.array(list(map(float, words))).astype(dtype.numpy).astype(np.float64) != wide
    for i in np.flatnonzero(inexact).tolist():
        words[i] = _nan(int(values.view(f"u{dtype.size}")[i]), dtype) if np.isnan(wide[i]) else str(float(wide[i]))
    return [word.removesuffix(".0") for word in words]


def _nan(bits: int, dtype: DType) -> str:
    mask = payload_mask(dtype)
    sign = "-" if bits >> dtype.bits - 1 and "fnu" not in dtype.name else ""
    return f"{sign}nan" if bits & mask == (mask + 1) // 2 else f"{sign}nan({bits & mask:#x})"
