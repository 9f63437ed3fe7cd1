"""Rules for constants, tuples, tokens, calls and control flow."""

import numpy as np

from thunkwright.interpreter.machine import Step, Value, rule
from thunkwright.interpreter.numbers import Array, convert
from thunkwright.ir import ops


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
    while step.machine.call(op.condition, [state]):
        state = step.machine.call(op.body, [state])
    return state


@rule(ops.Conditional)
def _conditional(op: ops.Conditional, step: Step, selector: Array, *args: Value) -> Value:
    chosen = int(not selector) if selector.dtype == bool else int(selector)
    if not 0 <= chosen < len(args):
        chosen = -1
    return step.machine.call(op.branch_computations[chosen], [args[chosen]])
