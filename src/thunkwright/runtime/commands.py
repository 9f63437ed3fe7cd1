"""From thunks to the driver's table of commands."""

import numpy as np

from thunkwright.codegen.kernel import Kernel
from thunkwright.errors import LimitError, UnsupportedError
from thunkwright.ir import dtypes
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core import threads
from thunkwright.runtime.core.driver import Command, Opcode
from thunkwright.thunks.tree import CommandBuffer, Conditional, Copy, HostCall, Launch, Sequential, Slice, Thunk, While

NO_ALLOCATION = -1  # in a slot that holds a plain number
COPY_KERNEL = -1  # in place of a kernel's number

_COPY_PART = 512 << 10  # the least that is worth another thread
_COUNTER_PADDING = 7  # slots on each side, so that counting does not disturb the cache lines that workers read


class Table:
    """Until the table is loaded, a command names its kernel by number and a slot is an allocation and an offset."""

    def __init__(self, root: Thunk, thread_count: int) -> None:
        self.kernels: dict[Kernel, int] = {}
        self.thunks: dict[int, Thunk] = {}  # the launch, copy or host call of each command that has one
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

    def _copy(self, thunk: Copy) -> None:
        source, destination, size = thunk.source, thunk.destination, thunk.source.size
        if not size or (source.allocation is destination.allocation and source.offset == destination.offset):
            return
        self.thunks[len(self._commands)] = thunk
        parts = min(size // _COPY_PART, 4 * self._thread_count)
        if parts < 2 or self._thread_count == 1:
            self._command(Opcode.COPY, slot=self._slots_for(source, destination), count=size)
        else:
            part = -(-size // (64 * parts)) * 64
            slot = self._slots_for(source, destination, size, part)
            self._command(Opcode.LAUNCH, kernel=COPY_KERNEL, slot=slot, count=-(-size // part))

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
