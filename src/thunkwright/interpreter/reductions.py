"""Rules for reductions and sliding windows. Padding and the holes of a dilated base are skipped, as in XLA."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from thunkwright.interpreter import monoids
from thunkwright.interpreter.indexed import combine_at
from thunkwright.interpreter.machine import Machine, Step, Value, one_or_tuple, rule
from thunkwright.interpreter.movement import pad, windows
from thunkwright.interpreter.numbers import Array
from thunkwright.ir import Computation, ops

_Region = tuple[Any, ...]


@rule(ops.Reduce)
def _reduce(op: ops.Reduce, step: Step, *operands: Array) -> Value:
    arrays, initials = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    reduced = tuple(sorted(op.dimensions))
    if monoid := monoids.recognise(op.to_apply):
        return monoid.leave(monoid.ufunc(monoid.enter(initials[0]), monoid.reduce(monoid.enter(arrays[0]), reduced)))
    kept = [size for d, size in enumerate(arrays[0].shape) if d not in reduced]
    length = math.prod(arrays[0].shape[d] for d in reduced)
    rows = [np.moveaxis(x, reduced, range(len(reduced))).reshape(length, *kept) for x in arrays]
    return one_or_tuple(_fold(step.machine, op.to_apply, [np.broadcast_to(x, kept) for x in initials], rows))


def _fold(machine: Machine, reducer: Computation, totals: list[Array], rows: list[Array]) -> list[Array]:
    """Reduce along the first dimension, in index order."""
    if len(rows[0]) > 64 and totals[0].size < 1024:
        # Long and narrow, as an argmax is: regroup, and keep the outcome if every step in index order bears it out.
        joined = [np.concatenate([total[None], x]) for total, x in zip(totals, rows, strict=True)]
        guesses = _regrouped_prefixes(machine, reducer, joined)
        checks = machine.map(reducer, [x[:-1] for x in guesses] + rows)
        if all(guess[1:].tobytes() == check.tobytes() for guess, check in zip(guesses, checks, strict=True)):
            return [x[-1, ...].copy() for x in guesses]
    for i in range(len(rows[0])):
        totals = machine.map(reducer, totals + [x[i, ...] for x in rows])
    return totals


def _regrouped_prefixes(machine: Machine, reducer: Computation, rows: list[Array]) -> list[Array]:
    """Every prefix's reduction, in a logarithmic number of steps, if the reducer is associative."""
    if len(rows[0]) < 2:
        return rows
    pairs = machine.map(reducer, [x[:-1:2] for x in rows] + [x[1::2] for x in rows])
    odd = _regrouped_prefixes(machine, reducer, pairs)
    even = machine.map(reducer, [x[: (len(rows[0]) - 1) // 2] for x in odd] + [x[2::2] for x in rows])
    results = [x.copy() for x in rows]
    for result, at_odd, at_even in zip(results, odd, even, strict=True):
        result[1::2], result[2::2] = at_odd, at_even
    return results


@rule(ops.ReduceWindow)
def _reduce_window(op: ops.ReduceWindow, step: Step, *operands: Array) -> Value:
    arrays, initials = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    dims = [w.positions(extent) for w, extent in zip(op.window, arrays[0].shape, strict=True)]
    totals = [np.full(dims, x, x.dtype) for x in initials]
    if not totals[0].size or not arrays[0].size:
        return one_or_tuple(totals)
    if monoid := monoids.recognise(op.to_apply):
        x = monoid.enter(arrays[0])
        for axis, w in enumerate(op.window):
            if w != ops.WindowDim(1):
                x = np.moveaxis(_slide(monoid, np.moveaxis(x, axis, 0), w), 0, axis)
        return monoid.leave(monoid.ufunc(monoid.enter(initials[0]), x))
    for target, source in _taps(op.window, arrays[0].shape):
        combined = step.machine.map(op.to_apply, [x[target] for x in totals] + [x[source] for x in arrays])
        for total, value in zip(totals, [x.copy() for x in combined], strict=True):
            total[target] = value
    return one_or_tuple(totals)


def _slide(monoid: monoids.Monoid, x: Array, w: ops.WindowDim) -> Any:
    """Reduce windows along the first dimension only."""
    if w.base_dilation == w.window_dilation == 1:
        firsts = np.arange(w.positions(len(x))) * w.stride - w.low
        limits = firsts + w.size
        if firsts[-1] <= 0 < limits[0]:
            return monoid.accumulate(x)[np.minimum(limits, len(x)) - 1]
        if firsts[-1] < len(x) <= limits[0]:
            return monoid.accumulate(x[::-1])[::-1][np.maximum(firsts, 0)]
    padded = pad(x, monoid.identity, [(w.low, w.high, w.base_dilation - 1)] + [(0, 0, 0)] * (x.ndim - 1))
    view = windows(padded, [(w.size - 1) * w.window_dilation + 1, *x.shape[1:]]).squeeze(tuple(range(1, x.ndim)))
    return monoid.reduce(view[:: w.stride, :: w.window_dilation], (1,))


def _taps(window: ops.Window, dims: Sequence[int]) -> Iterator[tuple[_Region, _Region]]:
    """For each place in the window, in order: the windows that have an element there, and those elements."""
    per_dimension = []
    for w, extent in zip(window, dims, strict=True):
        starts, pairs = np.arange(w.positions(extent)) * w.stride - w.low, []
        for tap in range(w.size):
            index, between = np.divmod(starts + tap * w.window_dilation, w.base_dilation)
            if len(inside := np.flatnonzero((between == 0) & (index >= 0) & (index < extent))):
                pairs.append((_as_slice(inside), _as_slice(index[inside])))
        per_dimension.append(pairs)
    for choice in itertools.product(*per_dimension):
        yield (*[target for target, _ in choice], ...), (*[source for _, source in choice], ...)


def _as_slice(progression: Array) -> slice:
    return slice(progression[0], progression[-1] + 1, progression[1] - progression[0] if len(progression) > 1 else 1)


@rule(ops.SelectAndScatter)
def _select_and_scatter(op: ops.SelectAndScatter, step: Step, x: Array, source: Array, initial: Array) -> Array:
    flat, places, chosen = x.reshape(-1), np.arange(x.size).reshape(x.shape), np.full(source.shape, -1)
    for target, region in _taps(op.window, x.shape):
        so_far = chosen[target]
        [keep] = step.machine.map(op.select, [np.asarray(flat[so_far]), x[region]])
        chosen[target] = np.where(keep & (so_far >= 0), so_far, places[region])
    start, found = np.broadcast_to(initial, x.shape), chosen >= 0
    return combine_at(step.machine, op.scatter, [start], chosen[found], [source[found]])[0]
