"""Scatters as lists of windows, and those that must accumulate in a wider type than their own."""

import dataclasses
import math

from thunkwright.fusion.loops import idioms
from thunkwright.ir import Builder, Instr, Shape, ops, reducer
from thunkwright.ir.arrays import Array, arrays, function, stack, where
from thunkwright.ir.dtypes import F32, S32, S64
from thunkwright.passes import Rules

# In the time that it takes to widen one element of the operand and narrow it again:
_LISTING_COST = 4096
_COST_PER_UPDATE = 4
_COST_PER_SORTED_PLACE = 64

widen_scatters = Rules("widen_scatters")


class WindowList:
    """A scatter's updates as a list of windows that are either apart or the same.

    `places` has a number for where each goes, which is `nowhere` if it does not fit. `op` scatters such a list.
    """

    def __init__(self, b: Builder, scatter: Instr) -> None:
        op, operands, outputs = scatter.op, arrays(b, scatter.operands), len(scatter.operands) // 2
        assert isinstance(op, ops.Scatter)
        self.targets, updates = operands[:outputs], operands[outputs + 1 :]
        dims, moved = updates[0].dims, op.scatter_dims_to_operand_dims + op.input_batching_dims
        kept = [d for d in range(self.targets[0].rank) if d not in op.inserted_window_dims + op.input_batching_dims]
        sliding = {d: u for d, u in zip(kept, op.update_window_dims, strict=True) if d in moved}
        window = [u for u in op.update_window_dims if u not in sliding.values()]
        listed = [*(u for u in range(len(dims)) if u not in op.update_window_dims), *sliding.values()]
        self._sizes = [self.targets[0].dims[d] for d in moved]
        self.nowhere = math.prod(self._sizes)
        spans = {moved.index(d): dims[u] for d, u in sliding.items()}
        self.places = _places(op, operands[outputs], self._sizes, spans).flatten()
        list_dims = [*self.places.dims, *(dims[u] for u in window)]
        self.updates = [x.transpose([*listed, *window]).reshape(list_dims) for x in updates]
        inserted = tuple(sorted({*op.inserted_window_dims, *moved}))
        self.op = ops.Scatter(tuple(range(1, 1 + len(window))), inserted, moved, 1, op.to_apply)

    @staticmethod
    def is_possible(scatter: Instr) -> bool:
        assert isinstance(scatter.op, ops.Scatter)
        is_empty = not all(x.shape.size for x in scatter.operands) or not scatter.op.scatter_dims_to_operand_dims
        return not is_empty and scatter.operands[-1].shape.size < 1 << 31

    def sort(self) -> None:
        """By place. Updates to one place keep their order."""
        less = function("less", [Shape(self.places.dtype)] * 2 + [Shape(S32)] * 2, lambda x, y, *_: [x < y])
        self.places, order = self.places.build(ops.Sort((0,), less, is_stable=True), self.places.iota(0)).unpack()
        self.updates = [take(x, order) for x in self.updates]
        self.op = dataclasses.replace(self.op, indices_are_sorted=True)

    def keep_unique(self, is_kept: Array) -> None:
        """Drop the other updates. No two of those that stay may meet."""
        self.places = where(is_kept, self.places, self.nowhere)
        self.op = dataclasses.replace(self.op, unique_indices=True, indices_are_sorted=False)

    def present(self) -> Array:
        """What the first target holds in each window."""
        op, target, window = self.op, self.targets[0], iter(self.updates[0].dims[1:])
        sizes = tuple(1 if d in op.inserted_window_dims else next(window) for d in range(target.rank))
        gather = ops.Gather(op.update_window_dims, op.inserted_window_dims, op.scatter_dims_to_operand_dims, 1, sizes)
        return target.build(gather, self._indices())

    def scattered(self) -> Instr:
        return self.targets[0].build(self.op, *self.targets[1:], self._indices(), *self.updates).instr

    def _indices(self) -> Array:
        sizes = self._sizes
        digits = [self.places / math.prod(sizes[k + 1 :]) for k in range(len(sizes))]
        digits[1:] = [digit % size for digit, size in zip(digits[1:], sizes[1:], strict=True)]
        return stack(digits, 1)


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


def take(x: Array, rows: Array) -> Array:
    return x.build(ops.Gather(tuple(range(1, x.rank)), (0,), (0,), 1, (1, *x.dims[1:])), rows)


@widen_scatters.rule(ops.Scatter)
def accumulate_in_f32(b: Builder, instr: Instr) -> Instr | None:
    """A sum or a product of narrow floats is rounded once, not after every update."""
    op = instr.op
    assert isinstance(op, ops.Scatter)
    combine, dtype = idioms.monoid(op.to_apply), instr.operands[0].shape.dtype
    if not (isinstance(combine, ops.Add | ops.Multiply) and dtype.is_float and dtype.bits < 32):
        return None
    if not idioms.updates_may_meet(instr):
        return None
    target, indices, updates = arrays(b, instr.operands)
    places = idioms.updates_in_turn(instr)
    cost = _LISTING_COST + _COST_PER_UPDATE * updates.shape.size + _COST_PER_SORTED_PLACE * places
    if cost < target.shape.size and WindowList.is_possible(instr):
        return _widen_only_windows(WindowList(b, instr), combine)
    wide = dataclasses.replace(op, to_apply=reducer(combine, F32))
    return target.to(F32).build(wide, indices, updates.to(F32)).to(dtype).instr


def _widen_only_windows(windows: WindowList, combine: ops.Op) -> Instr:
    """The first update to each place gathers the others, so a large operand is still updated in place."""
    windows.sort()
    places, [updates], [count] = windows.places, windows.updates, windows.places.dims
    is_first = places > places.build(ops.Pad(((1, -1, 0),)), places.scalar(-1))
    latest = ops.ReduceWindow(reducer(ops.Maximum(), S32), (ops.WindowDim(count, low=count - 1),))
    first = where(is_first, places.iota(0), 0).build(latest, places.scalar(0, S32))
    gather_up = ops.Scatter(windows.op.update_window_dims, (0,), (0,), 1, reducer(combine, F32))
    gather_up = dataclasses.replace(gather_up, indices_are_sorted=True)
    windows.updates = [windows.present().to(F32).build(gather_up, first, updates.to(F32)).to(updates.dtype)]
    windows.keep_unique(is_first)
    replace = function("replace", [Shape(updates.dtype)] * 2, lambda _, new: [new])
    windows.op = dataclasses.replace(windows.op, to_apply=replace)
    return windows.scattered()
