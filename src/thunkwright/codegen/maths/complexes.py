"""Complex arithmetic and functions, with C99's branch cuts, and no overflow unless the result overflows."""

import functools
import math
from collections.abc import Callable

from thunkwright.codegen.maths import coefficients, exponentials, floats, logarithms, roots, trigonometry
from thunkwright.codegen.maths.conversions import convert
from thunkwright.codegen.maths.floats import exact_product, exact_sum, is_finite, is_infinite, is_nan, with_sign
from thunkwright.codegen.maths.outline import call_shared, unless_rare
from thunkwright.codegen.values import Value, multiply_add, pair, select
from thunkwright.ir.dtypes import C128, F32, F64

_LN2 = math.log(2)
_HUGE = 2.0**500  # its square and that of its inverse are normal f64s
_RESCALE = 600  # the exponent that brings a number past `_HUGE`, or below its inverse, back between them


def _shared(body: Callable[..., Value]) -> Callable[..., Value]:
    """Makes a function of c128s into a shared routine, through which c64s go too."""

    @functools.wraps(body)
    def call(*operands: Value) -> Value:
        return convert(call_shared(body.__name__, body, *(convert(z, C128) for z in operands)), operands[0].dtype)

    return call


def add(a: Value, b: Value) -> Value:
    return pair(a.parts[0] + b.parts[0], a.parts[1] + b.parts[1])


def subtract(a: Value, b: Value) -> Value:
    return pair(a.parts[0] - b.parts[0], a.parts[1] - b.parts[1])


def negate(z: Value) -> Value:
    return pair(-z.parts[0], -z.parts[1])


def multiply(z: Value, w: Value) -> Value:
    (a, b), (c, d) = z.parts, w.parts
    return pair(a * c - b * d, a * d + b * c)


def _times(z: Value, factor: Value | float) -> Value:
    return pair(z.parts[0] * factor, z.parts[1] * factor)


def _times_i(z: Value) -> Value:
    return pair(-z.parts[1], z.parts[0])


def _over_i(z: Value) -> Value:
    return pair(z.parts[1], -z.parts[0])


def _has_infinity(z: Value) -> Value:
    return is_infinite(z.parts[0]) | is_infinite(z.parts[1])


def _is_finite(z: Value) -> Value:
    return is_finite(z.parts[0]) & is_finite(z.parts[1])


def _is_zero(z: Value) -> Value:
    return z.parts[0].eq(0) & z.parts[1].eq(0)


def _larger_part(z: Value) -> Value:
    return floats.at_least(abs(z.parts[0]), abs(z.parts[1]))


def _by_size(z: Value, if_huge: float, if_tiny: float, otherwise: float) -> Value:
    size = _larger_part(z)
    return select(size > _HUGE, if_huge, select(size < 1 / _HUGE, size.like(if_tiny), otherwise))


def _is_extreme(z: Value) -> Value:
    size = _larger_part(z)
    return (size > _HUGE) | (size < 1 / _HUGE)


def _moderated(z: Value) -> Value:
    """z times a power of two, so that its parts can be squared."""
    return _times(z, _by_size(z, 2.0**-_RESCALE, 2.0**_RESCALE, 1))


def _restoring(z: Value, exponent: float = 1) -> Value:
    """The factor that undoes `_moderated`, to a power."""
    return _by_size(z, 2.0 ** (_RESCALE * exponent), 2.0 ** (-_RESCALE * exponent), 1)


def _norm(z: Value) -> Value:
    """|z|**2"""
    x, y = z.parts
    return select(_has_infinity(z), math.inf, multiply_add(x, x, y * y))


def absolute(z: Value) -> Value:
    if z.dtype.real is F32:
        return floats.sqrt(_norm(convert(z, C128))).to(F32)
    return floats.sqrt(_norm(_moderated(z))) * _restoring(z)


@_shared
def sign(z: Value) -> Value:
    x, y = _moderated(z).parts
    size = floats.sqrt(_norm(pair(x, y)))
    return select(_is_zero(z), z, pair(x / size, y / size))


