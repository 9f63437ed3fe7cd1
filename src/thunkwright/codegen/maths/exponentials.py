"""The exponential and its relatives, in f32 and f64."""

import math

from thunkwright.codegen.maths import coefficients
from thunkwright.codegen.maths.floats import (
    BIAS,
    MANTISSA_BITS,
    at_least,
    at_most,
    nearest_integer,
    pieces,
    polynomial,
    power_of_two,
    scale,
    with_sign,
)
from thunkwright.codegen.values import Value, clamp, multiply_add, select
from thunkwright.ir.dtypes import F32, F64, DType

# So far past underflow that the result is a plain zero: making a subnormal is slow on some processors.
LIMIT = {F32: 170.0, F64: 1400.0}
_LN2 = math.log(2)


def ln2_pieces(dtype: DType) -> tuple[float, ...]:
    """ln 2 as a sum. The first piece times any exponent is exact."""
    return pieces(coefficients.LN2, *((15, 24) if dtype is F32 else (41, 53)))


def reduce(x: Value) -> tuple[Value, Value]:
    """n and r with e**x = 2**n * e**r and |r| <= ln(2) / 2, for x within `LIMIT`."""
    high, low = ln2_pieces(x.dtype)
    n, _ = nearest_integer(x, 1 / _LN2)
    return n, multiply_add(n, -low, multiply_add(n, -high, x))


def exp_near_zero(r: Value) -> Value:
    return multiply_add(multiply_add(polynomial(r, coefficients.EXP[r.dtype]), r, 1), r, 1)


def _exp_within_limit(x: Value) -> Value:
    n, r = reduce(x)
    return scale(exp_near_zero(r), n)


def exp(x: Value) -> Value:
    return _exp_within_limit(clamp(x, -LIMIT[x.dtype], LIMIT[x.dtype]))


def times_exp(factor: Value, x: Value) -> Value:
    """factor * e**x for |factor| <= 1, which may be finite where e**x is not."""
    n, r = reduce(clamp(x, -LIMIT[x.dtype], 1.2 * LIMIT[x.dtype]))
    early = clamp(n, 0, BIAS[x.dtype] - 1)
    return scale(exp_near_zero(r) * scale(factor, early), n - early)


def exp2(x: Value) -> Value:
    x = clamp(x, -LIMIT[x.dtype], LIMIT[x.dtype])
    n, _ = nearest_integer(x, 1)
    return scale(exp_near_zero((x - n) * _LN2), n)


def expm1(x: Value) -> Value:
    n, r = reduce(clamp(x, -40.0, LIMIT[x.dtype]))
    near = multiply_add(r * r, polynomial(r, coefficients.EXPM1[x.dtype]), r)
    inverse = power_of_two(nearest_integer(at_most(n, 64), -1)[1])
    return with_sign(scale(near + (1 - inverse), n), x)


def logistic(x: Value) -> Value:
    small = _exp_within_limit(at_least(-abs(x), -LIMIT[x.dtype]))
    return select(x < 0, small, 1) / (small + 1)


def _half_exp(x: Value) -> Value:
    n, r = reduce(at_most(x, LIMIT[x.dtype]))
    return scale(exp_near_zero(r), n - 1)


def sinh(x: Value) -> Value:
    size = abs(x)
    t = expm1(size)
    return with_sign(select(size > 20, _half_exp(size), (t + t / (t + 1)) * 0.5), x)


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    """The addition formula, about the nearest multiple of ln(2) / 2, whose tanh is (2**n - 1) / (2**n + 1)."""
    size = at_most(abs(x), (MANTISSA_BITS[x.dtype] + 4) * _LN2 / 2)
    n, biased = nearest_integer(size, 2 / _LN2)
    r = multiply_add(n, -_LN2 / 2, size)
    square = r * r
    t = multiply_add(r * square, polynomial(square, coefficients.TANH[x.dtype]), r)
    below, above = power_of_two(biased) - 1, power_of_two(biased) + 1
    return with_sign(multiply_add(above, t, below) / multiply_add(below, t, above), x)


def erf(x: Value) -> Value:
    size = at_most(abs(x), 4 if x.dtype is F32 else 6)
    near = multiply_add(size, polynomial(size * size, coefficients.ERF_NEAR[x.dtype]), size)
    far = 1 - _exp_within_limit(polynomial(size - 1, coefficients.LOG_ERFC[x.dtype]))
    return with_sign(select(size < 1, near, far), x)
