"""Expands shuffles, scans, scaled dots, and the forms of core ops that backends need not know."""

from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array, arrays, concatenate, full, pack, repeat
from thunkwright.ir.dtypes import F32, F64
from thunkwright.passes.rewrite import Rules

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