def _turned(z: Value, w: Value) -> tuple[Value, Value]:
    """Both over i where that makes the real part of w its larger."""
    flat = abs(w.parts[0]) >= abs(w.parts[1])
    return select(flat, z, _over_i(z)), select(flat, w, _over_i(w))


def _smith_quotient(z: Value, w: Value) -> Value:
    (p, q), (large, small) = (operand.parts for operand in _turned(z, w))
    ratio = small / large
    divisor = large + small * ratio
    return pair((p + q * ratio) / divisor, (q - p * ratio) / divisor)


def _widened_quotient(z: Value, w: Value) -> Value:
    """Of c64s, whose products are exact in f64. It is Smith's formula times |large|, so its zeros have those signs."""
    (p, q), (large, small) = (convert(operand, C128).parts for operand in _turned(z, w))
    size, other = abs(large), floats.flip_sign(small, floats.bits_of(large))
    inverse = with_sign(1, large) / multiply_add(large, large, small * small)
    return convert(_times(pair(multiply_add(p, size, q * other), multiply_add(q, size, -p * other)), inverse), z.dtype)


def divide(z: Value, w: Value) -> Value:
    if z.dtype.real is F32:
        usual = _widened_quotient(z, w)
        rare = ~_is_finite(usual)
    else:
        usual = _smith_quotient(z, w)
        rare = ~_is_finite(usual) | _is_extreme(w) | (_is_extreme(z) & ~_is_zero(z))
    return unless_rare(usual, rare, lambda: _careful_divide(z, w))


@_shared
def _careful_divide(z: Value, w: Value) -> Value:
    """Smith's method on operands that are scaled into range, then C99's rules for zeros and infinities."""
    (a, b), (c, d) = z.parts, w.parts
    top, bottom = (_by_size(operand, 0.5, 2.0**64, 1) for operand in (z, w))
    result = _times(_smith_quotient(_times(z, top), _times(w, bottom)), bottom / top)

    def direction(v: Value) -> Value:
        return pair(*(with_sign(is_infinite(part).to(F64), part) for part in v.parts))

    mended = select(_has_infinity(w) & _is_finite(z), _times(multiply(z, direction(pair(c, -d))), 0), result)
    mended = select(_has_infinity(z) & _is_finite(w), _times(multiply(direction(z), pair(c, -d)), math.inf), mended)
    mended = select(_is_zero(w), _times(pair(a, b), with_sign(math.inf, c)), mended)
    return select(is_nan(result.parts[0]) & is_nan(result.parts[1]), mended, result)


@_shared
def sqrt(z: Value) -> Value:
    x, y = z.parts
    moderate = _moderated(z)
    large = floats.sqrt((abs(moderate.parts[0]) + floats.sqrt(_norm(moderate))) * 0.5) * _restoring(z, 0.5)
    large = select(is_infinite(y), math.inf, large)
    small = select(_is_zero(z) | is_infinite(y), large, abs(y) / (large + large))
    return pair(select(x < 0, small, large), with_sign(select(x < 0, large, small), y))


@_shared
def rsqrt(z: Value) -> Value:
    x, y = sqrt(z).parts
    size, restoring = floats.sqrt(_norm(_moderated(z))), _restoring(z, -1)
    result = pair(x * restoring / size, -y * restoring / size)
    result = select(_has_infinity(z), pair(x.like(0), with_sign(0, -y)), result)
    return select(_is_zero(z), pair(x.like(math.inf), x.like(math.nan)), result)


@_shared
def cbrt(z: Value) -> Value:
    size = roots.cbrt(floats.sqrt(_norm(_moderated(z)))) * _restoring(z, 1 / 3)
    angle = trigonometry.atan2(z.parts[1], z.parts[0]) / 3
    return pair(size * trigonometry.cos(angle), select(angle.eq(0), angle, size * trigonometry.sin(angle)))


def _exp(z: Value) -> Value:
    x, y = z.parts
    real, imaginary = (exponentials.times_exp(wave(y), x) for wave in (trigonometry.cos, trigonometry.sin))
    result = pair(real, select(y.eq(0), y, imaginary))
    unbounded = pair(select(x < 0, 0, x), select(x < 0, 0, y - y))
    return select(is_infinite(x) & ~is_finite(y), unbounded, result)


