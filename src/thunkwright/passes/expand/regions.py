"""Makes reducers, combiners and comparators scalar elementwise code, which a kernel can inline.

Where that cannot be done, as when one holds a loop, the op that calls it becomes a `while` that calls it element by
element. That is slow, but such programs are rare.
"""

import math
from collections.abc import Sequence

from thunkwright.ir import Builder, Computation, Instr, Shape, ops
from thunkwright.ir.arrays import (
    Array,
    arrays,
    full,
    function,
    one_or_tuple,
    positions,
    repeat,
    results_on_arrays,
    where,
)
from thunkwright.ir.dtypes import S32, S64
from thunkwright.ir.ops import Dims, Window
from thunkwright.passes.rewrite import Rules

expand_regions = Rules("expand_regions")

_SCALAR_OPS = (ops.Elementwise, ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement)
# These give their first operand, if it and the result have one element each.
_MOVES = (ops.Reshape, ops.Broadcast, ops.Transpose, ops.Reverse, ops.Slice, ops.DynamicSlice, ops.Forwarding)


def _is_scalar(region: Computation) -> bool:
    return all(isinstance(instr.op, _SCALAR_OPS) and not instr.shape.dims for instr in region.instructions)


def _scalarised(region: Computation) -> Computation | None:
    """The same function on scalars alone, if its arrays all have one element."""
    twin = Computation(region.name, region.execution_thread)
    copies: dict[Instr, Instr] = {}
    for instr in region.instructions:
        op, operands = instr.op, [copies[x] for x in instr.operands]
        if any(leaf.size != 1 for _, leaf in instr.shape.leaves()) or not isinstance(op, _SCALAR_OPS + _MOVES):
            return None
        if isinstance(op, ops.Constant):
            op = ops.Constant(ops.Literal(op.literal.array.reshape(())))
        shape = instr.shape.map_leaves(lambda leaf: Shape(leaf.dtype))
        copies[instr] = operands[0] if isinstance(op, _MOVES) else twin.add(op, operands, shape, like=instr)
    twin.root = copies[region.root]
    return twin


def _mapped(region: Computation, inputs: Sequence[Array]) -> list[Array]:
    """The results of `region` on each element of `inputs`."""
    b, dims = inputs[0].b, inputs[0].dims
    if not dims:
        return Array(b, b.computation.inline(region, [x.instr for x in inputs])[region.root]).unpack()
    if _is_scalar(region):
        return arrays(b, results_on_arrays(b, region, [x.instr for x in inputs]))
    size = math.prod(dims)
    blank = [full(b, leaf.with_dims([size]), 0) for _, leaf in region.root.shape.leaves()]

    def step(i: Array, *carried: Array) -> list[Array]:
        results = _mapped(region, [x.at(i).reshape(()) for x in carried[len(blank) :]])
        return [x.updated(result.reshape([1]), {0: i}) for x, result in zip(carried, results, strict=False)]

    return [x.reshape(dims) for x in repeat(size, blank, [x.flatten() for x in inputs], step)]


@expand_regions.rule(ops.Map, ops.Reduce, ops.ReduceWindow, ops.Scatter, ops.Sort, ops.SelectAndScatter)
def _scalarise(b: Builder, instr: Instr) -> Instr | None:
    if all(map(_is_scalar, instr.op.called)):
        return None
    op = instr.op.map_called(lambda region: region if _is_scalar(region) else _scalarised(region) or region)
    return None if op == instr.op else b.add(op, *instr.operands, shape=instr.shape)


@expand_regions.rule(ops.Map)
def _map(b: Builder, instr: Instr) -> Instr:
    return _mapped(instr.op.called[0], arrays(b, instr.operands))[0].instr


@expand_regions.rule(ops.Reduce)
def _reduce(b: Builder, instr: Instr) -> Instr | None:
    op, count = instr.op, len(instr.operands) // 2
    if not isinstance(op, ops.Reduce) or _is_scalar(op.to_apply):
        return None
    inputs, initial = arrays(b, instr.operands[:count]), arrays(b, instr.operands[count:])
    kept = [d for d in range(inputs[0].rank) if d not in op.dimensions]
    dims, length = [inputs[0].dims[d] for d in kept], math.prod(inputs[0].dims[d] for d in op.dimensions)

    def step(i: Array, *carried: Array) -> list[Array]:
        return _mapped(op.to_apply, [*carried[:count], *(x.at(i).reshape(dims) for x in carried[count:])])

    rows = [x.transpose([*sorted(op.dimensions), *kept]).reshape([length, *dims]) for x in inputs]
    return one_or_tuple(repeat(length, [x.broadcast(dims) for x in initial], rows, step))


def _tap(x: Array, window: Window, i: Array, dims: Dims) -> Array:
    """Element `i` of each of the windows on a padded array."""
    sizes = [w.size for w in window]
    starts = {d: (i / math.prod(sizes[d + 1 :])) % w.size * w.window_dilation for d, w in enumerate(window)}
    reach = x.window(starts, ((n - 1) * w.stride + 1 for n, w in zip(dims, window, strict=True)))
    return reach[(..., *(slice(None, None, w.stride) for w in window))]


def _padded(x: Array, window: Window, fill: Array) -> Array:
    return x.build(ops.Pad(tuple((w.low, w.high, w.base_dilation - 1) for w in window)), fill)


def _taps(window: Window, dims: Dims) -> int:
    return math.prod(w.size for w in window) if all(dims) else 0


