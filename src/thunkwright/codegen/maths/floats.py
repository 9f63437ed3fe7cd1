"""Exact operations on f32 and f64, and the pieces that elementary functions are built from."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from thunkwright.codegen.maths import avx512
from thunkwright.codegen.maths.outline import call_by_value, call_shared, from_c_library, unless_rare
from thunkwright.codegen.values import Operand, Value, any_lane, intrinsic, multiply_add, select
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import F32, F64, PRED, S32, S64

MANTISSA_BITS = {F32: 23, F64: 52}
BIAS = {F32: 127, F64: 1023}
_BITS_PER_DIVISION = 50  # of a quotient, which must be a whole f64
_RANGE_MINIMUM, _RANGE_MAXIMUM = 0b0100, 0b0101
_MANTISSA_NEAR_ONE_OR_NAN = 0b1111


def bits_of(x: Value) -> Value:
    return x.bitcast(dtypes.signed(x.dtype.bits))


def is_nan(x: Value) -> Value:
    return x.ne(x)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf)


def sign_bit(x: Value) -> Value:
    return bits_of(x) < 0


def with_sign(magnitude: Operand, sign: Value) -> Value:
    return intrinsic("copysign", sign.like(magnitude), sign)


def flip_sign(x: Value, bits: Value) -> Value:
    """-x where the top bit of `bits` is set."""
    return (bits_of(x) ^ (bits & (1 << (x.dtype.bits - 1)))).bitcast(x.dtype)


def at_most(x: Value, limit: Operand) -> Value:
    """NaN passes through."""
    return select(x > limit, limit, x)


def at_least(x: Value, limit: Operand) -> Value:
    """NaN passes through."""
    return select(x < limit, limit, x)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def sign(x: Value) -> Value:
    return select(abs(x) > 0, with_sign(1, x), x)


def maximum(a: Value, b: Value) -> Value:
    return _extreme(a, b, largest=True)


def minimum(a: Value, b: Value) -> Value:
    return _extreme(a, b, largest=False)


def _extreme(a: Value, b: Value, largest: bool) -> Value:
    """NaN wins, and -0 is below +0."""
    if a.uniform is not None:
        a, b = b, a
    if a.fn.target.architecture == "x86_64":  # whose own instructions heed neither rule
        if b.uniform is not None and not math.isnan(b.uniform):
            if b.uniform == 0 and (math.copysign(1, b.uniform) > 0) == largest:
                return select(a <= b if largest else a >= b, b, a)
            return at_least(a, b) if largest else at_most(a, b)
        lanes = max(a.lanes, b.lanes)
        if avx512.available(a):
            a, b = a.splat(lanes), b.splat(lanes)
            ordered = avx512.instruction("mask.range", a, b, immediate=_RANGE_MAXIMUM if largest else _RANGE_MINIMUM)
            return select(a.fn.pure(PRED, lanes, f"fcmp uno {a}, {b.ref}", a, b), a + b, ordered)
    return intrinsic("maximum" if largest else "minimum", a, b)


def _short_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient and remainder of magnitudes. While the quotient is a whole float, it is at worst one too large."""
    quotient = intrinsic("trunc", a / b)
    rest = intrinsic("fma", -quotient, b, a)
    return quotient, select(rest < 0, rest + b, rest)


def remainder(x: Value, y: Value) -> Value:
    """Exact."""
    if not x.fn.target.has_fma:
        return from_c_library("fmod", x, y)
    quotient, rest = _short_remainder(abs(x), abs(y))
    usual, rare = with_sign(rest, x), (quotient > 2.0 ** MANTISSA_BITS[x.dtype]) | is_nan(rest)
    call = call_by_value if x.fn.target.is_gpu else call_shared
    return unless_rare(usual, rare, lambda: call("long_remainder", _long_remainder, x, y))


def _long_remainder(x: Value, y: Value) -> Value:
    """Long division in f64. Each step takes out the divisor times a power of two that leaves a short quotient."""
    dividend, divisor = abs(x).to(F64), abs(y).to(F64)
    exponent_bits = 0x7FF << MANTISSA_BITS[F64]
    normal = select(divisor < 2.0 ** (1 - BIAS[F64]), divisor * 2.0 ** MANTISSA_BITS[F64], divisor)
    mantissa = ((bits_of(normal) & ~exponent_bits) | (BIAS[F64] << MANTISSA_BITS[F64])).bitcast(F64)
    is_defined = is_finite(dividend) & (divisor > 0)
    remaining = x.fn.variable(select(is_defined, dividend, math.nan))
    with x.fn.repeat() as leave_if:
        rest = remaining.get()
        leave_if(~any_lane(rest >= divisor))
        binade = (bits_of(rest) & exponent_bits).bitcast(F64)
        multiple = at_least(binade * mantissa * 2.0**-_BITS_PER_DIVISION, divisor)
        remaining.set(select(rest >= divisor, _short_remainder(rest, multiple)[1], rest))
    return select(is_defined, with_sign(remaining.get().to(x.dtype), x), -math.nan)  # the NaN that x86 makes