def exp(z: Value) -> Value:
    return call_shared("exp", _exp, z)  # in its own precision, since waves and rotations make it hot


@_shared
def exp2(z: Value) -> Value:
    x, y = z.parts
    high, low = exact_product(y, y.like(_LN2))
    low = multiply_add(y, floats.pieces(coefficients.LN2, 53, 53)[1], low)
    turn = multiply(exp(pair(x.like(0), high)), exp(pair(x.like(0), low)))
    half = exponentials.exp2(x * 0.5)
    whole = exponentials.exp2(x)
    result = select(is_finite(whole), _times(turn, whole), _times(_times(turn, half), half))
    return select(_is_finite(z), pair(result.parts[0], select(y.eq(0), y, result.parts[1])), exp(z))


@_shared
def expm1(z: Value) -> Value:
    x, y = z.parts
    real, imaginary = exp(z).parts
    half_sine = trigonometry.sin(y * 0.5)
    near = exponentials.expm1(x) * trigonometry.cos(y) - half_sine * half_sine * 2
    return pair(select(abs(x) < 1, near, real - 1), imaginary)


@_shared
def logistic(z: Value) -> Value:
    """1 + e**-z cancels near the poles, so its real part is formed as expm1(-x) cos y + 2 cos(y / 2)**2."""
    left = z.parts[0] < 0
    x, y = select(left, z, negate(z)).parts
    small = exp(pair(x, y))
    half_cosine = trigonometry.cos(y * 0.5)
    near = exponentials.expm1(x) * trigonometry.cos(y) + half_cosine * half_cosine * 2
    divisor = pair(select(x > -1, near, small.parts[0] + 1), small.parts[1])
    return divide(select(left, small, 1), divisor)


def _sum_with_squares(first: Value, x: Value, y: Value) -> Value:
    """first + x**2 + y**2, accurate even where it cancels."""
    (xx, xx_low), (yy, yy_low) = exact_product(x, x), exact_product(y, y)
    total, first_error = exact_sum(first, xx)
    total, second_error = exact_sum(total, yy)
    return total + ((first_error + second_error) + (xx_low + yy_low))


@_shared
def log(z: Value) -> Value:
    x, y = z.parts
    norm = _norm(z)
    near = logarithms.log1p(_sum_with_squares(x.like(-1), x, y)) * 0.5
    far = logarithms.log(_norm(_moderated(z))) * 0.5 + _by_size(z, _RESCALE * _LN2, -_RESCALE * _LN2, 0)
    return pair(select((norm > 0.5) & (norm < 2), near, far), trigonometry.atan2(y, x))


@_shared
def log2(z: Value) -> Value:
    return _times(log(z), 1 / _LN2)


@_shared
def log1p(z: Value) -> Value:
    x, y = z.parts
    far, angle = log(pair(x + 1, y)).parts
    near = logarithms.log1p(_sum_with_squares(x + x, x, y)) * 0.5
    return pair(select(abs(far) < 0.5, near, far), angle)


@_shared
def power(z: Value, w: Value) -> Value:
    (x, y), (c, d) = z.parts, w.parts
    size, angle = log(z).parts
    real = d.eq(0)
    result = exp(pair(c * size - select(real, 0, d * angle), c * angle + select(real, 0, d * size)))
    result = select(_is_zero(z) & (c > 0), 0, result)
    return select(_is_zero(w) | (x.eq(1) & y.eq(0)), 1, result)


def _hyperbolic(z: Value, odd: bool) -> Value:
    """sinh z if `odd`, else cosh z."""
    x, y = z.parts

    def times_cosh(factor: Value) -> Value:
        return select(abs(x) > 700, exponentials.times_exp(factor * 0.5, abs(x)), exponentials.cosh(x) * factor)

    def times_sinh(factor: Value) -> Value:
        product = select(abs(x) > 700, with_sign(1, x) * times_cosh(factor), exponentials.sinh(x) * factor)
        return select(x.eq(0) & ~is_finite(y), x, product)

    first, second = (times_sinh, times_cosh) if odd else (times_cosh, times_sinh)
    real = select(is_infinite(x) & ~is_finite(y), x if odd else abs(x), first(trigonometry.cos(y)))
    return pair(real, select(y.eq(0), y if odd else y * with_sign(1, x), second(trigonometry.sin(y))))


