"""Moving arrays between element types: conversions that round once, raw bits, and the total order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import DType

Array = NDArray[Any]

_ARITHMETIC = {
    dtype.numpy: (dtypes.F32 if dtype.is_float else dtypes.S8 if dtype.kind == "signed" else dtypes.U8).numpy
    for dtype in dtypes.BY_NAME.values()
    if (dtype.is_float and dtype.bits < 32) or (dtype.is_integer and dtype.bits < 8)
}
_WIDEST = {"float": np.float64, "complex": np.complex128}


def type_of(x: Array) -> DType:
    return dtypes.from_numpy(x.dtype)


def widen(x: Array) -> Array:
    """The same values in a type that NumPy computes with: f32 for narrow floats, a byte for sub-byte integers."""
    wider = _ARITHMETIC.get(x.dtype)
    return x if wider is None else x.astype(wider)


def widest(x: Array) -> Array:
    """Floats as f64 and complex numbers as c128. Other types are only widened."""
    return widen(x).astype(_WIDEST[kind], copy=False) if (kind := type_of(x).kind) in _WIDEST else widen(x)


def integer_range(dtype: DType) -> tuple[int, int]:
    lowest = -(2 ** (dtype.bits - 1)) if dtype.kind == "signed" else 0
    return lowest, lowest + 2**dtype.bits - 1


def to_bits(x: Array) -> Array:
    """Each element's bits as an unsigned integer."""
    bits, raw = type_of(x).bits, x.view(f"u{x.itemsize}")
    return np.asarray(raw & (2**bits - 1)) if bits < 8 else raw


def from_bits(bits: Array, dtype: DType) -> Array:
    """Read the low bits of integers as `dtype`."""
    raw = np.asarray(bits).astype(f"u{dtype.size}", copy=False)
    return np.asarray(raw & (2**dtype.bits - 1) if dtype.bits < 8 else raw).view(dtype.numpy)


def convert(x: Array, dtype: DType) -> Array:
    """HLO's `convert`: floats round once to nearest, integers wrap, and floats saturate as integers."""
    x = np.asarray(x)
    if x.dtype == dtype.numpy:
        return x
    x = widen(x)
    if x.dtype.kind == "c" and not dtype.is_complex:
        x = x.real
    if dtype.kind == "pred":
        return np.asarray(x != 0)
    if dtype.is_integer:
        return from_bits(_saturate(x, dtype) if x.dtype.kind == "f" else x, dtype)
    if dtype.bits < 32:
        x = _round_to_odd_f32(x)
    return x.astype(dtype.numpy, copy=False)


def make_complex(real: Array, imag: Array) -> Array:
    """Not `real + 1j * imag`, which spoils infinities and signed zeros."""
    result = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imag)), np.result_type(real, imag, np.complex64))
    result.real, result.imag = real, imag
    return result


def total_order_key(x: Array) -> Array:
    """Integers that order as `x` does, with -NaN < -inf < -0 < +0 < inf < NaN."""
    dtype = type_of(x)
    if not dtype.is_float:
        return widen(x)
    if dtype is dtypes.F8E8M0FNU:  # it has no sign bit
        return to_bits(x)
    spare = 8 * dtype.size - dtype.bits
    return flip_negatives(np.asarray(to_bits(x) << spare).view(f"i{dtype.size}") >> spare, dtype.bits)


def flip_negatives(x: Array, bits: int) -> Array:
    """From sign and magnitude to an integer in the same order, and back."""
    return np.asarray(x ^ ((x >> (bits - 1)) & (2 ** (bits - 1) - 1)))


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def add_round_to_odd(a: Array, b: Array) -> Array:
    """A sum that can be rounded again, to two or more bits fewer, as if it were exact."""
    return _make_odd(*two_sum(a, b))


def _make_odd(rounded: Array, lost: Array) -> Array:
    rounded = np.asarray(rounded)
    move = (abs(lost) > 0) & (to_bits(rounded) & 1 == 0) & np.isfinite(rounded)
    return np.where(move, np.nextafter(rounded, np.copysign(np.inf, lost).astype(rounded.dtype)), rounded)


def _round_to_odd_f32(x: Array) -> Array:
    if x.dtype == np.float32 or x.itemsize < 4:
        return x.astype(np.float32, copy=False)
    if x.dtype.kind != "f" and x.itemsize == 8:
        low = x & 0xFFFFFFFF
        x = add_round_to_odd((x - low).astype(np.float64), low.astype(np.float64))
    rounded = x.astype(np.float32)
    return _make_odd(rounded, x.astype(np.float64, copy=False) - rounded)


def _saturate(x: Array, dtype: DType) -> Array:
    lowest, highest = integer_range(dtype)
    too_high = x >= float(highest + 1)
    inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, float(lowest)))
    whole = inside.astype(np.int64 if lowest else np.uint64)
    return np.where(too_high, whole.dtype.type(highest), whole)
