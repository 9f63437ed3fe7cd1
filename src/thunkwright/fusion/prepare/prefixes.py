"""A `reduce-window` whose windows all reach one end of a dimension takes linear work, whatever its reducer."""

import dataclasses
from collections.abc import Callable, Sequence

from thunkwright.fusion.loops import idioms
from thunkwright.ir import Builder, Instr, ops, reducer
from thunkwright.ir.arrays import Array, arrays, concatenate, one_or_tuple, repeat, results_on_arrays
from thunkwright.passes import Rules

_RUN = 64  # elements that are combined in turn
_Combine = Callable[[Sequence[Array], Sequence[Array]], list[Array]]

rewrite_prefixes = Rules("rewrite_prefixes")


@rewrite_prefixes.rule(ops.ReduceWindow)
def one_dimension_at_a_time(b: Builder, instr: Instr) -> Instr | None:
    """As for a summed-area table."""
    op, (x, *others) = instr.op, instr.operands
    assert isinstance(op, ops.ReduceWindow)
    wide = [d for d, w in enumerate(op.window) if w != ops.WindowDim(1)]
    along = next(
        (
            d
            for d in wide
            if x.shape.dims[d] >= idioms.SHORTEST_PREFIX and _runs_from_an_end(op.window[d], x.shape.dims[d])
        ),
        None,
    )
    combine, dtype = idioms.monoid(op.to_apply), x.shape.dtype
    if len(wide) < 2 or along is None or not combine or idioms.accumulator_type(dtype) is not dtype:
        return None
    first = tuple(w if d == along else ops.WindowDim(1) for d, w in enumerate(op.window))
    rest = tuple(ops.WindowDim(1) if d == along else w for d, w in enumerate(op.window))
    partly = b.add(dataclasses.replace(op, window=first), x, b.constant(idioms.identity(combine, dtype)))
    return b.add(dataclasses.replace(op, window=rest), partly, *others)


@rewrite_prefixes.rule(ops.ReduceWindow)
def run_forwards(b: Builder, instr: Instr) -> Instr | None:
    """The loop IR has a stage for a forward prefix of one plain op in its accumulator's type. Others become a loop."""
    op, count = instr.op, len(instr.operands) // 2
    assert isinstance(op, ops.ReduceWindow)
    xs, initial = arrays(b, instr.operands[:count]), arrays(b, instr.operands[count:])
    wide = [d for d, w in enumerate(op.window) if w != ops.WindowDim(1)]
    if len(wide) != 1 or not xs[0].shape.size:
        return None
    [axis], dtype, plain = wide, xs[0].dtype, idioms.monoid(op.to_apply)
    window, extent = op.window[axis], xs[0].dims[axis]
    if not _runs_from_an_end(window, extent) or extent < idioms.SHORTEST_PREFIX:
        return None
    if idioms.cumulative_dimension(instr) is not None and idioms.accumulator_type(dtype) is dtype:
        return None

    is_backwards = not _runs_from_the_start(window, extent)
    window = _mirrored(window) if is_backwards else window

    def flip(x: Array) -> Array:
        return x.build(ops.Reverse((axis,))) if is_backwards else x

    def combine(earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
        pair = [*later, *earlier] if is_backwards else [*earlier, *later]
        return arrays(later[0].b, results_on_arrays(later[0].b, op.to_apply, [x.instr for x in pair]))

    xs = list(map(flip, xs))
    prefixes = [_in_one_stage(xs[0], initial[0], axis, plain)] if plain else _in_loops(xs, initial, axis, combine)
    ends = (window.low + 1 - window.size, window.high, 0)  # a window may stop short of its element, or go beyond it
    padding = ops.Pad(tuple(ends if d == axis else (0, 0, 0) for d in range(xs[0].rank)))
    pairs = zip(prefixes, initial, strict=True)
    return one_or_tuple([flip(x.build(padding, start) if any(ends) else x) for x, start in pairs])


def _runs_from_the_start(window: ops.WindowDim, extent: int) -> bool:
    """Whether no window starts after the first element or ends after the last, and there are many of them."""
    is_dense = 2 * window.low >= window.size > 1 and window == ops.WindowDim(
        window.size, low=window.low, high=window.high
    )
    last_end = extent + window.high
    return is_dense and 0 < last_end <= extent and last_end <= window.size <= last_end + window.low


def _mirrored(window: ops.WindowDim) -> ops.WindowDim:
    return window._replace(low=window.high, high=window.low)


def _runs_from_an_end(window: ops.WindowDim, extent: int) -> bool:
    return _runs_from_the_start(window, extent) or _runs_from_the_start(_mirrored(window), extent)


def _in_one_stage(x: Array, initial: Array, axis: int, combine: ops.Op) -> Array:
    wide = idioms.accumulator_type(x.dtype)
    window = tuple(ops.WindowDim(n, low=n - 1) if d == axis else ops.WindowDim(1) for d, n in enumerate(x.dims))
    return x.to(wide).build(ops.ReduceWindow(reducer(combine, wide), window), initial.to(wide)).to(x.dtype)


def _in_loops(xs: list[Array], initial: list[Array], axis: int, combine: _Combine) -> list[Array]:
    order = (axis, *(d for d in range(xs[0].rank) if d != axis))
    rows = [x.transpose(order) for x in xs]
    rows = _down_rows(rows, [start.broadcast((1, *rows[0].dims[1:])) for start in initial], combine)
    return [row.transpose(map(order.index, range(row.rank))) for row in rows]


def _down_rows(xs: list[Array], starts: list[Array], combine: _Combine) -> list[Array]:
    """Prefixes along the first dimension, after the rows `starts`. Runs of rows go side by side, then join."""
    count, *rest = xs[0].dims
    if count <= _RUN:
        return _in_turn(xs, starts, 0, combine)
    runs, swap = -(-count // _RUN), (1, 0, *range(2, len(rest) + 2))
    xs = [x.pad_to((runs * _RUN, *rest)).reshape((runs, _RUN, *rest)).transpose(swap) for x in xs]
    within = _in_turn(xs, [x[:1] for x in xs], 1, combine)
    through = _down_rows([x[_RUN - 1, : runs - 1] for x in within], starts, combine)
    before = [concatenate(pair, 0) for pair in zip(starts, through, strict=True)]
    whole = combine([x.broadcast(xs[0].dims, range(1, xs[0].rank)) for x in before], within)
    return [x.transpose(swap).reshape((runs * _RUN, *rest))[:count] for x in whole]


def _in_turn(xs: list[Array], totals: list[Array], first: int, combine: _Combine) -> list[Array]:
    """Each row from `first` on is combined with the totals so far, and gives way to them."""

    def step(i: Array, *state: Array) -> list[Array]:
        rows, place = state[: len(xs)], i + first
        following = combine(state[len(xs) :], [x.at(place) for x in rows])
        return [*(x.updated(row, {0: place}) for x, row in zip(rows, following, strict=True)), *following]

    return repeat(xs[0].dims[0] - first, [*xs, *totals], [], step)[: len(xs)]