def fma(a: Value, b: Value, c: Value) -> Value:
    """a * b + c, rounded once on every target."""
    if a.fn.target.has_fma:
        return intrinsic("fma", a, b, c)
    if a.dtype is F32:
        return fma_to_odd(a.to(F64), b.to(F64), c.to(F64)).to(F32)
    return from_c_library("fma", a, b, c)


def fma_to_odd(a: Value, b: Value, c: Value) -> Value:
    """For f64s that hold narrower numbers. An inexact result is made odd, so that it can be rounded again safely."""
    total, error = exact_sum(a * b, c)
    bits = bits_of(total)
    towards_zero = bits - ((bits ^ bits_of(error)) < 0).to(S64)
    return select(abs(error) > 0, (towards_zero | 1).bitcast(F64), total)


def exact_sum(a: Value, b: Operand) -> tuple[Value, Value]:
    """The rounded sum, and what rounding lost."""
    total = a + b
    b_kept = total - a
    return total, (a - (total - b_kept)) + (b - b_kept)


def exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product, and what rounding lost."""
    product = a * b
    if a.fn.target.has_fma:
        return product, intrinsic("fma", a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, (a_high * b_high - product + a_high * b_low + a_low * b_high) + a_low * b_low


def _halves(x: Value) -> tuple[Value, Value]:
    high = (bits_of(x) & -(1 << (MANTISSA_BITS[x.dtype] // 2 + 1))).bitcast(x.dtype)
    return high, x - high


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first. A long one runs as two chains, to halve its latency."""
    if len(coefficients) > 7:
        square = x * x
        return multiply_add(_horner(square, coefficients[1::2]), x, _horner(square, coefficients[::2]))
    return _horner(x, coefficients)


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


@functools.cache
def pieces(number: Fraction, *widths: int) -> tuple[float, ...]:
    """Positive floats with these many significant bits, whose sum is just below `number`."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(float(number // unit * unit))
        number %= unit
    return tuple(found)


def nearest_integer(x: Value, factor: float) -> tuple[Value, Value]:
    """x * factor rounded to a whole float n, and an integer whose low bits are those of n plus the exponent bias."""
    shifter = 1.5 * 2 ** MANTISSA_BITS[x.dtype] + BIAS[x.dtype]
    shifted = x + shifter if factor == 1 else multiply_add(x, factor, shifter)
    return shifted - shifter, bits_of(shifted)


def power_of_two(biased: Value) -> Value:
    """2**n, from the integer that `nearest_integer` gives. The result must be a normal number."""
    dtype = F32 if biased.dtype is S32 else F64
    return (biased << MANTISSA_BITS[dtype]).bitcast(dtype)


def scale(x: Value, n: Value) -> Value:
    """x * 2**n for a whole float n, which is at most twice the largest exponent in size."""
    if avx512.available(x):
        return avx512.instruction("mask.scalef", x, n)
    half, biased = nearest_integer(n, 0.5)
    return x * power_of_two(biased) * power_of_two(nearest_integer(n - half, 1)[1])


def split_exponent(x: Value) -> tuple[Value, Value]:
    """Floats k and m with x = 2**k * m and 0.75 <= m < 1.5. Where log(x) is not finite, k is that."""
    if avx512.available(x):
        m = avx512.instruction("mask.getmant", x, immediate=_MANTISSA_NEAR_ONE_OR_NAN)
        return avx512.instruction("mask.getexp", x) - avx512.instruction("mask.getexp", m), m
    width, bias = MANTISSA_BITS[x.dtype], BIAS[x.dtype]
    subnormal = x < 2.0 ** (1 - bias)
    three_quarters = (2 * bias - 1) << (width - 1)
    offset = bits_of(select(subnormal, x * 2.0**width, x)) - three_quarters
    m = ((offset & ((1 << width) - 1)) + three_quarters).bitcast(x.dtype)
    k = (offset >> width).to(S32).to(x.dtype) - select(subnormal, x.like(width), 0)
    return select(x > 0, select(x < math.inf, k, x), select(x.eq(0), x.like(-math.inf), math.nan)), m
