"""The circular functions and their inverses, in f32 and f64."""

import math

from thunkwright.codegen.maths import coefficients, far_angles
from thunkwright.codegen.maths.floats import (
    BIAS,
    bits_of,
    flip_sign,
    nearest_integer,
    pieces,
    polynomial,
    sign_bit,
    sqrt,
    with_sign,
)
from thunkwright.codegen.maths.outline import call_by_value, call_shared, unless_rare
from thunkwright.codegen.values import Value, multiply_add, pair, select
from thunkwright.ir.dtypes import F32, F64, S32

# By type and by whether the target fuses multiply-adds: the widths of the pieces of pi / 2, and how far they suffice.
_REDUCTIONS = {
    (F32, True): ((24, 24, 24), 2.0**17),
    (F64, True): ((53, 53, 53), 2.0**40),
    (F32, False): ((14, 14, 14, 24), 2.0**10),
    (F64, False): ((33, 33, 33, 53), 2.0**20),
}


def _reduced(x: Value) -> Value:
    """With x = n pi / 2 + r, for x >= 0: the pair of r and a float whose low bits are those of n."""
    widths, limit = _REDUCTIONS[x.dtype, x.fn.target.has_fma]
    n, biased = nearest_integer(x, 2 / math.pi)
    r = x
    for piece in pieces(coefficients.HALF_PI, *widths):
        r = multiply_add(n, -piece, r)
    return unless_rare(pair(r, (biased - BIAS[x.dtype]).bitcast(x.dtype)), x > limit, lambda: _reduced_from_afar(x))


def _reduced_from_afar(x: Value) -> Value:
    if x.dtype is F32:  # a tone is this far within a minute, so it is inline
        r, n = _reduced(x.to(F64)).parts
        return pair(r.to(F32), bits_of(n).to(S32).bitcast(F32))
    if x.fn.target.is_gpu:
        r = call_by_value("far_rest", lambda angle: far_angles.reduce(angle).parts[0], x)
        return pair(r, call_by_value("far_turns", lambda angle: far_angles.reduce(angle).parts[1], x))
    return call_shared("far_angle", lambda z: far_angles.reduce(z.parts[0]), pair(x, x))


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """With |x| = n pi / 2 + r: the low bits of n, sin r and cos r."""
    r, n = x.fn.once(f"reduced {x}", lambda: _reduced(abs(x))).parts
    square = r * r
    sine = multiply_add(r * square, polynomial(square, coefficients.SIN[r.dtype]), r)
    return bits_of(n), sine, multiply_add(square, polynomial(square, coefficients.COS[r.dtype]), 1)


def sin(x: Value) -> Value:
    n, sine, cosine = _quarter_turns(x)
    return flip_sign(select((n & 1).eq(0), sine, cosine), (n << (x.dtype.bits - 2)) ^ bits_of(x))


def cos(x: Value) -> Value:
    n, sine, cosine = _quarter_turns(x)
    return flip_sign(select((n & 1).eq(0), cosine, sine), (n + 1) << (x.dtype.bits - 2))


def tan(x: Value) -> Value:
    n, sine, cosine = _quarter_turns(x)
    even = (n & 1).eq(0)
    return flip_sign(select(even, sine, -cosine) / select(even, cosine, sine), bits_of(x))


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
