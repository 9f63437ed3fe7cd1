"""Derives the polynomials of the special functions, by interpolation at Chebyshev nodes with mpmath.

python scripts/fit_special_functions.py > src/thunkwright/expand/special_tables.py
"""

import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 60
TINY = mp.mpf(10) ** -18  # keeps removable singularities off the ends of an interval
ERFC_PIVOT = 3
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


def scaled_erfc(t):
    x = ERFC_PIVOT * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def erf_inv_ratio(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def stirling(v):
    x = 1 / mp.sqrt(v)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def digamma_tail(v):
    x = 1 / mp.sqrt(v)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / v


def of_square(f):
    return lambda v: f(mp.sqrt(v))


# name, what it stands for, function, interval, the point to expand about, and how much of its error reaches the result
FITS = [
    ("ERF", "erf(x) / x, of x^2", of_square(lambda x: mp.erf(x) / x), (TINY, 0.25), 0, 1),
    ("ERFC", "(1 + 2x) exp(x^2) erfc(x), of (x - 3) / (x + 3)", scaled_erfc, (-0.72, 0.81), 0, 1),
    ("ERF_INV", "erf_inv(x) / x, of w = -log(1 - x^2)", erf_inv_ratio, (TINY, 4), 2, 1),
    ("ERF_INV_TAIL", "the same, of sqrt(w)", lambda s: erf_inv_ratio(s * s), (2, 4), 3, 1),
    ("ERF_INV_FAR_TAIL", "the same, which only f64 reaches", lambda s: erf_inv_ratio(s * s), (4, 6.01), 5, 1),
    ("I1", "I1(x) / x, of x^2", of_square(lambda x: mp.besseli(1, x) / x), (TINY, 64), 0, 1),
    ("I1_TAIL", "sqrt(x) exp(-x) I1(x), of 1 / x", lambda v: mp.besseli(1, 1 / v) * mp.exp(-1 / v) / mp.sqrt(v),
     (TINY, 0.125), 0.0625, 1),
    ("SIN_PI", "sin(pi x) / (pi x), of x^2", of_square(mp.sincpi), (TINY, 0.25), 0, 1),
    ("LGAMMA", "lgamma(2 + z) / z", lambda z: mp.loggamma(2 + z) / z, (-0.5, 0.5001), 0, 2),
    ("STIRLING", "x (lgamma(x) - Stirling's formula), of 1 / x^2", stirling, (TINY, 1 / 4.5**2), 0, 0.02),
    ("DIGAMMA", "digamma(1 + f) / (1 + f - its root)", lambda f: mp.digamma(1 + f) / (1 + f - DIGAMMA_ROOT),
     (0, 1), 0.5, 1),
    ("DIGAMMA_TAIL", "x^2 (log(x) - 1 / 2x - digamma(x)), of 1 / x^2", digamma_tail, (TINY, 1 / 9), 0, 0.02),
]  # fmt: skip


def fit(function, interval, centre, tolerance):
    """The coefficients, highest first, of the shortest polynomial in (v - centre) with that relative error."""
    low, high = (mp.mpf(end) - centre for end in interval)
    samples = [(v, function(v + centre)) for v in mp.linspace(low, high, 101)]
    for terms in range(2, 40):
        nodes = [(low + high + (high - low) * mp.cospi(mp.mpf(2 * k + 1) / (2 * terms))) / 2 for k in range(terms)]
        powers = mp.matrix([[v**n for n in reversed(range(terms))] for v in nodes])
        coefficients = list(mp.lu_solve(powers, [function(v + centre) for v in nodes]))
        if all(
            abs(mp.fsum(c * v**n for n, c in enumerate(coefficients[::-1])) / y - 1) < tolerance for v, y in samples
        ):
            return coefficients
    raise ValueError("no polynomial is close enough")


def main():
    print('"""Written by scripts/fit_special_functions.py. Change that, not this."""\n')
    print("# The point that the polynomial is expanded about, then its f32 and its f64 coefficients, highest first.")
    print("Table = tuple[float, tuple[float, ...], tuple[float, ...]]\n")
    print("# fmt: off")
    print(f"ERFC_PIVOT = {float(ERFC_PIVOT)}")
    print(f"DIGAMMA_ROOT = {float(DIGAMMA_ROOT - 1), float(DIGAMMA_ROOT - 1 - float(DIGAMMA_ROOT - 1))}  # less 1")
    for name, meaning, function, interval, centre, weight in FITS:
        print(f"\n{name}: Table = (  # {meaning}\n    {float(centre)},")
        for scalar in (np.float32, np.float64):
            coefficients = fit(function, interval, centre, float(np.finfo(scalar).eps) / 4 / weight)
            listed = ", ".join(str(scalar(float(c))) for c in coefficients)
            print(textwrap.fill(f"({listed}),", 120, initial_indent=" " * 4, subsequent_indent=" " * 5))
        print(")")


if __name__ == "__main__":
    main()
