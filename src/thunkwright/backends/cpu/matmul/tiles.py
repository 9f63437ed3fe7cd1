"""Emits a matmul stage: chunks of the depth, then panels of columns, then strips of rows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thunkwright.backends.cpu.matmul import microkernel
from thunkwright.codegen.function import Function
from thunkwright.codegen.kernel import Frame
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.nests.addressing import Addressing
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.fusion.loops import sums
from thunkwright.fusion.loops.index import ZERO, Affine, Var
from thunkwright.fusion.loops.nodes import KernelBuffer, Matmul
from thunkwright.ir.dtypes import PRED, U8

_MOST_TABLE_ROWS = 2048
_SCATTERED_ROWS = 256  # rows that lie far apart compete for a few of the cache's sets, so a chunk has only this many
_ROWS_WORTH_GATHERING = 24


class _Loop(NamedTuple):
    extent: int
    steps: tuple[int, ...]  # bytes, through left, right and result


class _Upcoming(NamedTuple):
    """The next panel, which the strips of this one prefetch."""

    address: Value
    step: int  # bytes between its rows
    rows: int
    is_packed: bool

    def share(self, strip: Value, strips: int, lines: int, each: int) -> tuple[Value, Value]:
        """Where a strip starts, and how far it moves with each step. A row has `lines`, and a step asks for `each`."""
        start = Pointer(self.address, U8)
        if self.is_packed:  # all strips take part, since asking faster than memory can answer stalls them
            step = -(-self.step // strips)
            return (start + strip * (step * self.rows)).address, strip.fn.index(step)
        step_if_needed = select(strip * each <= lines, strip.fn.index(self.step), 0)
        return (start + intrinsic("smin", strip * each, lines) * 64).address, step_if_needed


Pointers = tuple[Pointer, ...]


def emit_matmul(
    stage: Matmul,
    frame: Frame,
    addressing: Addressing,
    pointer: Callable[[KernelBuffer], Pointer],
    fixed: Callable[[Affine], Affine],
) -> None:
    fn, total, columns = frame.fn, stage.result.dtype, stage.column.extent
    width = stage.panel_width or microkernel.panel_width(columns, total, fn.target)
    panel, last = Var("panel", -(-columns // width)), Var("pair", stage.depth[-1].extent // stage.group)
    split = {stage.column: panel.index * width, stage.depth[-1]: last.index * stage.group}
    accesses = stage.left, stage.right, stage.result
    offsets = [fixed(access.offset).where(split) for access in accesses]
    depth_vars = *stage.depth[:-1], last
    origin = dict.fromkeys([*stage.batch, *stage.rows, *depth_vars, panel], ZERO)

    def loops(variables: Sequence[Var]) -> list[_Loop]:
        sizes = [access.dtype.size for access in accesses]
        steps = [tuple(o.terms.get(var, 0) * size for o, size in zip(offsets, sizes, strict=True)) for var in variables]
        return [_Loop(var.extent, step) for var, step in zip(variables, steps, strict=True)]

    start = tuple(
        addressing.address(pointer(access.buffer), offset.where(origin)).cast(U8)
        for access, offset in zip(accesses, offsets, strict=True)
    )
    rows, outer = _merged(loops(stage.rows)), _merged(loops(stage.batch))
    while len(rows) > 1 and _points(rows) > _MOST_TABLE_ROWS:
        outer.append(rows.pop(0))
    row_bytes, [across] = width * total.size, loops([panel])
    depth = _Depth(_merged(loops(depth_vars)), row_bytes, fn.target.cache_bytes, _points(rows))
    run_steps = sums.RUN if total.is_float else _points(depth.inner)
    run = max(1, run_steps // depth.inner[-1].extent), run_steps
    gathered = frame.local(U8, _points(depth.inner) * row_bytes) if depth.gathers else None
    with _walking(fn, outer, start) as (at, _), depth.chunks(fn, at) as (chunk, segments, length, resumed):
        accumulate = fn.index(1) if stage.accumulate else resumed
        whole, rest = divmod(columns, width)
        for first, count, size in ((0, whole, width), (whole, 1, rest)):
            if not (count and size):
                continue
            with _walking(fn, [across._replace(extent=count)], _moved(chunk, across, first)) as (here, [number]):
                left, right, result = here
                wraps = (number + first).eq(panel.high) & fn.constant(PRED, depth.count > 1)
                ahead = select(wraps, (chunk[1] + depth.chunk_bytes).address, (right + across.steps[1]).address)
                if gathered:
                    name = fn.use(microkernel.gather_panel(size * total.size, row_bytes))
                    fn.call(name, None, right.address, gathered.address, segments * length, fn.index(depth.right_step))
                *per_segment, per_step = depth.as_read
                table = fn.table(_offsets(per_segment, 1)).address
                arguments = [table, segments, length, *map(fn.index, (*per_step.steps[:2], *run)), accumulate]
                upcoming = _Upcoming(ahead, depth.right_step, _points(depth.inner), depth.right_step == row_bytes)
                _strips(stage, rows, size, (left, gathered or right, result), arguments, upcoming)


def _points(loops: Sequence[_Loop]) -> int:
    return math.prod(loop.extent for loop in loops)


def _merged(loops: list[_Loop]) -> list[_Loop]:
    merged: list[_Loop] = []
    for loop in (loop for loop in loops if loop.extent > 1):
        if merged and merged[-1].steps == tuple(step * loop.extent for step in loop.steps):
            merged[-1] = _Loop(merged[-1].extent * loop.extent, loop.steps)
        else:
            merged.append(loop)
    return merged


def _moved(pointers: Pointers, loop: _Loop, count: int | Value) -> Pointers:
    return tuple(at + count * step if step else at for at, step in zip(pointers, loop.steps, strict=True))


@contextmanager
def _walking(fn: Function, loops: Sequence[_Loop], pointers: Pointers) -> Iterator[tuple[Pointers, list[Value]]]:
    with ExitStack() as stack:
        counters = []
        for loop in loops:
            counters.append(stack.enter_context(fn.loop(0, loop.extent)) if loop.extent > 1 else fn.index(0))
            pointers = _moved(pointers, loop, counters[-1])
        yield pointers, counters


def _offsets(loops: Sequence[_Loop], second: int) -> NDArray[np.int64]:
    """For every point of `loops`: the offset in the left operand, and that in the right (1) or the result (2)."""
    table = np.zeros((1, 2), np.int64)
    for loop in loops:
        table = (table[:, None] + np.arange(loop.extent)[:, None] * (loop.steps[0], loop.steps[second])).reshape(-1, 2)
    return table


class _Depth:
    """The summed loops, cut into chunks whose part of a panel stays in cache.

    A panel that is not packed already is prefetched while the one before it is in use. If many rows will read it,
    it is then gathered into one piece.
    """

    def __init__(self, loops: list[_Loop], row_bytes: int, cache_bytes: int, rows: int) -> None:
        self.inner, self._outer = loops or [_Loop(1, (0, 0, 0))], []
        self.right_step = self.inner[-1].steps[1]
        scattered = abs(self.right_step) > row_bytes
        most = _SCATTERED_ROWS if scattered else cache_bytes // (4 * row_bytes)
        while len(self.inner) > 1 and _points(self.inner[1:]) > most:
            self._outer.append(self.inner.pop(0))
        self._cut = self.inner[0]
        size = -(-self._cut.extent // -(-_points(self.inner) // most))
        self.count, self.chunk_bytes = -(-self._cut.extent // size), size * self._cut.steps[1]
        self.inner[0] = self._cut._replace(extent=size)
        even = all(a.steps[1] == b.steps[1] * b.extent for a, b in itertools.pairwise(self.inner))
        self.gathers = scattered and even and rows >= _ROWS_WORTH_GATHERING
        self.as_read = [
            _Loop(extent, (left, right // self.right_step * row_bytes if self.gathers else right, 0))
            for extent, (left, right, _) in self.inner
        ]

    @contextmanager
    def chunks(self, fn: Function, pointers: Pointers) -> Iterator[tuple[Pointers, Value, Value, Value]]:
        """Gives a chunk's start, its segments, their length, and a number that is zero for the first chunk only."""
        size = self.inner[0].extent
        loops = [*self._outer, _Loop(self.count, tuple(step * size for step in self._cut.steps))]
        with _walking(fn, loops, pointers) as (at, counters):
            here, resumed = intrinsic("smin", self._cut.extent - counters[-1] * size, size), sum(counters, fn.index(0))
            if len(self.inner) == 1:
                yield at, fn.index(1), here, resumed
            else:
                yield at, here * _points(self.inner[1:-1]), fn.index(self.inner[-1].extent), resumed


