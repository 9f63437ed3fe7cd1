"""Elementwise ops and conversions."""

import numpy as np

from fuzz.cases import Tolerance
from fuzz.scope import ANY, FLOATS, INEXACT, INTEGERS, REAL, Scope, Unfit
from thunkwright.interpreter.numbers import convert
from thunkwright.ir import Shape, dtypes, ops
from thunkwright.ir.arrays import Array, function, where

_ARITHMETIC = [ops.Add, ops.Subtract, ops.Multiply] * 4 + [ops.Divide, ops.Maximum, ops.Minimum, ops.Negate] * 2
_EXACT = [
    *_ARITHMETIC, ops.Abs, ops.Sign, ops.Remainder, ops.Floor, ops.Ceil, ops.RoundAway, ops.RoundEven, ops.IsFinite,
    ops.Sqrt, ops.Fma, ops.Power, ops.And, ops.Or, ops.Xor, ops.Not, ops.ShiftLeft, ops.ShiftRightLogical,
    ops.ShiftRightArithmetic, ops.Clz, ops.PopCount, ops.MulHi, ops.Real, ops.Imag,
]  # fmt: skip
_EXACT_ON_COMPLEX = (ops.Add, ops.Subtract, ops.Negate, ops.Real, ops.Imag, ops.Multiply)
_ELEMENTARY = [*[cls for cls in ops.OPS.values() if issubclass(cls, ops.Elementary)], ops.Power, ops.Atan2]
_NOT_COMPLEX_IN_XLA = (ops.Cbrt, ops.Asin, ops.Acos, ops.Sinh, ops.Cosh, ops.Asinh, ops.Acosh, ops.Atanh)


def _partner(s: Scope, x: Array) -> Array:
    """A second operand, often one that invites a rewrite."""
    if s.chance(0.25):
        with np.errstate(all="ignore"):
            number = convert(np.array(s.choose([0.0, -0.0, 1, 1, -1, 2, 2, 3, 4, 7, 0.5, np.inf, np.nan])), x.dtype)
        return x.like(Array(s, s.constant(number)))
    return s.array(x.dtype, x.dims)


def exact(s: Scope) -> Array:
    cls = s.choose(_EXACT)
    kinds = [kind for kind in cls.kinds if kind != "complex" or cls in _EXACT_ON_COMPLEX]
    x = s.pick(INTEGERS if cls is ops.Power else FLOATS if cls is ops.Fma else kinds)
    operands = s.shuffled([x, *[_partner(s, x) for _ in range(cls.arity - 1)]])
    if cls is ops.Divide:
        operands[1] = s.settled(operands[1])
    if s.draft.portable and cls is ops.Divide and x.dtype.is_integer:  # XLA takes x / x for 1, even at 0
        operands[0] += 1
    if s.draft.portable and cls is ops.Power:  # XLA looks at only the low bits of an exponent
        operands[1] &= 7
    if s.draft.portable and (
        cls is ops.Fma and x.dtype.bits < 32 or cls in (ops.Real, ops.Imag) and x.dtype.is_integer
    ):
        raise Unfit
    if cls is ops.Multiply and x.dtype.is_complex:
        return s.loose(s.small(operands[0]) * s.small(operands[1]))
    return operands[0].build(cls(), *operands[1:])


def elementary(s: Scope) -> None:
    cls = s.choose(_ELEMENTARY)
    x = s.pick(FLOATS)
    operands = [s.settled(y) for y in s.shuffled([x, *[_partner(s, x) for _ in range(cls.arity - 1)]])]
    if s.draft.portable:  # XLA's approximations are loose at the ends of the range
        first, *rest = (s.small(y) / 4 + 0.125 for y in operands)
        return s.leaf(first.build(cls(), *rest), Tolerance(spread=16))
    return s.leaf(operands[0].build(cls(), *operands[1:]), Tolerance(ulps=8 if x.dtype.bits >= 32 else 1))


