"""A loop over small arrays as one kernel, with its state in registers."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from thunkwright.backends.cpu.loops.grids import STACK_BYTES
from thunkwright.codegen.kernel import Frame, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import DType
from thunkwright.ir.dtypes import U8
from thunkwright.scheduling.buffers.steps import Branch, Buffer, Compute, Loop, Move, Step, View, accesses, walk
from thunkwright.thunks.emitter import Call
from thunkwright.thunks.sequential import Choice, SequentialEmitter, Turns

_MOST_STEPS = 64
_MOST_MEAN_CYCLES = 1500  # for longer kernels, the driver's cost per launch does not matter
_POLL_CYCLES = 20_000_000


def _cycles(steps: Sequence[Step]) -> int:
    """Once through every step."""
    runs = [step.instr for step in walk(steps) if isinstance(step, Compute)]
    moved = sum(step.source.buffer.size for step in walk(steps) if isinstance(step, Move))
    return sum(plan_of(instr).cycles for instr in runs) + moved // 16 + 1


def _is_small(loop: Loop, steps: Sequence[Step], kernels: Sequence[Compute]) -> bool:
    if len(steps) > _MOST_STEPS or not all(has_plan(x.instr) and plan_of(x.instr).tasks == 1 for x in kernels):
        return False
    return _cycles([loop]) <= _MOST_MEAN_CYCLES * len(steps)


def _by_home(views: Iterable[Iterable[View]]) -> dict[Buffer, View]:
    return {view.buffer.home: view for view in itertools.chain.from_iterable(views)}


def loop_as_call(loop: Loop, calls: Callable[[Compute], Sequence[Call]]) -> Call | None:
    steps = list(walk([loop]))
    kernels = [step for step in steps if isinstance(step, Compute)]
    if not _is_small(loop, steps, kernels):
        return None
    launches = {id(step): calls(step) for step in kernels}
    touched = [*map(accesses, steps), *((call.inputs, call.outputs) for call in itertools.chain(*launches.values()))]
    written = _by_home(outputs for _, outputs in touched)
    read = {home: view for home, view in _by_home(inputs for inputs, _ in touched).items() if home not in written}
    return _as_kernel(loop, launches, read, written)


def _as_kernel(
    loop: Loop, launches: dict[int, Sequence[Call]], read: dict[Buffer, View], written: dict[Buffer, View]
) -> Call:
    """Small buffers live on the stack, and only the loop's state is copied back from there."""
    state = {buffer.home for buffer in loop.state}
    outputs = {home: view for home, view in written.items() if home in state or home.size > STACK_BYTES}

    def body(frame: Frame) -> None:
        outside = {home: frame.argument(number, U8) for number, home in enumerate([*read, *outputs])}
        inside = {home: frame.fn.stack(U8, home.size) for home in [*read, *written] if home.size <= STACK_BYTES}
        for home in (home for home in inside if home in outside):
            inside[home].copy_from(outside[home], home.size)
        _Inliner(frame, outside | inside, launches).run([loop])
        for home in (home for home in inside if home in outputs):
            outside[home].copy_from(inside[home], home.size)

    return Call(Kernel("loop", body), list(read.values()), list(outputs.values()))


class _InlineFrame(Frame):
    """Lets a kernel's body be emitted within another kernel."""

    def __init__(self, outer: Frame, arguments: list[Pointer]) -> None:
        self.fn, self.task = outer.fn, outer.fn.index(0)
        self._outer, self._pointers = outer, arguments

    def argument(self, number: int, dtype: DType) -> Pointer:
        return self._pointers[number].cast(dtype)

    def local(self, dtype: DType, count: int) -> Pointer:
        return self._outer.local(dtype, count)


class _Inliner(SequentialEmitter[Step, View]):
    """A long loop now and then asks whether the call was interrupted."""

    def __init__(self, frame: Frame, pointers: dict[Buffer, Pointer], launches: dict[int, Sequence[Call]]) -> None:
        self._frame, self.fn, self._pointers, self._launches = frame, frame.fn, pointers, launches
        self._until_poll = frame.fn.variable(frame.fn.index(_POLL_CYCLES))

    def _at(self, view: View) -> Pointer:
        return self._pointers[view.buffer.home]

    def control_flow(self, step: Step) -> Turns[Step, View] | Choice[Step, View] | None:
        if isinstance(step, Loop):
            return Turns(step.trip_count, step.condition, step.predicate, step.body)
        return Choice(step.selector, step.branches) if isinstance(step, Branch) else None

    def run_plain(self, step: Step) -> None:
        if isinstance(step, Move):
            self._at(step.destination).copy_from(self._at(step.source), step.source.buffer.size)
        for kernel, inputs, outputs, _ in self._launches.get(id(step), ()):
            assert isinstance(kernel, Kernel)
            kernel.body(_InlineFrame(self._frame, [self._at(view) for view in (*inputs, *outputs)]))

    def decide(self, view: View) -> Value:
        return self._at(view).cast(view.shape.dtype).load()

    @contextmanager
    def looping(self, loop: Step) -> Iterator[None]:
        yield
        if cycles := _cycles_if_brief(loop):
            self._until_poll.set(self._until_poll.get() - cycles)

    def end_turn(self, loop: Step) -> None:
        assert isinstance(loop, Loop)
        if _cycles_if_brief(loop) and not any(isinstance(step, Loop) for step in walk(loop.body)):
            return
        self._until_poll.set(self._until_poll.get() - _cycles(loop.condition + loop.body))
        with self.fn.when(self._until_poll.get() < 0, rare=True):
            self._until_poll.set(_POLL_CYCLES)
            with self.fn.when(self._frame.interrupted()):
                self.fn.leave()


def _cycles_if_brief(loop: Step) -> int:
    """Of all its turns. Zero if they may be too many to go without a poll."""
    assert isinstance(loop, Loop)
    cycles = (loop.trip_count or 0) * _cycles(loop.body)
    return cycles if cycles < _POLL_CYCLES else 0
