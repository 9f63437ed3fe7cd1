"""Elementary functions against the C library's long doubles, over the whole range."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from support.elementwise import CPUS, run_op

from thunkwright.codegen.maths import coefficients
from thunkwright.ir import dtypes, ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def erf(x):
    import scipy.special

    return scipy.special.erf(x.astype(np.float64))


def logistic(x):
    small = np.exp(np.where(x.real < 0, x, -x))
    return np.where(x.real < 0, small, 1) / (1 + small)


REAL = {
    ops.Exp: (np.exp, 1.3), ops.Exp2: (np.exp2, 1.5), ops.Expm1: (np.expm1, 2), ops.Logistic: (logistic, 3),
    ops.Log: (np.log, 1.5), ops.Log2: (np.log2, 2.5), ops.Log1p: (np.log1p, 2), ops.Erf: (erf, 3.5),
    ops.Sin: (np.sin, 2.5), ops.Cos: (np.cos, 2.5), ops.Tan: (np.tan, 4.5), ops.Asin: (np.arcsin, 3),
    ops.Acos: (np.arccos, 2), ops.Atan2: (np.arctan2, 2.5), ops.Sinh: (np.sinh, 2.5), ops.Cosh: (np.cosh, 2),
    ops.Tanh: (np.tanh, 3), ops.Asinh: (np.arcsinh, 2.5), ops.Acosh: (np.arccosh, 2.5), ops.Atanh: (np.arctanh, 2.5),
    ops.Cbrt: (np.cbrt, 1.5), ops.Rsqrt: (lambda x: 1 / np.sqrt(x), 1.5), ops.Power: (np.power, 2),
}  # fmt: skip

# C99 says what these give for zeros, infinities and NaN.
C99 = [ops.Exp, ops.Log, ops.Sqrt, ops.Sin, ops.Cos, ops.Tan, ops.Asin, ops.Acos, ops.Sinh, ops.Cosh, ops.Tanh]
C99 += [ops.Asinh, ops.Acosh, ops.Atanh, ops.Abs]
COMPLEX = {op: REAL[op][0] for op in C99 if op in REAL} | {
    ops.Sqrt: np.sqrt,
    ops.Abs: np.abs,
    ops.Divide: np.divide,
    ops.Sign: lambda z: z / abs(z),
    ops.Rsqrt: lambda z: 1 / np.sqrt(z),
    ops.Cbrt: lambda z: np.exp(np.log(z) / 3),
    ops.Log2: np.log2,
    ops.Log1p: lambda z: np.where(abs(z) < 0.5, 2 * np.arctanh(z / (2 + z)), np.log(1 + z)),
    ops.Expm1: lambda z: np.where(abs(z.real) < 0.5, 2 * np.exp(z / 2) * np.sinh(z / 2), np.exp(z) - 1),
    ops.Logistic: lambda z: np.where(abs(z.real) < 1, (1 + np.tanh(z / 2)) / 2, logistic(z)),
}
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, np.inf, -np.inf, np.nan]


def spread(dtype, count, rng):
    """Every binade, the moderate range, where exp gives out, and the neighbours of 1 and of multiples of pi / 2."""
    info = np.finfo(dtype)
    sizes = [
        rng.integers(1, np.array(info.max).view(f"u{info.bits // 8}"), count, f"u{info.bits // 8}").view(dtype),
        2 ** rng.uniform(-12, 12, count),
        rng.uniform(0, 4, count),
        rng.uniform(0.9, 1.2, count) * np.log(info.max),
        1 + rng.standard_normal(count) * 2 ** rng.uniform(-info.nmant, -1, count),
        np.round(2 ** rng.uniform(0, 42, count)) * (np.pi / 2),
    ]
    return rng.permutation(np.concatenate(sizes) * rng.choice([-1, 1], 6 * count)).astype(dtype)


def ulps(found, exact):
    """A complex error is measured against the larger part."""
    info = np.finfo(found.dtype)
    parts = np.stack([exact.real, exact.imag])
    size = np.minimum(abs(parts).max(axis=0), info.max)
    unit = np.ldexp(np.longdouble(1), np.frexp(np.maximum(size, info.tiny))[1] - 1 - info.nmant)
    found, rounded = np.stack([found.real, found.imag]), parts.astype(info.dtype)
    same = (np.isnan(found) & np.isnan(rounded)) | (np.isinf(found) & (found == rounded))
    return np.nan_to_num(np.where(same, 0, abs(found - parts) / unit), nan=np.inf).max(axis=0)


def assert_within(bound, op, operands, found, exact):
    errors = ulps(found, exact)
    worst = errors.argmax()
    inputs = [x[worst] for x in operands]
    assert errors[worst] <= bound, f"{op.opcode}{inputs} is {found[worst]}, not {exact[worst]}: {errors[worst]:.3} ulp"


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", REAL)
def test_real_functions(op, dtype, cpu):
    rng, (reference, bound) = np.random.default_rng(0), REAL[op]
    special = np.array(list(itertools.product(SPECIAL, repeat=op.arity)), dtype).T
    operands = [np.concatenate([row, spread(dtype, 3000, rng)]) for row in special]
    found, exact = run_op(op(), operands, cpu=cpu), reference(*(x.astype(np.longdouble) for x in operands))
    assert_within(bound, op, operands, found, exact)
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("op", [ops.Sin, ops.Cos, ops.Tan])
def test_far_angles_that_are_nearest_to_quarter_turns(op, cpu):
    """In each binade of f32. The denominators of a continued fraction make the multiples that are nearest to whole."""
    angles = []
    for exponent in range(-10, 105):
        rest, before, mantissa = Fraction(2) ** exponent / coefficients.HALF_PI % 1, 0, 1
        while mantissa < 2**24:
            angles.append(mantissa * 2.0**exponent)
            whole, rest = divmod(1 / rest, 1)
            before, mantissa = mantissa, whole * mantissa + before
    x, (reference, bound) = np.array(angles, np.float32), REAL[op]
    assert_within(bound, op, [x], run_op(op(), [x], cpu=cpu), reference(x.astype(np.longdouble)))


@pytest.mark.parametrize("op", [ops.Exp, ops.Log, ops.Sin, ops.Rsqrt, ops.Power])
def test_every_lane_count_gives_the_same_bits(op):
    operands = [spread(np.float32, 100, np.random.default_rng(seed)) for seed in range(op.arity)]
    for lanes in (3, 16, 40):
        np.testing.assert_array_equal(run_op(op(), operands, lanes=lanes), run_op(op(), operands, lanes=1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_are_exact(dtype):
    n = np.arange(1, 100).astype(dtype)
    np.testing.assert_array_equal(run_op(ops.Power(), [-n, dtype(3)]), -(n * n * n))
    np.testing.assert_array_equal(run_op(ops.Cbrt(), [n * n * n]), n)
    np.testing.assert_array_equal(run_op(ops.Log2(), [run_op(ops.Exp2(), [n])]), n)
    for op in (ops.Exp(), ops.Cos(), ops.Cosh()):
        assert run_op(op, [np.zeros(1, dtype)]) == 1


@pytest.mark.parametrize("dtype", [dtypes.C64, dtypes.C128], ids=str)
@pytest.mark.parametrize("op", COMPLEX)
def test_complex_functions(op, dtype):
    rng, real = np.random.default_rng(1), dtype.real.numpy
    operands = [spread(real, 2000, rng).view(dtype.numpy) for _ in range(op.arity)]
    if op in C99:
        operands[0] = np.concatenate(
            [np.array(list(itertools.product(SPECIAL, SPECIAL)), real).view(dtype.numpy)[:, 0], operands[0]]
        )
    found = run_op(op(), operands, dtype.real if op is ops.Abs else dtype)
    exact = COMPLEX[op](*(z.astype(np.clongdouble) for z in operands))
    unsigned = ~np.isfinite(operands[0])  # C99 leaves many of their results' signs open
    for z in (found, exact):
        parts = z.view(z.real.dtype).reshape(len(z), -1)
        parts[unsigned] = abs(parts[unsigned])
    assert_within(8, op, operands, found, exact)


@pytest.mark.parametrize(("op", "reference"), [(ops.Power, np.power), (ops.Exp2, np.exp2), (ops.Atan2, None)])
def test_complex_functions_of_moderate_arguments(op, reference):
    operands = list(np.random.default_rng(2).standard_normal((op.arity, 2000)).view(np.complex128))
    reference = reference or (lambda y, x: -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)))
    np.testing.assert_allclose(run_op(op(), operands), reference(*operands), rtol=1e-13)


def test_both_complex_types_divide_zeros_and_infinities_alike():
    parts = np.array(list(itertools.product([0.0, -0.0, 1, -2, np.inf, np.nan], repeat=4)))
    found = [
        run_op(ops.Divide(), list(parts.astype(real).view(complex_).T.copy())).view(real).astype(np.float32)
        for real, complex_ in [(np.float32, np.complex64), (np.float64, np.complex128)]
    ]
    np.testing.assert_array_equal(*found)
    np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in found))
