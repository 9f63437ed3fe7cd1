"""Scatters whose updates must be applied in order, in forms that many threads can share."""

import dataclasses
import math

from thunkwright.expand.arrays import Array, arrays, function, stack, where
from thunkwright.gpu.kernels.scatters import FEW_UPDATES, method_of, updates_in_turn
from thunkwright.ir import Builder, Instr, Shape, ops, reducer
from thunkwright.ir.dtypes import S32, S64
from thunkwright.passes import Rules

_WORTH_SORTING = 4 * FEW_UPDATES


def order_scatters(deterministic: bool) -> Rules:
    rules = Rules("order_scatters")

    @rules.rule(ops.Scatter)
    def order_updates(b: Builder, instr: Instr) -> Instr | None:
        assert isinstance(instr.op, ops.Scatter)
        is_empty = not all(x.shape.size for x in instr.operands) or not instr.op.scatter_dims_to_operand_dims
        if is_empty or instr.operands[-1].shape.size >= 1 << 31 or method_of(instr, deterministic) != "serial":
            return None
        return _in_order(b, instr) if updates_in_turn(instr) > _WORTH_SORTING else None

    return rules


def _in_order(b: Builder, instr: Instr) -> Instr:
    """The updates become a list of windows that are either apart or the same.

    If one replaces what is there, only the last at each place is kept. If not, they are sorted by place.
    """
    op, operands, outputs = instr.op, arrays(b, instr.operands), len(instr.operands) // 2
    assert isinstance(op, ops.Scatter)
    targets, updates = operands[:outputs], operands[outputs + 1 :]
    dims, moved = updates[0].dims, op.scatter_dims_to_operand_dims + op.input_batching_dims
    kept = [d for d in range(targets[0].rank) if d not in op.inserted_window_dims + op.input_batching_dims]
    sliding = {d: u for d, u in zip(kept, op.update_window_dims, strict=True) if d in moved}
    window = [u for u in op.update_window_dims if u not in sliding.values()]
    listed = [*(u for u in range(len(dims)) if u not in op.update_window_dims), *sliding.values()]
    sizes = [targets[0].dims[d] for d in moved]
    place = _places(op, operands[outputs], sizes, {moved.index(d): dims[u] for d, u in sliding.items()}).flatten()
    updates = [x.transpose([*listed, *window]).reshape([*place.dims, *(dims[u] for u in window)]) for x in updates]
    number, inserted = place.iota(0), tuple(sorted({*op.inserted_window_dims, *moved}))
    scatter = ops.Scatter(tuple(range(1, 1 + len(window))), inserted, moved, 1, op.to_apply)
    results = op.to_apply.root.operands if outputs > 1 else [op.to_apply.root]
    if list(results) == list(op.to_apply.parameters[outputs:]):
        nobody = number.scalar(-1).broadcast([math.prod(sizes)])
        last = nobody.build(ops.Scatter((), (0,), (0,), 1, reducer(ops.Maximum(), S32)), place, number)
        place = where(_take(last, place).equals(number), place, math.prod(sizes))
        scatter = dataclasses.replace(scatter, unique_indices=True)
    else:
        less = function("less", [Shape(place.dtype)] * 2 + [Shape(S32)] * 2, lambda x, y, *_: [x < y])
        place, order = place.build(ops.Sort((0,), less, is_stable=True), number).unpack()
        updates = [_take(x, order) for x in updates]
        scatter = dataclasses.replace(scatter, indices_are_sorted=True)
    digits = [place / math.prod(sizes[k + 1 :]) for k in range(len(sizes))]
    digits[1:] = [digit % size for digit, size in zip(digits[1:], sizes[1:], strict=True)]
    return targets[0].build(scatter, *targets[1:], stack(digits, 1), *updates).instr


def _places(op: ops.Scatter, indices: Array, sizes: list[int], spans: dict[int, int]) -> Array:
    """Per index vector and step along the `spans` of its window, one number for where that is.

    A window that does not fit gets the number after the last.
    """
    if op.index_vector_dim == indices.rank:
        indices = indices.reshape([*indices.dims, 1])
    kept = [d for d in range(indices.rank) if d != op.index_vector_dim]
    vectors = indices.transpose([*kept, op.index_vector_dim]).to(S64)
    place = vectors.scalar(0).broadcast([*vectors.dims[:-1], *spans.values()])
    starts = [vectors[..., k].broadcast(place.dims, range(len(kept))) for k in range(vectors.dims[-1])]
    starts += [place.iota(kept.index(d), S64) for d in op.scatter_indices_batching_dims]
    fits = place.equals(0)
    for k, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        step = place.iota(len(kept) + list(spans).index(k), S64) if k in spans else 0
        place, fits = place * size + start + step, fits & (start >= 0) & (start <= size - spans.get(k, 1))
    return where(fits, place, math.prod(sizes)).to(S32 if math.prod(sizes) < 1 << 31 else S64)


def _take(x: Array, rows: Array) -> Array:
    return x.build(ops.Gather(tuple(range(1, x.rank)), (0,), (0,), 1, (1, *x.dims[1:])), rows)
