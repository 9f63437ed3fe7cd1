"""Rewrites reductions that have a better form for vector loops."""

import math

import numpy as np

from thunkwright import interpreter
from thunkwright.fusion.loops import idioms
from thunkwright.ir import Builder, Computation, Instr, Shape, define, dtypes, ops
from thunkwright.ir.arrays import results_on_arrays
from thunkwright.ir.dtypes import PRED, S32, S64
from thunkwright.passes import Rules

rewrite_reductions = Rules("rewrite_reductions")


@rewrite_reductions.rule(ops.SelectAndScatter)
def select_then_scatter(b: Builder, instr: Instr) -> Instr:
    """Find the position that each window selects, then hand its source element there."""
    op, (x, source, initial) = instr.op, instr.operands
    assert isinstance(op, ops.SelectAndScatter)
    dims, counter = x.shape.dims, S32 if x.shape.size < 1 << 31 else S64
    if not (x.shape.size and source.shape.size and all(w.size for w in op.window)):
        return b.broadcast(initial, dims)

    def choose(b: Builder, kept: Instr, kept_at: Instr, new: Instr, new_at: Instr) -> Instr:
        any_kept = b.add(ops.Compare("GE"), kept_at, b.constant(0, counter))
        keep = b.add(ops.And(), any_kept, *results_on_arrays(b, op.select, [kept, new]))
        return b.pack([b.add(ops.Select(), keep, kept, new), b.add(ops.Select(), keep, kept_at, new_at)])

    positions = b.reshape(b.iota(Shape(counter, (x.shape.size,)), 0), dims)
    search = ops.ReduceWindow(define("choose", [Shape(x.shape.dtype), Shape(counter)] * 2, choose), op.window)
    chosen = b.element(b.add(search, x, positions, b.constant(0, x.shape.dtype), b.constant(-1, counter)), 1)
    if any(w.size > w.stride for w in op.window):
        scatter = ops.Scatter((), (0,), (0,), source.shape.rank, op.scatter)
        return b.reshape(b.add(scatter, b.broadcast(initial, [x.shape.size]), chosen, source), dims)

    def spread(per_window: Instr, fill: Instr) -> Instr:
        """Windows do not overlap, so each element can look up its own."""
        pairs = [size for count, w in zip(source.shape.dims, op.window, strict=True) for size in (count, w.stride)]
        repeated = b.broadcast(per_window, pairs, range(0, len(pairs), 2))
        covered = b.reshape(repeated, [math.prod(pairs[d : d + 2]) for d in range(0, len(pairs), 2)])
        padding = [(-w.low, n + w.low - has, 0) for w, n, has in zip(op.window, dims, covered.shape.dims, strict=True)]
        return b.add(ops.Pad(tuple(padding)), covered, fill) if any(map(any, padding)) else covered

    start = b.broadcast(initial, dims)
    is_chosen = b.add(ops.Compare("EQ"), spread(chosen, b.constant(-1, counter)), positions)
    return b.add(ops.Select(), is_chosen, *results_on_arrays(b, op.scatter, [start, spread(source, initial)]), start)


def _extreme_sought(reducer: Computation) -> ops.Op | None:
    """Maximum or Minimum, if a (value, index) reducer keeps the first NaN, or else the first of the most extreme.

    A reducer that only compares and selects is fully described by how it treats each ordering of its arguments.
    """
    for instr in reducer.instructions:
        plain_test = isinstance(instr.op, ops.Compare) and not instr.op.total_order
        on_truth = isinstance(instr.op, ops.And | ops.Or | ops.Not) and instr.shape.dtype is PRED
        if not (plain_test or on_truth or isinstance(instr.op, ops.Parameter | ops.Select | ops.Tuple)):
            return None
    dtype, counter = (parameter.shape.dtype for parameter in reducer.parameters[:2])
    if dtype is counter and any(_mixes(reducer, instr) for instr in reducer.instructions):
        return None
    values = np.array([1, 2, np.nan] if dtype.is_float else [1, 2]).astype(dtype.numpy)
    places = np.arange(2, dtype=counter.numpy)
    a, i, b, j = np.meshgrid(values, places, values, places)
    shapes = [Shape(dtypes.from_numpy(x.dtype), x.shape) for x in (a, i, b, j)]
    probe = define("probe", shapes, lambda builder, *xs: builder.pack(results_on_arrays(builder, reducer, xs)))
    value, index = interpreter.evaluate(probe, [a, i, b, j])
    for op, beats in ((ops.Maximum(), a > b), (ops.Minimum(), a < b)):
        wins = beats | (a != a)
        right_value = np.array_equal(value, np.where(wins, a, b), equal_nan=dtype.is_float)
        if right_value and np.array_equal(index, np.where(wins | ((a == b) & (i < j)), i, j)):
            return op
    return None


def _mixes(reducer: Computation, instr: Instr) -> bool:
    """Whether an instruction puts a value beside an index, or anything but parameters."""
    data = instr.operands[-2:] if isinstance(instr.op, ops.Compare | ops.Select) else ()
    roles = {reducer.parameters.index(x) % 2 if isinstance(x.op, ops.Parameter) else -1 for x in data}
    return len(roles) > 1 or -1 in roles


def _counts_along(x: Instr, dimension: int) -> bool:
    if isinstance(x.op, ops.Broadcast) and dimension in x.op.dimensions:
        return _counts_along(x.operands[0], x.op.dimensions.index(dimension))
    return x.op == ops.Iota(dimension)


@rewrite_reductions.rule(ops.Reduce)
def find_then_locate(b: Builder, instr: Instr) -> Instr | None:
    """An argmax is two reductions that may run in any order: the maximum, then the first place that holds it."""
    match instr:
        case Instr(ops.Reduce((axis,), chooser), [x, places, Instr(ops.Constant(start)), Instr(ops.Constant(first))]):
            dims, dtype, counter = x.shape.dims, x.shape.dtype, places.shape.dtype
        case _:
            return None
    kept = [d for d in range(len(dims)) if d != axis]
    side_by_side = math.prod(dims[axis + 1 :]) >= 16 or (dims[axis] < 256 and x.shape.size >= 32 * dims[axis])
    value_unused = all(user.op == ops.GetTupleElement(1) for user in instr.users) and instr is not b.computation.root
    plain = dtype.numpy.kind in "fiu" or dtype is dtypes.BF16
    if side_by_side or dims[axis] < 64 or not (plain and value_unused and counter in (S32, S64)) or first.array != 0:
        return None
    extreme = _extreme_sought(chooser) if _counts_along(places, axis) and dims[axis] < 1 << 31 else None
    if extreme is None or start.array != idioms.identity(extreme, dtype):
        return None
    best = b.reduce(x, extreme, start.array, [axis])
    is_nan = b.add(ops.Compare("NE"), x, x)
    is_best = b.add(ops.Or(), is_nan, b.add(ops.Compare("EQ"), x, b.broadcast(best, dims, kept)))
    candidates = b.add(ops.Select(), is_best, places, b.full(places.shape, dims[axis]))
    where = b.reduce(candidates, ops.Minimum(), dims[axis], [axis])
    return b.pack([best, where])
