"""Special functions that HLO has no opcode for, built from elementwise ops. Narrow floats are computed in f32."""

import math
from collections.abc import Callable

from thunkwright.errors import ShapeError
from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array, Operand, arrays, where
from thunkwright.ir.dtypes import F32, F64
from thunkwright.passes.expand import special_tables as tables
from thunkwright.passes.rewrite import Rules

INF, NAN = math.inf, math.nan
_STIRLING_FROM = 4.5
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)  # B2, B4...


def _unary(op: ops.Op) -> Callable[[Array], Array]:
    return lambda x: x.build(op)


_abs, _exp, _log, _sqrt = map(_unary, (ops.Abs(), ops.Exp(), ops.Log(), ops.Sqrt()))
_floor, _round = _unary(ops.Floor()), _unary(ops.RoundEven())


def _fma(a: Array, b: Operand, c: Operand) -> Array:
    return a.apply(ops.Fma(), b, c)


def _power(base: Array, exponent: Array) -> Array:
    return base.apply(ops.Power(), exponent)


def _reciprocal(x: Array) -> Array:
    return x.like(1) / x


def _is_whole(x: Array) -> Array:
    return x.equals(_floor(x))


def _is_even(x: Array) -> Array:
    return _is_whole(x * 0.5)


def _polynomial(table: tables.Table, v: Array) -> Array:
    centre, single, double = table
    v, (first, *rest) = v - centre if centre else v, double if v.dtype is F64 else single
    total = v.like(first)
    for coefficient in rest:
        total = _fma(total, v, coefficient)
    return total


def _sin_pi(r: Array) -> Array:
    """sin(pi r) / pi, for |r| <= 1/2."""
    return r * _polynomial(tables.SIN_PI, r * r)


def erfc(x: Array) -> Array:
    a = _abs(x).minimum(28)  # from here on it underflows
    square = a * a
    scaled = _polynomial(tables.ERFC, (a - tables.ERFC_PIVOT) / (a + tables.ERFC_PIVOT)) / _fma(a, 2, 1)
    tail = _fma(_fma(-a, a, square), scaled, scaled) * _exp(-square)  # puts back what rounding took from the square
    return where(a < 0.5, _fma(-x, _polynomial(tables.ERF, square), 1), where(x < 0, 2 - tail, tail))


def erf_inv(x: Array) -> Array:
    w = -_log(_fma(-x, x, 1))
    root = _sqrt(w)
    tail = _polynomial(tables.ERF_INV_TAIL, root)
    if x.dtype is F64:
        tail = where(root < 4, tail, _polynomial(tables.ERF_INV_FAR_TAIL, root))
    return x * where(w < 4, _polynomial(tables.ERF_INV, w), where(w.equals(INF), INF, tail))


def bessel_i1e(x: Array) -> Array:
    a = _abs(x)
    tail = _polynomial(tables.I1_TAIL, _reciprocal(a)) / _sqrt(a)
    return where(a <= 8, x * (_polynomial(tables.I1, a * a) * _exp(-a)), where(x < 0, -tail, tail))


def _stirling_correction(x: Array) -> Array:
    inverse = _reciprocal(x)
    return inverse * _polynomial(tables.STIRLING, inverse * inverse)


def lgamma(x: Array) -> Array:
    """Small arguments step to gamma(2 + z) with |z| <= 1/2, large ones use Stirling's series, negative ones reflect."""
    reflects = x < -0.5
    a = where(reflects, -x, x)
    nearest, is_large = _round(a), a >= _STIRLING_FROM
    z = a - nearest
    above = where(nearest < 3, 1, where(nearest < 4, a - 1, (a - 1) * (a - 2)))
    below = where(nearest < 1, _abs(_fma(a, a, a)), a)
    logarithm = _log(where(is_large, a, where(nearest < 2, below, above)))
    small = _fma(z, _polynomial(tables.LGAMMA, z), where(nearest < 2, -logarithm, logarithm))
    large = _fma(a - 0.5, logarithm - 1, _stirling_correction(a) + (math.log(2 * math.pi) - 1) / 2)
    direct = where(is_large, large, small)
    reflected = where(_is_whole(a), INF, -_log(_abs(a * _sin_pi(z))) - direct)
    return where(reflects, reflected, direct)


