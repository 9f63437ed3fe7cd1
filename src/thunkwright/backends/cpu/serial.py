"""A loop over small arrays as one kernel, with its state in registers."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from thunkwright.backends.cpu.loops.grids import STACK_BYTES
from thunkwright.codegen.kernel import Frame, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import DType
from thunkwright.ir.dtypes import PRED, S32, U8, U32
from thunkwright.scheduling.buffers.steps import Branch, Buffer, Compute, Loop, Move, Step, View, accesses, walk
from thunkwright.thunks.emitter import Call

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
        _Inliner(frame, outside | inside, launches).steps([loop])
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


class _Inliner:
    def __init__(self, frame: Frame, pointers: dict[Buffer, Pointer], launches: dict[int, Sequence[Call]]) -> None:
        self._frame, self._fn, self._pointers, self._launches = frame, frame.fn, pointers, launches
        self._until_poll = frame.fn.variable(frame.fn.index(_POLL_CYCLES))

    def _at(self, view: View) -> Pointer:
        return self._pointers[view.buffer.home]

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Compute):
                for kernel, inputs, outputs, _ in self._launches[id(step)]:
                    assert isinstance(kernel, Kernel)
                    kernel.body(_InlineFrame(self._frame, [self._at(view) for view in (*inputs, *outputs)]))
            elif isinstance(step, Move):
                self._at(step.destination).copy_from(self._at(step.source), step.source.buffer.size)
            elif isinstance(step, Branch):
                self._branch(step)
            else:
                self._loop(step)

    def _branch(self, branch: Branch) -> None:
        last, selector = len(branch.branches) - 1, self._at(branch.selector)
        by_pred = branch.selector.shape.dtype is PRED
        chosen = (~selector.cast(PRED).load() if by_pred else selector.cast(S32).load()).to(U32)
        for number, steps in enumerate(branch.branches):
            with self._fn.when(chosen.eq(number) if number < last else chosen >= last):
                self.steps(steps)

    def _loop(self, loop: Loop) -> None:
        fn, cycles = self._fn, _cycles(loop.condition + loop.body)
        if loop.predicate is None:
            assert loop.trip_count is not None
            is_brief = loop.trip_count * cycles < _POLL_CYCLES
            with fn.loop(0, loop.trip_count):
                self.steps(loop.body)
                if not is_brief or any(isinstance(step, Loop) for step in walk(loop.body)):
                    self._poll(cycles)
            if is_brief:
                self._until_poll.set(self._until_poll.get() - loop.trip_count * cycles)
            return
        with fn.repeat() as leave_if:
            self.steps(loop.condition)
            leave_if(~self._at(loop.predicate).cast(PRED).load())
            self.steps(loop.body)
            self._poll(cycles)

    def _poll(self, cycles: int) -> None:
        self._until_poll.set(self._until_poll.get() - cycles)
        with self._fn.when(self._until_poll.get() < 0, rare=True):
            self._until_poll.set(_POLL_CYCLES)
            with self._fn.when(self._frame.interrupted()):
                self._fn.leave()
