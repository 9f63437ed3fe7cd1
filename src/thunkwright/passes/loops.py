"""Loop simplification: less state, exact trip counts, and unrolling."""

from collections.abc import Hashable

from thunkwright.analysis.loops import known_trip_count, record_trip_count, state_index, trip_count
from thunkwright.errors import PassError
from thunkwright.ir import Builder, Computation, Instr, ops
from thunkwright.passes.base import ComputationPass
from thunkwright.passes.calls import clone_control_flow
from thunkwright.passes.cleanup import identity, may_merge
from thunkwright.passes.folding import SMALL, is_known
from thunkwright.passes.loop_state import Loop, State, make_plain
from thunkwright.passes.ranges import settle_counter_tests
from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules, is_replaceable
from thunkwright.text.sources import inherit_line

_MAX_UNROLLED_TRIPS = 8
_MAX_UNROLLED_SIZE = 512  # instructions
_MAX_REFINEMENTS = 4
_PLUMBING = (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement)
_FUSIBLE = (
    ops.Elementwise, ops.Iota, ops.Broadcast, ops.Reshape, ops.Transpose, ops.Reverse, ops.Slice, ops.Pad,
    ops.Concatenate, ops.DynamicSlice, ops.DynamicUpdateSlice,
)  # fmt: skip

simplify_loops = register(Rules("simplify_loops", may_replace=is_replaceable))
simplify_loops.rule(ops.While)(make_plain)


@simplify_loops.rule(ops.While)
def unroll_short_loop(b: Builder, instr: Instr) -> Instr | None:
    """A loop of no or one trip goes. So does a short one whose iterations can then fuse with each other."""
    trips = trip_count(instr)
    if trips is None or trips > _MAX_UNROLLED_TRIPS or not (loop := Loop.of(instr)):
        return None
    if trips > 1:
        work = [x for x in loop.body.instructions if not isinstance(x.op, _PLUMBING)]
        if trips * len(work) > _MAX_UNROLLED_SIZE or not all(isinstance(x.op, _FUSIBLE) for x in work):
            return None
    final = _steps(b, loop, loop.initial, trips)
    inherit_line(b.added, instr)
    return b.pack(final)


@simplify_loops.rule(ops.While)
def shrink_state(b: Builder, instr: Instr) -> Instr | None:
    """Drop the elements that are constant, equal to an earlier one, or never needed."""
    if not (loop := Loop.of(instr)):
        return None
    indices = range(len(loop.initial))
    sunk = {i for i in indices if loop.is_invariant(i) and _is_free_to_remake(loop.initial[i])}
    first = _first_equal_elements(loop)
    live = {first[i] for i in _live_elements(loop)}
    kept = [i for i in indices if i in live and i not in sunk]
    if len(kept) == len(indices):
        return None

    def old_state(inner: Builder, state: State) -> State:
        values = dict(zip(kept, state, strict=True))
        for i in indices:
            if first[i] not in values:  # only dead code reads the zeros
                start = loop.initial[i]
                values[i] = _remake(inner, start) if i in sunk else inner.full(start.shape, 0)
        return [values[first[i]] for i in indices]

    def step(inner: Builder, state: State) -> State:
        following = loop.step(inner, old_state(inner, state))
        return [following[i] for i in kept]

    final = old_state(b, b.unpack(loop.rebuild(b, [loop.initial[i] for i in kept], old_state, step)))
    return b.pack([loop.initial[i] if loop.is_invariant(i) else final[i] for i in indices])


simplify_loops.rule(ops.While)(settle_counter_tests)


@simplify_loops.rule(ops.GetTupleElement)
def forward_invariant(b: Builder, instr: Instr) -> Instr | None:
    match instr:
        case Instr(ops.GetTupleElement(index), [Instr(ops.While(body=body), [start])]):
            if isinstance(body.root.op, ops.Tuple) and state_index(body.root.operands[index]) == index:
                return b.element(start, index)
    return None