def digamma(x: Array) -> Array:
    """Small arguments step to [1, 2), where the root is factored out; negative ones reflect."""
    reflects = x < 0
    a = where(reflects, 1 - x, x)
    fraction = a - _floor(a)
    root, remainder = tables.DIGAMMA_ROOT
    high = float(x.dtype.numpy.type(root))
    inverse = _reciprocal(where((a >= 2) & (a < 3), a - 1, a))
    step = where(a < 1, -inverse, where(a < 2, 0, inverse))
    small = _fma((fraction - high) - (root - high + remainder), _polynomial(tables.DIGAMMA, fraction), step)
    large = _fma(-inverse, _fma(inverse, _polynomial(tables.DIGAMMA_TAIL, inverse * inverse), 0.5), _log(a))
    direct = where(a < 3, small, large)
    r = x - _round(x)
    reflected = _fma(_sin_pi(0.5 - _abs(r)) / _sin_pi(r), -math.pi, direct)
    return where(reflects, where(_is_whole(x), NAN, reflected), direct)


def _zeta_sum(s: Array, q: Array) -> Array:
    """The sum of (q + k)^-s over k >= 0, for q > 0: the first terms, and the Euler-Maclaurin formula for the rest."""
    terms = len(_BERNOULLI) if s.dtype is F64 else 5
    end = q + terms
    inverse = _reciprocal(end)
    series = s.like(0)
    for k in range(terms, 0, -1):
        growth = ((s + (2 * k - 1)) * inverse) * ((s + 2 * k) * inverse)
        series = _fma(series, growth, _BERNOULLI[k - 1] / math.factorial(2 * k))
    scale = _power(end, 1 - s)
    rest = scale * _fma(_fma(series, s * inverse, 0.5), inverse, _reciprocal(s - 1))
    total = where(scale.equals(0), 0, rest)  # the series may have overflowed
    for k in reversed(range(terms)):
        total = total + _power(q + k if k else q, -s)
    return total


def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's function. For negative q, the terms to the left of zero are a difference of two more sums."""
    is_negative, is_even, whole = q <= 0, _is_even(s), _floor(q)
    right = _zeta_sum(s, where(is_negative, q - whole, q))
    left = _zeta_sum(s, (whole + 1) - q) - _zeta_sum(s, 1 - q)
    both = where(q.equals(whole), where(is_even, INF, s.like(NAN)), right + where(is_even, left, -left))
    value = where(is_negative, where(_is_whole(s), both, NAN), right)
    return where(s.equals(1), INF, where(s < 1, NAN, value))


def polygamma(n: Array, x: Array) -> Array:
    """(-1)^(n + 1) n! zeta(n + 1, x). The factorial avoids exp(lgamma), which would magnify its rounding."""
    half = _power(n, n * 0.5)
    factorial = half * _exp(-n) * (_sqrt(n * (2 * math.pi)) * _exp(_stirling_correction(n))) * half
    for k in range(math.ceil(_STIRLING_FROM)):
        factorial = where(n.equals(k), math.factorial(k), factorial)
    value = where(_is_even(n), -factorial, factorial) * zeta(n + 1, x)
    return where(n.equals(0), digamma(x), where((n > 0) & _is_whole(n), value, NAN))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "chlo.bessel_i1e": bessel_i1e,
    "chlo.digamma": digamma,
    "chlo.erf_inv": erf_inv,
    "chlo.erfc": erfc,
    "chlo.lgamma": lgamma,
    "chlo.polygamma": polygamma,
    "chlo.zeta": zeta,
    "cpu_digamma_ffi": digamma,
    "cpu_lgamma_ffi": lgamma,
}

expand_special_functions = Rules("expand_special_functions")


@expand_special_functions.rule(ops.CustomCall)
def _expand(b: Builder, call: Instr) -> Instr | None:
    assert isinstance(call.op, ops.CustomCall)
    if not (function := _FUNCTIONS.get(call.op.custom_call_target)):
        return None
    count, dtype = function.__code__.co_argcount, call.shape.dtype
    if not dtype.is_float or [x.shape.compatible(call.shape) for x in call.operands] != [True] * count:
        problem = f"{call.op.custom_call_target} takes {count} arrays of floats, each with the shape of its result"
        raise ShapeError(problem, location=call.location)
    return function(*(x.to(F64 if dtype is F64 else F32) for x in arrays(b, call.operands))).to(dtype).instr
