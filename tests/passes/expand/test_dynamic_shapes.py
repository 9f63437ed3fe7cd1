"""Each program runs on padded arrays with junk in the padding, and on arrays of the true sizes."""

import numpy as np
import pytest
from support.expansion import assert_same, module_of, run_unexpanded

import thunkwright as tw
from thunkwright.ir import Shape, ops, reducer
from thunkwright.ir.arrays import Array, concatenate, function, repeat
from thunkwright.ir.dtypes import F32, S32
from thunkwright.ir.ops import ConvLabels, WindowDim

BOUNDS = (5, 6)
SUM = reducer(ops.Add(), F32)
LESS = function("less", [Shape(F32)] * 2, lambda x, y: [x < y])


def constant(x, values, dtype=S32):
    return Array(x.b, x.b.constant(values, dtype))


def convolution(x):
    op = ops.Convolution(ConvLabels((0, 2, 1), (0, 1, 2), (0, 2, 1)), (WindowDim(2, 2, 1, 1),))
    return x.broadcast((*x.dims, 1), (0, 1)).build(op, constant(x, [[[2, 3]]], F32))


def branch(x):
    branches = (lambda y: [concatenate([y, y], 0).sum([1])[:2]], lambda y: [y.sum([1])[:2]])
    op = ops.Conditional(tuple(function("branch", [x.shape], body) for body in branches))
    return constant(x, 0).build(op, x, x)


def scatter(x):
    indices = (x.sum([1]).apply(ops.Abs()) % 2).to(S32)
    return constant(x, [0, 0], F32).build(ops.Scatter((), (0,), (0,), 1, SUM), indices, x.sum([1]))


def dynamic_reshape(x):
    if not x.instr.shape.dynamic:
        return x.reshape(x.dims[::-1])
    sizes = [x.build(ops.GetDimensionSize((d,))) for d in (1, 0)]
    return x.build(ops.DynamicReshape(), *sizes, shape=Shape(F32, x.dims[::-1], dynamic=(0, 1)))


PROGRAMS = {
    "elementwise": lambda x: x * 2 + x.transpose((1, 0)).transpose((1, 0)),
    "reduce": lambda x: x.sum([0]),
    "reduce-window": lambda x: x.build(ops.ReduceWindow(SUM, (WindowDim(2, 2, 0, 1), WindowDim(2))), x.scalar(0)),
    "dot": lambda x: x @ x.transpose((1, 0)),
    "convolution": convolution,
    "concatenate": lambda x: concatenate([x, -x, x], 1),
    "pad": lambda x: x.build(ops.Pad(((1, 2, 1), (-1, 1, 0))), x.scalar(7)),
    "reverse": lambda x: x.build(ops.Reverse((0, 1))),
    "flatten": lambda x: x.flatten(),
    "reshape": lambda x: x.reshape((1, x.dims[0], 1, x.dims[1], 1)),
    "dynamic-reshape": dynamic_reshape,
    "sort": lambda x: x.build(ops.Sort((1,), LESS)),
    "dynamic-slice": lambda x: x.at(constant(x, 9)),
    "dynamic-update-slice": lambda x: concatenate([x, x], 0).updated(-x, {0: constant(x, 9)}),
    "gather": lambda x: x.build(ops.Gather((1,), (0,), (0,), 1, (1, x.dims[1])), constant(x, [9, 0, 1])),
    "scatter": scatter,
    "while": lambda x: repeat(2, [x], [], lambda i, y: [y + y.sum([0, 1])])[0],
    "conditional": branch,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_padding_never_shows(name):
    def on_padded(x, rows, columns):
        result = PROGRAMS[name](x.build(ops.SetDimensionSize((0,)), rows).build(ops.SetDimensionSize((1,)), columns))
        x.b.computation.update(result.instr, shape=result.shape._replace(dynamic=tuple(range(result.rank))))
        return [result]

    junk = np.full(BOUNDS, np.nan, np.float32)
    executable = tw.compile(module_of(on_padded, junk, np.int32(0), np.int32(0)), backend="interpreter")
    for rows, columns in [(2, 3), (5, 4), (3, 6), BOUNDS]:
        x, padded = np.random.default_rng(rows).integers(-9, 9, (rows, columns)).astype(np.float32), junk.copy()
        padded[:rows, :columns] = x
        assert_same(executable(padded, rows, columns), run_unexpanded(module_of(lambda x: [PROGRAMS[name](x)], x), x))


DOUBLED = """ENTRY main {
  x = f32[<=4,2] parameter(0)
  y = f32[<=8,2] concatenate(x, x), dimensions={0}
  n = s32[] get-dimension-size(y), dimensions={0}
  ROOT r = (f32[<=8,2], s32[]) tuple(y, n)
}"""


@pytest.mark.parametrize("rows", [0, 3, 4])
@pytest.mark.parametrize("read", [str, tw.parse])
def test_arguments_and_results_have_their_true_sizes(rows, read):
    x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
    assert_same(tw.compile(read(DOUBLED), backend="interpreter")(x), (np.concatenate([x, x]), np.int32(2 * rows)))


def test_an_argument_past_its_bound_is_refused():
    with pytest.raises(tw.Error, match=r"parameter 0 \(x\) needs f32\[<=4,2\]"):
        tw.compile(DOUBLED, backend="interpreter")(np.zeros((5, 2), np.float32))


def test_slice_to_dynamic_and_pad_to_static():
    program = """ENTRY main {
      x = f32[3] parameter(0)
      n = s32[] parameter(1)
      d = f32[<=3] custom-call(x, n), custom_call_target="SliceToDynamic"
      p = (f32[3], s32[]) custom-call(d), custom_call_target="PadToStatic"
      ROOT r = (f32[<=3], (f32[3], s32[])) tuple(d, p)
    }"""
    cut, (padded, size) = tw.compile(program, backend="interpreter")(np.float32([1, 2, 3]), 2)
    assert (cut.tolist(), padded.tolist(), size) == ([1, 2], [1, 2, 0], 2)


def test_an_op_that_cannot_mask_its_padding_is_refused():
    program = """ENTRY main {
      x = c64[<=4] parameter(0)
      ROOT y = c64[<=4] fft(x), fft_type=FFT, fft_length={4}
    }"""
    with pytest.raises(tw.Error, match="fft with a dynamic dimension outside its batch"):
        tw.compile(program, backend="interpreter")


def test_a_result_stays_dynamic_when_its_instruction_is_replaced():
    program = """ENTRY main {
      x = f32[<=4] parameter(0)
      y = f32[4] negate(x)
      ROOT z = f32[<=4] copy(y)
    }"""
    assert tw.compile(program, backend="interpreter")(np.float32([1, 2])).tolist() == [-1, -2]


@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
def test_the_step_of_a_scan_may_use_sizes_within_itself(backend):
    program = """
    add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
    step {
      n = s32[] parameter(0)
      total = s32[] parameter(1)
      all = s32[4] constant({1, 10, 100, 1000})
      first = s32[<=4] set-dimension-size(all, n), dimensions={0}
      zero = s32[] constant(0)
      part = s32[] reduce(first, zero), dimensions={0}, to_apply=add
      sum = s32[] add(total, part)
      ROOT both = (s32[], s32[]) tuple(sum, sum)
    }
    ENTRY main {
      sizes = s32[3] parameter(0)
      zero = s32[] constant(0)
      ROOT sums = (s32[3], s32[]) scan(sizes, zero), dimensions={0}, num_carries=1, to_apply=step
    }"""
    assert tw.compile(program, backend=backend)(np.int32([1, 3, 2]))[0].tolist() == [1, 112, 123]
