"""Moves what a loop gathers across its rows into a second loop, as the gradient of a recurrent network's weights.

The first loop, whose rows are then independent, stacks the values that the second needs. Every op still sees the same
operands in the same order, so no value changes.
"""

from enum import IntEnum
from typing import NamedTuple

from thunkwright.analysis.loops import known_trip_count, state_index
from thunkwright.backends.cpu.cores.axes import Axis
from thunkwright.ir import Builder, Instr
from thunkwright.ir.arrays import Array
from thunkwright.ir.dtypes import S32
from thunkwright.passes.loop_state import Loop, State, splice

_SMALL_STACKS = 4 << 20  # bytes. Larger ones may be as large as the loop's state


class _Depends(IntEnum):
    """On what, in this turn or an earlier one."""

    ON_NO_ROWS = 0
    ON_ITS_ROW = 1
    ACROSS_ROWS = 2  # or else it is better computed once than by every part


class Halves(NamedTuple):
    first: Loop
    second: Loop
    results: Instr  # stands for the original
    stacked_bytes: int


def split_off_mixing(b: Builder, loop: Loop, axis: Axis) -> Halves | None:
    """None if the rows need what is mixed from them, or if the stacks would be too large."""
    turns, (elements, values) = known_trip_count(loop.instr), _dependences(loop, axis)
    tested = [elements[state_index(x) or 0] for x in loop.condition.parameters[0].users]
    if not turns or turns >= 1 << 31 or any(tested) or _Depends.ON_ITS_ROW not in elements:
        return None
    needed = [x for instr, level in values.items() if level == _Depends.ACROSS_ROWS for x in instr.operands]
    needed += [x for x, level in zip(loop.following, elements, strict=True) if level == _Depends.ACROSS_ROWS]
    stacked = [x for x in dict.fromkeys(needed) if values.get(x) == _Depends.ON_ITS_ROW]
    size = turns * sum(x.shape.bytes for x in stacked)
    if not all(x.shape.is_array for x in stacked) or size > max(_SMALL_STACKS, loop.instr.shape.bytes):
        return None

    def half(left_out: _Depends, stacks: State) -> tuple[Instr, dict[int, Instr], State]:
        """The loop, its results by their old numbers, and the stacks. A counter comes last in its state."""
        kept = [n for n, level in enumerate(elements) if level != left_out]

        def old_state(inner: Builder, state: State) -> State:
            known = dict(zip(kept, state, strict=False))
            return [known.get(n) or inner.full(x.shape, 0) for n, x in enumerate(loop.initial)]  # for dead code

        def step(inner: Builder, state: State) -> State:
            turn = Array(inner, state[-1])
            piles = {x: Array(inner, pile) for x, pile in zip(stacked, state[len(kept) : -1], strict=True)}
            if left_out == _Depends.ACROSS_ROWS:
                copies = splice(inner, loop.body, old_state(inner, state))
                tops = {x: Array(inner, copies[x]).reshape((1, *x.shape.dims)) for x in piles}
                piles = {x: pile.updated(tops[x], {0: turn}) for x, pile in piles.items()}
            else:
                taken = {x: pile.at(turn).reshape(x.shape.dims).instr for x, pile in piles.items()}
                copies = splice(inner, loop.body, old_state(inner, state), taken)
            following = [copies[loop.following[n]] for n in kept]
            return [*following, *(pile.instr for pile in piles.values()), (turn + 1).instr]

        new = loop.rebuild(b, [*(loop.initial[n] for n in kept), *stacks, b.constant(0, S32)], old_state, step)
        final = b.unpack(new)
        return new, dict(zip(kept, final, strict=False)), final[len(kept) : -1]

    empty = [b.full(x.shape.with_dims((turns, *x.shape.dims)), 0) for x in stacked]
    first, of_first, stacks = half(_Depends.ACROSS_ROWS, empty)
    second, of_second, _ = half(_Depends.ON_ITS_ROW, stacks)
    final = of_second | of_first
    return Halves(Loop(first), Loop(second), b.pack(final[n] for n in range(len(elements))), size)


def _dependences(loop: Loop, axis: Axis) -> tuple[list[_Depends], dict[Instr, _Depends]]:
    """Of each element of the state, and of each instruction of the body but its parameter and its root."""
    root = loop.body.root
    has_rows = [(root, n) in axis.dimensions and not loop.is_invariant(n) for n in range(len(loop.initial))]
    elements = [_Depends.ON_ITS_ROW if x else _Depends.ON_NO_ROWS for x in has_rows]
    for large in axis.too_large_to_repeat:
        elements[large] = _Depends.ACROSS_ROWS
    instrs = [x for x in loop.body.instructions if x is not root and x not in loop.body.parameters]
    while True:
        values: dict[Instr, _Depends] = {}
        for instr in instrs:
            if (number := state_index(instr)) is not None:
                values[instr] = elements[number]
            else:
                own = _Depends.ACROSS_ROWS if instr in axis.mixing else _Depends.ON_NO_ROWS
                values[instr] = max([own, *(values[x] for x in instr.operands)])
        following = [max(level, values[x]) for level, x in zip(elements, loop.following, strict=True)]
        if following == elements:
            return elements, values
        elements = following
