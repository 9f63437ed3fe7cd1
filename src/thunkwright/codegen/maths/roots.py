"""Roots and powers, in f32 and f64."""

import math

from thunkwright.codegen.maths import avx512, coefficients, exponentials, logarithms
from thunkwright.codegen.maths.floats import (
    exact_product,
    exact_sum,
    is_finite,
    is_infinite,
    is_nan,
    nearest_integer,
    polynomial,
    power_of_two,
    scale,
    sign_bit,
    split_exponent,
    sqrt,
    with_sign,
)
from thunkwright.codegen.maths.outline import call_shared
from thunkwright.codegen.values import Value, clamp, intrinsic, multiply_add, select
from thunkwright.ir.dtypes import F32, F64

_RSQRT_SERIES = {F32: (1 / 2,), F64: (1 / 2, 3 / 8, 5 / 16, 35 / 128)}  # of ((1 - e)**-0.5 - 1) / e
_TWO_THIRDS_LOW = 2.0**-53 / 3  # what the f64 nearest to 2/3 lacks


def rsqrt(x: Value) -> Value:
    if not avx512.available(x):
        return 1 / sqrt(x)
    guess = avx512.instruction("rsqrt14", x)
    error = multiply_add(-(x * guess), guess, 1)
    refined = multiply_add(guess * polynomial(error, _RSQRT_SERIES[x.dtype]), error, guess)
    return select(is_nan(error), guess, refined)  # the guess is exact for zero and infinity


def cbrt(x: Value) -> Value:
    k, m = split_exponent(abs(x))
    third, biased = nearest_integer(k, 1 / 3)
    cube = m * power_of_two(nearest_integer(multiply_add(third, -3, k), 1)[1])
    root = polynomial(cube, coefficients.CBRT[F32])
    for _ in range(2 if x.dtype is F32 else 3):
        root = multiply_add(cube / (root * root) - root, 1 / 3, root)
    return select(is_finite(k), with_sign(root * power_of_two(biased), x), x)


def power(x: Value, y: Value) -> Value:
    return call_shared("power", _power, x, y)


def _power(x: Value, y: Value) -> Value:
    size = abs(x)
    if x.dtype is F32:
        result = exponentials.exp(logarithms.log(size.to(F64)) * y.to(F64)).to(F32)
    else:
        result = _positive_power(size, y)
    whole = _is_whole(y)
    result = select(sign_bit(x) & whole & ~_is_whole(y * 0.5), -result, result)
    result = select((x < 0) & is_finite(x) & ~whole, math.nan, result)
    return select(y.eq(0) | x.eq(1) | (size.eq(1) & is_infinite(y)), 1, result)


def _is_whole(x: Value) -> Value:
    return intrinsic("trunc", x).eq(x)


def _positive_power(x: Value, y: Value) -> Value:
    """The exponential magnifies an error in its argument up to 700 times, so that is kept in two floats."""
    log_high, log_low = _long_log(x)
    high, low = exact_product(log_high, y)
    limit = exponentials.LIMIT[F64]
    n, r = exponentials.reduce(clamp(high, -limit, limit))
    return scale(exponentials.exp_near_zero(r + select(abs(high) < limit, multiply_add(log_low, y, low), 0)), n)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log x to about 64 bits, as k ln 2 + 2s + 2/3 s**3 + ..., where s = (m - 1) / (m + 1)."""
    k, m = split_exponent(x)
    above = m > math.sqrt(2)
    k, m = select(above, k + 1, k), select(above, m * 0.5, m)
    divisor, divisor_low = exact_sum(m, 1)
    s = (m - 1) / divisor
    back, back_low = exact_product(s, divisor)
    s_low = (m - 1 - back - back_low - s * divisor_low) / divisor
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    term, term_low = exact_product(cube, s.like(2 / 3))
    term_low = term_low + (cube_low + square_low * s) * (2 / 3) + cube * _TWO_THIRDS_LOW
    tail = cube * square * polynomial(square, coefficients.ATANH_TAIL[F64])
    ln2_high, ln2_low = exponentials.ln2_pieces(F64)
    total, first_error = exact_sum(k * ln2_high, s + s)
    total, second_error = exact_sum(total, term)
    small = first_error + second_error + term_low + (s_low + s_low) / (1 - square) + k * ln2_low
    high, low = exact_sum(total, small + tail)
    return select(is_finite(k), high, k), low
