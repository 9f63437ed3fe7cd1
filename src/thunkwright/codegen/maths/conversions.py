"""Moving numbers between element types, with one correct rounding. Narrow types are stored as ml_dtypes stores them."""

import functools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from thunkwright.codegen.maths.floats import at_least, at_most, bits_of, is_nan
from thunkwright.codegen.values import Value, intrinsic, llvm_type, pair, select
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import BF16, F8E8M0FNU, F16, F32, F64, PRED, S8, S32, U8, U16, U32, U64, DType

ROUND_TO_BF16 = "round_to_bf16"  # a GPU has an instruction for it, and its simulator has none
_F32_MANTISSA, _F32_BIAS, _F32_INFINITY, _F32_NAN = 23, 127, 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class _Format:
    """A float format with a sign bit. The last three fields are encodings."""

    mantissa_bits: int
    exponent_bits: int
    bias: int
    largest: int
    overflow: int  # infinity where there is one, else NaN where there is one, else the largest number
    nan: int

    @property
    def sign(self) -> int:
        return 1 << (self.mantissa_bits + self.exponent_bits)


@functools.cache
def _format(dtype: DType) -> _Format:
    info = ml_dtypes.finfo(dtype.numpy)
    with np.errstate(all="ignore"):
        specials = np.array([float(info.max), math.inf, math.nan]).astype(dtype.numpy)
    return _Format(info.nmant, info.nexp, 1 - info.minexp, *specials.view(f"u{dtype.size}").tolist())


def _storage(dtype: DType) -> DType:
    return dtypes.unsigned(8 * dtype.size)


def _converts_halves(x: Value) -> bool:
    return "f16c" in x.fn.target.features or "neon" in x.fn.target.features or x.fn.target.is_gpu


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def arithmetic_type(dtype: DType) -> DType:
    """The type in which ops on `dtype` are computed."""
    if dtype.is_float:
        return F32 if dtype.bits < 32 else dtype
    if dtype.is_integer and dtype.bits < 8:
        return S8 if dtype.kind == "signed" else U8
    return dtype


def widen(x: Value) -> Value:
    """The same number in its arithmetic type."""
    dtype, wide = x.dtype, arithmetic_type(x.dtype)
    if wide is dtype:
        return x
    if x.uniform is not None:
        stored = np.array(int(x.uniform) % (1 << dtype.bits), _storage(dtype).numpy).view(dtype.numpy)
        with np.errstate(invalid="ignore"):
            return x.fn.constant(wide, stored.astype(wide.numpy).item(), x.lanes)
    if dtype.is_integer:
        return x.bitcast(wide) << (8 - dtype.bits) >> (8 - dtype.bits)
    if dtype is F16 and _converts_halves(x):
        half = x.fn.pure(F16, x.lanes, f"bitcast {x} to {_half_type(x.lanes)}", x)
        return x.fn.pure(F32, x.lanes, f"fpext {_half_type(x.lanes)} {half.ref} to {llvm_type(F32, x.lanes)}", half)
    code = x.bitcast(_storage(dtype)).to(S32)
    if dtype is BF16:
        return (code << 16).bitcast(F32)
    if dtype is F8E8M0FNU:
        return select(code.eq(0xFF), _F32_NAN, intrinsic("smax", code << _F32_MANTISSA, 1 << 22)).bitcast(F32)
    return _decode(code, dtype)


def _decode(code: Value, dtype: DType) -> Value:
    form = _format(dtype)
    magnitude = code & (form.sign - 1)
    moved = magnitude << (_F32_MANTISSA - form.mantissa_bits)
    subnormal = bits_of(magnitude.to(F32) * 2.0 ** (1 - form.bias - form.mantissa_bits))
    bits = select(magnitude < (1 << form.mantissa_bits), subnormal, moved + ((_F32_BIAS - form.bias) << _F32_MANTISSA))
    if form.overflow == form.sign:  # the code of -0 is the only NaN
        bits = select(code.eq(form.sign), _F32_NAN, bits)
    elif form.overflow != form.largest:
        bits = select(magnitude > form.largest, moved | _F32_INFINITY, bits)
    return (bits | ((code & form.sign) << (32 - dtype.bits))).bitcast(F32)


def narrow(x: Value, dtype: DType) -> Value:
    """An f32 or f64 rounded to any float type, or an integer wrapped to any integer type."""
    if x.dtype is dtype:
        return x
    if dtype.is_complex:
        return convert(x, dtype)
    if arithmetic_type(dtype) is dtype:
        return x.to(dtype)
    if dtype.is_integer:
        return (x.to(U8) & ((1 << dtype.bits) - 1)).bitcast(dtype)
    if x.dtype is F64:
        x = _to_odd_f32(x)
    if dtype is F16 and _converts_halves(x):
        half = x.fn.pure(F16, x.lanes, f"fptrunc {x} to {_half_type(x.lanes)}", x)
        return x.fn.pure(F16, x.lanes, f"bitcast {_half_type(x.lanes)} {half.ref} to {half.type}", half)
    if dtype is BF16 and x.fn.target.is_gpu:
        return x.fn.call(ROUND_TO_BF16, BF16, x, pure=True)
    bits = x.bitcast(U32)
    if dtype is BF16:
        return (select(is_nan(x), bits | (1 << 22), _rounded(bits, 16)) >> 16).to(U16).bitcast(BF16)
    if dtype is F8E8M0FNU:  # ties round up, and there is no zero and no sign
        code = select(bits < (3 << 21), 0, (bits + (1 << 22)) >> _F32_MANTISSA)
        return select(x > 0, code, 0xFF).to(U8).bitcast(dtype)
    return _encode(x, dtype).to(_storage(dtype)).bitcast(dtype)


