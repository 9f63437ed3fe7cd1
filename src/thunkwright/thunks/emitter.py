"""From steps over buffers to thunks over allocations."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from thunkwright.analysis.parts import runs_in_parts
from thunkwright.codegen.kernel import Kernel
from thunkwright.fusion import costs
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import Instr, Module, Shape, dtypes
from thunkwright.scheduling.buffers.assign import Assignment
from thunkwright.scheduling.buffers.pack import Lifetime, pack
from thunkwright.scheduling.buffers.steps import Branch, Buffer, Compute, Loop, Move, Step, View, accesses, walk
from thunkwright.thunks import tree, waves

_CACHE_LINES = 128  # bytes that a core fetches at once

HostFunction = Callable[[list[NDArray[Any]], list[NDArray[Any]]], None]


class Call(NamedTuple):
    """A kernel, an operation or a Python function, with its buffers. With no callee, it only keeps them alive."""

    callee: Kernel | tree.Operation | HostFunction | None
    inputs: Sequence[View]
    outputs: Sequence[View]
    cycles: float | None = None  # about how long it takes, if it is a kernel that may run beside others


class Emitter(Protocol):
    """What a target decides."""

    def calls(self, run: Compute) -> Sequence[Call]: ...

    def loop_as_call(self, loop: Loop) -> Call | None:
        """The whole loop as one kernel, where that is better."""


def emit_program(
    module: Module, assignment: Assignment, emitter: Emitter, separate: bool = False, threads: int = 1
) -> tree.Program:
    """With `separate`, no two buffers share an allocation. With several `threads`, thunks may run at the same time."""
    emission = _Emission(emitter, threads)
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


_Item = Call | Move | Branch | Loop


def _accesses(item: _Item) -> tuple[Sequence[View], Sequence[View]]:
    return (item.inputs, item.outputs) if isinstance(item, Call) else accesses(item)


def _may_run_in_parts(loop: Loop) -> bool:
    """Whether its turns are independent, and all that they write of its state after the counter is updated in place."""
    if not runs_in_parts(loop.instr):
        return False
    shared = {buffer.home for buffer in loop.state[1:]}
    for step in walk(loop.body):
        is_fusion = isinstance(step, Compute) and has_plan(step.instr)
        in_place = [result for result, _ in plan_of(step.instr).updates] if is_fusion else []
        if any(x.buffer.home in shared and number not in in_place for number, x in enumerate(accesses(step)[1])):
            return False
    return True


def _of(instr: Instr) -> dict[str, Any]:
    return {"annotation": instr.name, "instr": instr}


@dataclasses.dataclass
class _Emission:
    """Walks the steps once to learn lifetimes. What that returns builds the thunks, once offsets are known."""

    emitter: Emitter
    threads: int
    allocations: list[tree.Allocation] = dataclasses.field(default_factory=list)
    allocation_of: dict[Buffer, tree.Allocation] = dataclasses.field(default_factory=dict)
    offsets: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    lifetimes: dict[Buffer, Lifetime] = dataclasses.field(default_factory=dict)
    _numbers: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    _within: dict[Buffer, tuple[Buffer, int]] = dataclasses.field(default_factory=dict)  # scratch of parts, and where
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
        whole, offset = self._within.get(home, (home, 0))
        offset += self.offsets.get(whole, 0)
        return tree.Slice(self.allocation(whole), offset, view.shape, view.buffer.size, number)

    def _touch(self, *views: View) -> None:
        self._now += 1
        for home in (view.buffer.home for view in views):
            if home.kind == "temp":
                self.lifetimes[home] = self.lifetimes.get(home, (self._now,))[0], self._now
                self._touched.append(home)

    def sequence(self, steps: Sequence[Step]) -> Callable[[], tree.Sequential]:
        items = [item for step in steps for item in self._items(step)]
        groups: Iterable[list[int]] = ([number] for number in range(len(items)))
        if self.threads >= costs.MANY_THREADS:
            groups = waves.arrange([self._work(item) for _, item in items], self.threads)
        builders = [builder for group in groups for builder in self._group([items[number] for number in group])]
        return lambda: tree.Sequential([build() for build in builders])

    def _items(self, step: Step) -> list[tuple[Instr, _Item]]:
        if isinstance(step, Compute):
            return [(step.instr, call) for call in self.emitter.calls(step)]
        call = self.emitter.loop_as_call(step) if isinstance(step, Loop) else None
        return [(step.instr, call or step)]

    def _work(self, item: _Item) -> waves.Work:
        if isinstance(item, Move):
            size = item.source.buffer.size
            tasks = tree.copy_tasks(size, self.threads)
            cycles = costs.launch(min(tasks, self.threads)) + 2 * size * costs.SECOND_LEVEL / min(tasks, self.threads)
        elif isinstance(item, Call) and isinstance(item.callee, Kernel) and item.cycles is not None:
            tasks, cycles = item.callee.tasks, item.cycles
        else:
            return waves.Work()
        reads, writes = ([view.buffer.home for view in views] for views in _accesses(item))
        return waves.Work(reads, writes, tasks, cycles)

    def _group(self, items: list[tuple[Instr, _Item]]) -> list[Callable[[], tree.Thunk]]:
        if len(items) == 1:
            return self._item(*items[0])
        in_use = [view for _, item in items for views in _accesses(item) for view in views]
        self._touch(*in_use)  # from before the first member until after the last, so none takes another's memory
        builders = [build for instr, item in items for build in self._item(instr, item)]
        self._touch(*in_use)
        return [lambda: tree.SideBySide(tree.Sequential([build() for build in builders]))]

    def _item(self, instr: Instr, item: _Item) -> list[Callable[[], tree.Thunk]]:
        if isinstance(item, Call):
            return self._call(instr, item)
        if isinstance(item, Move):
            self._touch(item.source, item.destination)
            ends = item.source, item.destination
            return [lambda: tree.Copy(*map(self._slice, ends), annotation=item.name, instr=instr)]
        if isinstance(item, Branch):
            self._touch(item.selector)
            branches = [self.sequence(branch) for branch in item.branches]
            return [lambda: tree.Conditional(self._slice(item.selector), [b() for b in branches], **_of(instr))]
        return [self._parts(item) if self.threads > 1 and _may_run_in_parts(item) else self._loop(item)]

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

    def _parts(self, loop: Loop) -> Callable[[], tree.Thunk]:
        """Each part has scratch of its own, for the counter and for every buffer that lives within a turn."""
        start, first_touch, counter, count = self._now, len(self._touched), loop.state[0].home, loop.trip_count or 0
        threads, self.threads = self.threads, 1
        body = self.sequence(loop.body)
        self.threads = threads
        touched = dict.fromkeys(self._touched[first_touch:])
        born = self.lifetimes.pop(counter)[0]
        own = {x: self.lifetimes.pop(x) for x in touched if x is not counter and self.lifetimes[x][0] > start}
        offsets, size = pack({**own, counter: (start, self._now)})
        stride = -(-size // _CACHE_LINES) * _CACHE_LINES
        scratch = Buffer(count * stride)
        self._within |= {buffer: (scratch, offset) for buffer, offset in offsets.items()}
        self._touched = [scratch if buffer in offsets else buffer for buffer in self._touched]
        for buffer in touched:
            if buffer not in offsets:  # a part that starts late needs it as much as the first
                self.lifetimes[buffer] = self.lifetimes[buffer][0], self._now
        self.lifetimes[scratch] = born, self._now

        def build() -> tree.Thunk:
            first = dataclasses.replace(self._slice(View(scratch, Shape(dtypes.U8, (stride,)))), size=stride)
            return tree.Parts(body(), count, first, self._slice(View(counter, Shape(dtypes.S32))), **_of(loop.instr))

        return build
