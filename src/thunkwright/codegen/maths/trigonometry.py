"""The circular functions and their inverses, in f32 and f64."""

import functools
import math

from thunkwright.codegen.maths import coefficients, far_angles
from thunkwright.codegen.maths.floats import (
    BIAS,
    bits_of,
    flip_sign,
    is_finite,
    nearest_integer,
    pieces,
    polynomial,
    sign_bit,
    sqrt,
    with_sign,
)
from thunkwright.codegen.maths.outline import call_by_value, from_c_library, unless_rare
from thunkwright.codegen.values import Value, multiply_add, select
from thunkwright.ir.dtypes import F32, F64

# By type and by whether the target fuses multiply-adds: the widths of the pieces of pi / 2, and how far they suffice.
_REDUCTIONS = {
    (F32, True): ((24, 24, 24), 2.0**17),
    (F64, True): ((53, 53, 53), 2.0**40),
    (F32, False): ((14, 14, 14, 24), 2.0**10),
    (F64, False): ((33, 33, 33, 53), 2.0**20),
}


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """With |x| = n pi / 2 + r: the low bits of n, sin r and cos r."""
    r = abs(x)
    n, biased = nearest_integer(r, 2 / math.pi)
    for piece in pieces(coefficients.HALF_PI, *_REDUCTIONS[x.dtype, x.fn.target.has_fma][0]):
        r = multiply_add(n, -piece, r)
    sine, cosine = _near_zero(r)
    return biased - BIAS[x.dtype], sine, cosine


def _near_zero(r: Value) -> tuple[Value, Value]:
    square = r * r
    sine = multiply_add(r * square, polynomial(square, coefficients.SIN[r.dtype]), r)
    return sine, multiply_add(square, polynomial(square, coefficients.COS[r.dtype]), 1)


def _of_far_angle(name: str, x: Value) -> Value:
    n, r, r_low = far_angles.reduce(x)
    sine, cosine = _near_zero(r)
    sine, cosine = multiply_add(r_low, cosine, sine), multiply_add(-r_low, sine, cosine)
    return select(is_finite(x), _FROM_QUARTER_TURNS[name](x, n, sine, cosine), math.nan)


def _sin(x: Value, n: Value, sine: Value, cosine: Value) -> Value:
    sign = (n << (x.dtype.bits - 2)) ^ bits_of(x)
    return flip_sign(select((n & 1).eq(0), sine, cosine), sign)


def _cos(x: Value, n: Value, sine: Value, cosine: Value) -> Value:
    return flip_sign(select((n & 1).eq(0), cosine, sine), (n + 1) << (x.dtype.bits - 2))


def _tan(x: Value, n: Value, sine: Value, cosine: Value) -> Value:
    even = (n & 1).eq(0)
    return flip_sign(select(even, sine, -cosine) / select(even, cosine, sine), bits_of(x))


_FROM_QUARTER_TURNS = {"sin": _sin, "cos": _cos, "tan": _tan}


def _circular(name: str, x: Value) -> Value:
    usual = _FROM_QUARTER_TURNS[name](x, *_quarter_turns(x))
    huge = abs(x) > _REDUCTIONS[x.dtype, x.fn.target.has_fma][1]
    if x.fn.target.is_gpu:
        return unless_rare(usual, huge, lambda: call_by_value(name, functools.partial(_of_far_angle, name), x))
    return unless_rare(usual, huge, lambda: from_c_library(name, x))


sin, cos, tan = (functools.partial(_circular, name) for name in ("sin", "cos", "tan"))


def _folded_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| <= 1/2. Then asin |x| if so, and acos |x| if not."""
    size = abs(x)
    near = size <= 0.5
    square = select(near, x * x, multiply_add(size, -0.5, 0.5))
    s = select(near, size, sqrt(square))
    angle = multiply_add(s * square, polynomial(square, coefficients.ASIN[x.dtype]), s)
    return near, select(near, angle, angle + angle)


def asin(x: Value) -> Value:
    near, angle = _folded_asin(x)
    return with_sign(select(near, angle, math.pi / 2 - angle), x)


def acos(x: Value) -> Value:
    near, angle = _folded_asin(x)
    return select(near, math.pi / 2 - with_sign(angle, x), select(x < 0, math.pi - angle, angle))


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = select(steep, run, rise) / select(steep, rise, run)
    ratio = select(rise.eq(run), select(rise.eq(0), rise, 1), ratio)  # 0 / 0 and inf / inf
    square = ratio * ratio
    angle = multiply_add(ratio * square, polynomial(square, coefficients.ATAN[x.dtype]), ratio)
    start = select(steep, math.pi / 2, select(sign_bit(x), x.like(math.pi), 0))
    return with_sign(start + select(steep ^ sign_bit(x), -angle, angle), y)