def _rounded(bits: Value, dropped: int) -> Value:
    """Adds what makes cutting off the low bits round to nearest, ties to even."""
    return bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)


def _to_odd_f32(x: Value) -> Value:
    """An inexact result is made odd, so that it can be rounded again safely."""
    nearest = x.to(F32)
    back = nearest.to(F64)
    towards_zero = bits_of(nearest) - (abs(back) > abs(x)).to(S32)
    return (towards_zero | back.ne(x).to(S32)).bitcast(F32)


def _encode(x: Value, dtype: DType) -> Value:
    form, size = _format(dtype), abs(x)
    dropped = _F32_MANTISSA - form.mantissa_bits
    normal = (_rounded(size.bitcast(U32), dropped) >> dropped) - ((_F32_BIAS - form.bias) << form.mantissa_bits)
    exponent = 1 - form.bias + dropped  # of the f32 whose last place is the format's smallest subnormal
    subnormal = (size + 2.0**exponent).bitcast(U32) - ((exponent + _F32_BIAS) << _F32_MANTISSA)
    code = intrinsic("umin", select(size < 2.0 ** (1 - form.bias), subnormal, normal), form.overflow)
    sign = (x.bitcast(U32) >> (32 - dtype.bits)) & form.sign
    if form.overflow == form.sign:  # there is no -0
        return select(code.eq(0), 0, code | sign)
    return select(is_nan(x), sign ^ form.nan, code | sign)


def convert(x: Value, dtype: DType) -> Value:
    """HLO's convert."""
    if x.dtype is dtype:
        return x
    if dtype.is_complex:
        return pair(*(convert(part, dtype.real) for part in x.parts or (x, x.fn.constant(dtype.real, 0))))
    if x.parts:
        return convert(x.parts[0], dtype)
    x = widen(x)
    if x.dtype.is_float and dtype.is_integer:
        x = _saturated(x, dtype)
    elif not x.dtype.is_float and dtype.is_float and dtype.bits < 32:
        x = _as_float_to_round(x, dtype)
    return narrow(x, dtype)


def _as_float_to_round(x: Value, dtype: DType) -> Value:
    """An integer as a float that rounds to `dtype` as the integer itself does."""
    if x.dtype.bits <= 16 or dtype not in (BF16, F8E8M0FNU):  # the others overflow before f32 is inexact
        return x.to(F32)
    if x.dtype.bits == 64:
        size = abs(x).bitcast(U64) if x.dtype.kind == "signed" else x
        x = select(size < (1 << 53), x, (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF)
    return x.to(F64)


def _saturated(x: Value, dtype: DType) -> Value:
    """A float cut to a whole number in the range of `dtype`. NaN gives zero."""
    signed = dtype.kind == "signed"
    past = 1 << (dtype.bits - signed)
    above = select(is_nan(x), 0, at_least(x, -past)) if signed else select(x > 0, x, 0)
    if dtype.bits < 32:
        return at_most(above, past - 1).to(S32)
    return select(x >= past, past - 1, above.to(dtype))


def reinterpret(x: Value, dtype: DType) -> Value:
    """HLO's bitcast-convert, between types of one width."""
    if x.dtype is dtype:
        return x
    if x.parts:
        low, high = (part.bitcast(U32).to(U64) for part in x.parts)
        return (low | (high << 32)).bitcast(dtype)
    if dtype.is_complex:
        bits = x.bitcast(U64)
        return pair(bits.to(U32).bitcast(F32), (bits >> 32).to(U32).bitcast(F32))
    if dtype is PRED:
        return x.bitcast(U8).ne(0)
    return (x.to(U8) if x.dtype is PRED else x).bitcast(dtype)


def reduce_precision(x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds to a format without subnormals, and keeps the type."""
    if x.dtype.bits < 16:
        wider = convert(x, F32 if x.dtype is F8E8M0FNU else F16)  # as XLA does
        return convert(reduce_precision(wider, exponent_bits, mantissa_bits), x.dtype)
    form, bits = _format(x.dtype), x.bitcast(_storage(x.dtype))
    size = original = bits & (form.sign - 1)
    if (dropped := form.mantissa_bits - mantissa_bits) > 0:
        size = _rounded(size, dropped) & -(1 << dropped)
    if exponent_bits < form.exponent_bits:
        bias = (1 << (exponent_bits - 1)) - 1
        size = select(size >= ((form.bias + bias + 1) << form.mantissa_bits), form.overflow, size)
        size = select(size < ((form.bias - bias + 1) << form.mantissa_bits), 0, size)
    return select(original > form.overflow, bits, size | (bits & form.sign)).bitcast(x.dtype)
