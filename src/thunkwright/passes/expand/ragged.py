"""Ragged dots as a loop over tiles of each group, so that the work does not grow with the number of groups.

For a CPU, JAX writes a ragged dot as a plain one on a copy of the operand for each group, in which the rows of the
other groups are zero. That form gets the same loop.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from thunkwright.ir import Builder, DType, Instr, Shape, dtypes, ops, reducer
from thunkwright.ir.arrays import Array, arrays, full, repeat, where
from thunkwright.ir.dtypes import F32, S32, S64
from thunkwright.passes.algebra.table import as_rearranged, iota_dimension, uniform
from thunkwright.passes.cleanup import identity, may_merge
from thunkwright.passes.rewrite import Rules

_ROWS_THAT_A_STEP_COSTS = 16  # apart from its own
_MOST_PLAIN_ADDITIONS = 16  # of tiles' products, in a type that has no wider one
_FEWEST_PRODUCTS = 1 << 18  # in a masked dot, for a loop to pay
_FEWEST_GROUPS = 3
_DEPTH_OF_BOUNDS = 6  # instructions between the sizes and the bounds
_WIDER = {F32: dtypes.F64, dtypes.C64: dtypes.C128}

expand_ragged_dots = Rules("expand_ragged_dots")


@expand_ragged_dots.rule(ops.RaggedDot)
def expand_ragged_dot(b: Builder, instr: Instr) -> Instr:
    op = instr.op
    assert isinstance(op, ops.RaggedDot)
    lhs, rhs, sizes = arrays(b, instr.operands)
    if op.lhs_ragged_dims[0] in op.lhs_batch_dims:
        return lhs.build(op.dot, rhs, shape=instr.shape).instr
    if not all(x.shape.size for x in instr.operands):
        return b.full(instr.shape, 0)
    sizes = sizes.to(S64)
    ends = _running_sum(sizes)
    return _Tiles(op, lhs, rhs, ends - sizes, ends, instr.shape).result().instr


def _running_sum(x: Array) -> Array:
    window = (*[ops.WindowDim(1)] * (x.rank - 1), ops.WindowDim(x.dims[-1], low=x.dims[-1] - 1))
    return x.build(ops.ReduceWindow(reducer(ops.Add(), x.dtype), window), x.scalar(0))


def _without(x: Array, dimension: int) -> Array:
    return x.reshape(x.dims[:dimension] + x.dims[dimension + 1 :])


@dataclass
class _Tiles:
    """A ragged dot whose groups are given by bounds. Within `result`'s loop, a copy holds the loop's own arrays."""

    op: ops.RaggedDot
    lhs: Array
    rhs: Array
    starts: Array
    ends: Array
    shape: Shape
    multiplies_zeros: bool = False  # the rows outside a group meet its right operand too, as zeros

    @property
    def _ragged(self) -> int:
        return self.op.lhs_ragged_dims[0]

    @property
    def _length(self) -> int:
        return self.lhs.dims[self._ragged]

    @property
    def _product_type(self) -> DType:
        inexact = [x.dtype for x in (self.shape, self.lhs, self.rhs) if x.dtype.is_float or x.dtype.is_complex]
        return max([F32, *inexact], key=lambda t: (t.is_complex, t.bits)) if inexact else self.shape.dtype

    @property
    def _tile(self) -> int:
        """Balances the rows that a group's last tile wastes against the number of steps."""
        best = math.sqrt(2 * _ROWS_THAT_A_STEP_COSTS * self._length / self.starts.dims[-1])
        tile = 1 << max(0, round(math.log2(best)))
        if not self.op.rhs_group_dims:
            rounds = self._product_type in _WIDER.values()
            tile = max(2 * tile, -(-self._length // _MOST_PLAIN_ADDITIONS) if rounds else 1)
        return min(tile, self._length)

    def result(self) -> Array:
        first, last = self._spans()
        counts = ((last - first).maximum(0) + (self._tile - 1)) / self._tile
        steps_through = _running_sum(counts)
        origins = first - (steps_through - counts) * self._tile

        def step(i: Array, *carried: Array) -> list[Array]:
            *state, lhs, rhs, starts, ends, steps_through, first, origins = carried
            inside = dataclasses.replace(self, lhs=lhs, rhs=rhs, starts=starts, ends=ends)
            group = (steps_through <= i.to(S64)).to(S64).sum([0])
            start = _without(origins.at(group), 0) + i.to(S64) * self._tile
            if self.op.rhs_group_dims:
                return [inside._with_rows(group, start, *state)]
            return inside._with_depth(group, start, start.equals(_without(first.at(group), 0)), *state)

        state = [full(first.b, self.shape, 0)]
        if not self.op.rhs_group_dims:
            wide = _WIDER.get(self._product_type, self._product_type)
            state.append(full(first.b, Shape(wide, self.shape.dims[1:]), 0))
        fixed = [self.lhs, self.rhs, self.starts, self.ends, steps_through, first, origins]
        return repeat(counts.sum([0]).to(S32), state, fixed, step)[0]

    def _spans(self) -> tuple[Array, Array]:
        """Per group, where its tiles start and end."""
        leading = range(self.starts.rank - 1)
        first = self.starts.reduce(ops.Minimum(), self._length, leading).maximum(0)
        last = self.ends.reduce(ops.Maximum(), 0, leading).minimum(self._length)
        if self.multiplies_zeros and self.op.rhs_group_dims and not self.rhs.dtype.is_integer:
            others = [d for d in range(self.rhs.rank) if d not in self.op.rhs_group_dims]
            keeps_zeros = (self.rhs.to(self._product_type) * 0).sum(others).equals(0)
            return where(keeps_zeros, first, 0), where(keeps_zeros, last, self._length)
        return first, last

    def _window(self, x: Array, dimension: int, start: Array) -> Array:
        return x.window({dimension: start}, (self._tile if d == dimension else n for d, n in enumerate(x.dims)))

    def _positions(self, tile: Array, dimension: int, start: Array) -> Array:
        """A tile that would pass the end is moved back, so it then has positions before `start`."""
        return tile.iota(dimension, S64) + start.minimum(self._length - self._tile)

    def _is_member(self, tile: Array, place: dict[int, int], group: Array, start: Array) -> Array:
        """`place` maps dimensions of the left side to those of `tile`."""
        leading = [place[d] for d in self.op.leading_dims(self.lhs.rank)[: self.starts.rank - 1]]
        low, high = (_without(x.at(group, -1), x.rank - 1) for x in (self.starts, self.ends))
        index = self._positions(tile, place[self._ragged], start)
        return (low.broadcast(tile.dims, leading) <= index) & (index < high.broadcast(tile.dims, leading))

    def _with_rows(self, group: Array, start: Array, result: Array) -> Array:
        """One step, where the groups cut a free dimension."""
        op, [axis] = self.op, self.op.rhs_group_dims
        place = {d: i for i, d in enumerate(op.lhs_batch_dims + op.dot.lhs_free(self.lhs.rank))}
        along = place[self._ragged]
        left, right = self._window(self.lhs, self._ragged, start), _without(self.rhs.at(group, axis), axis)
        before = self._window(result, along, start)
        if self.multiplies_zeros:
            left = where(self._is_member(left, {d: d for d in place}, group, start), left, 0)
            rows = before + left.build(op.dot, right, shape=self.shape)
            is_new = self._positions(rows, along, start) >= start
        else:
            rows = left.build(op.dot, right, shape=self.shape)
            is_new = self._is_member(rows, place, group, start)
        return result.updated(where(is_new, rows, before), {along: start})

    def _with_depth(self, group: Array, start: Array, is_first: Array, result: Array, total: Array) -> list[Array]:
        """One step, where the groups cut a contracted dimension. `total` is the group's sum so far."""
        op = self.op
        shared = op.lhs_batch_dims + op.lhs_contracting_dims

        def members(x: Array, dimensions: ops.Dims) -> Array:
            place = dict(zip(shared, dimensions, strict=True))
            tile = self._window(x, place[self._ragged], start)
            is_new = self._positions(tile, place[self._ragged], start) >= start
            return where(is_new & self._is_member(tile, place, group, start), tile, 0)

        left, right = members(self.lhs, shared), members(self.rhs, op.rhs_batch_dims + op.rhs_contracting_dims)
        product = left.build(op.dot, right, shape=Shape(self._product_type))
        total = where(is_first, 0, total) + product.to(total.dtype)
        return [result.updated(total.to(result.dtype).reshape((1, *total.dims)), {0: group}), total]


class _Masked(NamedTuple):
    """Copies of an array, one for each group along a new first dimension, which are zero outside the group."""

    copies: Instr  # before they are masked
    order: ops.Dims  # the transpose that puts the groups first
    ragged: int
    starts: Instr
    ends: Instr
    leading: ops.Dims  # the dimensions of the array along which the bounds vary

    def original(self, b: Builder) -> Array:
        return Array(b, self.copies).transpose(self.order)[0]


def _as_masked(instr: Instr) -> _Masked | None:
    order = tuple(range(instr.shape.rank))
    if isinstance(instr.op, ops.Transpose):
        order, instr = instr.op.dimensions, instr.operands[0]
    match instr:
        case Instr(
            ops.Select(),
            [
                Instr(ops.And(), [Instr(ops.Compare("LE"), [low, index]), Instr(ops.Compare("LT"), [again, high])]),
                copies,
                fill,
            ],
        ) if index.shape.dtype in (S32, S64) and uniform(as_rearranged(fill)[0]) == 0:
            along = iota_dimension(index)
        case _:
            return None
    if along is None or along != iota_dimension(again) or order[0] in (along, *as_rearranged(copies)[1].values()):
        return None
    (starts, places), (ends, places_of_ends) = as_rearranged(low), as_rearranged(high)
    if not _lie_side_by_side(starts, ends):
        return None
    if places != places_of_ends or len(places) < ends.shape.rank or places.get(len(places) - 1) != order[0]:
        return None
    ragged, *leading, _ = (order.index(d) - 1 for d in (along, *places.values()))
    return _Masked(copies, order, ragged, starts, ends, tuple(leading))


def _lie_side_by_side(starts: Instr, ends: Instr) -> bool:
    """Whether the bounds are made from sizes, in one of JAX's two ways. Groups that overlap would gain nothing."""
    match starts, ends:
        case Instr(ops.Subtract(), [total, size]), Instr(ops.ReduceWindow(), [sizes, _]):
            return total is ends and size is sizes
        case Instr(ops.Concatenate(), [_, Instr(ops.Slice(), [total])]), Instr(ops.ReduceWindow()):
            return total is ends
    return False


def _less_first(dimensions: ops.Dims) -> ops.Dims:
    return tuple(d - 1 for d in dimensions if d)


@expand_ragged_dots.rule(ops.Dot)
def dot_of_masked_copies(b: Builder, instr: Instr) -> Instr | None:
    dot, (lhs, rhs) = instr.op, instr.operands
    assert isinstance(dot, ops.Dot)
    left = _as_masked(lhs)
    if not left or lhs.shape.dims[0] < _FEWEST_GROUPS or lhs.shape.dtype.kind != instr.shape.dtype.kind:
        return None
    if instr.shape.size * math.prod(lhs.shape.dims[d] for d in dot.lhs_contracting_dims) < _FEWEST_PRODUCTS:
        return None
    other = Array(b, rhs)
    summed, batch = _less_first(dot.lhs_contracting_dims), _less_first(dot.lhs_batch_dims)
    partners = dict(zip(dot.lhs_contracting_dims, dot.rhs_contracting_dims, strict=True))
    if 0 in partners and left.ragged not in summed + batch:
        group = partners.pop(0)
        op = ops.RaggedDot((left.ragged,), (group,), summed, tuple(partners.values()), batch, dot.rhs_batch_dims)
    elif dot.lhs_batch_dims[:1] == dot.rhs_batch_dims[:1] == (0,) and left.ragged in summed:
        right_summed, right_batch = _less_first(dot.rhs_contracting_dims), _less_first(dot.rhs_batch_dims)
        place, right = dict(zip(batch + summed, right_batch + right_summed, strict=True)), _as_masked(rhs)
        if not right or not _same_groups(left, right, place):
            return None
        op, other = ops.RaggedDot((left.ragged,), (), summed, right_summed, batch, right_batch), right.original(b)
    else:
        return None
    if left.leading != op.leading_dims(lhs.shape.rank - 1)[: len(left.leading)]:
        return None
    starts, ends = (bound.to(S64) for bound in arrays(b, [left.starts, left.ends]))
    return _Tiles(op, left.original(b), other, starts, ends, instr.shape, multiplies_zeros=True).result().instr


def _same_groups(left: _Masked, right: _Masked, place: dict[int, int]) -> bool:
    alike = _are_equal(left.starts, right.starts) and _are_equal(left.ends, right.ends)
    return alike and [place.get(d) for d in (*left.leading, left.ragged)] == [*right.leading, right.ragged]


def _are_equal(a: Instr, b: Instr, depth: int = _DEPTH_OF_BOUNDS) -> bool:
    """Whether `cse`, which has not run yet, would merge them."""
    if a is b or not depth:
        return a is b
    alike = identity(a, len(a.operands)) == identity(b, len(b.operands)) and may_merge(a)
    return alike and all(_are_equal(x, y, depth - 1) for x, y in zip(a.operands, b.operands, strict=True))
