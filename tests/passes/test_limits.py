"""The accuracy of powers, the budget of folding, and programs that are long or deep."""

import numpy as np
import pytest
from support.passes import AWKWARD, opcodes, run

from thunkwright import interpreter, passes
from thunkwright.ir import Module, Shape, define, dtypes, ops
from thunkwright.options import Options

SCALAR = Shape(dtypes.F32)


@pytest.mark.parametrize("dtype", [dtypes.F16, dtypes.F32, dtypes.F64], ids=str)
@pytest.mark.parametrize("exponent", [-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4])
def test_constant_powers_over_the_whole_range(dtype, exponent):
    bits = np.random.default_rng(0).integers(0, 256, 40000 * dtype.size, dtype=np.uint8)
    info = np.finfo(dtype.numpy)
    edges = [*AWKWARD, info.max, -info.max, info.smallest_subnormal, -info.smallest_subnormal]
    x = np.concatenate([bits.view(dtype.numpy), np.array(edges, dtype.numpy)])
    shape = Shape(dtype, x.shape)
    module = Module("m", define("main", [shape], lambda b, x: b.add(ops.Power(), x, b.full(shape, exponent))))
    run(module, passes.simplify)
    used = opcodes(module)
    assert "power" not in used and used.count("divide") <= 1 and used.count("sqrt") <= 1
    actual = interpreter.evaluate(module.entry, [x])
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(np.longdouble) * 1, np.full(x.shape, exponent, np.longdouble))
        expected = exact.astype(dtype.numpy)
        ordinary = np.isfinite(expected) & np.isfinite(x) & (x != 0)
        assert (abs(actual - exact) / np.spacing(abs(expected)))[ordinary].max() <= 4.5
    np.testing.assert_array_equal(actual[~ordinary], expected[~ordinary])
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_folding_stops_when_its_budget_is_spent():
    def chain(b):
        x = b.constant(np.arange(1 << 18, dtype=np.int32))
        for _ in range(100):
            x = b.add(ops.Reverse((0,)), x)
        return x

    module = Module("m", define("main", [], chain))
    run(module, passes.Fixpoint(passes.fold_constants))
    assert 0 < opcodes(module).count("reverse") < 100


def test_fast_math_alone_multiplies_by_a_reciprocal():
    for options, opcode in ((Options(), "divide"), (Options(fast_math=True), "multiply")):
        module = Module("m", define("main", [SCALAR], lambda b, x: b.add(ops.Divide(), x, b.full(SCALAR, 3))))
        run(module, *passes.standard.optimisations(options))
        assert module.entry.root.op.opcode == opcode


def test_deeply_nested_calls_are_inlined_without_recursion():
    callee = define("leaf", [SCALAR], lambda b, x: x)
    for _ in range(3000):
        callee = define("f", [SCALAR], lambda b, x, f=callee: b.add(ops.Sin(), b.add(ops.Call(f), x)))
    module = Module("m", callee)
    passes.inline_calls(module)
    assert opcodes(module) == ["parameter"] + ["sine"] * 3000


def test_one_sweep_settles_a_long_chain():
    def chain(b, x):
        which = b.constant(True)
        for _ in range(1000):
            which = b.add(ops.Select(), which, b.add(ops.Not(), b.constant(False)), b.add(ops.IsFinite(), x))
        return which

    module = Module("m", define("main", [SCALAR], chain))
    passes.simplify(module)
    assert opcodes(module) == ["parameter", "constant"]