@expand_regions.rule(ops.ReduceWindow)
def _reduce_window(b: Builder, instr: Instr) -> Instr | None:
    op, count = instr.op, len(instr.operands) // 2
    if not isinstance(op, ops.ReduceWindow) or _is_scalar(op.to_apply):
        return None
    inputs, initial = arrays(b, instr.operands[:count]), arrays(b, instr.operands[count:])
    dims = next(instr.shape.leaves())[1].dims
    taps = _taps(op.window, dims)

    def step(i: Array, *carried: Array) -> list[Array]:
        return _mapped(op.to_apply, [*carried[:count], *(_tap(x, op.window, i, dims) for x in carried[count:])])

    padded = [_padded(x, op.window, fill) for x, fill in zip(inputs, initial, strict=True) if taps]
    return one_or_tuple(repeat(taps, [x.broadcast(dims) for x in initial], padded, step))


@expand_regions.rule(ops.SelectAndScatter)
def _select_and_scatter(b: Builder, instr: Instr) -> Instr | None:
    """Finds the position that each window selects, then scatters. Dilated windows go this way too."""
    op = instr.op
    assert isinstance(op, ops.SelectAndScatter)
    if all(map(_is_scalar, op.called)) and all(w.base_dilation == w.window_dilation == 1 for w in op.window):
        return None
    x, source, initial = arrays(b, instr.operands)
    if not (taps := _taps(op.window, source.dims)) or not x.shape.size:
        return initial.broadcast(x.dims).instr
    nowhere = x.scalar(-1, S64)

    def step(i: Array, best: Array, place: Array, values: Array, places: Array) -> list[Array]:
        value, other = _tap(values, op.window, i, source.dims), _tap(places, op.window, i, source.dims)
        keep = (other < 0) | ((place >= 0) & _mapped(op.select, [best, value])[0])
        return [where(keep, best, value), where(keep, place, other)]

    padded = [_padded(x, op.window, x.scalar(0)), _padded(positions(b, x.dims, S64), op.window, nowhere)]
    _, place = repeat(taps, [source.like(x.scalar(0)), source.like(nowhere)], padded, step)
    scatter = ops.Scatter((), (0,), (0,), 1, op.scatter)
    return initial.broadcast([x.shape.size]).build(scatter, place.flatten(), source.flatten()).reshape(x.dims).instr


@expand_regions.rule(ops.Scatter)
def _scatter(b: Builder, instr: Instr) -> Instr | None:
    op, count = instr.op, len(instr.operands) // 2
    if not isinstance(op, ops.Scatter) or _is_scalar(op.to_apply):
        return None
    targets, updates = arrays(b, instr.operands[:count]), arrays(b, instr.operands[count + 1 :])
    if not targets[0].shape.size or not updates[0].shape.size:
        return one_or_tuple(targets)

    def step(i: Array, *carried: Array) -> list[Array]:
        place, *new = (x.at(i).reshape(()) for x in carried[count:])
        old = [x.at(place).reshape(()) for x in carried[:count]]
        values = zip(carried, _mapped(op.to_apply, old + new), old, strict=False)
        return [x.updated(where(place >= 0, value, kept).reshape([1]), {0: place}) for x, value, kept in values]

    places = _destinations(op, targets[0].dims, Array(b, instr.operands[count]), updates[0].dims)
    results = repeat(places.shape.size, [x.flatten() for x in targets], [x.flatten() for x in (places, *updates)], step)
    return one_or_tuple([x.reshape(targets[0].dims) for x in results])


def _destinations(op: ops.Scatter, dims: Dims, indices: Array, update_dims: Dims) -> Array:
    """The row-major position that each update goes to, or -1 if its window does not fit."""
    window = [update_dims[d] for d in op.update_window_dims]
    sizes = tuple(
        1 if d in op.inserted_window_dims + op.input_batching_dims else window.pop(0) for d in range(len(dims))
    )
    indexed, vector = op.scatter_dims_to_operand_dims, op.index_vector_dim
    batching = op.input_batching_dims, op.scatter_indices_batching_dims
    gather = ops.Gather(op.update_window_dims, op.inserted_window_dims, indexed, vector, sizes, *batching)
    places = positions(indices.b, dims, S64).build(gather, indices)
    starts = indices.to(S64).reshape((*indices.dims, 1)[: max(indices.rank, vector + 1)])
    last = Array(indices.b, indices.b.constant([dims[d] - sizes[d] for d in indexed], S64))
    fits = ((starts >= 0) & (starts <= last.broadcast(starts.dims, [vector]))).reduce(ops.And(), True, [vector])
    batch = [d for d in range(len(update_dims)) if d not in op.update_window_dims]
    return where(fits.broadcast(update_dims, batch), places, -1)


@expand_regions.rule(ops.Sort)
def _sort(b: Builder, instr: Instr) -> Instr | None:
    """Counts the elements that precede each one, and sorts by that count."""
    op, inputs = instr.op, arrays(b, instr.operands)
    if not isinstance(op, ops.Sort) or _is_scalar(op.to_apply):
        return None
    axis, dims = op.dimensions[0], inputs[0].dims

    def step(i: Array, rank: Array, *values: Array) -> list[Array]:
        pairs = [y for x in values for y in (x.at(i, axis).stretch(dims), x)]
        return [rank + _mapped(op.to_apply, pairs)[0].to(S32)]

    (rank,) = repeat(dims[axis], [full(b, Shape(S32, dims), 0)], inputs, step)
    scalars = [Shape(x.dtype) for x in (rank, *inputs) for _ in range(2)]
    by_rank = ops.Sort(op.dimensions, function("by_rank", scalars, lambda x, y, *_: [x < y]), is_stable=True)
    return one_or_tuple(rank.build(by_rank, *inputs).unpack()[1:])
