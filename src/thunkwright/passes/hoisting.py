"""Moving work that is the same in every iteration in front of its loop."""

import math

from thunkwright.analysis.loops import state_index, trip_count
from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes.cleanup import may_merge
from thunkwright.passes.loop_state import Loop, State, make_plain
from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules, is_replaceable
from thunkwright.text.sources import inherit_line

_NEGLIGIBLE_BYTES = 64
_SMALL_TABLE_BYTES = 1 << 20
_COSTLY_BYTES, _COSTLY_DEPTH = 8 << 20, 4
_NO_WORK = (
    ops.Constant, ops.ElidedConstant, ops.Iota, ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse,
    ops.DynamicSlice, ops.Bitcast, ops.Tuple,
)  # fmt: skip
_NEED_MEMORY = (ops.Tuple, ops.Sort, ops.CustomCall, ops.Fft)
_PINNED = (ops.Parameter, ops.OptBarrier, ops.AddDependency)
_MAY_FAIL_OR_HANG = (ops.While, ops.Conditional, ops.Call, ops.CustomCall)

hoist_invariants = register(Rules("hoist_invariants", may_replace=is_replaceable))
hoist_invariants.rule(ops.While)(make_plain)


@hoist_invariants.rule(ops.While)
def hoist(b: Builder, instr: Instr) -> Instr | None:
    """The hoisted values join the state, with their layouts. Elements that only they read leave it."""
    if not (loop := Loop.of(instr)) or not (worth := _worth_hoisting(loop)):
        return None
    hoisted, read = _frontier(loop, worth)
    if not hoisted:
        return None
    indices = range(len(loop.initial))
    kept = [i for i in indices if i in read or not loop.is_invariant(i) or not loop.initial[i].shape.is_array]

    def old_state(inner: Builder, state: State) -> State:
        values = dict(zip(kept, state, strict=False))
        return [values.get(i) or inner.full(loop.initial[i].shape, 0) for i in indices]  # only dead code reads zeros

    def step(inner: Builder, state: State) -> State:
        carried = state[len(kept) :]
        following = loop.step(inner, old_state(inner, state), dict(zip(hoisted, carried, strict=True)))
        return [*(following[i] for i in kept), *carried]

    initial = [*(loop.initial[i] for i in kept), *_compute_outside(b, loop, hoisted)]
    final = dict(zip(kept, b.unpack(loop.rebuild(b, initial, old_state, step)), strict=False))
    return b.pack([loop.initial[i] if loop.is_invariant(i) else final[i] for i in indices])


def _worth_hoisting(loop: Loop) -> set[Instr]:
    """Invariant instructions that do work, and whose results are small or no larger than what they come from."""
    always_runs = bool(trip_count(loop.instr))
    stored: dict[Instr, int] = {}  # for each invariant value, the bytes in memory that it is made from
    worth = set[Instr]()
    for instr in loop.body.instructions:
        op = instr.op
        if (index := state_index(instr)) is not None:
            if loop.is_invariant(index):
                stored[instr] = instr.shape.bytes
        elif all(map(stored.__contains__, instr.operands)) and may_merge(instr) and not isinstance(op, _PINNED):
            if isinstance(op, _MAY_FAIL_OR_HANG) and not always_runs:
                continue
            size = instr.shape.bytes
            source = size if isinstance(op, ops.Constant) else sum(stored[x] for x in dict.fromkeys(instr.operands))
            if isinstance(op, ops.GetTupleElement):
                pays = instr.operands[0] in worth
            else:
                most = (
                    _COSTLY_BYTES
                    if _is_costly(instr)
                    else _SMALL_TABLE_BYTES
                    if _is_table(instr)
                    else _NEGLIGIBLE_BYTES
                )
                pays = isinstance(op, ops.Copy) or (not isinstance(op, _NO_WORK) and size <= max(source, most))
            stored[instr] = size if pays else min(size, source)
            if pays:
                worth.add(instr)
    return worth


def _is_costly(instr: Instr) -> bool:
    """Whether computing an element takes longer than fetching it from a shared cache."""
    if isinstance(instr.op, ops.Dot):
        return math.prod(instr.operands[0].shape.dims[d] for d in instr.op.lhs_contracting_dims) >= _COSTLY_DEPTH
    return isinstance(instr.op, ops.Elementary | ops.Power)


def _is_table(instr: Instr) -> bool:
    """Whether something reads it from memory, so that each iteration would have to make all of it."""
    return any(
        isinstance(user.op, _NEED_MEMORY) or (isinstance(user.op, ops.Gather) and user.operands[0] is instr)
        for user in instr.users
    )


def _frontier(loop: Loop, worth: set[Instr]) -> tuple[list[Instr], set[int | None]]:
    """The arrays among `worth` that the rest of the body reads, and the elements of the state that it still reads."""
    needed = {x for i, x in enumerate(loop.following) if not loop.is_invariant(i)}
    hoisted = []
    for instr in reversed(loop.body.instructions):
        if instr in needed and instr in worth and instr.shape.is_array:
            hoisted.append(instr)
        elif instr in needed or not may_merge(instr):
            needed.update(instr.operands)
    return hoisted[::-1], set(map(state_index, [*needed, *loop.condition.parameters[0].users]))


def _compute_outside(b: Builder, loop: Loop, hoisted: list[Instr]) -> list[Instr]:
    order, needed = loop.body.instructions, set(hoisted)
    for instr in reversed(order):
        if instr in needed and state_index(instr) is None:
            needed.update(instr.operands)
    copies: dict[Instr, Instr] = {}
    for instr in filter(needed.__contains__, order):
        if (index := state_index(instr)) is not None:
            copies[instr] = loop.initial[index]
        else:
            copies[instr] = b.computation.add(instr.op, [copies[x] for x in instr.operands], instr.shape, like=instr)
            inherit_line([copies[instr]], loop.instr)
    return [copies[instr] for instr in hoisted]