@_shared
def sinh(z: Value) -> Value:
    return _hyperbolic(z, odd=True)


@_shared
def cosh(z: Value) -> Value:
    return _hyperbolic(z, odd=False)


@_shared
def tanh(z: Value) -> Value:
    """(sinh x cosh x + i sin y cos y) / (sinh(x)**2 + cos(y)**2), in which nothing cancels."""
    x, y = z.parts
    s, cosine = exponentials.sinh(x), trigonometry.cos(y)
    product, divisor = trigonometry.sin(y) * cosine, multiply_add(s, s, cosine * cosine)
    near = pair(
        select(x.eq(0), x, s * floats.sqrt(multiply_add(s, s, 1)) / divisor), select(y.eq(0), y, product / divisor)
    )
    far = pair(with_sign(1, x), product * 4 * exponentials.exp(abs(x) * -2))
    far = select(is_finite(y), far, select(is_infinite(x), pair(far.parts[0], with_sign(0, y)), near))
    return select(abs(x) > 22, far, near)


def sin(z: Value) -> Value:
    return _over_i(sinh(_times_i(z)))


def cos(z: Value) -> Value:
    return cosh(_times_i(z))


def tan(z: Value) -> Value:
    return _over_i(tanh(_times_i(z)))


def _arc_parts(z: Value) -> tuple[Value, Value]:
    """c and v, where asin z = atan2(x, c) + iv and acos z = atan2(c, x) - iv. These are Kahan's formulas."""
    x, y = z.parts
    (a, b), (c, d) = sqrt(pair(1 - x, -y)).parts, sqrt(pair(x + 1, y)).parts
    huge = (_larger_part(z) > _HUGE) | _has_infinity(z)
    height = select(huge, log(z).parts[0] + _LN2, logarithms.asinh(a * d - b * c))
    return select(huge, abs(y), a * c - b * d), with_sign(height, y)


@_shared
def asin(z: Value) -> Value:
    x = z.parts[0]
    adjacent, height = _arc_parts(z)
    return pair(select(x.eq(0), x, trigonometry.atan2(x, adjacent)), height)


@_shared
def acos(z: Value) -> Value:
    x = z.parts[0]
    opposite, height = _arc_parts(z)
    return pair(select(x.eq(0), math.pi / 2, trigonometry.atan2(abs(opposite), x)), -height)


def asinh(z: Value) -> Value:
    return _over_i(asin(_times_i(z)))


def acosh(z: Value) -> Value:
    angle, height = acos(z).parts
    return pair(abs(height), with_sign(angle, z.parts[1]))


@_shared
def atanh(z: Value) -> Value:
    x, y = abs(z.parts[0]), z.parts[1]
    gap = 1 - x
    real = logarithms.log1p(x * 4 / multiply_add(gap, gap, y * y)) * 0.25
    real = select(gap.eq(0) & (abs(y) < 1 / _HUGE), (_LN2 - logarithms.log(abs(y))) * 0.5, real)
    angle = trigonometry.atan2(y + y, multiply_add(gap, x + 1, -(y * y))) * 0.5
    moderate = _moderated(z)
    far_real = select(_has_infinity(z), 0, abs(moderate.parts[0]) / _norm(moderate) * 2.0**-_RESCALE)
    far = pair(far_real, select(is_nan(y), y, with_sign(math.pi / 2, y)))
    real, angle = select((_larger_part(z) > _HUGE) | _has_infinity(z), far, pair(real, angle)).parts
    return pair(with_sign(select(x.eq(0), x, real), z.parts[0]), angle)


@_shared
def atan2(y: Value, x: Value) -> Value:
    """-i log((x + iy) / sqrt(x**2 + y**2))"""
    both = pair(_larger_part(x), _larger_part(y))
    x, y = (_times(z, _restoring(both, -1)) for z in (x, y))
    return _over_i(log(divide(add(x, _times_i(y)), sqrt(add(multiply(x, x), multiply(y, y))))))
