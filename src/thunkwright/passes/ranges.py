"""Tests of a loop's counter that always come out the same, such as those that guard `x[i]` and `x.at[i]`."""

import operator
from collections.abc import Callable
from itertools import product

from thunkwright.analysis.loops import counter_step, state_index, trip_count
from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes.algebra.table import integer_range, uniform
from thunkwright.passes.loop_state import Loop, State

Range = tuple[int, int]  # the least and the greatest value

# Each of these is at its extremes where its operands are at theirs.
_MONOTONIC: dict[type[ops.Op], Callable[..., int]] = {
    ops.Add: operator.add, ops.Subtract: operator.sub, ops.Multiply: operator.mul, ops.Negate: operator.neg,
    ops.Maximum: max, ops.Minimum: min, ops.Convert: int, ops.Reshape: int, ops.Broadcast: int,
}  # fmt: skip
_ORDERS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}


def settle_counter_tests(b: Builder, instr: Instr) -> Instr | None:
    trips = trip_count(instr)
    if not trips or not (loop := Loop.of(instr)):
        return None
    ranges: dict[Instr, Range] = {}
    settled: dict[Instr, bool] = {}
    for x in loop.body.instructions:
        if isinstance(x.op, ops.Compare) and x.op.direction in _ORDERS and all(map(ranges.__contains__, x.operands)):
            outcomes = {_ORDERS[x.op.direction](*ends) for ends in product(*map(ranges.__getitem__, x.operands))}
            if len(outcomes) == 1:
                settled[x] = outcomes.pop()
        elif x.shape.is_array and x.shape.dtype.is_integer and (ends := _extremes(x, ranges, settled, loop, trips)):
            least, most = integer_range(x.shape.dtype)
            if least <= min(ends) and max(ends) <= most:  # so nothing wraps round
                ranges[x] = min(ends), max(ends)
    if not settled:
        return None

    def step(inner: Builder, state: State) -> State:
        return loop.step(inner, state, {test: inner.full(test.shape, outcome) for test, outcome in settled.items()})

    return loop.rebuild(b, loop.initial, lambda _, state: state, step)


def _extremes(x: Instr, ranges: dict[Instr, Range], settled: dict[Instr, bool], loop: Loop, trips: int) -> list[int]:
    """Values between which `x` stays if it does not overflow. Empty, if that is not known."""
    if (index := state_index(x)) is not None and not x.shape.dims:
        start, step = uniform(loop.initial[index]), counter_step(loop.following[index], index)
        return [] if start is None or step is None else [int(start), int(start) + step * (trips - 1)]
    if (value := uniform(x)) is not None:
        return [int(value)]
    if isinstance(x.op, ops.Select) and x.operands[0] in settled:
        return list(ranges.get(x.operands[1 if settled[x.operands[0]] else 2], ()))
    if type(x.op) not in _MONOTONIC and not isinstance(x.op, ops.Select):
        return []
    operands = x.operands[1:] if isinstance(x.op, ops.Select) else x.operands
    if not all(map(ranges.__contains__, operands)):
        return []
    if isinstance(x.op, ops.Select):
        return [end for operand in operands for end in ranges[operand]]
    return [_MONOTONIC[type(x.op)](*ends) for ends in product(*map(ranges.__getitem__, operands))]
