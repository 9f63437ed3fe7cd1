"""A constant gives the same bits as an equal argument."""

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.ir import Builder, Computation, Module, Shape, dtypes, ops, reducer

FUNCTIONS = [cls for cls in ops.OPS.values() if issubclass(cls, ops.Elementary)]
FUNCTIONS += [ops.Power, ops.Atan2, ops.Multiply, ops.Divide, ops.Remainder, ops.Fma, ops.Abs, ops.Sign]


def numbers(dtype, *dims, seed=0):
    real, imaginary = np.random.default_rng(seed).uniform(0.05, 0.95, (2, *dims))
    return (real + 1j * imaginary if dtype.is_complex else real).astype(dtype.numpy)


def assert_folding_changes_nothing(build, *values):
    b = Builder(Computation("main"))
    given = build(b, *(b.parameter(Shape(dtypes.from_numpy(x.dtype), x.shape), "p") for x in values))
    b.computation.root = b.pack([*given, *build(b, *map(b.constant, values))])
    results = tw.compile(Module("m", b.computation))(*values)
    pairs = zip(given, results, results[len(given) :], strict=False)
    assert [x.op.opcode for x, run, folded in pairs if run.tobytes() != folded.tobytes()] == []
    return results


@pytest.mark.parametrize("dtype", [dtypes.F16, dtypes.F32, dtypes.F64, dtypes.C128], ids=str)
@pytest.mark.parametrize("dims", [(), (70,)])
def test_functions(dtype, dims):
    def build(b, *operands):
        shifted = b.add(ops.Add(), operands[0], b.full(operands[0].shape, 1))
        known = (cls for cls in FUNCTIONS if dtype.kind in cls.kinds)
        return [b.add(cls(), shifted if cls is ops.Acosh else operands[0], *operands[1 : cls.arity]) for cls in known]

    assert_folding_changes_nothing(build, *(numbers(dtype, *dims, seed=seed) for seed in range(3)))


def test_sums_and_products():
    def build(b, x, places):
        zero, add = b.constant(0, dtypes.F32), reducer(ops.Add(), dtypes.F32)
        running = ops.ReduceWindow(add, (ops.WindowDim(1), ops.WindowDim(20, low=19)))
        return [
            b.reduce(x, ops.Add(), 0, [0]),
            b.reduce(x, ops.Multiply(), 1, [1]),
            b.add(ops.Dot((1,), (1,)), x, x),
            b.add(running, x, zero),
            b.add(ops.Scatter((1,), (0,), (0,), 1, add), x, places, x),
            b.add(ops.Reduce((0,), reducer(ops.Atan2(), dtypes.F32)), x, b.constant(1, dtypes.F32)),
        ]

    assert_folding_changes_nothing(build, numbers(dtypes.F32, 20, 20), np.arange(20, dtype=np.int32) % 2)


def test_a_complex_nan_wins():
    x, y = np.meshgrid(*[np.complex64([1 + 2j, 1 - 2j, complex(np.nan, 0), complex(0, np.nan), 3])] * 2)
    results = assert_folding_changes_nothing(
        lambda b, *xs: [b.add(ops.Maximum(), *xs), b.add(ops.Minimum(), *xs)], x, y
    )
    assert (np.isnan(results) == np.isnan(x + y)).all()
