"""Expands shuffles, scans, scaled and ragged dots, and the forms of core ops that backends need not know."""

from thunkwright.ir import Builder, Instr, ops, reducer
from thunkwright.ir.dtypes import F32, F64, S64
from thunkwright.passes import Rules
from thunkwright.passes.expand.arrays import Array, arrays, concatenate, full, pack, repeat, where

expand_derived_ops = Rules("expand_derived_ops")


@expand_derived_ops.rule(ops.DynamicSlice, ops.DynamicUpdateSlice)
def split_start_vector(b: Builder, instr: Instr) -> Instr | None:
    """Old dumps give all the starts as one vector."""
    *data, starts = arrays(b, instr.operands)
    if len(data) != (1 if type(instr.op) is ops.DynamicSlice else 2) or not starts.rank:
        return None
    return data[0].build(instr.op, *data[1:], *[starts[d] for d in range(starts.dims[0])]).instr


@expand_derived_ops.rule(ops.Gather)
def gather_nothing(b: Builder, instr: Instr) -> Instr | None:
    """A collapsed window of size 0 has a result, but nothing that may be read."""
    assert isinstance(instr.op, ops.Gather)
    return b.full(instr.shape, 0) if 0 in instr.op.slice_sizes else None


@expand_derived_ops.rule(ops.Shuffle)
def expand_shuffle(b: Builder, instr: Instr) -> Instr:
    assert isinstance(instr.op, ops.Shuffle)
    x = Array(b, instr.operands[0])
    for d, shift in zip(instr.op.dimensions, instr.op.shifts, strict=True):
        if cut := shift % max(x.dims[d], 1):
            x = concatenate(arrays(b, [b.slice(x.instr, d, cut, x.dims[d]), b.slice(x.instr, d, 0, cut)]), d)
    return x.instr


@expand_derived_ops.rule(ops.Scan)
def expand_scan(b: Builder, instr: Instr) -> Instr:
    op = instr.op
    assert isinstance(op, ops.Scan)
    axis, length = op.dimensions[0], op.length([x.shape for x in instr.operands], instr.shape)
    operands, shapes = arrays(b, instr.operands), instr.shape.elements or (instr.shape,)
    inputs, carries = operands[: len(operands) - op.num_carries], operands[len(operands) - op.num_carries :]
    outputs = [full(b, shape, 0) for shape in shapes[: len(shapes) - op.num_carries]]

    def step(i: Array, *state: Array) -> list[Array]:
        at = length - 1 - i if op.is_reverse else i
        slices = [x.at(at, axis).reshape(x.dims[:axis] + x.dims[axis + 1 :]) for x in state[len(shapes) :]]
        arguments = [x.instr for x in (*slices, *state[len(outputs) : len(shapes)])]
        results = Array(i.b, i.b.computation.inline(op.to_apply, arguments)[op.to_apply.root]).unpack()
        rows = [x.reshape((*x.dims[:axis], 1, *x.dims[axis:])) for x in results[: len(outputs)]]
        return [x.updated(row, {axis: at}) for x, row in zip(state, rows, strict=False)] + results[len(outputs) :]

    results = repeat(length, outputs + carries, inputs, step)
    return pack(b, results) if instr.shape.is_tuple else results[0].instr


@expand_derived_ops.rule(ops.ScaledDot)
def expand_scaled_dot(b: Builder, instr: Instr) -> Instr:
    assert isinstance(instr.op, ops.ScaledDot)
    wide = F64 if any(x.shape.dtype is F64 for x in (instr, *instr.operands)) else F32
    lhs, rhs, lhs_scale, rhs_scale = (x.to(wide) for x in arrays(b, instr.operands))
    return _scaled(lhs, lhs_scale).build(instr.op.dot, _scaled(rhs, rhs_scale)).to(instr.shape.dtype).instr


def _scaled(x: Array, scale: Array) -> Array:
    if scale.rank:
        blocked = [n for size, count in zip(x.dims, scale.dims, strict=True) for n in (count, size // max(count, 1))]
        scale = scale.broadcast(blocked, range(0, 2 * x.rank, 2)).reshape(x.dims)
    return x * scale


@expand_derived_ops.rule(ops.RaggedDot)
def expand_ragged_dot(b: Builder, instr: Instr) -> Instr:
    """One whole dot per group, as XLA does on CPU."""
    op = instr.op
    assert isinstance(op, ops.RaggedDot)
    lhs, rhs, sizes = arrays(b, instr.operands)
    ragged, dot, groups = op.lhs_ragged_dims[0], op.dot, sizes.dims[-1]
    if ragged in op.lhs_batch_dims:
        return lhs.build(dot, rhs, shape=instr.shape).instr
    if not groups:
        return b.full(instr.shape, 0)
    dims = (*op.leading_dims(lhs.rank)[: sizes.rank - 1], ragged)
    sizes = sizes.to(S64)
    running = (*[ops.WindowDim(1)] * (sizes.rank - 1), ops.WindowDim(groups, low=groups - 1))
    ends = sizes.build(ops.ReduceWindow(reducer(ops.Add(), S64), running), sizes.scalar(0))

    def step(group: Array, result: Array, lhs: Array, rhs: Array, *bounds: Array) -> list[Array]:
        def keep_members(x: Array, place: dict[int, int], otherwise: Array | int) -> Array:
            """`place` maps dimensions of the left side to those of `x`."""
            *leading, along = (place[d] for d in dims)
            start, end = (y.at(group, -1).reshape(y.dims[:-1]).broadcast(x.dims, leading) for y in bounds)
            index = x.iota(along, S64)
            return where((start <= index) & (index < end), x, otherwise)

        if op.rhs_group_dims:
            axis, order = op.rhs_group_dims[0], op.lhs_batch_dims + dot.lhs_free(lhs.rank)
            right = rhs.at(group, axis).reshape(rhs.dims[:axis] + rhs.dims[axis + 1 :])
            product = lhs.build(dot, right, shape=result.shape)
            return [keep_members(product, {d: i for i, d in enumerate(order)}, result)]
        shared = op.lhs_batch_dims + op.lhs_contracting_dims
        left = keep_members(lhs, {d: d for d in shared}, 0)
        right = keep_members(rhs, dict(zip(shared, op.rhs_batch_dims + op.rhs_contracting_dims, strict=True)), 0)
        product = left.build(dot, right, shape=result.shape)
        return [result.updated(product.reshape((1, *product.dims)), {0: group})]

    return repeat(groups, [full(b, instr.shape, 0)], [lhs, rhs, ends - sizes, ends], step)[0].instr
