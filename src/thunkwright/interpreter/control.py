"""Rules for constants, tuples, tokens, calls and control flow."""

import numpy as np

from thunkwright.interpreter.machine import Step, Value, rule
from thunkwright.interpreter.numbers import Array, convert
from thunkwright.ir import Computation, Instr, ops
from thunkwright.support import cancelling


@rule(ops.Constant)
def _constant(op: ops.Constant, step: Step) -> Array:
    return op.literal.array


@rule(ops.Iota)
def _iota(op: ops.Iota, step: Step) -> Array:
    dims = step.shape.dims
    counts = convert(np.arange(dims[op.iota_dimension] if step.shape.size else 0), step.dtype)
    if not counts.size:
        return counts.reshape(dims)
    return np.broadcast_to(counts.reshape(-1, *[1] * (len(dims) - op.iota_dimension - 1)), dims)


@rule(ops.Tuple)
def _tuple(op: ops.Op, step: Step, *elements: Value) -> Value:
    return elements


@rule(ops.GetTupleElement)
def _get_tuple_element(op: ops.GetTupleElement, step: Step, x: Value) -> Value:
    return x[op.index]


@rule(ops.Copy, ops.OptBarrier, ops.AddDependency)
def _forward(op: ops.Op, step: Step, x: Value, *_: Value) -> Value:
    return x


@rule(ops.AfterAll)
def _after_all(op: ops.Op, step: Step, *_: Value) -> Array:
    return np.zeros(0, bool)


@rule(ops.Call, ops.Fusion)
def _call(op: ops.Op, step: Step, *args: Value) -> Value:
    return step.machine.call(op.called[0], args)


@rule(ops.Map)
def _map(op: ops.Map, step: Step, *args: Array) -> Array:
    return step.machine.map(op.to_apply, args)[0]


@rule(ops.While)
def _while(op: ops.While, step: Step, state: Value) -> Value:
    machine, updates = step.machine, _updates_in_place(op.body)
    if updates:  # without this, a loop that stacks its outputs would take quadratic time
        state = tuple(x.copy() if slot in updates else x for slot, x in enumerate(state))
        machine.writable.update({update: state[slot] for slot, update in updates.items()})
    try:
        while machine.call(op.condition, [state]):
            cancelling.check()
            state = machine.call(op.body, [state])
    finally:
        for update in updates.values():
            machine.writable.pop(update, None)
    return state


def _updates_in_place(body: Computation) -> dict[int, Instr]:
    """The slots of a loop's state that nothing reads but one update, whose result goes only back into that slot."""
    reads, root = body.parameters[0].users, body.root
    slots = [read.op.index for read in reads if isinstance(read.op, ops.GetTupleElement)]
    if not isinstance(root.op, ops.Tuple) or len(slots) != len(reads):
        return {}
    updates = {}
    for slot, read in zip(slots, reads, strict=True):
        update = root.operands[slot]
        if isinstance(update.op, ops.DynamicUpdateSlice) and update.operands[0] is read and slots.count(slot) == 1:
            uses = [operand for user in (*read.users, *update.users) for operand in user.operands]
            if uses.count(read) == uses.count(update) == 1:
                updates[slot] = update
    return updates


@rule(ops.Conditional)
def _conditional(op: ops.Conditional, step: Step, selector: Array, *args: Value) -> Value:
    chosen = int(not selector) if selector.dtype == bool else int(selector)
    if not 0 <= chosen < len(args):
        chosen = -1
    return step.machine.call(op.branch_computations[chosen], [args[chosen]])


@rule(ops.Scan)
def _scan(op: ops.Scan, step: Step, *operands: Value) -> Value:
    split, axis = len(operands) - op.num_carries, op.dimensions[0]
    inputs, carries = [np.moveaxis(x, axis, 0) for x in operands[:split]], operands[split:]
    shapes = step.shape.elements or (step.shape,)
    outputs = [np.empty(shape.dims, shape.dtype.numpy) for shape in shapes[: len(shapes) - op.num_carries]]
    steps = range(op.length([x.shape for x in step.instr.operands], step.shape))
    for i in reversed(steps) if op.is_reverse else steps:
        results = step.machine.call(op.to_apply, [*[x[i, ...] for x in inputs], *carries])
        results = results if step.shape.is_tuple else (results,)
        for output, result in zip(outputs, results, strict=False):
            np.moveaxis(output, axis, 0)[i, ...] = result
        carries = results[len(outputs) :]
    return (*outputs, *carries) if step.shape.is_tuple else (*outputs, *carries)[0]
