"""A grid as a kernel: each task walks its share of the blocks."""

from collections.abc import Sequence

from thunkwright.backends.cpu.loops.nests import NestEmitter
from thunkwright.backends.cpu.matmul.tiles import emit_matmul
from thunkwright.codegen.kernel import Frame
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.nests.addressing import Addressing
from thunkwright.codegen.values import clamp
from thunkwright.fusion.loops.nodes import BlockStage, Grid, KernelBuffer, Matmul, Nest, Repeat
from thunkwright.ir.dtypes import U8, U64

STACK_BYTES = 512  # smaller local buffers go on the stack, from where LLVM can move them to registers


class GridEmitter:
    def __init__(self, grid: Grid, frame: Frame, launches: int) -> None:
        """`launches` is about how often a call of the program runs the kernel."""
        self._launches = launches
        self._grid, self._frame, self._fn = grid, frame, frame.fn
        self._addressing = Addressing(frame.fn)
        self._locals: dict[str, tuple[Pointer, int]] = {}

    def emit(self) -> None:
        grid, fn, task = self._grid, self._fn, self._frame.task
        self._addressing.bound[grid.task] = task
        self._stages(grid.prologue, 1)
        total, tasks = sum(region.blocks for region in grid.regions), grid.task.extent
        if total == 1:
            self._stages(grid.regions[0].stages, 1)
            return
        first, end = (0, total) if tasks == 1 else (task * total / tasks, (task + 1) * total / tasks)
        with fn.loop(first, end) as block:
            start = 0
            for region in grid.regions:
                number = (block - start).to(U64)
                with fn.when(number < region.blocks) if len(grid.regions) > 1 else fn.scope():
                    for var in reversed(region.grid):
                        self._addressing.bound[var], number = number % var.extent, number / var.extent
                    for var, index in region.origins:
                        self._addressing.bound[var] = clamp(self._addressing.number(index), 0, var.high)
                    self._stages(region.stages, region.blocks)
                start += region.blocks

    def _stages(self, stages: Sequence[BlockStage], repeats: int) -> None:
        for stage in stages:
            with self._fn.scope():
                emitter = NestEmitter(self._addressing, self._pointer)
                if isinstance(stage, Nest):
                    emitter.nest(stage, repeats * self._launches)
                elif isinstance(stage, Matmul):
                    emit_matmul(stage, self._frame, self._addressing, self._pointer, emitter.fixed_offset)
                elif isinstance(stage, Repeat):
                    with self._fn.loop(0, stage.var.extent) as turn:
                        self._addressing.bound[stage.var] = turn
                        self._stages(stage.stages, repeats * stage.var.extent)
                else:
                    emitter.prefix(stage)

    def _pointer(self, buffer: KernelBuffer) -> Pointer:
        if buffer.space == "argument":
            return (self._frame.argument(buffer.number, U8) + buffer.start).cast(buffer.dtype)
        # A short block at the end of an axis uses the memory of a whole one.
        pointer, size = self._locals.get(buffer.name, (None, 0))
        if pointer is None or size < buffer.bytes:
            pointer = (self._fn.stack if buffer.bytes <= STACK_BYTES else self._frame.local)(U8, buffer.bytes)
            self._locals[buffer.name] = pointer, buffer.bytes
        return pointer.cast(buffer.dtype)
