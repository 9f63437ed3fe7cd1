"""Which thunks run on side streams, and where the main stream waits for them."""

from collections.abc import Iterator

from thunkwright.backends.gpu.operations.base import Communication
from thunkwright.ir import Builder, Computation, Instr, Module, ops
from thunkwright.scheduling.annotations import frontend_attribute
from thunkwright.thunks.passes import Context
from thunkwright.thunks.tree import AsyncDone, AsyncStart, Launch, Program, Sequential, Slice, StreamCall, Thunk

_KEY = "_xla_stream_annotation"
_COLLECTIVES = 1  # the lane that they all share, in one order
_SIDE_LANES = 4
_INLINED = (ops.Call, ops.Fusion)


def mark_side_streams(module: Module) -> bool:
    """Annotate all that an `async-start` or an annotated call computes, and fence it off from fusion with the rest.

    Expansion makes those plain calls, and inlines them.
    """
    marked = 0
    for computation in module.computations():
        for instr in computation.callers:
            is_start = isinstance(instr.op, ops.Start) and isinstance(instr.op.wrapped, ops.Async)
            given = frontend_attribute(instr, _KEY)
            if (is_start or (given and isinstance(instr.op, _INLINED))) and not instr.op.called[0].has_side_effect:
                computation.update(instr, op=instr.op.map_called(Computation.clone))
                _hand_down(instr.op.called[0], given or str(marked))
                _fence(instr.op.called[0])
                marked += 1
    return marked > 0


def _hand_down(body: Computation, name: str) -> None:
    text = f'{_KEY}="{_number(name)}"'
    for instr in body.instructions:
        if frontend_attribute(instr, _KEY) is None:
            others = instr.attributes.get("frontend_attributes", "{}").strip()[1:-1].strip()
            instr.attributes = {**instr.attributes, "frontend_attributes": f"{{{others}{',' * bool(others)}{text}}}"}
        if isinstance(instr.op, _INLINED):
            body.update(instr, op=instr.op.map_called(Computation.clone))
            _hand_down(instr.op.called[0], name)


def _fence(body: Computation) -> None:
    """Each array has a barrier of its own, so that one that nothing reads can still be dropped."""
    b = Builder(body)

    def fenced(x: Instr) -> Instr:
        return b.pack(map(fenced, b.unpack(x))) if x.shape.is_tuple else b.add(ops.OptBarrier(), x, shape=x.shape)

    body.root = fenced(body.root)
    for parameter in body.parameters:
        users = list(parameter.users)
        body.replace_uses(parameter, fenced(parameter), users)


def _number(name: str) -> int:
    return int(name[-9:]) if name.isascii() and name.isdigit() else 0


def _lane(thunk: Thunk) -> int:
    """Loops, branches and calls of Python need the main stream."""
    if isinstance(thunk, StreamCall) and isinstance(thunk.operation, Communication):
        return _COLLECTIVES * thunk.operation.overlaps
    if thunk.instr is None or not isinstance(thunk, Launch | StreamCall):
        return 0
    names = filter(None, (frontend_attribute(instr, _KEY) for instr in _with_body(thunk.instr)))
    return next((_COLLECTIVES + 1 + _number(name) % _SIDE_LANES for name in names), 0)


def _with_body(instr: Instr) -> list[Instr]:
    return [instr, *instr.op.calls.instructions] if isinstance(instr.op, ops.Fusion) else [instr]


def assign_streams(program: Program, context: Context) -> bool:
    """Put each such thunk in an `AsyncStart`. Its done comes as late as the memory that it touches allows.

    Neighbours on one stream share a start, but for collectives, whose users should not wait for the next one.
    """
    sequences = [thunk for thunk in program.root.walk() if isinstance(thunk, Sequential)]
    return any([_assign(sequence) for sequence in sequences])  # noqa: C419


def _assign(sequence: Sequential) -> bool:
    thunks: list[Thunk] = []
    running: list[AsyncStart] = []
    for thunk in sequence.thunks:
        lane = _lane(thunk)
        for start in [start for start in running if start.stream != lane and _must_wait(thunk, start)]:
            running.remove(start)
            thunks.append(AsyncDone(start, annotation=start.annotation))
        if not lane:
            thunks.append(thunk)
        elif running and thunks[-1] is running[-1] and running[-1].stream == lane != _COLLECTIVES:
            running[-1].body.thunks.append(thunk)
        else:
            running.append(AsyncStart(Sequential([thunk]), lane, annotation=thunk.annotation))
            thunks.append(running[-1])
    thunks += [AsyncDone(start, annotation=start.annotation) for start in running]
    changed, sequence.thunks = thunks != sequence.thunks, thunks
    return changed


def _must_wait(thunk: Thunk, start: AsyncStart) -> bool:
    """A loop that uses the same lane waits too, since a lane has one workspace."""
    if any(
        inner is not thunk and start.stream in (_lane(inner), getattr(inner, "stream", 0)) for inner in thunk.walk()
    ):
        return True
    theirs = list(_accesses(start))
    return any(
        x.allocation is y.allocation and (writes or writes_too) and -y.size < y.offset - x.offset < x.size
        for x, writes in _accesses(thunk)
        for y, writes_too in theirs
    )


def _accesses(thunk: Thunk) -> Iterator[tuple[Slice, bool]]:
    for inner in thunk.walk():
        yield from ((where, False) for where in inner.reads)
        yield from ((where, True) for where in inner.writes)
