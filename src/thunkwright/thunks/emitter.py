"""From steps over buffers to thunks over allocations."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from thunkwright.codegen.kernel import Kernel
from thunkwright.ir import Instr, Module
from thunkwright.scheduling.buffers.assign import Assignment
from thunkwright.scheduling.buffers.pack import Lifetime, pack
from thunkwright.scheduling.buffers.steps import Branch, Buffer, Compute, Loop, Move, Step, View
from thunkwright.thunks import tree

HostFunction = Callable[[list[NDArray[Any]], list[NDArray[Any]]], None]


class Call(NamedTuple):
    """A kernel, an operation or a Python function, with its buffers. With no callee, it only keeps them alive."""

    callee: Kernel | tree.Operation | HostFunction | None
    inputs: Sequence[View]
    outputs: Sequence[View]


class Emitter(Protocol):
    """What a target decides."""

    def calls(self, run: Compute) -> Sequence[Call]: ...

    def loop_as_call(self, loop: Loop) -> Call | None:
        """The whole loop as one kernel, where that is better."""


def emit_program(module: Module, assignment: Assignment, emitter: Emitter, separate: bool = False) -> tree.Program:
    """With `separate`, no two buffers share an allocation."""
    emission = _Emission(emitter)
    parameters = [emission.allocation(buffer) for buffer in assignment.parameters]
    results = [emission.allocation(buffer) for buffer in assignment.results]
    build = emission.sequence(assignment.steps)
    if emission.lifetimes and not separate:
        emission.offsets, size = pack(emission.lifetimes)
        arena = emission.allocation(Buffer(size))
        emission.allocation_of |= dict.fromkeys(emission.lifetimes, arena)
    root = build()
    shapes = [parameter.shape for parameter in module.entry.parameters]
    return tree.Program(root, emission.allocations, shapes, module.entry.root.shape, parameters, results)


def _of(instr: Instr) -> dict[str, Any]:
    return {"annotation": instr.name, "instr": instr}


@dataclasses.dataclass
class _Emission:
    """Walks the steps once to learn lifetimes. What that returns builds the thunks, once offsets are known."""

    emitter: Emitter
    allocations: list[tree.Allocation] = dataclasses.field(default_factory=list)
    allocation_of: dict[Buffer, tree.Allocation] = dataclasses.field(default_factory=dict)
    offsets: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    lifetimes: dict[Buffer, Lifetime] = dataclasses.field(default_factory=dict)
    _numbers: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    _touched: list[Buffer] = dataclasses.field(default_factory=list)
    _now: int = 0

    def allocation(self, buffer: Buffer) -> tree.Allocation:
        if buffer not in self.allocation_of:
            self.allocations.append(tree.Allocation(len(self.allocations), buffer.kind, buffer.size, buffer.contents))
            self.allocation_of[buffer] = self.allocations[-1]
        return self.allocation_of[buffer]

    def _slice(self, view: View) -> tree.Slice:
        home = view.buffer.home
        number = self._numbers.setdefault(home, len(self._numbers))
        return tree.Slice(self.allocation(home), self.offsets.get(home, 0), view.shape, view.buffer.size, number)

    def _touch(self, *views: View) -> None:
        self._now += 1
        for home in (view.buffer.home for view in views):
            if home.kind == "temp":
                self.lifetimes[home] = self.lifetimes.get(home, (self._now,))[0], self._now
                self._touched.append(home)

    def sequence(self, steps: Sequence[Step]) -> Callable[[], tree.Sequential]:
        builders = [builder for step in steps for builder in self._step(step)]
        return lambda: tree.Sequential([build() for build in builders])

    def _step(self, step: Step) -> list[Callable[[], tree.Thunk]]:
        if isinstance(step, Compute):
            return [build for call in self.emitter.calls(step) for build in self._call(step.instr, call)]
        if isinstance(step, Move):
            self._touch(step.source, step.destination)
            ends = step.source, step.destination
            return [lambda: tree.Copy(*map(self._slice, ends), annotation=step.name, instr=step.instr)]
        if isinstance(step, Branch):
            self._touch(step.selector)
            branches = [self.sequence(branch) for branch in step.branches]
            return [lambda: tree.Conditional(self._slice(step.selector), [b() for b in branches], **_of(step.instr))]
        call = self.emitter.loop_as_call(step)
        return self._call(step.instr, call) if call else [self._loop(step)]

    def _call(self, instr: Instr, call: Call) -> list[Callable[[], tree.Thunk]]:
        self._touch(*call.inputs, *call.outputs)
        if (callee := call.callee) is None:
            return []

        def build() -> tree.Thunk:
            inputs, outputs = (list(map(self._slice, views)) for views in (call.inputs, call.outputs))
            if isinstance(callee, Kernel):
                return tree.Launch(callee, inputs, outputs, **_of(instr))
            if isinstance(callee, tree.Operation):
                return tree.StreamCall(callee, inputs, outputs, **_of(instr))
            return tree.HostCall(callee, inputs, outputs, **_of(instr))

        return [build]

    def _loop(self, loop: Loop) -> Callable[[], tree.Thunk]:
        start, first_touch = self._now, len(self._touched)
        condition = self.sequence(loop.condition)
        self._touch(*filter(None, [loop.predicate]))
        body = self.sequence(loop.body)
        for buffer in self._touched[first_touch:]:
            if self.lifetimes[buffer][0] <= start:  # the next turn needs it again
                self.lifetimes[buffer] = self.lifetimes[buffer][0], self._now

        def build() -> tree.Thunk:
            predicate = self._slice(loop.predicate) if loop.predicate else None
            return tree.While(condition(), body(), predicate, loop.trip_count, **_of(loop.instr))

        return build