def _is_free_to_remake(instr: Instr) -> bool:
    source = instr.operands[0] if instr.operands else instr
    return is_known(instr) and (isinstance(source.op, ops.Iota) or source.shape.size <= SMALL)


def _remake(b: Builder, instr: Instr) -> Instr:
    return b.add(instr.op, *(_remake(b, operand) for operand in instr.operands), shape=instr.shape)


def _live_elements(loop: Loop) -> set[int]:
    """The elements that the condition, a side effect or a reader of the result depends on."""
    read_after = [user.op.index for user in loop.instr.users if isinstance(user.op, ops.GetTupleElement)]
    live = {i for i in read_after if not loop.is_invariant(i)}
    live |= {i for i, x in enumerate(loop.initial) if not x.shape.is_array}
    live |= {i for read in loop.condition.parameters[0].users if (i := state_index(read)) is not None}
    pending = [loop.following[i] for i in live]
    pending += [x for x in loop.body.instructions if not may_merge(x)]
    seen = set[Instr]()
    while pending:
        if (instr := pending.pop()) not in seen:
            seen.add(instr)
            if (index := state_index(instr)) is None:
                pending += instr.operands
            else:
                live.add(index)
                pending.append(loop.following[index])
    return live


def _first_equal_elements(loop: Loop) -> list[int]:
    """For each element, the first that always equals it.

    Assume that those which start equal stay so, and split them until one iteration bears the assumption out.
    """
    alone = list(range(len(loop.initial)))
    first = _first_occurrences([(x.op if isinstance(x.op, ops.Constant) else x) for x in loop.initial])
    for _ in range(_MAX_REFINEMENTS):
        if first == alone:
            break
        numbers: dict[Instr, int] = {}
        table: dict[Hashable, int] = {}
        for instr in loop.body.instructions:
            if (index := state_index(instr)) is not None:
                key: Hashable = first[index]
            else:
                key = identity(instr, tuple([numbers[x] for x in instr.operands])) if may_merge(instr) else instr
            numbers[instr] = table.setdefault(key, len(table))
        refined = _first_occurrences([(i, numbers[x]) for i, x in zip(first, loop.following, strict=True)])
        if refined == first:
            return first
        first = refined
    return alone


def _first_occurrences(keys: list[Hashable]) -> list[int]:
    places: dict[Hashable, int] = {}
    return [places.setdefault(key, place) for place, key in enumerate(keys)]


@register
@ComputationPass
def record_trip_counts(computation: Computation) -> bool:
    """Record each trip count that can be proven, and remove any other."""
    changed = False
    for instr in computation.callers:
        if isinstance(instr.op, ops.While) and (count := trip_count(instr)) != known_trip_count(instr):
            record_trip_count(instr, count)
            changed = True
    return changed


def unroll(instr: Instr, factor: int) -> Instr:
    """Put `factor` iterations in the body of a loop with a known trip count, and the remainder in front of it.

    The state keeps its shape. Returns the new loop, which has replaced the old and has its count recorded.
    """
    trips, loop = known_trip_count(instr), Loop.of(instr)
    if trips is None or loop is None or factor < 1:
        remedy = "run simplify_loops and record_trip_counts first, and give a factor of 1 or more"
        raise PassError(f"cannot unroll {instr.name} by {factor}", location=instr.location, remedy=remedy)
    b = Builder(instr.parent, instr)
    start = _steps(b, loop, loop.initial, trips % factor)
    inherit_line(b.added, instr)
    new = loop.rebuild(b, start, lambda _, state: state, lambda inner, state: _steps(inner, loop, state, factor))
    record_trip_count(new, trips // factor)
    clone_control_flow([*b.added[:-1], *new.op.called[1].callers])
    b.computation.replace(instr, new)
    for added in reversed(b.added):
        b.computation.prune(added)
    return new


def _steps(b: Builder, loop: Loop, state: State, count: int) -> State:
    for _ in range(count):
        state = loop.step(b, state)
    return state
