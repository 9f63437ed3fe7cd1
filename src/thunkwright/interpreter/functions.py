"""The element functions that NumPy lacks, or defines otherwise than XLA does."""

import math
from fractions import Fraction

import numpy as np

from thunkwright.interpreter.numbers import Array, add_round_to_odd, make_complex, two_sum


def multiply(a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":  # NumPy would fuse these on some machines
        return make_complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    return np.asarray(a * b)


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    if a.dtype.kind == "c":
        return _divide_complex(a.astype(np.complex128), b.astype(np.complex128))
    divisor = np.where(b == 0, 1, b)
    return np.where(b == 0, ~np.zeros_like(a), (a - remainder(a, divisor)) // divisor)


def _divide_complex(a: Array, b: Array) -> Array:
    """Where the plain formula gives NaN, an infinite or a zero operand decides, as in C99."""
    quotient = np.asarray(a / b)
    lost = np.isnan(quotient.real) & np.isnan(quotient.imag)
    if not lost.any():
        return quotient

    def direction(z: Array) -> Array:
        return make_complex(np.copysign(np.isinf(z.real) * 1.0, z.real), np.copysign(np.isinf(z.imag) * 1.0, z.imag))

    cases = [lost & (b == 0), lost & np.isinf(a) & np.isfinite(b), lost & np.isfinite(a) & np.isinf(b)]
    results = [
        _scale(a, np.copysign(np.inf, b.real)),
        _scale(multiply(direction(a), b.conj()), np.array(np.inf)),
        _scale(multiply(a, direction(b).conj()), np.array(0.0)),
    ]
    return np.select(cases, results, quotient)


def _scale(z: Array, factor: Array) -> Array:
    return make_complex(z.real * factor, z.imag * factor)


def remainder(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(np.fmod(a, b))
    return np.where(b == 0, a, np.fmod(a, np.where((b == 0) | (b == -1), 1, b)))


def power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        a, b = np.broadcast_arrays(a, b)  # NumPy takes a lone 0.5 for a square root, which differs at -0 and -inf
        return np.where((b == 0.5) & ((a == 0) | np.isinf(a)), abs(a), np.power(a, b))
    if a.dtype.kind == "c":
        return np.where((b == 0) | (a == 1), 1, np.power(a, b))
    # Only 1 and -1 have an integer reciprocal.
    return np.where((b < 0) & (a != 1) & (a != -1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def maximum(a: Array, b: Array) -> Array:
    larger: Array = np.maximum(a, b)
    return np.where(a == b, np.where(np.signbit(a), b, a), larger) if a.dtype.kind == "f" else larger


def minimum(a: Array, b: Array) -> Array:
    smaller: Array = np.minimum(a, b)
    return np.where(a == b, np.where(np.signbit(a), a, b), smaller) if a.dtype.kind == "f" else smaller


def sign(x: Array) -> Array:
    if x.dtype.kind == "c":
        size = abs(x)
        return np.where(size == 0, 0, make_complex(x.real / size, x.imag / size))
    return np.where(x == 0, x, np.sign(x))


def round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def logistic(x: Array) -> Array:
    small = np.exp(np.where(x.real < 0, x, -x))
    return np.asarray(np.where(x.real < 0, small, 1) / (1 + small))


def rsqrt(x: Array) -> Array:
    return divide(np.ones_like(x), np.sqrt(x))


def cbrt(x: Array) -> Array:
    if x.dtype.kind == "c":
        return _scale(np.exp(make_complex(np.zeros(()), np.angle(x) / 3)), np.cbrt(abs(x)))
    return np.asarray(np.cbrt(x))


def log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.log1p(x))
    plain = np.log(make_complex(x.real + 1, x.imag))
    near_zero = np.log1p(x.real * (2 + x.real) + x.imag * x.imag) / 2
    return make_complex(np.where(abs(x) < 0.5, near_zero, plain.real), plain.imag)


def expm1(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.expm1(x))
    plain = np.exp(x)
    near_zero = np.expm1(x.real) * np.cos(x.imag) - 2 * np.sin(x.imag / 2) ** 2
    return make_complex(np.where(abs(x.real) < 1, near_zero, plain.real - 1), plain.imag)


def atan2(y: Array, x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.arctan2(y, x))
    angle = np.log(divide(make_complex(x.real - y.imag, x.imag + y.real), np.sqrt(multiply(x, x) + multiply(y, y))))
    return make_complex(angle.imag, -angle.real)


def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


def multiply_high(a: Array, b: Array, bits: int) -> Array:
    if bits < 64:
        wide = f"{a.dtype.kind}8"
        return np.asarray(a.astype(wide) * b.astype(wide) >> bits)
    mask = 0xFFFFFFFF
    lows = ((a & mask).astype(np.uint64) * (b & mask).astype(np.uint64) >> 32).astype(a.dtype)
    first = (a >> 32) * (b & mask) + lows
    second = (a & mask) * (b >> 32) + (first & mask)
    return np.asarray((a >> 32) * (b >> 32) + (first >> 32) + (second >> 32))


def fma_f64(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation where nothing overflows or underflows, and exact fractions elsewhere."""
    a, b, c = np.broadcast_arrays(a, b, c)
    (a_high, a_low), (b_high, b_low), product = _split(a), _split(b), a * b
    product_lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_lost = two_sum(c, product)
    finite_factors = np.isfinite(a) & np.isfinite(b)
    ordinary = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    special = np.where(finite_factors & ~np.isfinite(c), c, product + c)
    result = np.where(ordinary, total + add_round_to_odd(total_lost, product_lost), special)
    extreme = np.maximum.reduce([abs(np.frexp(x)[1]) for x in (a, b, c)]) > 400
    for i in np.flatnonzero(ordinary & extreme):
        exact = Fraction(a.flat[i]) * Fraction(b.flat[i]) + Fraction(c.flat[i])
        overflows = abs(exact) >= 2**1024 - 2**970
        result.flat[i] = (math.inf if exact > 0 else -math.inf) if overflows else float(exact)
    return result


def _split(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
