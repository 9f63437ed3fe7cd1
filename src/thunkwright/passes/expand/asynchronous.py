"""Takes starts and dones to the canonical form that `ir.ops.collectives` describes."""

from collections.abc import Sequence
from itertools import pairwise

from thunkwright.errors import ShapeError, UnsupportedError
from thunkwright.ir import Builder, Computation, Instr, Module, ops
from thunkwright.ir.arrays import zeros
from thunkwright.ir.ops.collectives import result_in, result_index

_IN_ORDER = (ops.Transfer, ops.Infeed, ops.Outfeed)


def expand_fusions(module: Module) -> bool:
    """A fusion of any kind is a call of its body."""
    found = [x for computation in module.computations() for x in computation.callers if type(x.op) is ops.Fusion]
    for instr in found:
        instr.parent.update(instr, op=ops.Call(instr.op.called[0]))
    return bool(found)


def expand_asynchronous_ops(module: Module) -> bool:
    """A start does all the work and keeps the result in its tuple, which may pass through loops to its done.

    A receive is the exception: it happens at its done, since what it waits for may only be sent in between.
    """
    computations = [computation for computation in module.computations() if computation.has_side_effect]
    found = [x for computation in computations for x in computation.instructions if x.op.has_side_effect]
    receives = {x: _receive_for(x, found) for x in found if x.op == ops.Done("recv")}
    talking: set[Computation] = set()
    changed = False
    for computation in computations:
        in_order: list[Instr] = []
        for instr in computation.instructions:
            b = Builder(computation, instr)
            try:
                replacement = _receive(b, instr, receives[instr]) if instr in receives else _expand(b, instr)
                if replacement and not replacement.shape.compatible(instr.shape):
                    raise ShapeError(f"{instr.op.opcode} gives {replacement.shape}, but is declared as {instr.shape}")
            except ShapeError as error:
                error.location = instr.location
                raise
            for x in b.added if replacement else [instr]:
                if isinstance(x.op, (*_IN_ORDER, ops.Done)) or not talking.isdisjoint(x.op.called):
                    in_order.append(x)
            if replacement:
                computation.replace(instr, replacement)
                changed = True
        for before, after in pairwise(in_order):
            computation.add_control_edge(before, after)
        if in_order:
            talking.add(computation)
            changed = True
    return changed


def _expand(b: Builder, instr: Instr) -> Instr | None:
    match instr.op, instr.operands:
        case ops.Start(wrapped), _:
            return _start(b, instr, wrapped)
        case ops.Send() as op, (data, _):
            return b.pack([data, zeros(b, instr.shape.elements[1]), _transfer(b, op, instr, instr.operands)])
        case ops.Recv(), (token,):
            return b.pack([*(zeros(b, shape) for shape in instr.shape.elements[:2]), token])
        case ops.Done("send"), (start,) if len(start.shape.elements) == 3:
            return b.element(start, 2)
        case ops.Done(started), (start,) if started != "send":
            index = result_index(started)
            return start if index is None else b.element(start, index)
        case ops.Update() | ops.Uninterpreted("domain"), (x,):
            return x
        case ops.Done() | ops.Update() | ops.Uninterpreted(), _:
            raise UnsupportedError(
                f"{getattr(instr.op, 'name', instr.op.opcode)} (in {instr.name}) cannot be run",
                location=instr.location,
                remedy="such a program can still be parsed, printed and rewritten",
            )
    return None


def _start(b: Builder, start: Instr, wrapped: ops.Op) -> Instr:
    operands, index = start.operands, result_index(wrapped.opcode)
    plain = ops.Call(wrapped.calls) if isinstance(wrapped, ops.Async) else wrapped
    plain.require(plain.arity in (None, len(operands)), f"takes {plain.arity} operands, not {len(operands)}")
    shape = plain.infer([x.shape for x in operands], result_in(wrapped.opcode, start.shape))
    result = b.add(plain, *operands, shape=shape, name=start.name)
    result.attributes = {key: text for key, text in start.attributes.items() if key != "async_execution_thread"}
    if isinstance(wrapped, ops.Async) and "frontend_attributes" in start.attributes:
        _hand_down(start.attributes["frontend_attributes"], wrapped.calls)
    if index is None:
        return result
    inputs, contexts = start.shape.elements[1 - index], start.shape.elements[2:]
    kept = operands[0] if len(operands) == 1 and operands[0].shape.compatible(inputs) else b.pack(operands)
    return b.pack([*([kept, result] if index else [result, kept]), *(zeros(b, context) for context in contexts)])


def _hand_down(frontend_attributes: str, body: Computation) -> None:
    """What annotates a start goes for the collectives that it wraps."""
    for instr in body.instructions:
        if isinstance(instr.op, ops.Collective):
            instr.attributes = {"frontend_attributes": frontend_attributes, **instr.attributes}


def _receive_for(done: Instr, candidates: Sequence[Instr]) -> Instr:
    """The `recv` of a done. One in another turn of a loop is known by its channel."""
    [start] = done.operands
    if isinstance(start.op, ops.Recv):
        return start
    channel = done.attributes.get("channel_id")
    for other in candidates:
        same_channel = isinstance(other.op, ops.Recv) and other.op.as_attributes().get("channel_id") == channel
        if same_channel and other.shape.compatible(start.shape):
            return other
    raise ShapeError(f"no recv has the channel and the shape of {done.name}", location=done.location)


def _receive(b: Builder, done: Instr, recv: Instr) -> Instr:
    return _transfer(b, recv.op, recv, [b.element(done.operands[0], 2)])


def _transfer(b: Builder, op: ops.Op, like: Instr, operands: Sequence[Instr]) -> Instr:
    assert isinstance(op, ops.Transfer)
    start = b.add(op, *operands, shape=like.shape, name=like.name)
    done = b.add(ops.Done(op.opcode), start)
    start.attributes, done.attributes = like.attributes, {**like.attributes, **op.as_attributes()}
    return done
