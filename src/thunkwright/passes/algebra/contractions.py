"""Reductions, dots and convolutions absorb the data movement round them."""

import dataclasses

from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import results_on_arrays
from thunkwright.passes.algebra.table import (
    as_broadcast,
    holds_every_value,
    is_elementwise,
    one_or_tuple,
    simplify,
)


def _like(b: Builder, old: Instr, op: ops.Op, *operands: Instr) -> Instr:
    """A dot or convolution that keeps the declared type and the precision of `old`."""
    new = b.add(op, *operands, shape=op.infer([operand.shape for operand in operands], old.shape))
    new.attributes = old.attributes
    return new


@simplify.rule(ops.Reduce)
def reduce_unit_dimensions(b: Builder, instr: Instr) -> Instr | None:
    op, count, x = instr.op, len(instr.operands) // 2, instr.operands[0]
    assert isinstance(op, ops.Reduce)
    if all(x.shape.dims[d] == 1 for d in op.dimensions) and is_elementwise(op.to_apply):
        dims = [size for d, size in enumerate(x.shape.dims) if d not in op.dimensions]
        initial = [b.broadcast(scalar, dims) for scalar in instr.operands[count:]]
        elements = [b.reshape(array, dims) for array in instr.operands[:count]]
        return one_or_tuple(b, results_on_arrays(b, op.to_apply, initial + elements))
    if count == 1 and isinstance(x.op, ops.Reshape) and (inner := as_broadcast(x)):
        source, placed = inner
        reduced = tuple(i for i, d in enumerate(placed) if d in op.dimensions)
        return b.reshape(b.add(ops.Reduce(reduced, op.to_apply), source, instr.operands[1]), instr.shape.dims)
    return None


@simplify.rule(ops.Dot)
def dot_without_a_sum(b: Builder, instr: Instr) -> Instr | None:
    op, (lhs, rhs), dtype = instr.op, instr.operands, instr.shape.dtype
    assert isinstance(op, ops.Dot)
    if any(lhs.shape.dims[d] != 1 for d in op.lhs_contracting_dims):
        return None
    if not all(holds_every_value(dtype, x.shape.dtype) for x in instr.operands):
        return None

    def spread(x: Instr, batch: ops.Dims, free: ops.Dims, contracted: ops.Dims, first_free: int) -> Instr:
        x = b.transpose(b.convert(x, dtype), batch + free + contracted)
        placed = [*range(len(batch)), *range(first_free, first_free + len(free))]
        return b.broadcast(b.reshape(x, x.shape.dims[: len(placed)]), instr.shape.dims, placed)

    batch, lhs_free, rhs_free = len(op.lhs_batch_dims), op.lhs_free(lhs.shape.rank), op.rhs_free(rhs.shape.rank)
    left = spread(lhs, op.lhs_batch_dims, lhs_free, op.lhs_contracting_dims, batch)
    right = spread(rhs, op.rhs_batch_dims, rhs_free, op.rhs_contracting_dims, batch + len(lhs_free))
    return b.add(ops.Multiply(), left, right)


@simplify.rule(ops.Dot)
def dot_of_transpose(b: Builder, instr: Instr) -> Instr | None:
    """Where the free dimensions keep their order, so that the result needs no transpose."""
    for number, side in enumerate(("lhs", "rhs")):
        x = instr.operands[number]
        if isinstance(x.op, ops.Transpose):
            order = x.op.dimensions
            fields = (f"{side}_batch_dims", f"{side}_contracting_dims")
            moved = {field: tuple(order[d] for d in getattr(instr.op, field)) for field in fields}
            free = [d for d in order if not any(d in dims for dims in moved.values())]
            if free == sorted(free):
                operands = [x.operands[0] if i == number else y for i, y in enumerate(instr.operands)]
                return _like(b, instr, dataclasses.replace(instr.op, **moved), *operands)
    return None


@simplify.rule(ops.Transpose)
def transpose_of_contraction(b: Builder, instr: Instr) -> Instr | None:
    x = instr.operands[0]
    if len(x.users) > 1 or x is b.computation.root:
        return None
    match instr.op, x:
        case ops.Transpose(order), Instr(ops.Convolution(labels) as op):
            labels = labels._replace(output=tuple(map(order.index, labels.output)))
            return _like(b, x, dataclasses.replace(op, dim_labels=labels), *x.operands)
        case ops.Transpose(order), Instr(ops.Dot(lhs_summed, rhs_summed, lhs_batch, rhs_batch) as dot, [lhs, rhs]):
            count = len(lhs_batch)
            split = count + len(dot.lhs_free(lhs.shape.rank))
            left, right = tuple(range(count, split)), tuple(range(split, len(order)))
            if order[count:] in (left + right, right + left):
                lhs_batch, rhs_batch = (tuple(batch[d] for d in order[:count]) for batch in (lhs_batch, rhs_batch))
                if order[count:] == left + right:
                    return _like(b, x, ops.Dot(lhs_summed, rhs_summed, lhs_batch, rhs_batch), lhs, rhs)
                return _like(b, x, ops.Dot(rhs_summed, lhs_summed, rhs_batch, lhs_batch), rhs, lhs)
    return None


@simplify.rule(ops.Convolution)
def convolution_of_movement(b: Builder, instr: Instr) -> Instr | None:
    op, (x, kernel) = instr.op, instr.operands
    assert isinstance(op, ops.Convolution)
    labels = op.dim_labels
    match x.op, kernel.op:
        case ops.Transpose(order), _:
            labels = labels._replace(input=tuple(order[d] for d in labels.input))
            return _like(b, instr, dataclasses.replace(op, dim_labels=labels), x.operands[0], kernel)
        case _, ops.Transpose(order):
            labels = labels._replace(kernel=tuple(order[d] for d in labels.kernel))
            return _like(b, instr, dataclasses.replace(op, dim_labels=labels), x, kernel.operands[0])
        case _, ops.Reverse(flipped) if all(d in labels.kernel[2:] for d in flipped):
            taps = zip(op.window, labels.kernel[2:], strict=True)
            window = tuple(w._replace(reversed=w.reversed != (d in flipped)) for w, d in taps)
            return _like(b, instr, dataclasses.replace(op, window=window), x, kernel.operands[0])
    return None
