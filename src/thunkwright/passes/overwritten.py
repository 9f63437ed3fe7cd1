"""A loop that writes every row of an array, as `scan` does its results, needs no values there to start from."""

from collections import Counter

from thunkwright.analysis.loops import counter_step, known_trip_count, state_index
from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.ops.control import UNDEFINED
from thunkwright.passes.algebra.table import uniform
from thunkwright.passes.loop_state import Loop
from thunkwright.passes.rewrite import Rules

_FEWEST_BYTES = 64 << 10

skip_first_values = Rules("skip_first_values")


@skip_first_values.rule(ops.While)
def start_from_nothing(b: Builder, instr: Instr) -> Instr | None:
    if not (loop := Loop.of(instr)):
        return None
    initial = first_values(b, loop)
    for index, x in enumerate(initial):
        if x.op == UNDEFINED and (initial.count(x) > 1 or len(x.users) > 1):  # cse has merged them
            initial[index] = b.add(UNDEFINED, shape=x.shape)
    if not b.added:
        return None
    start = instr.operands[0]
    b.computation.update(instr, operands=[b.pack(initial)])
    b.computation.prune(start)
    return instr


def first_values(b: Builder, loop: Loop) -> list[Instr]:
    """The loop's initial state, with undefined memory in place of what cannot matter."""
    turns, initial = known_trip_count(loop.instr), list(loop.initial)
    reads = Counter(state_index(x) for callee in (loop.condition, loop.body) for x in callee.parameters[0].users)
    for index, x in enumerate(initial):
        is_large = x.shape.bytes >= _FEWEST_BYTES and x.op != UNDEFINED
        if turns and is_large and reads[index] == 1 and _is_overwritten(loop, index, turns):
            initial[index] = b.add(UNDEFINED, shape=x.shape)
    return initial


def _is_overwritten(loop: Loop, index: int, turns: int) -> bool:
    """Whether each turn writes another row of this element, and none reads it."""
    written = loop.following[index]
    if not isinstance(written.op, ops.DynamicUpdateSlice) or loop.following.count(written) != 1:
        return False
    old, row, *starts = written.operands
    partial = [d for d, size in enumerate(row.shape.dims) if size != old.shape.dims[d]]
    is_private = state_index(old) == index and len(old.users) == len(written.users) == 1 and row is not old
    if not is_private or len(partial) != 1 or (row.shape.dims[partial[0]], old.shape.dims[partial[0]]) != (1, turns):
        return False
    return _progression(starts[partial[0]], loop) in ((0, 1), (turns - 1, -1))


def _progression(x: Instr, loop: Loop, depth: int = 4) -> tuple[int, int] | None:
    """The first value of an integer, and what each turn adds to it."""
    if x.shape.dtype.bits < 32:  # it might wrap
        return None
    if (value := uniform(x)) is not None:
        return int(value), 0
    if (index := state_index(x)) is not None:
        first, step = uniform(loop.initial[index]), counter_step(loop.following[index], index)
        return None if first is None or step is None else (int(first), step)
    if depth and isinstance(x.op, ops.Add | ops.Subtract):
        left, right = (_progression(y, loop, depth - 1) for y in x.operands)
        sign = 1 if isinstance(x.op, ops.Add) else -1
        return (left[0] + sign * right[0], left[1] + sign * right[1]) if left and right else None
    return None
