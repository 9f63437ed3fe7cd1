"""What the expansions leave is within the core that the native backend takes."""

import numpy as np
import pytest
from support.expansion import assert_same, module_of, run_unexpanded

import thunkwright as tw
from thunkwright.ir import Shape, ops
from thunkwright.ir.arrays import function, repeat
from thunkwright.ir.dtypes import F32, U8, U64


def solve(x):
    a = x @ x.transpose((1, 0))
    return [a.build(ops.Cholesky(lower=True)).build(ops.TriangularSolve(left_side=True, lower=True), x)]


def random_bytes(x):
    state = x.scalar([3, 4], U64)
    return [state.build(ops.RngBitGenerator("rng_philox"), shape=Shape.tuple_of([state.shape, Shape(U8, (3, 5))]))]


def looping_reducer(x):
    combine = function("combine", [Shape(F32)] * 2, lambda a, b: repeat(2, [a], [b], lambda i, a, b: [a.maximum(b)]))
    return [x.build(ops.Reduce((1,), combine), x.scalar(-np.inf))]


@pytest.mark.parametrize("body", [solve, random_bytes, looping_reducer])
def test_an_expanded_op_gives_what_the_interpreter_gives(body):
    x = np.random.default_rng(0).normal(size=(40, 90)).astype(np.float32)
    module = module_of(body, x)
    assert_same(tw.compile(module)(x), run_unexpanded(module, x), 1e-4)


def test_dynamic_arguments_and_results():
    executable = tw.compile("""ENTRY main {
      x = f32[<=4] parameter(0)
      ROOT y = f32[<=8] concatenate(x, x), dimensions={0}
    }""")
    assert executable(np.float32([1, 2, 3])).tolist() == [1, 2, 3, 1, 2, 3]
