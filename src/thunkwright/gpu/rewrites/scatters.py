"""Scatters whose updates must be applied in order, in forms that many threads can share."""

import dataclasses
import math

from thunkwright.expand.arrays import Array, arrays, function, stack, where
from thunkwright.gpu.kernels.scatters import FEW_UPDATES, method_of, updates_in_turn, windows_overlap
from thunkwright.ir import Builder, Instr, Shape, ops, reducer
from thunkwright.ir.dtypes import S32, S64
from thunkwright.passes import Rules

_WORTH_SORTING = 4 * FEW_UPDATES


def order_scatters(deterministic: bool) -> Rules:
    rules = Rules("order_scatters")

    @rules.rule(ops.Scatter)
    def order_updates(b: Builder, instr: Instr) -> Instr | None:
        op, update = instr.op, instr.operands[-1].shape
        assert isinstance(op, ops.Scatter)
        count = math.prod(n for d, n in enumerate(update.dims) if d not in op.update_window_dims)
        is_empty = not all(x.shape.size for x in instr.operands)
        if is_empty or count >= 1 << 31 or method_of(instr, deterministic) != "serial" or windows_overlap(instr):
            return None
        return _in_order(b, instr, op, count) if updates_in_turn(instr) > _WORTH_SORTING else None

    return rules


def _in_order(b: Builder, instr: Instr, op: ops.Scatter, count: int) -> Instr:
    """If an update replaces what is there, only the last at each place is kept. If not, they are sorted by place."""
    operands, outputs = arrays(b, instr.operands), len(instr.operands) // 2
    targets, updates = operands[:outputs], operands[outputs + 1 :]
    batch = [d for d in range(updates[0].rank) if d not in op.update_window_dims]
    window = [updates[0].dims[d] for d in op.update_window_dims]
    updates = [x.transpose([*batch, *op.update_window_dims]).reshape([count, *window]) for x in updates]
    moved = op.scatter_dims_to_operand_dims + op.input_batching_dims
    sizes = [targets[0].dims[d] for d in moved]
    place = _places(op, operands[outputs], sizes).flatten()
    number = place.iota(0)
    listed = ops.Scatter(
        tuple(range(1, 1 + len(window))),
        tuple(sorted(op.inserted_window_dims + op.input_batching_dims)),
        moved,
        1,
        op.to_apply,
    )
    results = op.to_apply.root.operands if outputs > 1 else [op.to_apply.root]
    if list(results) == list(op.to_apply.parameters[outputs:]):
        nobody = number.scalar(-1).broadcast([math.prod(sizes)])
        last = nobody.build(ops.Scatter((), (0,), (0,), 1, reducer(ops.Maximum(), S32)), place, number)
        place = where(_take(last, place).equals(number), place, math.prod(sizes))
        listed = dataclasses.replace(listed, unique_indices=True)
    else:
        less = function("less", [Shape(place.dtype)] * 2 + [Shape(S32)] * 2, lambda x, y, *_: [x < y])
        place, order = place.build(ops.Sort((0,), less, is_stable=True), number).unpack()
        updates = [_take(x, order) for x in updates]
        listed = dataclasses.replace(listed, indices_are_sorted=True)
    digits = [place / math.prod(sizes[k + 1 :]) for k in range(len(sizes))]
    indices = stack(
        [digit % size if k else digit for k, (digit, size) in enumerate(zip(digits, sizes, strict=True))], 1
    )
    return targets[0].build(listed, *targets[1:], indices, *updates).instr


def _places(op: ops.Scatter, indices: Array, sizes: list[int]) -> Array:
    """Per index vector, one number for where it points. One that is out of range gets the number after the last."""
    if op.index_vector_dim == indices.rank:
        indices = indices.reshape([*indices.dims, 1])
    kept = [d for d in range(indices.rank) if d != op.index_vector_dim]
    vectors = indices.transpose([*kept, op.index_vector_dim]).to(S64)
    digits = [vectors[..., k] for k in range(vectors.dims[-1])]
    place = vectors.scalar(0).broadcast(vectors.dims[:-1])
    digits += [place.iota(kept.index(d), S64) for d in op.scatter_indices_batching_dims]
    fits = place.equals(0)
    for digit, size in zip(digits, sizes, strict=True):
        place, fits = place * size + digit, fits & (digit >= 0) & (digit < size)
    return where(fits, place, math.prod(sizes)).to(S32 if math.prod(sizes) < 1 << 31 else S64)


def _take(x: Array, rows: Array) -> Array:
    return x.build(ops.Gather(tuple(range(1, x.rank)), (0,), (0,), 1, (1, *x.dims[1:])), rows)
