"""Kernels: the native functions that thunks launch.

Each is `void kernel(ptr arguments, i64 task, ptr local, ptr run)`. `arguments` holds one address per buffer. The
tasks of a launch run in any order, on any threads. `local` is scratch that belongs to the running thread. `run` is
the driver's state, which only `Frame.interrupted` and collectives look at.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value
from thunkwright.ir.dtypes import S32, S64, U8, DType
from thunkwright.target import Target

MAX_TASKS = 4096
ALIGNMENT = 64
POLL_SYMBOL = "thunkwright_poll"  # i32 (ptr run), provided by the runtime


class Frame:
    """What a kernel's body is given."""

    def __init__(self, name: str, target: Target) -> None:
        self.fn = Function(name, [ADDRESS, S64, ADDRESS, ADDRESS], target)
        self.arguments, self.task, self._local, self.run = self.fn.parameters
        self.local_bytes = 0

    def argument(self, number: int, dtype: DType) -> Pointer:
        """A buffer. A caller's own array is only aligned to its element size, and has no slack after it."""
        return self.chosen_argument(self.fn.index(number), dtype)

    def chosen_argument(self, number: Value, dtype: DType) -> Pointer:
        """One that is chosen at run time, which a kernel that is inlined in another cannot do."""
        return Pointer(Pointer(self.arguments, ADDRESS, frozen_at=0)[number], dtype)

    def local(self, dtype: DType, count: int) -> Pointer:
        """Aligned scratch for one task, with undefined contents."""
        start = self.local_bytes
        self.local_bytes += -(-count * dtype.size // ALIGNMENT) * ALIGNMENT
        return (Pointer(self._local, U8) + start).cast(dtype)

    def interrupted(self) -> Value:
        """Whether the call should end now, as after Ctrl-C. For kernels of one task, in loops that may be long."""
        return self.fn.call(POLL_SYMBOL, S32, self.run).ne(0)


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str  # a hint for the symbol: letters, digits and underscores of ours, never the user's text
    body: Callable[[Frame], None]
    tasks: int = 1
    is_cold: bool = field(default=False, kw_only=True)  # it takes so little time that compiling quickly matters more

    def define(self, symbol: str, target: Target) -> Frame:
        frame = Frame(symbol, target)
        frame.fn.is_cold = self.is_cold
        self.body(frame)
        return frame


@dataclass(frozen=True)
class Implementation:
    """How one instruction runs: kernels in turn, each given the operands' leaves, the result's, then the workspace.

    Results never overlap operands. The workspace is shared by all tasks and kernels, and starts undefined.
    """

    kernels: Sequence[Kernel]
    workspace_bytes: int = 0
