"""Indexing becomes the plainest op that can do it: gather to dynamic-slice to slice."""

import math

from thunkwright.ir import Builder, Instr, dtypes, ops
from thunkwright.ir.arrays import results_on_arrays
from thunkwright.passes.algebra.table import (
    integer_range,
    is_elementwise,
    one_or_tuple,
    simplify,
    uniform,
)


@simplify.rule(ops.DynamicSlice, ops.Gather)
def index_into_one_value(b: Builder, instr: Instr) -> Instr | None:
    match instr.operands[0]:
        case Instr(ops.Broadcast(()), [scalar]):
            return b.broadcast(scalar, instr.shape.dims)
    return None


@simplify.rule(ops.DynamicSlice)
def known_starts(b: Builder, instr: Instr) -> Instr | None:
    x, *starts = instr.operands
    bounds = []
    for start, size, extent in zip(starts, instr.shape.dims, x.shape.dims, strict=True):
        value = 0 if size == extent else uniform(start)
        if value is None:
            return None
        first = min(max(int(value), 0), extent - size)
        bounds.append((first, first + size, 1))
    return b.add(ops.Slice(tuple(bounds)), x)


@simplify.rule(ops.DynamicUpdateSlice)
def update_everything(b: Builder, instr: Instr) -> Instr | None:
    return instr.operands[1] if instr.operands[1].shape.dims == instr.shape.dims else None


@simplify.rule(ops.TopK)
def top_of_one(b: Builder, instr: Instr) -> Instr | None:
    x, (values, places) = instr.operands[0], instr.shape.elements
    return b.pack([x, b.full(places, 0)]) if x.shape.dims[-1] == values.dims[-1] == 1 else None


@simplify.rule(ops.Gather)
def gather_one_window(b: Builder, instr: Instr) -> Instr | None:
    assert isinstance(op := instr.op, ops.Gather)
    x, indices = instr.operands
    if not 0 < indices.shape.size == len(op.start_index_map) or math.prod(op.slice_sizes) != instr.shape.size:
        return None
    starts = _starts(b, indices, op.start_index_map, x.shape.rank)
    return b.reshape(b.add(ops.DynamicSlice(op.slice_sizes), x, *starts), instr.shape.dims)


@simplify.rule(ops.Scatter)
def scatter_one_window(b: Builder, instr: Instr) -> Instr | None:
    op, count = instr.op, len(instr.operands) // 2
    assert isinstance(op, ops.Scatter)
    arrays, indices, updates = instr.operands[:count], instr.operands[count], instr.operands[count + 1 :]
    indexed, dims = op.scatter_dims_to_operand_dims, arrays[0].shape.dims
    if not 0 < indices.shape.size == len(indexed) or not is_elementwise(op.to_apply):
        return None
    window = iter(updates[0].shape.dims[d] for d in op.update_window_dims)
    dropped = op.inserted_window_dims + op.input_batching_dims
    sizes = tuple(1 if d in dropped else next(window) for d in range(len(dims)))
    starts = _starts(b, indices, indexed, len(dims))

    # A scatter skips a window that does not fit, where an update would clamp it.
    fits = b.constant(True)
    unsigned = dtypes.unsigned(indices.shape.dtype.bits)  # as which a negative start is too large
    for d in indexed:
        bound = b.constant(min(dims[d] - sizes[d], integer_range(indices.shape.dtype)[1]), unsigned)
        fits = b.add(ops.And(), fits, b.add(ops.Compare("LE"), b.convert(starts[d], unsigned), bound))
    before = [b.add(ops.DynamicSlice(sizes), x, *starts) for x in arrays]
    after = results_on_arrays(b, op.to_apply, [*before, *(b.reshape(update, sizes) for update in updates)])
    chosen = [b.add(ops.Select(), b.broadcast(fits, sizes), new, old) for new, old in zip(after, before, strict=True)]
    results = [b.add(ops.DynamicUpdateSlice(), x, new, *starts) for x, new in zip(arrays, chosen, strict=True)]
    return one_or_tuple(b, results)


def _starts(b: Builder, indices: Instr, indexed: ops.Dims, rank: int) -> list[Instr]:
    """One scalar per dimension, from a single index vector."""
    starts = [b.constant(0, indices.shape.dtype)] * rank
    vector = b.reshape(indices, [len(indexed)])
    for place, d in enumerate(indexed):
        starts[d] = b.reshape(b.slice(vector, 0, place, place + 1), ())
    return starts
