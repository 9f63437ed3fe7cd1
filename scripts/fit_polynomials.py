"""Writes the minimax coefficients of the elementary functions.

python scripts/fit_polynomials.py > src/thunkwright/codegen/maths/coefficients.py
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 50
GRID = 600


def remez(function, weight, low, high, count):
    """The `count` coefficients that minimise the largest weighted error, and that error."""
    middle, radius = (mp.mpf(low) + high) / 2, (mp.mpf(high) - low) / 2
    xs = [middle - radius * mp.cospi((i + mp.mpf(0.5)) / GRID) for i in range(GRID)]
    ys, weights = [function(x) for x in xs], [abs(weight(x)) for x in xs]
    picks = [int((i + 0.5) * GRID / (count + 1)) for i in range(count + 1)]
    for _ in range(12):
        rows = [[xs[i] ** k for k in range(count)] + [(-1) ** j / weights[i]] for j, i in enumerate(picks)]
        found = list(mp.lu_solve(mp.matrix(rows), mp.matrix([ys[i] for i in picks])))[:count]
        errors = np.array(
            [float((mp.polyval(found, x, asc=True) - y) * w) for x, y, w in zip(xs, ys, weights, strict=True)]
        )
        runs = np.split(np.arange(GRID), np.flatnonzero(np.diff(errors > 0)) + 1)
        picks = [run[np.abs(errors[run]).argmax()] for run in runs]
        while len(picks) > count + 1:
            picks.pop(0 if abs(errors[picks[0]]) < abs(errors[picks[-1]]) else -1)
    return found, np.abs(errors).max()


def odd(f, slope=1):
    """The function and weight for f(x) = slope x + x**3 P(x**2), to a relative error."""
    return lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - slope) / z, lambda z: z * mp.sqrt(z) / f(mp.sqrt(z))


def exp_tail(r):
    return (mp.expm1(r) - r) / r**2


def twice_atanh(s):
    return 2 * mp.atanh(s)


# Name, form, function, weight, and for each type: the interval and the number of coefficients.
FITS = [
    ("EXP", "e**r = 1 + r + r**2 P(r)", exp_tail, lambda r: r**2 / mp.exp(r),
     {"F32": (-0.347, 0.347, 5), "F64": (-0.347, 0.347, 10)}),
    ("EXPM1", "e**r - 1 = r + r**2 P(r)", exp_tail, lambda r: abs(r) + 0.01,
     {"F32": (-0.347, 0.347, 6), "F64": (-0.347, 0.347, 11)}),
    ("TANH", "tanh r = r + r**3 P(r**2)", *odd(mp.tanh), {"F32": (0, 0.0301, 3), "F64": (0, 0.0301, 6)}),
    ("ERF_NEAR", "erf x = x + x P(x**2)", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1,
     {"F32": (0, 1, 7), "F64": (0, 1, 12)}),
    ("LOG_ERFC", "log erfc(1 + t) = P(t)", lambda t: mp.log(mp.erfc(1 + t)), lambda t: mp.erfc(1 + t),
     {"F32": (0, 3, 7), "F64": (0, 5, 18)}),
    ("LOG1P", "log(1 + f) = f + f**2 P(f)", lambda f: (mp.log1p(f) - f) / f**2, lambda f: abs(f) + 0.01,
     {"F32": (-0.2501, 0.5001, 9)}),
    ("ATANH", "2 atanh s = 2s + s**3 P(s**2)", *odd(twice_atanh, 2), {"F64": (0, 0.0401, 8)}),
    ("ATANH_TAIL", "2 atanh s = 2s + 2/3 s**3 + s**5 P(s**2)",
     lambda z: (odd(twice_atanh, 2)[0](z) - mp.mpf(2) / 3) / z, lambda z: z**2 / 2, {"F64": (0, 0.0295, 8)}),
    ("SIN", "sin r = r + r**3 P(r**2)", *odd(mp.sin), {"F32": (0, 0.64, 3), "F64": (0, 0.62, 6)}),
    ("COS", "cos r = 1 + r**2 P(r**2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z,
     {"F32": (0, 0.64, 4), "F64": (0, 0.62, 7)}),
    ("ASIN", "asin s = s + s**3 P(s**2)", *odd(mp.asin), {"F32": (0, 0.25, 5), "F64": (0, 0.25, 12)}),
    ("ATAN", "atan t = t + t**3 P(t**2)", *odd(mp.atan), {"F32": (0, 1, 9), "F64": (0, 1, 20)}),
    ("CBRT", "cbrt t = P(t), as a first guess", mp.cbrt, lambda t: 1 / mp.cbrt(t), {"F32": (0.375, 3, 5)}),
]  # fmt: skip


def main():
    print('"""Constants and minimax polynomials, lowest power first. Written by scripts/fit_polynomials.py."""\n')
    print("from fractions import Fraction\n\nfrom thunkwright.ir.dtypes import F32, F64\n")
    print(f'LN2 = Fraction("{+mp.ln2}")')
    with mp.workdps(60):
        print(f'HALF_PI = Fraction("{mp.pi / 2}")\n\n# fmt: off')
    for name, form, function, weight, variants in FITS:
        print(f"{name} = {{  # {form}")
        for dtype, (low, high, count) in variants.items():
            found, error = remez(function, weight, low, high, count)
            texts = [str(np.float32(c) if dtype == "F32" else float(c)) for c in found]
            step = 7 if dtype == "F32" else 4
            print(f"    {dtype}: (  # on [{low}, {high}], within {error:.1e}")
            for start in range(0, count, step):
                print(f"        {', '.join(texts[start : start + step])},")
            print("    ),")
        print("}")


if __name__ == "__main__":
    main()