def _strips(
    stage: Matmul,
    rows: list[_Loop],
    columns: int,
    pointers: Pointers,
    arguments: list[Value],
    upcoming: _Upcoming,
) -> None:
    """All rows of one panel, in strips of nearly equal height."""
    fn, total = pointers[0].fn, stage.result.dtype
    count, most = _points(rows), microkernel.most_rows(columns, total, fn.target)
    strips, lines = -(-count // most), -(-columns * total.size // 64)
    each = -(-lines // strips) if stage.right.buffer.bytes > fn.target.cache_bytes else 1
    low, taller = divmod(count, strips)
    evenly_spaced = len(rows) == 1
    table = fn.table(_offsets([rows[0]._replace(extent=most)] if evenly_spaced else rows, 2))
    for first, repeats, height in ((0, taller, low + 1), (taller, strips - taller, low)):
        if repeats:
            name = fn.use(microkernel.microkernel(stage.left.dtype, total, height, columns, each))
            with _walking(fn, [_Loop(repeats, (0, 0, 0))], pointers) as (_, [strip]):
                row = strip * height + first * (low + 1)
                at, entries = (_moved(pointers, rows[0], row), table) if evenly_spaced else (pointers, table + row * 2)
                ahead = upcoming.share(strip + first, strips, lines, each)
                fn.call(name, None, *(p.address for p in at), entries.address, *arguments, *ahead)
