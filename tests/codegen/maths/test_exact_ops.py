"""Ops with one right answer give the interpreter's bits."""

import itertools
import random

import numpy as np
import pytest
from support.elementwise import CPUS, define, run_op

from thunkwright import interpreter
from thunkwright.codegen import elements
from thunkwright.codegen.function import Function, module_text
from thunkwright.codegen.native import jit
from thunkwright.errors import ShapeError
from thunkwright.ir import Shape, builder, dtypes, ops
from thunkwright.ir.dtypes import BF16, C64, F32, F64, PRED, S32, S64, U32
from thunkwright.target import find_target, runs_here

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = [dtype for dtype in dtypes.BY_NAME.values() if dtype.kind not in ("token", "tuple", "opaque")]
EXACT = [
    ops.Add(), ops.Subtract(), ops.Multiply(), ops.Divide(), ops.Remainder(), ops.Fma(), ops.Negate(), ops.Abs(),
    ops.Sign(), ops.Maximum(), ops.Minimum(), ops.Clamp(), ops.Floor(), ops.Ceil(), ops.RoundAway(), ops.RoundEven(),
    ops.IsFinite(), ops.Sqrt(), ops.And(), ops.Or(), ops.Xor(), ops.Not(), ops.Clz(), ops.PopCount(), ops.MulHi(),
    ops.ShiftLeft(), ops.ShiftRightLogical(), ops.ShiftRightArithmetic(), ops.Power(), ops.Real(), ops.Imag(),
    ops.Complex(), ops.Compare("EQ"), ops.Compare("NE"), ops.Compare("LT"), ops.Compare("GE"),
    ops.Compare("LE", total_order=True), ops.ReducePrecision(3, 2), ops.ReducePrecision(8, 0),
]  # fmt: skip


def edge_cases(dtype):
    if dtype.is_float:
        sizes = [0, 0.3, 0.5, 1, 1.5, 2.5, 3, 127.5, 256, 65520, 2**31, 2**32, 2**63, 2**64, 1e-40, 1e-310, np.inf]
        return np.array([*sizes, *(-np.array(sizes)), np.nan]).astype(dtype.numpy)
    top = 1 << (dtype.bits - 1)
    numbers = [0, 1, 2, 3, 7, -1, -2, top, top - 1, dtype.bits, dtype.bits - 1]
    return np.array([n % 2**dtype.bits for n in numbers], f"u{dtype.size}").view(dtype.numpy)


def samples(dtype, count, rng):
    if dtype is PRED:
        return rng.random(count) < 0.5
    if dtype.is_complex:
        return samples(dtype.real, 2 * count, rng).view(dtype.numpy)
    bits = rng.integers(0, 2**dtype.bits, count, f"u{dtype.size}")
    if dtype.bits >= 32:  # runs of zeros make ties and near ties
        bits &= ~(2 ** rng.integers(0, dtype.bits, count, bits.dtype) - 1) | rng.integers(0, 2, count, bits.dtype)
    moderate = (rng.standard_normal(count) * 10.0 ** rng.integers(-3, 4, count)).astype(dtype.numpy)
    return rng.permutation(np.concatenate([bits.view(dtype.numpy), moderate, np.resize(edge_cases(dtype), count)]))[
        :count
    ]


def check(op, operands, result, **options):
    count = max(x.size for x in operands)
    shapes = [Shape(dtypes.from_numpy(x.dtype), (count,)) for x in operands]
    reference = builder.define("reference", shapes, lambda b, *xs: b.add(op, *xs, shape=Shape(result, (count,))))
    expected = interpreter.evaluate(reference, [np.resize(x, count) for x in operands])
    found = run_op(op, operands, result, **options)
    found_parts, expected_parts = found.view(result.real.numpy), expected.view(result.real.numpy)
    raw = f"u{result.real.size}"
    same = found_parts.view(raw) == expected_parts.view(raw)
    same |= np.isnan(found_parts.astype(float)) & np.isnan(expected_parts.astype(float))
    if result is dtypes.F4E2M1FN:  # it has no NaN, and gives a zero of either sign in its place
        same |= (found == 0) & (expected == 0)
    wrong = np.flatnonzero(~same.reshape(count, -1).all(axis=1))[:3]
    inputs = [np.resize(x, count)[wrong] for x in operands]
    assert not wrong.size, f"{op.opcode} {op} {options} of {inputs} gave {found[wrong]!r}, not {expected[wrong]}"


def result_type(op, dtype):
    """None where the op is not defined, or not exact."""
    if (op.opcode == "power" and not dtype.is_integer) or (
        dtype.is_complex and op.opcode in ("divide", "abs", "sign", "sqrt")
    ):
        return None
    try:
        return op.infer([Shape(dtype)] * op.arity, None).dtype
    except ShapeError:
        return None


