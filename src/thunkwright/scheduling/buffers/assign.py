"""Gives every value a buffer. Updates happen in place, with a copy only where the old value is still needed."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from thunkwright.analysis.loops import known_trip_count
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.fusion.loops.storage import stored_array, stored_bytes
from thunkwright.ir import Computation, Instr, Layout, Module, Shape, ops
from thunkwright.scheduling.buffers.steps import Branch, Buffer, Compute, Loop, Move, Step, View
from thunkwright.scheduling.buffers.values import Value, Values, leaf_shapes, only_forwards


@dataclass
class Assignment:
    steps: list[Step]
    parameters: list[Buffer]
    results: list[Buffer]


def assign_buffers(module: Module, donate: Collection[int] = ()) -> Assignment:
    entry = module.entry
    leaves = [(n in donate, leaf) for n, x in enumerate(entry.parameters) for leaf in leaf_shapes(x.shape)]
    parameters = [Buffer(leaf.bytes, "parameter") for _, leaf in leaves]
    donated = {buffer: leaf for buffer, (given, leaf) in zip(parameters, leaves, strict=True) if given}
    body = _Body(entry, parameters, donated, {}, {}).walk()
    results = body.choose_results(donated)
    return Assignment(body.finish(results), parameters, results)


class _Body:
    """The steps of one call of a computation. It may write only those of its parameters that are `writable`."""

    def __init__(
        self,
        computation: Computation,
        parameters: Sequence[Buffer],
        writable: Collection[Buffer],
        known: dict[Computation, Values],
        constants: dict[tuple[ops.Literal, Layout | None], Buffer],
    ) -> None:
        self._known, self._constants = known, constants
        self._values = values = Values.cached(computation, known)
        self._steps: list[Step] = []
        self._run_at: dict[int, Compute] = {}
        self._parameters = set(parameters)
        self._born: dict[Buffer, int] = {}  # the buffers that this computation makes
        self._writable = set(writable)
        self._running = running = [instr for instr in computation.instructions if not only_forwards(instr)]
        self._last_use: dict[Value, float] = {v: t for t, instr in enumerate(running) for v in values.operands(instr)}
        self._last_use |= dict.fromkeys(values.results, math.inf)
        self._buffers: dict[Value, Buffer] = {}
        self._busy_until: dict[Buffer, float] = {}
        self._now = -1
        for value, buffer in zip([v for x in computation.parameters for v in values.of[x]], parameters, strict=True):
            self._bind(value, buffer)

    def walk(self) -> "_Body":
        """Make the steps. This recurses, which Python lets methods do far more deeply than constructors."""
        for self._now, instr in enumerate(self._running):  # noqa: B020
            self._add(instr)
        self.results = self._views(self._values.computation.root)
        return self

    def _bind(self, value: Value, buffer: Buffer) -> None:
        self._buffers[value] = buffer
        self._busy_until[buffer] = max(self._last_use.get(value, self._now), self._busy_until.get(buffer, -1))

    def _fresh(self, shape: Shape) -> Buffer:
        buffer = Buffer(stored_bytes(shape))
        self._born[buffer] = self._now
        self._writable.add(buffer)
        return buffer

    def _views(self, *instrs: Instr) -> list[View]:
        pairs = (pair for x in instrs for pair in zip(self._values.of[x], leaf_shapes(x.shape), strict=True))
        return [View(self._buffers[value], shape) for value, shape in pairs]

    def _add(self, instr: Instr) -> None:
        op, values = instr.op, self._values
        if isinstance(op, ops.Parameter):
            return
        if isinstance(op, ops.Constant):
            if (key := (op.literal, instr.shape.layout)) not in self._constants:
                array = stored_array(op.literal.array, instr.shape.layout)
                self._constants[key] = Buffer(array.nbytes, "constant", array)
            self._bind((instr, 0), self._constants[key])
            return
        inputs = self._views(*instr.operands)
        taken: dict[int, Buffer] = {}
        for result, operand in values.overwrites(instr):
            buffer = inputs[operand].buffer
            if not isinstance(op, ops.Conditional):
                taken[result] = self._take_over(instr, inputs, operand)
            elif self._is_spent(buffer) and buffer not in taken.values() and buffer is not inputs[0].buffer:
                taken[result] = buffer
        for number, (value, shape) in enumerate(zip(values.of[instr], leaf_shapes(instr.shape), strict=True)):
            if value[0] is instr:
                self._bind(value, taken.get(number) or self._fresh(shape))
        outputs = self._views(instr)
        if isinstance(op, ops.While):
            self._steps.append(self._loop(instr, op, [view.buffer for view in outputs], taken.values()))
        elif isinstance(op, ops.Conditional):
            branches = []
            for branch, argument in zip(op.branch_computations, instr.operands[1:], strict=True):
                given = [view.buffer for view in self._views(argument)]
                writable = [buffer for buffer in taken.values() if given.count(buffer) == 1]
                branches.append(self._call(branch, given, writable).finish([view.buffer for view in outputs]))
            self._steps.append(Branch(instr, inputs[0], branches))
        elif not isinstance(op, ops.AfterAll):
            self._run_at[self._now] = Compute(instr, inputs, outputs)
            self._steps.append(self._run_at[self._now])

    def _call(self, computation: Computation, parameters: list[Buffer], writable: Collection[Buffer] = ()) -> "_Body":
        return _Body(computation, parameters, writable, self._known, self._constants).walk()

    def _loop(self, instr: Instr, op: ops.While, state: list[Buffer], changing: Collection[Buffer]) -> Loop:
        body = self._call(op.body, state, changing).finish(state)
        if (count := known_trip_count(instr)) is not None and not op.condition.has_side_effect:
            return Loop(instr, [], body, None, count, list(changing))
        condition = self._call(op.condition, state)
        return Loop(instr, condition._steps, body, condition.results[0], None, list(changing))

    def _is_spent(self, buffer: Buffer) -> bool:
        return buffer in self._writable and self._busy_until[buffer] <= self._now

    def _take_over(self, instr: Instr, inputs: list[View], operand: int) -> Buffer:
        """A buffer that starts with an operand's contents, for `instr` to change: the operand's own, or a copy."""
        view = inputs[operand]
        alone = sum(other.buffer is view.buffer for other in inputs) == 1
        if has_plan(instr):
            alone &= any(number == operand for _, number in plan_of(instr).reuses)
        if alone and self._is_spent(view.buffer):
            return view.buffer
        copy = self._fresh(view.shape)
        self._steps.append(Move(instr.name, instr, view, View(copy, view.shape)))
        return copy

    def _may_share(self, result: Buffer, old: Buffer) -> bool:
        """Whether `result`, one of our own, can take the memory of `old` from its birth on."""
        born, busy_until = self._born[result], self._busy_until.get(old, -1)
        if busy_until != born:
            return busy_until < born
        run = self._run_at.get(born)
        if run is None or not has_plan(run.instr) or plan_of(run.instr).updates:
            return False
        number = next((n for n, view in enumerate(run.outputs) if view.buffer is result), None)
        reuses = plan_of(run.instr).reuses
        return all((number, operand) in reuses for operand, view in enumerate(run.inputs) if view.buffer is old)

    def choose_results(self, donated: dict[Buffer, Shape]) -> list[Buffer]:
        """The entry's results: donated parameters where those fit with no copy, or else new memory."""
        free: dict[tuple[object, ...], list[Buffer]] = {}
        for buffer, shape in donated.items():
            free.setdefault((shape.dtype, shape.dims), []).append(buffer)
        results = []
        for buffer, shape in self.results:
            spare = free.get((shape.dtype, shape.dims), [])
            fitting = (old for old in spare if old is buffer or (buffer in self._born and self._may_share(buffer, old)))
            if chosen := next(fitting, None):
                spare.remove(chosen)
            results.append(chosen or Buffer(shape.bytes, "result"))
        return results

    def finish(self, destinations: Sequence[Buffer]) -> list[Step]:
        """All steps, ending with the results in `destinations`."""
        placed: dict[Buffer, Buffer] = {}
        copies: list[tuple[Instr, View, Buffer]] = []
        for (instr, _), view, destination in zip(self._values.results, self.results, destinations, strict=True):
            buffer = view.buffer
            if buffer in self._born and buffer not in placed and self._may_share(buffer, destination):
                placed[buffer] = destination
                buffer.move_into(destination)
            elif buffer is not destination:
                copies.append((instr, view, destination))
        self._reuse_operands(placed)
        overwritten = {destination for _, _, destination in copies}
        last = []
        for instr, view, destination in copies:
            if view.buffer in overwritten:  # results that trade places go through a spare buffer
                spare = View(Buffer(view.buffer.size), view.shape)
                self._steps.append(Move("swap", instr, view, spare))
                view = spare
            last.append(Move("result", instr, view, View(destination, view.shape)))
        return [*self._steps, *last]

    def _reuse_operands(self, placed: dict[Buffer, Buffer]) -> None:
        """Let a fusion write over an operand that dies with it, which is already in cache."""
        for now, run in reversed(self._run_at.items()):
            if not has_plan(run.instr):
                continue
            heirs = set()
            for result, operand in plan_of(run.instr).reuses:
                new, old = run.outputs[result].buffer, run.inputs[operand].buffer
                ours = self._born.get(new) == now and new not in heirs and old in self._born and old not in placed
                in_parameter = new.home in self._parameters  # which may be in use until `now`
                if ours and not in_parameter and self._may_share(new, old):
                    heirs.add(new)
                    placed[old] = new
                    old.move_into(new)
