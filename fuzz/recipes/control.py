"""Loops, branches and calls, whose state is swapped, shared and updated in place; tokens; random bits."""

from collections.abc import Sequence

import numpy as np

from fuzz.recipes import movement
from fuzz.scope import INTEGERS, Scope, Unfit
from thunkwright.ir import Computation, Shape, dtypes, ops
from thunkwright.ir.arrays import Array, function, pack
from thunkwright.ir.dtypes import PRED, S32, U64


def _state(s: Scope) -> list[Array]:
    """Values to pass in, some of one shape and some the very same."""
    state = [s.pick() for _ in range(s.between(1, 3))]
    return [s.settled(x) for x in state + [s.array(x.dtype, x.dims) for x in s.some(state)]]


def _successors(s: Scope, inputs: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    """Grow a body that reads `inputs`, and choose a result of each shape."""
    s.pool += inputs
    s.grow(s.between(0, 3))
    results = []
    for shape in shapes:
        try:
            x = s.choose([x for x in inputs if x.shape == shape] or [s.array(shape.dtype, shape.dims)])
            match s.choose(["pass", "pass", "add", "update", "update", "scatter", "transpose", "other", "other"]):
                case "add":
                    x += s.array(x.dtype, x.dims)
                case "update" if x.rank:
                    x = movement.dynamic_update_slice(s, x)
                case "scatter" if x.rank:
                    x = s.cast(movement.scatter(s, x).unpack()[0], x.dtype)
                case "transpose" if x.rank:
                    x += x.transpose(range(x.rank)[::-1]).reshape(x.dims).build(ops.Reverse((0,)))
                case "other":
                    x = s.fit(s.cast(s.choose([y for y in s.pool[-2:] if y.shape.size] or [x]), x.dtype), x.dims)
            x = s.settled(s.flushed(x))
        except Unfit:
            x = Array(s, s.full(shape, 1))
        s.pool.append(x)
        results.append(x)
    return results


def _finish(s: Scope, results: Sequence[Array]) -> Computation:
    s.computation.root = pack(s, results)
    for instr in reversed(s.added):
        s.computation.prune(instr)
    return s.computation


def loop(s: Scope) -> list[Array]:
    body, state = s.nested("body"), _state(s)
    first, trips = s.choose([0, 0, 0, 1]), s.choose([0, 1, 2, 3, 3, 5])
    counters = [s.given(np.array(first, np.int32)) if s.chance(0.2) else state[0].scalar(first, S32)]
    counters.append(s.given(np.array(trips, np.int32)))
    start = pack(s, [*counters, *state])
    i, limit, *inputs = Array(body, body.parameter(start.shape)).unpack()
    body.pool.append(i)
    results = _successors(body, inputs, [x.shape for x in state])
    if rows := [n for n, x in enumerate(results) if x.rank and x.shape.size and s.chance(0.3)]:
        x = inputs[rows[0]]  # as lax.scan stacks its outputs
        results[rows[0]] = x.updated(results[rows[0]].at(s.choose([i, trips - i])), {0: i})
    counted = s.chance(0.7)
    condition = function("more", [start.shape], lambda x: [x.unpack()[0] < (trips if counted else x.unpack()[1])])
    return Array(s, s.add(ops.While(condition, _finish(body, [i + 1, limit, *results])), start)).unpack()[2:]


def conditional(s: Scope) -> Array:
    count, shapes = s.choose([1, 2, 2, 2, 3]), [x.shape for x in _state(s)]
    selector = s.array(PRED, ()) if count == 2 and s.chance(0.7) else s.array(S32, ()) % 4
    branches, operands = [], []
    for _ in range(count):
        branch = s.nested("branch")
        if not operands or s.chance(0.5):
            operand = pack(s, [s.settled(s.array(x.dtype, x.dims)) for x in s.shuffled(shapes)])
        inputs = Array(branch, branch.parameter(operand.shape)).unpack()
        branches.append(_finish(branch, _successors(branch, inputs, shapes)))
        operands.append(Array(s, operand))
    return selector.build(ops.Conditional(tuple(branches)), *operands)


def call(s: Scope) -> list[Array]:
    callee, state = s.nested("callee"), _state(s)
    inputs = [Array(callee, callee.parameter(x.shape)) for x in state]
    computation = _finish(callee, _successors(callee, inputs, [x.shape for x in state]))
    if s.chance(0.3) and not s.draft.portable:
        return state[0].build(ops.Fusion(computation, "kLoop"), *state[1:]).unpack()
    for _ in range(s.between(1, 2)):
        state = state[0].build(ops.Call(computation), *state[1:]).unpack()
    return state


def scan(s: Scope) -> Array:
    body, x, carry = s.nested("step"), s.settled(s.pick(least_rank=1)), s.settled(s.pick())
    axis = s.between(0, x.rank - 1)
    if x.dims[axis] > 9 or s.draft.portable:
        raise Unfit
    shapes = [x.shape.with_dims(x.dims[:axis] + x.dims[axis + 1 :]), carry.shape]
    results = _successors(body, [Array(body, body.parameter(shape)) for shape in shapes], shapes)
    return x.build(ops.Scan((axis,), 1, _finish(body, results), s.chance(0.3)), carry)


def forward(s: Scope) -> Array:
    x = s.pick()
    match s.between(0, 3):
        case 0:
            return x.build(ops.Copy())
        case 1:
            return Array(s, s.add(ops.OptBarrier(), pack(s, [x, s.pick()])))
        case 2:
            return x.build(ops.AddDependency(), Array(s, s.add(ops.AfterAll())))
    if s.draft.portable:
        raise Unfit
    return x.build(ops.CustomCall("Sharding"), shape=x.shape)


def random_bits(s: Scope) -> Array:
    algorithm = s.choose(["rng_three_fry", "rng_philox", "rng_default"])
    state = s.array(U64, [2 if algorithm == "rng_three_fry" else s.between(2, 3)])
    bits = Shape(dtypes.unsigned(s.choose([8, 16, 32, 32, 64])), s.dims())
    return state.build(ops.RngBitGenerator(algorithm), shape=Shape.tuple_of([state.shape, bits]))


def stateful_random(s: Scope) -> Array:
    """At most one in a module, since nothing fixes the order of two."""
    if s.depth or s.draft.stateful or s.draft.portable:
        raise Unfit
    s.draft.stateful = True
    if s.chance(0.5):
        return Array(s, s.add(ops.RngGetAndUpdateState(s.between(1, 99))))
    shape = Shape(s.choose([dtypes.F32, S32, s.dtype(INTEGERS)]), s.dims())
    bounds = [s.constant(n, shape.dtype) for n in (0, 1 if shape.dtype.bits < 8 else 64)]
    return Array(s, s.add(ops.Rng("rng_uniform"), *bounds, shape=shape))


WEIGHTS = {loop: 10, conditional: 4, call: 2, scan: 2, forward: 4, random_bits: 1, stateful_random: 1}
