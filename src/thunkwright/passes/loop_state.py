"""A `while` seen as a list of state elements, and the one way to give it another list."""

from collections.abc import Callable, Sequence

from thunkwright.analysis.loops import known_trip_count, record_trip_count, state_index
from thunkwright.ir import Builder, Computation, Instr, Shape, define, ops
from thunkwright.passes.cleanup import remove_dead
from thunkwright.passes.rewrite import is_replaceable

State = Sequence[Instr]


class Loop:
    """A loop in plain form: its state is a flat tuple that is only built by `tuple` and read element by element.

    Its computations may be shared, so a change makes new ones.
    """

    def __init__(self, instr: Instr) -> None:
        self.instr = instr
        self.condition, self.body = instr.op.called
        self.initial = instr.operands[0].operands
        self.following = self.body.root.operands

    @staticmethod
    def of(instr: Instr) -> "Loop | None":
        return Loop(instr) if _may_rebuild(instr) and _is_plain(instr) else None

    def is_invariant(self, index: int) -> bool:
        return state_index(self.following[index]) == index

    def step(self, b: Builder, state: State, bound: dict[Instr, Instr] | None = None) -> list[Instr]:
        """Add one iteration on `state`. `bound` gives values that stand in for instructions of the body."""
        return list(splice(b, self.body, state, bound)[self.body.root].operands)

    def rebuild(
        self,
        b: Builder,
        initial: State,
        old_state: Callable[[Builder, State], State],
        step: Callable[[Builder, State], State],
    ) -> Instr:
        """A loop on another state. `old_state` recovers what the condition reads, and `step` is the body."""

        def test(inner: Builder, state: State) -> Instr:
            return splice(inner, self.condition, old_state(inner, state))[self.condition.root]

        return _new_loop(b, self.instr, initial, test, step)


def splice(
    b: Builder, computation: Computation, state: State, bound: dict[Instr, Instr] | None = None
) -> dict[Instr, Instr]:
    """Copy the body or condition of a plain loop onto `state`. Returns each instruction's copy."""
    parameter = computation.parameters[0]
    reads = {read: state[index] for read in parameter.users if (index := state_index(read)) is not None}
    return b.inline(computation, {parameter: parameter} | reads | (bound or {}))


def make_plain(b: Builder, instr: Instr) -> Instr | None:
    """The rule that brings a loop into plain form."""
    if not _may_rebuild(instr) or _is_plain(instr):
        return None
    condition, body = instr.op.called

    def call(inner: Builder, callee: Computation, state: State) -> Instr:
        argument = _nest(inner, instr.shape, list(state))
        return inner.inline(callee, {callee.parameters[0]: argument})[callee.root]

    new = _new_loop(
        b,
        instr,
        _flatten(b, instr.operands[0]),
        lambda inner, state: call(inner, condition, state),
        lambda inner, state: _flatten(inner, call(inner, body, state)),
    )
    return _nest(b, instr.shape, b.unpack(new))


def _may_rebuild(instr: Instr) -> bool:
    if not is_replaceable(instr) or any(leaf.dynamic for _, leaf in instr.shape.leaves()):
        return False
    ends = [x for callee in instr.op.called for x in (callee.root, *callee.parameters, *callee.parameters[0].users)]
    return not any(x.control_predecessors or x.control_successors for x in ends)


def _is_plain(instr: Instr) -> bool:
    condition, body = instr.op.called
    built = isinstance(instr.operands[0].op, ops.Tuple) and isinstance(body.root.op, ops.Tuple)
    if not built or instr is instr.parent.root or any(element.is_tuple for element in instr.shape.elements):
        return False
    wholes = (instr, *body.parameters, *condition.parameters)
    return all(type(user.op) is ops.GetTupleElement for whole in wholes for user in whole.users)


def _new_loop(
    b: Builder,
    old: Instr,
    initial: State,
    test: Callable[[Builder, State], Instr],
    step: Callable[[Builder, State], State],
) -> Instr:
    start = b.pack(initial)

    def remake(like: Computation, build: Callable[[Builder, State], Instr]) -> Computation:
        made = define(like.name, [start.shape], lambda inner, state: build(inner, inner.unpack(state)))
        made.execution_thread = like.execution_thread
        remove_dead(made)
        return made

    condition, body = old.op.called
    op = ops.While(remake(condition, test), remake(body, lambda inner, state: inner.pack(step(inner, state))))
    new = b.add(op, start, shape=start.shape, name=old.name)
    new.attributes = old.attributes
    record_trip_count(new, known_trip_count(old))
    return new


def _flatten(b: Builder, value: Instr) -> list[Instr]:
    return [leaf for part in b.unpack(value) for leaf in _flatten(b, part)] if value.shape.is_tuple else [value]


def _nest(b: Builder, shape: Shape, leaves: list[Instr]) -> Instr:
    return b.pack([_nest(b, element, leaves) for element in shape.elements]) if shape.is_tuple else leaves.pop(0)
