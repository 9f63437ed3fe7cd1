"""The logarithm and its relatives, in f32 and f64."""

import math

from thunkwright.codegen.maths import coefficients
from thunkwright.codegen.maths.exponentials import ln2_pieces
from thunkwright.codegen.maths.floats import nearest_integer, polynomial, power_of_two, split_exponent, sqrt, with_sign
from thunkwright.codegen.values import Value, multiply_add, select
from thunkwright.ir.dtypes import F32

_HUGE = 2.0**60  # adding one to it changes nothing, and its square is still finite


def _log1p_near_zero(f: Value) -> Value:
    """For -1/4 <= f <= 1/2."""
    if f.dtype is F32:
        return multiply_add(f * f, polynomial(f, coefficients.LOG1P[F32]), f)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s), whose series is far shorter, and 2s = f - s f
    square = s * s
    return multiply_add(s, multiply_add(square, polynomial(square, coefficients.ATANH[f.dtype]), -f), f)


def _assemble(k: Value, f: Value) -> Value:
    """log(2**k * (1 + f))"""
    high, low = ln2_pieces(k.dtype)
    return multiply_add(k, high, multiply_add(k, low, _log1p_near_zero(f)))


def log(x: Value) -> Value:
    k, m = split_exponent(x)
    return _assemble(k, m - 1)


def log2(x: Value) -> Value:
    k, m = split_exponent(x)
    return multiply_add(_log1p_near_zero(m - 1), 1 / math.log(2), k)


def log1p(x: Value) -> Value:
    k, m = split_exponent(x + 1)
    inverse = power_of_two(nearest_integer(k, -1)[1])
    unrounded = multiply_add(x, inverse, inverse - 1)  # m - 1, with the bits that x + 1 lost
    return with_sign(_assemble(k, select(abs(k) < 60, unrounded, m - 1)), x)


def _log1p_or_log_of_twice(argument: Value, x: Value) -> Value:
    huge = x > _HUGE
    return log1p(select(huge, x, argument)) + select(huge, x.like(math.log(2)), 0)


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return with_sign(_log1p_or_log_of_twice(size + square / (sqrt(square + 1) + 1), size), x)


def acosh(x: Value) -> Value:
    t = select(x < 1, math.nan, x - 1)
    return _log1p_or_log_of_twice(t + sqrt(multiply_add(t, t, t + t)), x)


def atanh(x: Value) -> Value:
    size = abs(x)
    return with_sign(log1p((size + size) / (1 - size)) * 0.5, x)
