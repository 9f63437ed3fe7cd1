"""Prints each elementary function's worst error on the cpu backend, measured against mpmath.

python scripts/measure_accuracy.py [--samples N] [--cpu x86-64-v3]
"""

import argparse
import math

import mpmath as mp
import numpy as np

import thunkwright as tw

mp.mp.prec = 160
TYPES = {"f32": np.float32, "f64": np.float64, "c64": np.complex64, "c128": np.complex128}


def cbrt(x):
    return -mp.cbrt(-x) if isinstance(x, mp.mpf) and x < 0 else mp.cbrt(x)


def tame(function):
    """For a function of e**x, which mpmath is slow to compute far past the range of any float."""
    return lambda x: function(x - x.real + min(max(x.real, -2000), 2000))


def turned(function):
    return lambda x: function(x) if isinstance(x, mp.mpf) else tame(lambda z: function(z / 1j))(x * 1j)


def power(x, y):
    return x**y if abs(y * mp.log(abs(x))) < 2000 else mp.nan


BOTH, REAL, COMPLEX = tuple(TYPES), ("f32", "f64"), ("c64", "c128")
# The opcode, its operand count, its types, and the exact function.
FUNCTIONS = [
    ("exponential", 1, BOTH, tame(mp.exp)),
    ("exp2", 1, REAL, tame(lambda x: 2**x)),
    ("exponential-minus-one", 1, BOTH, tame(mp.expm1)),
    ("logistic", 1, BOTH, tame(mp.sigmoid)),
    ("log", 1, BOTH, mp.log),
    ("log2", 1, BOTH, lambda x: mp.log(x, 2)),
    ("log-plus-one", 1, BOTH, mp.log1p),
    ("sine", 1, BOTH, turned(mp.sin)),
    ("cosine", 1, BOTH, turned(mp.cos)),
    ("tan", 1, BOTH, turned(mp.tan)),
    ("asin", 1, BOTH, mp.asin),
    ("acos", 1, BOTH, mp.acos),
    ("atan2", 2, REAL, mp.atan2),
    ("sinh", 1, BOTH, tame(mp.sinh)),
    ("cosh", 1, BOTH, tame(mp.cosh)),
    ("tanh", 1, BOTH, tame(mp.tanh)),
    ("asinh", 1, BOTH, mp.asinh),
    ("acosh", 1, BOTH, mp.acosh),
    ("atanh", 1, BOTH, mp.atanh),
    ("erf", 1, REAL, mp.erf),
    ("sqrt", 1, BOTH, mp.sqrt),
    ("rsqrt", 1, BOTH, lambda x: 1 / mp.sqrt(x)),
    ("cbrt", 1, BOTH, cbrt),
    ("power", 2, REAL, power),
    ("divide", 2, BOTH, lambda a, b: a / b),
    ("abs", 1, COMPLEX, abs),
    ("sign", 1, COMPLEX, mp.sign),
]


def spread(dtype, count, rng):
    """Every binade, the moderate range, where exp gives out, and the neighbours of 1 and of multiples of pi / 2."""
    info, each = np.finfo(dtype), count // 6 + 1
    sizes = [
        2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1e-3, each),
        2 ** rng.uniform(-12, 12, each),
        rng.uniform(0, 4, each),
        rng.uniform(0.9, 1.2, each) * np.log(info.max),
        1 + rng.standard_normal(each) * 2 ** rng.uniform(-info.nmant, -1, each),
        np.round(2 ** rng.uniform(0, 42, each)) * (np.pi / 2),
    ]
    return rng.permutation(np.concatenate(sizes) * rng.choice([-1, 1], 6 * each))[:count].astype(info.dtype)


def error(found, exact, info):
    """In units of the last place of the exact result, or of its larger part."""
    size = min(max(abs(exact.real), abs(exact.imag), float(info.tiny)), float(info.max))
    unit = mp.ldexp(1, mp.frexp(size)[1] - 1 - info.nmant)
    worst = 0.0
    for got, wanted in ((found.real, exact.real), (found.imag, exact.imag)):
        if not (math.isinf(got) and wanted * got > 0 and abs(wanted) > float(info.max)):
            worst = max(worst, float(abs(got - wanted) / unit) if math.isfinite(got) else math.inf)
    return worst


def run(opcode, name, operands, cpu):
    shape = f"{name}[{operands[0].size}]"
    result = shape.replace("c64", "f32").replace("c128", "f64") if opcode == "abs" else shape
    names = "xy"[: len(operands)]
    lines = [f"{x} = {shape} parameter({number})" for number, x in enumerate(names)]
    text = "\n".join(["ENTRY main {", *lines, f"ROOT r = {result} {opcode}({', '.join(names)})", "}"])
    return tw.compile(text, cpu=cpu)(*operands)


def worst_error(opcode, arity, name, function, samples, cpu):
    dtype, rng, worst = TYPES[name], np.random.default_rng(0), 0.0
    if name in COMPLEX:
        operands = [spread(dtype, samples // 10 * 2, rng).view(dtype) for _ in range(arity)]
    else:
        operands = [spread(dtype, samples, rng) for _ in range(arity)]
    for found, *args in zip(run(opcode, name, operands, cpu).tolist(), *(x.tolist() for x in operands), strict=True):
        # mpmath's complex formulas lose as many bits as the parts' exponents span.
        lost = 2 * sum(abs(math.frexp(part)[1]) for part in (args[0].real, args[0].imag)) if name in COMPLEX else 0
        with mp.extraprec(lost):
            exact = function(*map(mp.mpmathify, args))
        if name in REAL and isinstance(exact, mp.mpc):
            worst = max(worst, 0 if math.isnan(found) else math.inf)
        elif mp.isfinite(exact):
            worst = max(worst, error(found, exact, np.finfo(dtype)))
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20000, help="per real type; a complex type gets a tenth")
    parser.add_argument("--cpu", default="host")
    args = parser.parse_args()
    print(f"| Op | {' | '.join(TYPES)} |\n|---{'|--:' * len(TYPES)}|")
    for opcode, arity, types, function in FUNCTIONS:
        errors = {name: f"{worst_error(opcode, arity, name, function, args.samples, args.cpu):.1f}" for name in types}
        print(f"| `{opcode}` | {' | '.join(errors.get(name, '') for name in TYPES)} |", flush=True)


if __name__ == "__main__":
    main()
