"""The rule table, and the loop that applies it to a computation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from thunkwright import custom_calls
from thunkwright.errors import UnsupportedError
from thunkwright.interpreter.numbers import Array
from thunkwright.ir import Computation, DType, Instr, Module, Shape, ops
from thunkwright.ir.graph import called_from
from thunkwright.ir.ops.control import UNDEFINED
from thunkwright.support import forking, provenance

Value = Any  # an ndarray, or nested tuples of them; read-only, but for `Machine.writable`
Rule = Callable[..., Value]  # (op, step, *operand values)
SomeRule = TypeVar("SomeRule", bound=Rule)

RULES: dict[type[ops.Op], Rule] = provenance.Table()
INITIAL_RNG_COUNTER = 0x7012395  # XLA's

# Given arrays where their shapes say scalars, the rules of these ops work on each element.
_LIFTABLE = (
    ops.Elementwise, ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.Forwarding, ops.Call, ops.Fusion,
    ops.Map, ops.Broadcast, ops.Reshape,
)  # fmt: skip


def rule(*op_classes: type[ops.Op]) -> Callable[[SomeRule], SomeRule]:
    def register(function: SomeRule) -> SomeRule:
        RULES.update(dict.fromkeys(op_classes, function))
        return function

    return register


class Step(NamedTuple):
    """What a rule may know besides its op and operands."""

    instr: Instr
    machine: "Machine"

    @property
    def shape(self) -> Shape:
        return self.instr.shape

    @property
    def dtype(self) -> DType:
        return self.instr.shape.dtype


class Machine:
    """Runs computations, which must not change while it lives."""

    def __init__(self) -> None:
        self._plans: dict[Computation, list[tuple[Step, Rule, list[Instr]]]] = {}
        self._liftable: dict[Computation, bool] = {}
        self.writable: dict[Instr, Array] = {}  # the array that an update may overwrite, while its loop runs
        self._rng_counters: dict[int, int] = {}  # by device
        self._rng_lock = forking.Lock()

    def call(self, computation: Computation, args: Sequence[Value]) -> Value:
        values = dict(zip(computation.parameters, args, strict=True))
        for step, apply, last_uses in self._plans.get(computation) or self._plan(computation):
            instr = step.instr
            value = apply(instr.op, step, *[values[operand] for operand in instr.operands])
            values[instr] = value if type(value) is tuple else np.asarray(value)
            for dead in last_uses:
                del values[dead]
        return values[computation.root]

    def map(self, computation: Computation, args: Sequence[Array]) -> list[Array]:
        """Apply a function of scalars to each element of `args`. Returns one array per scalar that it gives."""
        dims = np.broadcast_shapes(*[x.shape for x in args])
        if self._can_lift(computation):
            results = _as_list(self.call(computation, args))
            return [x if x.shape == dims else np.broadcast_to(x, dims) for x in results]
        args = [np.broadcast_to(x, dims) for x in args]
        results = [np.empty(dims, leaf.dtype.numpy) for _, leaf in computation.root.shape.leaves()]
        for index in np.ndindex(dims):
            scalars = _as_list(self.call(computation, [x[(*index, ...)] for x in args]))
            for result, scalar in zip(results, scalars, strict=True):
                result[(*index, ...)] = scalar
        return results

    def advance_rng(self, device: int, delta: int) -> int:
        """Returns the device's counter as it was. Its number is the high word, so no two draw the same."""
        with self._rng_lock.held():
            before = self._rng_counters.get(device, device << 64 | INITIAL_RNG_COUNTER)
            self._rng_counters[device] = (before + delta) % 2**128
        return before

    def _plan(self, computation: Computation) -> list[tuple[Step, Rule, list[Instr]]]:
        plan, needed_later = [], {computation.root}
        for instr in reversed(computation.instructions):
            if not isinstance(instr.op, ops.Parameter):
                last_uses = [x for x in dict.fromkeys((*instr.operands, instr)) if x not in needed_later]
                needed_later.update(last_uses)
                plan.append((Step(instr, self), _rule_for(instr), last_uses))
        plan.reverse()
        self._plans[computation] = plan
        return plan

    def _can_lift(self, computation: Computation) -> bool:
        if computation not in self._liftable:
            self._liftable[computation] = all(
                isinstance(instr.op, _LIFTABLE) and not any(leaf.dims for _, leaf in instr.shape.leaves())
                for called in called_from([computation])
                for instr in called.instructions
            )
        return self._liftable[computation]


class Interpreter:
    """A module that is ready to run. The state of its random ops carries over from one run to the next."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._machine = Machine()

    def run(self, args: Sequence[Value]) -> Value:
        """The results are fresh arrays."""
        with np.errstate(all="ignore"):
            result = self._machine.call(self.module.entry, _map_arrays(np.asarray, tuple(args)))
        return _map_arrays(lambda x: np.array(x, order="C"), result)


def evaluate(computation: Computation, args: Sequence[Value]) -> Value:
    """The results may be read-only views, of the arguments too."""
    with np.errstate(all="ignore"):
        return Machine().call(computation, _map_arrays(np.asarray, tuple(args)))


def evaluate_instr(instr: Instr, operand_values: Sequence[Value]) -> Value:
    """The results may be read-only views, of the operands too."""
    with np.errstate(all="ignore"):
        value = _rule_for(instr)(instr.op, Step(instr, Machine()), *_map_arrays(np.asarray, tuple(operand_values)))
    return _map_arrays(np.asarray, value)


def check_supported(module: Module) -> None:
    """Raise now what running `module` would raise for an op that cannot run."""
    for computation in called_from([module.entry]):
        for instr in computation.instructions:
            if not isinstance(instr.op, ops.Parameter):
                _rule_for(instr)


def one_or_tuple(arrays: Sequence[Array]) -> Value:
    return arrays[0] if len(arrays) == 1 else tuple(map(np.asarray, arrays))


def _rule_for(instr: Instr) -> Rule:
    op = instr.op
    if found := RULES.get(type(op)):
        return found
    if op == UNDEFINED and instr.shape.is_array:  # ones, so that code which counts on zeros is found out
        return lambda op, step: np.ones(instr.shape.dims, instr.shape.dtype.numpy)
    if isinstance(op, ops.CustomCall):
        call = custom_calls.resolve(instr)  # refuses an unknown target before anything runs
        return lambda op, step, *operands: custom_calls.interpret(instr, call, operands)
    if isinstance(op, ops.ElidedConstant):
        message, remedy = f"the text leaves out the values of constant {instr.name}", "set random_constants=True"
        raise UnsupportedError(message, location=instr.location, remedy=remedy)
    opcode = op.name if isinstance(op, ops.Uninterpreted) else op.opcode
    raise UnsupportedError(f"the interpreter cannot run {opcode} (in {instr.name})", location=instr.location)


def _as_list(value: Value) -> list[Array]:
    return list(value) if type(value) is tuple else [value]


def _map_arrays(change: Callable[[Any], Array], value: Value) -> Value:
    return tuple([_map_arrays(change, element) for element in value]) if isinstance(value, tuple) else change(value)
