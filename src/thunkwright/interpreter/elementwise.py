"""Rules for elementwise ops. They take dimensions from their operands, so that reducers can run on whole arrays."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from thunkwright.errors import UnsupportedError
from thunkwright.interpreter import functions
from thunkwright.interpreter.machine import RULES, Rule, Step, rule
from thunkwright.interpreter.numbers import (
    Array,
    add_round_to_odd,
    convert,
    from_bits,
    make_complex,
    to_bits,
    total_order_key,
    type_of,
    widen,
    widest,
)
from thunkwright.ir import dtypes, ops

Function = Callable[..., Any]

# Computed in the operands' own type, or in f32 or a byte for narrower ones.
_EXACT: dict[type[ops.Op], Function] = {
    ops.Add: np.add,
    ops.Subtract: np.subtract,
    ops.Multiply: functions.multiply,
    ops.Divide: functions.divide,
    ops.Remainder: functions.remainder,
    ops.Maximum: functions.maximum,
    ops.Minimum: functions.minimum,
    ops.Clamp: lambda low, x, high: functions.minimum(functions.maximum(low, x), high),
    ops.Negate: np.negative,
    ops.Floor: np.floor,
    ops.Ceil: np.ceil,
    ops.RoundEven: np.rint,
    ops.RoundAway: functions.round_away,
    ops.IsFinite: np.isfinite,
    ops.And: np.bitwise_and,
    ops.Or: np.bitwise_or,
    ops.Xor: np.bitwise_xor,
    ops.Not: np.invert,
    ops.Real: np.real,
    ops.Imag: np.imag,
    ops.Complex: make_complex,
}

# Computed in double precision.
_ELEMENTARY: dict[type[ops.Op], Function] = {
    ops.Abs: np.abs,
    ops.Sign: functions.sign,
    ops.Power: functions.power,
    ops.Exp: np.exp,
    ops.Exp2: np.exp2,
    ops.Expm1: functions.expm1,
    ops.Log: np.log,
    ops.Log2: np.log2,
    ops.Log1p: functions.log1p,
    ops.Logistic: functions.logistic,
    ops.Sqrt: np.sqrt,
    ops.Rsqrt: functions.rsqrt,
    ops.Cbrt: functions.cbrt,
    ops.Sin: np.sin,
    ops.Cos: np.cos,
    ops.Tan: np.tan,
    ops.Asin: np.arcsin,
    ops.Acos: np.arccos,
    ops.Atan2: functions.atan2,
    ops.Sinh: np.sinh,
    ops.Cosh: np.cosh,
    ops.Tanh: np.tanh,
    ops.Asinh: np.arcsinh,
    ops.Acosh: np.arccosh,
    ops.Atanh: np.arctanh,
    ops.Erf: functions.erf,
}

_COMPARISONS: dict[str, Function] = {
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal,
}  # fmt: skip


def _computed(function: Function, promote: Callable[[Array], Array]) -> Rule:
    def compute(op: ops.Op, step: Step, *operands: Array) -> Array:
        result = function(*map(promote, operands))
        if step.dtype.is_float and step.dtype.bits < 32:
            result = convert(result, dtypes.F32)  # what underflows there is NaN in f8e8m0fnu, which has no zero
        return convert(result, step.dtype)

    return compute


RULES.update({op_class: _computed(function, widen) for op_class, function in _EXACT.items()})
RULES.update({op_class: _computed(function, widest) for op_class, function in _ELEMENTARY.items()})


@rule(ops.Convert)
def _convert(op: ops.Convert, step: Step, x: Array) -> Array:
    return convert(x, step.dtype)


@rule(ops.Select)
def _select(op: ops.Select, step: Step, which: Array, on_true: Array, on_false: Array) -> Array:
    return np.where(which, on_true, on_false)


@rule(ops.Compare)
def _compare(op: ops.Compare, step: Step, a: Array, b: Array) -> Any:
    test = _COMPARISONS[op.direction]
    if a.dtype.kind == "c" and op.direction not in ("EQ", "NE"):  # NumPy would let a NaN in the imaginary part decide
        return np.where(a.real == b.real, test(a.imag, b.imag), test(a.real, b.real))
    key = total_order_key if op.total_order else widen
    return test(key(a), key(b))


@rule(ops.ShiftLeft, ops.ShiftRightLogical)
def _shift_in_zeros(op: ops.Op, step: Step, x: Array, amount: Array) -> Array:
    shift = np.left_shift if isinstance(op, ops.ShiftLeft) else np.right_shift
    amount = to_bits(amount)
    return from_bits(np.where(amount < step.dtype.bits, shift(to_bits(x), amount), 0), step.dtype)


@rule(ops.ShiftRightArithmetic)
def _shift_in_sign(op: ops.Op, step: Step, x: Array, amount: Array) -> Array:
    signed = widen(from_bits(to_bits(x), dtypes.signed(step.dtype.bits)))
    return from_bits(signed >> np.minimum(to_bits(amount), step.dtype.bits - 1).astype(signed.dtype), step.dtype)


@rule(ops.PopCount)
def _population_count(op: ops.Op, step: Step, x: Array) -> Array:
    return from_bits(np.bitwise_count(to_bits(x)), step.dtype)


@rule(ops.Clz)
def _count_leading_zeros(op: ops.Op, step: Step, x: Array) -> Array:
    smeared = to_bits(x)
    for power in range(step.dtype.bits.bit_length() - 1):
        smeared = smeared | smeared >> 2**power
    return from_bits(step.dtype.bits - np.bitwise_count(smeared), step.dtype)


@rule(ops.MulHi)
def _multiply_high(op: ops.Op, step: Step, a: Array, b: Array) -> Array:
    return from_bits(functions.multiply_high(widen(a), widen(b), step.dtype.bits), step.dtype)


@rule(ops.Fma)
def _fma(op: ops.Op, step: Step, a: Array, b: Array, c: Array) -> Array:
    if step.dtype is dtypes.F64:
        return functions.fma_f64(a, b, c)
    if step.dtype.is_float:  # the product is exact in f64
        return convert(add_round_to_odd(widest(a) * widest(b), widest(c)), step.dtype)
    return convert(functions.multiply(widen(a), widen(b)) + widen(c), step.dtype)


@rule(ops.BitcastConvert)
def _bitcast_convert(op: ops.Op, step: Step, x: Array) -> Array:
    """The first of several narrow elements is the low end of the wide one."""
    source, target = type_of(x), step.dtype
    if source.bits == target.bits:
        return np.asarray(to_bits(x) != 0) if target is dtypes.PRED else x.view(target.numpy)
    data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    if min(source.bits, target.bits) < 8:
        bits = np.unpackbits(data[:, None], axis=1, count=min(source.bits, 8), bitorder="little")
        data = np.packbits(bits.reshape(-1, min(target.bits, 8)), axis=1, bitorder="little").reshape(-1)
    return np.reshape(data != 0 if target is dtypes.PRED else data.view(target.numpy), step.shape.dims)


@rule(ops.ReducePrecision)
def _reduce_precision(op: ops.ReducePrecision, step: Step, x: Array) -> Array:
    dtype = step.dtype if step.dtype.bits >= 16 else dtypes.F32 if step.dtype is dtypes.F8E8M0FNU else dtypes.F16
    info = ml_dtypes.finfo(dtype.numpy)
    bits, sign_bit = to_bits(convert(x, dtype)), 1 << (dtype.bits - 1)
    magnitude = bits & (sign_bit - 1)
    if (dropped := info.nmant - op.mantissa_bits) > 0:
        half_to_even = (1 << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1)
        magnitude = (magnitude + half_to_even) >> dropped << dropped
    if op.exponent_bits < info.nexp:
        bias, reach, exponent = 2 ** (info.nexp - 1) - 1, 2 ** (op.exponent_bits - 1) - 1, magnitude >> info.nmant
        magnitude = np.where(exponent > bias + reach, (2**info.nexp - 1) << info.nmant, magnitude)
        magnitude = np.where(exponent <= bias - reach, 0, magnitude)
    return np.where(np.isnan(widen(x)), x, convert(from_bits(magnitude | (bits & sign_bit), dtype), step.dtype))


@rule(ops.StochasticConvert)
def _stochastic_convert(op: ops.Op, step: Step, x: Array, random: Array) -> Array:
    if not step.dtype.is_integer:
        raise UnsupportedError(f"stochastic-convert gives integers, not {step.dtype}", location=step.instr.location)
    fraction, whole = np.modf(abs(widest(x)))
    threshold = convert(np.ldexp(fraction, type_of(random).bits), dtypes.U64)
    return convert(np.copysign(whole + (widen(random) < threshold), widest(x)), step.dtype)
