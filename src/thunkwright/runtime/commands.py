"""From thunks to the driver's table of commands."""

import numpy as np

from thunkwright.codegen.kernel import Kernel
from thunkwright.errors import LimitError, UnsupportedError
from thunkwright.ir import dtypes
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core import threads
from thunkwright.runtime.core.driver import NO_MEMBER, Command, Opcode
from thunkwright.thunks import waves
from thunkwright.thunks.tree import (
    CommandBuffer,
    Conditional,
    Copy,
    HostCall,
    Launch,
    Parts,
    Sequential,
    SideBySide,
    Slice,
    Thunk,
    While,
    copy_tasks,
)

NO_ALLOCATION = -1  # in a slot that holds a plain number
COPY_KERNEL = -1  # in place of a kernel's number

_COUNTER_PADDING = 7  # slots on each side, so that counting does not disturb the cache lines that workers read


class Table:
    """Until the table is loaded, a command names its kernel by number and a slot is an allocation and an offset."""

    def __init__(self, root: Thunk, thread_count: int) -> None:
        self.kernels: dict[Kernel, int] = {}
        self.thunks: dict[int, Thunk] = {}  # the launch, copy, parts or host call of each command that has one
        self._thread_count = thread_count
        self._commands: list[list[int]] = []
        self._slots: list[tuple[int, int]] = []
        self._encode(root)
        self._command(Opcode.END)

    def arrays(self) -> tuple[Array, Array]:
        """The commands and the slots, a row for each."""
        return np.array(self._commands, np.int64), np.array(self._slots, np.int64).reshape(-1, 2)

    def _command(self, opcode: Opcode, **fields: int) -> int:
        self._commands.append(Command.pack(opcode=opcode, **fields))
        return len(self._commands) - 1

    def _aim(self, command: int, destination: int | None = None) -> None:
        """Make a command jump to `destination`, which by default is the next one to be added."""
        destination = len(self._commands) if destination is None else destination
        self._commands[command][Command.words["jump"]] = destination - command

    def _slots_for(self, *items: Slice | int) -> int:
        first = len(self._slots)
        self._slots += [(NO_ALLOCATION, x) if isinstance(x, int) else (x.allocation.index, x.offset) for x in items]
        return first

    def _encode(self, thunk: Thunk) -> None:
        match thunk:
            case Launch():
                self._launch(thunk)
            case Copy():
                self._copy(thunk)
            case HostCall():
                self.thunks[self._command(Opcode.HOST_CALL, count=len(self._commands) + 1)] = thunk
            case Sequential():
                for inner in thunk.thunks:
                    self._encode(inner)
            case CommandBuffer():
                self._encode(thunk.commands)
            case SideBySide():
                self._side_by_side(thunk)
            case Parts():
                self._parts(thunk)
            case While():
                self._while(thunk)
            case Conditional():
                self._conditional(thunk)
            case _:
                raise UnsupportedError(f"the native driver cannot run a {type(thunk).__name__} thunk")

    def _launch(self, thunk: Launch) -> None:
        tasks = thunk.kernel.tasks
        if tasks > threads.MAX_TASKS:
            raise LimitError(f"kernel {thunk.kernel.name} has {tasks} tasks, and the limit is {threads.MAX_TASKS}")
        if tasks:
            kernel = self.kernels.setdefault(thunk.kernel, len(self.kernels))
            slot = self._slots_for(*thunk.inputs, *thunk.outputs)
            opcode = Opcode.CALL if tasks == 1 else Opcode.LAUNCH
            self.thunks[self._command(opcode, kernel=kernel, slot=slot, count=tasks)] = thunk

    def _copy(self, thunk: Copy, as_kernel: bool = False) -> None:
        source, destination, size = thunk.source, thunk.destination, thunk.source.size
        if not size or (source.allocation is destination.allocation and source.offset == destination.offset):
            return
        self.thunks[len(self._commands)] = thunk
        parts = copy_tasks(size, self._thread_count)
        if parts == 1 and not as_kernel:
            self._command(Opcode.COPY, slot=self._slots_for(source, destination), count=size)
        else:
            part = -(-size // (64 * parts)) * 64
            slot = self._slots_for(source, destination, size, part)
            self._command(Opcode.LAUNCH, kernel=COPY_KERNEL, slot=slot, count=-(-size // part))

    def _side_by_side(self, thunk: SideBySide) -> None:
        first = self._command(Opcode.SIDE_BY_SIDE)
        for member in thunk.members.thunks:
            if isinstance(member, Copy):
                self._copy(member, as_kernel=True)
            else:
                self._encode(member)
        counts = [command[Command.words["count"]] for command in self._commands[first + 1 :]]
        tasks = waves.deal(counts, self._thread_count) if counts else []
        slot = self._slots_for(*(word for task in tasks for word in task or (NO_MEMBER, 0)))
        self._commands[first] = Command.pack(opcode=Opcode.SIDE_BY_SIDE, slot=slot, count=len(tasks))
        self._aim(first)

    def _parts(self, thunk: Parts) -> None:
        """The parts share the body's commands. Each has a copy of its slots, moved to its own scratch."""
        length_slot = self._slots_for(0, thunk.number)
        command = self._command(Opcode.PARTS, slot=length_slot, count=thunk.count)
        self.thunks[command] = thunk
        self._encode(thunk.body)
        self._command(Opcode.END)
        self._aim(command)
        self._slots[length_slot] = NO_ALLOCATION, len(self._slots) - length_slot
        slots, scratch = self._slots[length_slot:], thunk.scratch
        steps = [
            scratch.size * (at == scratch.allocation.index and 0 <= x - scratch.offset < scratch.size)
            for at, x in slots
        ]
        for part in range(1, thunk.count):
            self._slots += [(at, x + part * step) for (at, x), step in zip(slots, steps, strict=True)]

    def _while(self, thunk: While) -> None:
        if thunk.trip_count is None:
            assert thunk.predicate, "a loop needs a trip count or a predicate"
            top = len(self._commands)
            self._encode(thunk.condition)
            leave = self._command(Opcode.JUMP_UNLESS, slot=self._slots_for(thunk.predicate))
            self._encode(thunk.body)
            self._aim(self._command(Opcode.JUMP), top)
            self._aim(leave)
        elif thunk.trip_count > 0:
            counter = self._slots_for(*[0] * (2 * _COUNTER_PADDING + 1)) + _COUNTER_PADDING
            turns = min(thunk.trip_count, np.iinfo(np.int64).max)
            top = self._command(Opcode.SET_COUNTER, slot=counter, count=turns) + 1
            self._encode(thunk.body)
            self._aim(self._command(Opcode.COUNT_DOWN, slot=counter), top)

    def _conditional(self, thunk: Conditional) -> None:
        slot = self._slots_for(thunk.selector)
        if thunk.selector.shape.dtype is dtypes.PRED:
            entries = [None, self._command(Opcode.JUMP_UNLESS, slot=slot)]
        else:
            self._command(Opcode.SWITCH, slot=slot, count=len(thunk.branches) - 1)
            entries = [self._command(Opcode.JUMP) for _ in thunk.branches]
        exits = []
        for entry, branch in zip(entries, thunk.branches, strict=True):
            if entry is not None:
                self._aim(entry)
            self._encode(branch)
            exits.append(self._command(Opcode.JUMP))
        for command in exits:
            self._aim(command)