def variants(seed):
    draw, cpus = random.Random(seed), [cpu for cpu in CPUS if runs_here(find_target(cpu))]
    while True:
        yield {"lanes": draw.choice([1, 3, 4, 8, 16]), "cpu": draw.choice(cpus)}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_ops(dtype):
    rng = np.random.default_rng(0)
    for op, options in zip(EXACT, variants(dtype.name), strict=False):
        if result := result_type(op, dtype):
            operands = [samples(dtype, 3000, rng) for _ in range(op.arity)]
            check(op, operands, result, **options)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_conversions(source):
    x = samples(source, 20000, np.random.default_rng(1))
    for result, options in zip(TYPES, variants(source.name), strict=False):
        if source.bits >= 32 or result in (F32, S32, BF16, PRED):
            check(ops.Convert(), [x], result, **options)
        if result.bits == source.bits and (result.kind == "unsigned" or result in (C64, F64)):
            check(ops.BitcastConvert(), [x], result, **options)


@pytest.mark.parametrize("cpu", CPUS)
def test_ops_whose_code_depends_on_the_target(cpu):
    rng = np.random.default_rng(2)
    for op, dtype in itertools.product([ops.Maximum(), ops.Minimum(), ops.Remainder(), ops.Fma()], [F32, F64]):
        check(op, [samples(dtype, 20000, rng) for _ in range(op.arity)], dtype, lanes=24, cpu=cpu)
    check(ops.Convert(), [np.arange(2**16, dtype=np.uint16).view(np.float16)], F32, lanes=64, cpu=cpu)
    check(ops.Convert(), [samples(F64, 20000, rng)], dtypes.F16, lanes=7, cpu=cpu)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [dtypes.S16, dtypes.U16, S32, U32, S64, dtypes.U64], ids=str)
def test_quotients_next_to_whole_numbers(dtype, cpu):
    """Vectors divide through floats, whose rounding would show here first."""
    rng = np.random.default_rng(4)
    a, b = (samples(dtype, 20000, rng) >> rng.integers(0, dtype.bits, 20000, dtype.numpy) for _ in range(2))
    with np.errstate(all="ignore"):
        near = a // b * b + rng.integers(-1, 2, 20000).astype(dtype.numpy)
    for op in ops.Divide(), ops.Remainder(), ops.MulHi():
        check(op, [np.concatenate([a, near]), np.tile(b, 2)], dtype, cpu=cpu)


@pytest.mark.parametrize(
    ("op", "dtype", "constants"),
    [
        *((op, dtype, [0.0, -0.0, 6, np.nan]) for op in (ops.Maximum(), ops.Minimum()) for dtype in (F32, BF16)),
        *((op, dtype, [0, -1, 7]) for op in (ops.Divide(), ops.Remainder()) for dtype in (S32, U32, dtypes.S4)),
        *((op, S64, [0, -1, 1, 8, -8, 86400, -(2**63), 2**63 - 1]) for op in (ops.Divide(), ops.Remainder())),
        *((op, S32, [0, 31, 32, -1]) for op in (ops.ShiftLeft(), ops.ShiftRightLogical(), ops.ShiftRightArithmetic())),
    ],
)
def test_constant_operands(op, dtype, constants):
    x = samples(dtype, 500, np.random.default_rng(3))
    for constant in np.array(constants).astype(dtype.numpy):
        check(op, [x, np.asarray(constant)], dtype)
        check(op, [np.asarray(constant), x], dtype)


def test_a_constant_shift_has_no_guard():
    text = define(ops.ShiftLeft(), [np.zeros(8, np.uint32), np.uint32(13)], U32, 8, "host").text()
    assert "shl" in text
    assert "select" not in text


def test_a_reducer_is_evaluated_on_all_lanes():
    def body(b, x, i):
        inner = b.pack([b.pack([x, b.constant(7, S64)]), b.add(ops.Add(), i, i)])
        return b.pack([b.add(ops.GetTupleElement(1), inner), b.add(ops.GetTupleElement(0), inner)])

    fn = Function("test", [F32, S32], find_target())
    args = [fn.parameters[0].splat(4), fn.parameters[1]]
    results = elements.evaluate(builder.define("reducer", [Shape(F32), Shape(S32)], body), args)
    assert [(value.dtype, value.lanes) for value in results] == [(S32, 4), (F32, 4), (S64, 4)]
    assert results[2].uniform == 7


@pytest.mark.parametrize("op", [ops.Exp(), ops.Log1p(), ops.Tanh(), ops.Maximum(), ops.Fma(), ops.RoundAway()])
@pytest.mark.parametrize("cpu", ["neoverse-n1", "x86-64-v3", "x86-64-v4"])
def test_common_ops_compile_without_calls(op, cpu):
    for dtype in (dtypes.F16, F64):
        fn = define(op, [np.zeros(8, dtype.numpy)] * op.arity, dtype, 8, cpu)
        words = jit.compile_object(module_text([fn]), fn.target, assembly=True).decode().split()
        assert not {"bl", "callq"} & set(words)
