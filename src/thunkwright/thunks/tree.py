"""The thunk tree, and the memory that it names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from thunkwright.codegen.kernel import Kernel
from thunkwright.ir import Instr, Shape

_BYTES_WORTH_COPYING_TOGETHER = 1 << 20  # on all threads
_LEAST_BYTES_IN_A_TASK = 32 << 10


@dataclass(eq=False)
class Allocation:
    """A block of memory that a call provides.

    parameter: a leaf of the arguments, in flattening order; only written if donated.
    result: fresh for each call and handed to the caller.
    temp: scratch for one call, undefined on entry.
    constant: read-only `contents`.
    state: starts as `contents`, and keeps what calls write to it.
    """

    index: int
    kind: Literal["parameter", "result", "temp", "constant", "state"]
    size: int
    contents: NDArray[Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Slice:
    """An array within an allocation."""

    allocation: Allocation
    offset: int
    shape: Shape
    size: int
    buffer: int = 0  # tells apart the buffers that take turns in one allocation

    def __str__(self) -> str:
        return f"{self.shape}@{self.allocation.index}+{self.offset}"


@dataclass(eq=False, kw_only=True)
class Thunk:
    annotation: str = ""  # the name of the instruction that it came from
    instr: Instr | None = field(default=None, repr=False)  # that instruction, since names need not be unique

    @property
    def children(self) -> Sequence["Sequential"]:
        return ()

    @property
    def reads(self) -> Sequence[Slice]:
        """What this thunk reads itself, apart from its children."""
        return ()

    @property
    def writes(self) -> Sequence[Slice]:
        return ()

    def walk(self) -> Iterator["Thunk"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def details(self) -> str:
        reads, writes = (", ".join(map(str, slices)) for slices in (self.reads, self.writes))
        return f"({reads}) -> ({writes})" if writes else f"({reads})" if reads else ""

    def lines(self) -> Iterator[str]:
        yield " ".join(filter(None, [type(self).__name__, self.annotation, self.details()]))
        for child in self.children:
            yield from ("  " + line for line in child.lines())

    def __str__(self) -> str:
        return "\n".join(self.lines())


@dataclass(eq=False)
class Sequential(Thunk):
    thunks: list[Thunk]

    def walk(self) -> Iterator[Thunk]:
        yield self
        for thunk in self.thunks:
            yield from thunk.walk()

    def lines(self) -> Iterator[str]:
        yield from super().lines()
        for thunk in self.thunks:
            yield from ("  " + line for line in thunk.lines())


@dataclass(eq=False)
class Launch(Thunk):
    """Runs every task of a kernel on `inputs` followed by `outputs`. Launches may share one kernel."""

    kernel: Kernel
    inputs: list[Slice]
    outputs: list[Slice]
    parts: Sequence[Thunk] = field(default=(), repr=False)  # the thunks that were merged into it, if any

    @property
    def reads(self) -> Sequence[Slice]:
        return self.inputs

    @property
    def writes(self) -> Sequence[Slice]:
        return self.outputs

    def details(self) -> str:
        return f"{self.kernel.name} x{self.kernel.tasks} {super().details()}"


@dataclass(eq=False)
class Copy(Thunk):
    source: Slice
    destination: Slice

    @property
    def reads(self) -> Sequence[Slice]:
        return (self.source,)

    @property
    def writes(self) -> Sequence[Slice]:
        return (self.destination,)


def copy_tasks(size: int, threads: int) -> int:
    """Into how many tasks a CPU cuts a copy of that many bytes."""
    least = max(_BYTES_WORTH_COPYING_TOGETHER // threads, _LEAST_BYTES_IN_A_TASK)
    return max(1, min(size // least, 4 * threads)) if threads > 1 else 1


@dataclass(eq=False)
class SideBySide(Thunk):
    """Launches and copies, none of which touches what another writes. Their tasks make one launch on a CPU."""

    members: Sequential

    @property
    def children(self) -> Sequence[Sequential]:
        return (self.members,)


@dataclass(eq=False)
class Parts(Thunk):
    """Runs the body once for each of `count` parts, in any order and each on one thread.

    `scratch` is the memory of part 0 alone, and that of the others follows it. The body's slices within it move along
    with the part. One of them is `number`, an s32 that starts as the part's number.
    """

    body: Sequential
    count: int
    scratch: Slice
    number: Slice

    @property
    def children(self) -> Sequence[Sequential]:
        return (self.body,)

    def details(self) -> str:
        return f"x{self.count}, each with its own {self.scratch}"


@dataclass(eq=False)
class While(Thunk):
    """Runs the body `trip_count` times or, with none, as long as the condition leaves `predicate` true."""

    condition: Sequential
    body: Sequential
    predicate: Slice | None
    trip_count: int | None = None

    @property
    def children(self) -> Sequence[Sequential]:
        return self.condition, self.body

    @property
    def reads(self) -> Sequence[Slice]:
        return (self.predicate,) if self.predicate else ()

    def details(self) -> str:
        return super().details() if self.trip_count is None else f"x{self.trip_count}"


@dataclass(eq=False)
class Conditional(Thunk):
    """The selector is a pred (true is branch 0) or an s32 (out of range is the last branch)."""

    selector: Slice
    branches: list[Sequential]

    @property
    def children(self) -> Sequence[Sequential]:
        return self.branches

    @property
    def reads(self) -> Sequence[Slice]:
        return (self.selector,)


@dataclass(eq=False)
class HostCall(Thunk):
    """Calls Python with NumPy views: `function(inputs, outputs)` fills the outputs."""

    function: Callable[[list[NDArray[Any]], list[NDArray[Any]]], None]
    inputs: list[Slice]
    outputs: list[Slice]

    @property
    def reads(self) -> Sequence[Slice]:
        return self.inputs

    @property
    def writes(self) -> Sequence[Slice]:
        return self.outputs


class Operation(ABC):
    """Work for a GPU's stream that is no kernel of ours: a library's routine, a collective or a user's kernel."""

    capturable = True  # whether a graph may record it

    @abstractmethod
    def __str__(self) -> str:
        """One line."""


