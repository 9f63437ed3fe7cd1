import itertools

import numpy as np
import pytest
from support.expansion import assert_same, check_expansion, module_of, run_expanded

import thunkwright as tw
from thunkwright.ir import Shape, dtypes, ops


def normal(dims, dtype=np.float32, seed=0):
    generator = np.random.default_rng(seed)
    imaginary = 1j * generator.normal(size=dims) if np.dtype(dtype).kind == "c" else 0
    return (generator.normal(size=dims) + imaginary).astype(dtype)


def check_op(op, *arguments, shape=None, tolerance=0.0):
    module = module_of(lambda x, *rest: [x.build(op, *rest, shape=shape)], *arguments)
    check_expansion(module, *arguments, tolerance=tolerance, removes=type(op))


def only_triangle(a, lower, diagonal=True):
    kept = np.tri(a.shape[-1], k=0 if diagonal else -1, dtype=bool)
    return np.where(kept if lower else kept.T, a, np.nan).astype(a.dtype)


@pytest.mark.parametrize("n", [0, 1, 3, 7, 37])
@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
def test_triangular_solve_reads_only_its_triangle(n, transpose):
    for left, lower, unit in itertools.product([False, True], repeat=3):
        a = only_triangle(normal((2, n, n), np.complex128) / (n + 1) + 2 * np.eye(n), lower, not unit)
        rhs = normal((2, n, 3) if left else (2, 3, n), np.complex128)
        check_op(ops.TriangularSolve(left, lower, unit, transpose), a, rhs, tolerance=1e-12)


@pytest.mark.parametrize("n", [0, 1, 3, 7, 70])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("lower", [False, True])
def test_cholesky_gives_nan_only_for_the_matrix_that_fails(n, dtype, lower):
    root = normal((4, n, n), dtype)
    a = (root @ root.mT.conj() / (n + 1) + np.eye(n)).astype(dtype)
    if n:
        a[1, n // 2, n // 2], a[2] = -1, 0
    check_op(ops.Cholesky(lower), only_triangle(a, lower), tolerance=1e-5)


def test_batch_norm():
    x, dy = normal((3, 4, 5)), normal((3, 4, 5), seed=1)
    scale, offset, mean, variance = abs(normal((4, 4), seed=2))
    check_op(ops.BatchNormInference(0.01, 1), x, scale, offset, mean, variance, tolerance=1e-5)
    check_op(ops.BatchNormTraining(0.01, 1), x, scale, offset, tolerance=1e-5)
    check_op(ops.BatchNormGrad(0.01, 1), x, scale, mean, variance, dy, tolerance=1e-5)


@pytest.mark.parametrize("source", ["f16", "bf16", "f32", "f64"])
@pytest.mark.parametrize("result", ["s8", "s32", "s64"])
def test_stochastic_convert(source, result):
    dtype = dtypes.BY_NAME[source]
    x = np.concatenate([normal(200) * 80, [0, np.inf, -np.inf, 127.5, -128.5]]).astype(dtype.numpy)
    random = np.random.default_rng(0).integers(0, 2**dtype.bits, x.shape, f"u{dtype.size}")
    check_op(ops.StochasticConvert(), x, random, shape=Shape(dtypes.BY_NAME[result]))


@pytest.mark.parametrize("pair", ["u8 s32", "f16 u64", "s4 u8", "u2 s4", "f4e2m1fn u16", "s2 u32", "s32 s64"])
def test_bitcast_convert_between_widths(pair):
    narrow, wide = (dtypes.BY_NAME[name] for name in pair.split())
    x = np.random.default_rng(0).integers(-2, 2, (3, wide.bits // narrow.bits)).astype(narrow.numpy)
    there = module_of(lambda x: [x.view(wide)], x)
    check_expansion(there, x)
    y = run_expanded(there, x)
    assert_same(run_expanded(module_of(lambda y: [y.view(narrow)], y), y), x)


@pytest.mark.parametrize("algorithm", ["rng_three_fry", "rng_philox", "rng_default"])
@pytest.mark.parametrize("dtype", ["u8", "u16", "u32", "s32", "u64"])
def test_bit_generators(algorithm, dtype):
    for dims, words in [((), 2), ((0,), 3), ((5,), 2), ((3, 4), 3), ((3, 5, 5), 2)]:
        state = np.array([0x123456789ABCDEF, 2**64 - 2, 7][: 2 if algorithm == "rng_three_fry" else words], np.uint64)
        shape = Shape.tuple_of([Shape(dtypes.U64, state.shape), Shape(dtypes.BY_NAME[dtype], dims)])
        check_op(ops.RngBitGenerator(algorithm), state, shape=shape)


@pytest.mark.parametrize(
    ("dtype", "first", "second", "distribution", "mean", "deviation"),
    [
        ("f32", 2, 5, "uniform", 3.5, 0.75**0.5),
        ("bf16", 0, 1, "uniform", 0.5, 12**-0.5),
        ("s32", -3, 2, "uniform", -1, 2**0.5),
        ("u8", 250, 255, "uniform", 252, 2**0.5),
        ("f64", 2, 3, "normal", 2, 3),
    ],
)
def test_rng_has_its_distribution_and_moves_on(dtype, first, second, distribution, mean, deviation):
    draw = tw.compile(
        f"""ENTRY main {{
          a = {dtype}[] constant({first})
          b = {dtype}[] constant({second})
          ROOT r = {dtype}[101,99] rng(a, b), distribution=rng_{distribution}
        }}""",
        backend="interpreter",
    )
    x = draw().astype(np.float64)
    assert (x.mean(), x.std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)
    assert distribution == "normal" or first <= x.min() <= x.max() < second
    assert (draw().astype(np.float64) != x).mean() > 0.7
