"""Emits a matmul stage: chunks of the depth, then panels of columns, then strips of rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, intrinsic
from thunkwright.cpu.loops.addressing import Addressing
from thunkwright.cpu.matmul import microkernel
from thunkwright.ir.dtypes import S64, U8
from thunkwright.loops.index import ZERO, Affine, Var
from thunkwright.loops.nodes import Buffer, Matmul

_MOST_TABLE_ROWS = 2048


class _Loop(NamedTuple):
    extent: int
    steps: tuple[int, ...]  # bytes, through left, right and result


Pointers = tuple[Pointer, ...]


def emit_matmul(
    stage: Matmul, addressing: Addressing, pointer: Callable[[Buffer], Pointer], fixed: Callable[[Affine], Affine]
) -> None:
    fn, total, columns = addressing.fn, stage.result.dtype, stage.column.extent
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
    while len(rows) > 1 and math.prod(loop.extent for loop in rows) > _MOST_TABLE_ROWS:
        outer.append(rows.pop(0))
    depth = _Depth(_merged(loops(depth_vars)), fn.target.cache_bytes // (4 * width * total.size))
    [across] = loops([panel])
    with _walking(fn, outer, start) as (at, _), depth.chunks(fn, at) as (chunk, arguments, resumed):
        accumulate = fn.index(1) if stage.accumulate else resumed
        whole, rest = divmod(columns, width)
        for first, count, size in ((0, whole, width), (whole, 1, rest)):
            if count and size:
                with _walking(fn, [across._replace(extent=count)], _moved(chunk, across, first)) as (here, _):
                    _strips(stage, rows, size, here, [*arguments, accumulate], across.steps[1])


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
    """The summed loops, cut into chunks whose part of the right operand stays in cache."""

    def __init__(self, loops: list[_Loop], most: int) -> None:
        self._inner, self._outer = loops or [_Loop(1, (0, 0, 0))], []
        if self._inner[-1].extent < 8:  # short runs would leave the micro-kernel's loop too often
            self._inner.sort(key=lambda loop: loop.extent)
        while len(self._inner) > 1 and math.prod(loop.extent for loop in self._inner[1:]) > most:
            self._outer.append(self._inner.pop(0))
        self._cut = self._inner[0]
        self._count = -(-math.prod(loop.extent for loop in self._inner) // most)
        size = -(-self._cut.extent // self._count)
        self._count = -(-self._cut.extent // size)
        self._inner[0] = self._cut._replace(extent=size)

    @contextmanager
    def chunks(self, fn: Function, pointers: Pointers) -> Iterator[tuple[Pointers, list[Value], Value]]:
        """Gives the micro-kernel's arguments about the depth, and a number that is zero for the first chunk only."""
        size, (*segments, run) = self._inner[0].extent, self._inner
        loops = [*self._outer, _Loop(self._count, tuple(step * size for step in self._cut.steps))]
        with _walking(fn, loops, pointers) as (at, counters):
            here = intrinsic("smin", self._cut.extent - counters[-1] * size, size)
            counts = (here * math.prod(loop.extent for loop in segments[1:]), run.extent) if segments else (1, here)
            numbers = [fn.index(number) for number in (*counts, *run.steps[:2])]
            yield at, [fn.table(_offsets(segments, 1)).address, *numbers], sum(counters[1:], counters[0])


def _strips(
    stage: Matmul, rows: list[_Loop], columns: int, pointers: Pointers, arguments: list[Value], next_panel: int
) -> None:
    """All rows of one panel, in strips of nearly equal height."""
    fn, total = pointers[0].fn, stage.result.dtype
    count, most = math.prod(loop.extent for loop in rows), microkernel.most_rows(columns, total, fn.target)
    strips = -(-count // most)
    low, taller = divmod(count, strips)
    evenly_spaced = len(rows) == 1
    table = fn.table(_offsets([rows[0]._replace(extent=most)] if evenly_spaced else rows, 2))
    run, segments = arguments[2], arguments[1]
    for first, repeats, height in ((0, taller, low + 1), (taller, strips - taller, low)):
        if repeats:
            name = fn.use(microkernel.microkernel(stage.left.dtype, total, height, columns))
            with _walking(fn, [_Loop(repeats, (0, 0, 0))], pointers) as (_, [strip]):
                row = strip * height + first * (low + 1)
                at, entries = (_moved(pointers, rows[0], row), table) if evenly_spaced else (pointers, table + row * 2)
                ahead = pointers[1] + next_panel + (strip + first) * (run * segments * 16).to(S64)
                fn.call(name, None, *(p.address for p in at), entries.address, *arguments, ahead.address)