@dataclass(eq=False)
class StreamCall(Thunk):
    """Puts an operation on the stream, with the addresses of `inputs` and `outputs`."""

    operation: Operation
    inputs: list[Slice]
    outputs: list[Slice]

    @property
    def reads(self) -> Sequence[Slice]:
        return self.inputs

    @property
    def writes(self) -> Sequence[Slice]:
        return self.outputs

    def details(self) -> str:
        return f"{self.operation} {super().details()}"


@dataclass(eq=False)
class AsyncStart(Thunk):
    """Runs `body` on a side stream, once all that comes before has run. Stream 0 is the main one."""

    body: Sequential
    stream: int

    @property
    def children(self) -> Sequence[Sequential]:
        return (self.body,)

    def details(self) -> str:
        return f"on stream {self.stream}"


@dataclass(eq=False)
class AsyncDone(Thunk):
    """What follows waits for the body of `start`, which is earlier in the same sequence."""

    start: AsyncStart


@dataclass(eq=False)
class CommandBuffer(Thunk):
    """Thunks that need no Python, which run in one go: by the native driver, or as a CUDA graph."""

    commands: Sequential

    @property
    def children(self) -> Sequence[Sequential]:
        return (self.commands,)


@dataclass
class Program:
    """A compiled module, ready for a runtime.

    `parameters` and `results` hold one allocation per leaf of the entry's parameters and result, depth first. A
    result is a whole row-major allocation that no other leaf shares: of kind `result`, or a donated parameter.
    """

    root: Sequential
    allocations: list[Allocation]
    parameter_shapes: list[Shape]
    result_shape: Shape
    parameters: list[Allocation]
    results: list[Allocation]

    def allocate(self, size: int) -> Allocation:
        """Scratch for a thunk pass: an allocation of its own, undefined at the start of each call."""
        self.allocations.append(Allocation(len(self.allocations), "temp", size))
        return self.allocations[-1]
