"""Taking `x + 0` out of a loop. All that it does is to turn -0 into 0, so it is idle while `x` holds no -0."""

import numpy as np

from thunkwright.analysis.loops import state_index
from thunkwright.ir import Builder, Instr, define, dtypes, ops
from thunkwright.ir.arrays import Array
from thunkwright.passes.algebra.table import IEEE_FLOATS, uniform
from thunkwright.passes.loop_state import Loop, State, splice
from thunkwright.passes.updates.table import LEAST_ELEMENTS, is_update, narrow_updates, update_of

_MOVES = (ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.DynamicSlice, ops.Gather)


@narrow_updates.rule(ops.While)
def drop_adding_zero(b: Builder, instr: Instr) -> Instr | None:
    """Where it can be proven that the state starts with no -0, and that no step puts one there."""
    loop = Loop.of(instr)
    if not loop or not (additions := [x for x in loop.body.instructions if _adds_zero_to(x)]):
        return None
    assumed = {i for i, start in enumerate(loop.initial) if _is_plain_constant(start)}
    while True:
        clean = _free_of_negative_zeros(loop, assumed)
        if (kept := {i for i in assumed if loop.following[i] in clean}) == assumed:
            break
        assumed = kept
    idle = [x for x in additions if _adds_zero_to(x) in clean]

    def step(inner: Builder, state: State) -> State:  # on a copy: another loop, with another start, may share the body
        copies = splice(inner, loop.body, state)
        for addition in (copies[x] for x in idle):
            inner.computation.replace_uses(addition, _adds_zero_to(addition) or addition, list(addition.users))
        return copies[loop.body.root].operands

    return loop.rebuild(b, loop.initial, lambda _, state: state, step) if idle else None


@narrow_updates.rule(ops.While)
def add_zero_when_needed(b: Builder, instr: Instr) -> Instr | None:
    """Elsewhere the state gains a flag, which starts true, and says whether the last step wrote a -0."""
    loop = Loop.of(instr)
    chain = next(filter(None, (_chain(loop, i) for i in range(len(loop.initial)))), None) if loop else None
    if not loop or not chain:
        return None

    def step(inner: Builder, state: State) -> State:
        copies = splice(inner, loop.body, state[:-1])
        may_hold = Array(inner, state[-1])
        for link in (copies[x] for x in chain):
            if source := _adds_zero_to(link):
                new = _add_zero_if(may_hold, source)
                inner.computation.replace_uses(link, new, list(link.users))
                may_hold = may_hold.scalar(False)
            elif not _adds_its_updates(link):
                may_hold |= _holds_negative_zero(Array(inner, update_of(link)))
        return [*copies[loop.body.root].operands, may_hold.instr]

    new = loop.rebuild(b, [*loop.initial, b.constant(True)], lambda _, state: state[:-1], step)
    return b.pack(b.unpack(new)[:-1])


def _chain(loop: Loop, index: int) -> list[Instr]:
    """The updates and additions of 0 that take an element of the state to its next value, if there are both."""
    chain, x = list[Instr](), loop.following[index]
    while (source := _adds_zero_to(x)) or (is_update(x) and (_adds_its_updates(x) or _assigns(x))):
        chain.append(x)
        x = source or x.operands[0]
    is_mixed = any(map(is_update, chain)) and not all(map(is_update, chain))
    return chain[::-1] if is_mixed and state_index(x) == index else []


def _add_zero_if(condition: Array, x: Instr) -> Instr:
    add = define("add_zero", [x.shape], lambda b, x: (Array(b, x) + 0).instr)
    keep = define("keep", [x.shape], lambda b, x: x)
    return condition.b.add(ops.Conditional((add, keep)), condition.instr, x, x)


def _holds_negative_zero(x: Array) -> Array:
    if x.dtype.is_complex:
        return _holds_negative_zero(x.build(ops.Real())) | _holds_negative_zero(x.build(ops.Imag()))
    bits = x.view(dtypes.unsigned(x.dtype.bits))
    return bits.equals(1 << x.dtype.bits - 1).reduce(ops.Or(), False, range(x.rank))


def _adds_zero_to(x: Instr) -> Instr | None:
    """The large array whose -0s `x` turns into 0s, if that is all that it does."""
    if not isinstance(x.op, ops.Add | ops.Subtract) or x.shape.size < LEAST_ELEMENTS:
        return None
    if x.shape.dtype not in IEEE_FLOATS and not x.shape.dtype.is_complex:
        return None
    is_sum = isinstance(x.op, ops.Add)
    for source, other in (x.operands, x.operands[::-1]) if is_sum else (x.operands,):
        if (value := uniform(other)) is not None and not any((value if is_sum else -value).tobytes()):
            return source
    return None


def _is_plain_constant(x: Instr) -> bool:
    if (value := uniform(x)) is None or not (x.shape.dtype in IEEE_FLOATS or x.shape.dtype.is_complex):
        return False
    return not any(part == 0 and np.signbit(part) for part in (complex(value).real, complex(value).imag))


def _free_of_negative_zeros(loop: Loop, assumed: set[int]) -> set[Instr]:
    """The values in the body that hold no -0, if the elements `assumed` of the state hold none."""
    clean = set[Instr]()
    for x in loop.body.instructions:
        holds_none = [operand in clean for operand in x.operands]
        if isinstance(x.op, ops.Add):  # only -0 + -0 is -0
            is_clean = any(holds_none)
        elif isinstance(x.op, (ops.Subtract, *_MOVES)):
            is_clean = holds_none[0] or _adds_zero_to(x) is not None
        elif isinstance(x.op, ops.Select):
            is_clean = all(holds_none[1:])
        elif is_update(x):
            is_clean = holds_none[0] and (_adds_its_updates(x) or (_assigns(x) and update_of(x) in clean))
        else:
            is_clean = state_index(x) in assumed or _is_plain_constant(x)
        if is_clean:
            clean.add(x)
    return clean


def _assigns(update: Instr) -> bool:
    return not isinstance(update.op, ops.Scatter) or update.op.to_apply.root is update.op.to_apply.parameters[1]


def _adds_its_updates(update: Instr) -> bool:
    if not isinstance(update.op, ops.Scatter):
        return False
    root = update.op.to_apply.root
    return isinstance(root.op, ops.Add) and update.op.to_apply.parameters[0] in root.operands
