"""A program with its kernels compiled: plain data that holds no address, ready to be loaded or stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from thunkwright.codegen.native import jit
from thunkwright.codegen.native.linker import Code
from thunkwright.ir import Shape
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.commands import COPY_KERNEL, Table
from thunkwright.runtime.core import pool
from thunkwright.runtime.core.driver import Command, Opcode
from thunkwright.runtime.limits import require_memory
from thunkwright.target import Target
from thunkwright.thunks.tree import HostCall, Program, Thunk


@dataclass
class Image:
    """Allocations are named by their index. The program is the run of commands from 0."""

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
    labels: list[str]  # what a trace calls each command
    name: str = ""  # of the module
    devices: int = 1
    preparations: list[tuple[int, str]] = field(default_factory=list)  # of its last parameters: their sources, and how
    thunks: dict[int, Thunk] = field(default_factory=dict)  # by the number of their command. They are not stored

    @property
    def host_calls(self) -> dict[int, HostCall]:
        """By the number of the command that follows. A program that has any needs Python to run."""
        return {number + 1: thunk for number, thunk in self.thunks.items() if isinstance(thunk, HostCall)}

    def bytes_of(self, *kinds: str) -> int:
        return sum(size for kind, size in zip(self.kinds, self.sizes, strict=True) if kind in kinds)

    @property
    def temp_bytes(self) -> int:
        return self.bytes_of("temp") + self.threads * self.local_bytes


def label_of(thunk: Thunk) -> str:
    return thunk.annotation or type(thunk).__name__


def build_image(
    program: Program,
    target: Target,
    names: Sequence[str] = (),
    verify: bool = False,
    report: Callable[[str], None] | None = None,
    build: Callable[..., Code] = jit.build,
) -> Image:
    """Compile the kernels of a program whose thunk passes have run."""
    allocations = program.allocations
    require_memory(sum(allocation.size for allocation in allocations))
    thread_count = min(target.threads, pool.MAX_THREADS)
    table = Table(program.root, thread_count)
    kernels = jit.KernelSet(list(table.kernels), target)
    code = build(kernels.define(), target, verify, report)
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
        labels=[label_of(table.thunks[n]) if n in table.thunks else "" for n in range(len(commands))],
        thunks=table.thunks,
    )
