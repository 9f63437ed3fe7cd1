"""Checks that work which may run at the same time shares no memory that any of it writes. It uses no planner's code."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from thunkwright.interpreter import Interpreter, machine
from thunkwright.ir import Module, ops
from thunkwright.thunks.tree import Copy, Launch, Parts, SideBySide, Slice, Thunk

Span = tuple[int, int, int]  # an allocation, and where in it the bytes start and end


def _span(where: Slice, length: int | None = None) -> Span:
    return where.allocation.index, where.offset, where.offset + (where.size if length is None else length)


def _meet(first: Span, second: Span) -> bool:
    return first[0] == second[0] and max(first[1], second[1]) < min(first[2], second[2])


def _touched(thunk: Thunk) -> Iterator[Slice]:
    return (where for inner in thunk.walk() for where in (*inner.reads, *inner.writes))


def check_overlaps(module: Module, root: Thunk, arguments: Sequence[Any]) -> None:
    """Raises an AssertionError that names the thunk at fault."""
    for thunk in root.walk():
        if isinstance(thunk, SideBySide):
            _check_members(thunk.members.thunks)
        elif isinstance(thunk, Parts):
            _check_scratch(thunk)
    if parts := [thunk for thunk in root.walk() if isinstance(thunk, Parts)]:
        _check_turns(module, parts, arguments)


def _check_members(members: Sequence[Thunk]) -> None:
    assert all(isinstance(member, Launch | Copy) for member in members), "only launches and copies run side by side"
    for writer, other in itertools.permutations(members, 2):
        for written, where in itertools.product(writer.writes, _touched(other)):
            assert not _meet(_span(written), _span(where)), (
                f"{writer.annotation} writes {written} beside {other.annotation}"
            )


def _check_scratch(parts: Parts) -> None:
    """Each slice is a part's own or shared. One that is shared and written is an array that is updated in place."""
    own, of_all = _span(parts.scratch), _span(parts.scratch, parts.count * parts.scratch.size)
    assert of_all[2] <= parts.scratch.allocation.size, f"the scratch of {parts.annotation} does not fit"

    def is_own(where: Slice) -> bool:
        inside = where.allocation.index == own[0] and own[1] <= where.offset and _span(where)[2] <= own[2]
        assert inside or not _meet(_span(where), of_all), f"{where} reaches into another part's scratch"
        return inside

    assert is_own(parts.number), f"the parts of {parts.annotation} share their number"
    shared = {_span(where) for where in _touched(parts.body) if not is_own(where)}
    for thunk in parts.body.walk():
        for written in (where for where in thunk.writes if not is_own(where)):
            assert _only_updates(thunk, written), f"every part's {thunk.annotation} writes all of {written}"
            assert all(x == _span(written) or not _meet(x, _span(written)) for x in shared), f"{written} is reused"


def _only_updates(thunk: Thunk, written: Slice) -> bool:
    if isinstance(thunk, Launch) and isinstance(thunk.instr.op, ops.While):  # one kernel. `_check_turns` sees into it
        return True
    if not isinstance(thunk, Launch) or _span(written) not in map(_span, thunk.inputs):
        return False
    root = thunk.instr.op.calls.root
    results = root.operands if isinstance(root.op, ops.Tuple) else [root]
    return isinstance(results[thunk.outputs.index(written)].op, ops.DynamicUpdateSlice)


def _check_turns(module: Module, parts: Sequence[Parts], arguments: Sequence[Any]) -> None:
    """Interpret each part by itself. No two may change one element, and the others must make no difference to it."""
    counts, in_order = {thunk.instr: thunk.count for thunk in parts}, machine.RULES[ops.While]

    def checking(op: ops.While, step: machine.Step, state: Any) -> Any:
        final = in_order(op, step, state)
        if step.instr in counts:
            turns = [step.machine.call(op.body, [(np.int32(n), *state[1:])]) for n in range(counts[step.instr])]
            for element in range(1, len(state)):
                changes = [_differs(turn[element], state[element]) for turn in turns]
                assert np.sum(changes, 0).max(initial=0) <= 1, f"parts of {step.instr.name} write one element"
                assert np.array_equal(np.any(changes, 0), _differs(final[element], state[element])) and not any(
                    (_differs(turn[element], final[element]) & changed).any()
                    for turn, changed in zip(turns, changes, strict=True)
                ), f"a part of {step.instr.name} reads what another writes"
        return final

    as_reshape = machine.RULES[ops.Reshape]  # fusion makes no other kind of bitcast
    with mock.patch.object(machine, "RULES", {**machine.RULES, ops.While: checking, ops.Bitcast: as_reshape}):
        Interpreter(module).run(arguments)


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    bits = [np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8) for x in (first, second)]
    return (bits[0] != bits[1]).any(1)