def complex_function(s: Scope) -> None:
    cls = s.choose([cls for cls in _ELEMENTARY if cls is not ops.Atan2] + [ops.Divide, ops.Abs, ops.Sign, ops.Multiply])
    if "complex" not in cls.kinds or s.draft.portable and cls in _NOT_COMPLEX_IN_XLA:
        raise Unfit
    x = s.pick(["complex"])
    first, *rest = (s.small(y) + (0.375 + 0.25j) for y in [x, _partner(s, x)][: cls.arity])  # off every branch cut
    s.leaf(first.build(cls(), *rest), Tolerance(spread=64))


def make_complex(s: Scope) -> Array:
    x = s.cast(s.pick(FLOATS), s.choose([dtypes.F32, dtypes.F64]))
    return x.apply(ops.Complex(), _partner(s, x))


def compare(s: Scope, x: Array | None = None) -> Array:
    x = x or s.pick()
    operands = s.shuffled([x, _partner(s, x)])
    total = x.dtype.is_float and s.chance(0.15)
    a, b = (s.settled(y, nans=True) if total else y for y in operands)
    directions = ["EQ", "NE"] if x.dtype.is_complex else ["EQ", "NE", "LT", "LE", "GT", "GE"]
    return a.build(ops.Compare(s.choose(directions), total), b)


def select(s: Scope) -> Array:
    x = s.pick()
    which = compare(s, x) if s.chance(0.5) else s.array(dtypes.PRED, () if s.chance(0.2) else x.dims)
    return which.build(ops.Select(), *s.shuffled([x, _partner(s, x)]))


def clamp(s: Scope) -> Array:
    x = s.pick((*INTEGERS, *FLOATS))
    low, high = (s.array(x.dtype, s.choose([(), x.dims])) for _ in range(2))
    return low.build(ops.Clamp(), x, high)


def change_type(s: Scope) -> Array:
    x, dtype = s.pick(), s.dtype()
    if s.draft.portable and x.dtype.bits > 16 == dtype.bits and dtype.is_float:  # XLA rounds twice, through f32
        x = s.cast(x, dtypes.F32)
    return s.cast(x, dtype)


def bitcast_convert(s: Scope) -> Array:
    numbers = (*INTEGERS, *FLOATS)
    x, dtype = s.pick(numbers), s.dtype(numbers)
    if s.chance(0.5) or 6 in (x.dtype.bits, dtype.bits):
        dtype = s.choose([t for t in s.draft.types if t.bits == x.dtype.bits and t.kind in numbers])
    elif dtype.bits > x.dtype.bits:
        x = s.array(x.dtype, (*x.dims[:2], dtype.bits // x.dtype.bits))
    return s.settled(x, nans=True).view(dtype)


def reduce_precision(s: Scope) -> Array:
    bits = s.choose([(5, 10), (8, 7), (4, 3), (s.between(2, 12), s.between(1, 30))])
    return s.pick(FLOATS).build(ops.ReducePrecision(*bits))


def stochastic_convert(s: Scope) -> Array:
    x = s.cast(s.pick(INEXACT), s.choose([dtypes.F32, dtypes.F32, dtypes.F64, dtypes.F16, dtypes.BF16]))
    if s.draft.portable:
        raise Unfit
    random = s.array(dtypes.unsigned(x.dtype.bits), x.dims)
    return x.build(ops.StochasticConvert(), random, shape=Shape(s.choose([dtypes.S8, dtypes.S16, dtypes.S32])))


def map_scalars(s: Scope) -> Array:
    x = s.pick(REAL)
    y = s.array(s.dtype(ANY), x.dims)
    body = function("each", [Shape(x.dtype), Shape(y.dtype)], lambda a, b: [where(a.equals(a + a), b, b + b)])
    return x.build(ops.Map(body, tuple(range(x.rank))), y)


WEIGHTS = {
    exact: 60, elementary: 12, complex_function: 2, make_complex: 1, compare: 5, select: 7, clamp: 2, change_type: 10,
    bitcast_convert: 3, reduce_precision: 1, stochastic_convert: 1, map_scalars: 1,
}  # fmt: skip
