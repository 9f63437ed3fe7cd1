import numpy as np
import pytest
from support.expansion import check_expansion, expanded, module_of

from thunkwright.ir import Shape, ops
from thunkwright.ir.arrays import function, repeat, where
from thunkwright.ir.dtypes import S32
from thunkwright.ir.ops import WindowDim

X = np.random.default_rng(0).integers(-5, 5, (4, 5), np.int32)
ZERO = np.array(0, np.int32)


def plain(x):
    return x


def through_reshapes(x):
    return (x.reshape([1]) + x.scalar([0])).broadcast([1, 1], [1]).reshape(())


def through_a_loop(x):
    return repeat(2, [x], [], lambda i, y: [-y])[0]


def region(detour, count, body):
    return function("region", [Shape(S32)] * count, lambda x, *rest: body(detour(x), *rest))


def check(detour, body, *arguments):
    module = module_of(body, *arguments)
    check_expansion(module, *arguments, removes=ops.Map)
    for instr in expanded(module).instructions():
        if not isinstance(instr.op, ops.While):
            for inner in (x for callee in instr.op.called for x in callee.instructions):
                assert not inner.shape.dims
                assert not inner.op.called


pytestmark = pytest.mark.parametrize("detour", [plain, through_reshapes, through_a_loop])


def test_map(detour):
    check(detour, lambda x, y: [x.build(ops.Map(region(detour, 2, lambda a, b: [a * 3 < b])), y)], X, X[::-1].copy())


@pytest.mark.parametrize("dimensions", [(), (0,), (1, 0)])
def test_variadic_reduce(detour, dimensions):
    op = ops.Reduce(dimensions, region(detour, 4, lambda a, b, c, d: [a + c, b.maximum(d)]))
    check(detour, lambda x, zero: [x.build(op, -x, zero, zero)], X, ZERO)


def test_reduce_window(detour):
    window = (WindowDim(2, 2, 1, 0, 2, 1), WindowDim(2, 1, -1, 2, 1, 2))
    op = ops.ReduceWindow(region(detour, 2, lambda a, b: [a + b]), window)
    check(detour, lambda x, zero: [x.build(op, zero)], X, ZERO)


@pytest.mark.parametrize("dilations", [(1, 1), (2, 1), (1, 2)])
def test_select_and_scatter(detour, dilations):
    window = (WindowDim(2, 1, 1, 1, *dilations), WindowDim(3, 2, 0, 1))
    dims = [w.positions(n) for w, n in zip(window, X.shape, strict=True)]
    source = np.arange(np.prod(dims), dtype=np.int32).reshape(dims)
    op = ops.SelectAndScatter(region(detour, 2, lambda a, b: [a >= b]), region(plain, 2, lambda a, b: [a + b]), window)
    check(detour, lambda x, *rest: [x.build(op, *rest)], X, source, ZERO + 1)


def test_scatter_skips_windows_that_do_not_fit(detour):
    op = ops.Scatter((1,), (0,), (0, 1), 1, region(detour, 2, lambda a, b: [where(b > 0, a + b, a)]))
    indices = np.array([[0, 0], [3, 2], [3, 3], [-1, 0], [0, 1]], np.int32)
    check(detour, lambda x, *rest: [x.build(op, *rest)], X, indices, np.arange(15, dtype=np.int32).reshape(5, 3))


@pytest.mark.parametrize("axis", [0, 1])
def test_sort_stays_stable(detour, axis):
    op = ops.Sort((axis,), region(detour, 4, lambda a, b, *_: [a / 3 > b / 3]), is_stable=True)
    check(detour, lambda x: [x.build(op, x.iota(axis))], X)
