"""A program with its kernels compiled: plain data that holds no address, ready to be loaded or stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from thunkwright.ir import Shape
from thunkwright.native import jit
from thunkwright.native.linker import Code
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.commands import COPY_KERNEL, Table
from thunkwright.runtime.core import threads
from thunkwright.runtime.core.driver import Command, Opcode
from thunkwright.runtime.limits import require_memory
from thunkwright.target import Target
from thunkwright.thunks.tree import CommandBuffer, Conditional, HostCall, Program, Sequential, Thunk, While


@dataclass
class Image:
    """Allocations are named by their index. Without `root`, the whole program is the run of commands from 0."""

    code: Code
    symbols: list[str]  # of each kernel that the commands number
    commands: Array
    slots: Array
    kinds: list[str]
    sizes: list[int]
    contents: dict[int, Array]  # as bytes
    parameters: list[int]
    results: list[int]
    parameter_names: list[str]
    parameter_shapes: list[Shape]
    result_shape: Shape
    threads: int
    local_bytes: int  # the most that any kernel needs
    root: Sequential | None = None  # for a program that needs Python
    starts: dict[Thunk, int] = field(default_factory=dict)  # the first command of each native part of `root`
    thunks: dict[int, Thunk] = field(default_factory=dict)  # by the number of their command. They are not stored

    def bytes_of(self, *kinds: str) -> int:
        return sum(size for kind, size in zip(self.kinds, self.sizes, strict=True) if kind in kinds)

    @property
    def temp_bytes(self) -> int:
        return self.bytes_of("temp") + self.threads * self.local_bytes


def _native_parts(thunk: Thunk) -> Iterator[Thunk]:
    """What the plain executor hands to the driver."""
    match thunk:
        case Sequential():
            for inner in thunk.thunks:
                yield from _native_parts(inner)
        case While() | Conditional():
            for child in thunk.children:
                yield from _native_parts(child)
        case HostCall():
            pass
        case _:
            yield thunk


def build_image(
    program: Program,
    target: Target,
    names: Sequence[str] = (),
    verify: bool = False,
    report: Callable[[str], None] | None = None,
) -> Image:
    """Compile the kernels of a program whose thunk passes have run."""
    allocations = program.allocations
    require_memory(sum(allocation.size for allocation in allocations))
    thread_count = min(target.threads, threads.MAX_THREADS)
    table, top = Table(thread_count), program.root.thunks
    all_native = not top or (len(top) == 1 and isinstance(top[0], CommandBuffer))
    starts = {} if all_native else {part: table.add(part) for part in _native_parts(program.root)}
    if not starts:
        table.add(program.root if all_native else Sequential([]))

    kernels = jit.KernelSet(list(table.kernels), target)
    code = jit.build(kernels.define(), target, verify, report)
    commands, slots = table.arrays()
    numbers = commands[:, Command.words["kernel"]]
    launches = np.isin(commands[:, Command.words["opcode"]], (Opcode.CALL, Opcode.LAUNCH)) & (numbers != COPY_KERNEL)
    commands[launches, Command.words["local_bytes"]] = np.array(kernels.local_bytes, np.int64)[numbers[launches]]
    return Image(
        code=code,
        symbols=kernels.symbols,
        commands=commands,
        slots=slots,
        kinds=[allocation.kind for allocation in allocations],
        sizes=[allocation.size for allocation in allocations],
        contents={a.index: np.ravel(a.contents).view(np.uint8) for a in allocations if a.contents is not None},
        parameters=[allocation.index for allocation in program.parameters],
        results=[allocation.index for allocation in program.results],
        parameter_names=list(names) or [f"p{number}" for number in range(len(program.parameter_shapes))],
        parameter_shapes=program.parameter_shapes,
        result_shape=program.result_shape,
        threads=thread_count,
        local_bytes=max(kernels.local_bytes, default=0),
        root=None if all_native else program.root,
        starts=starts,
        thunks=table.thunks,
    )
