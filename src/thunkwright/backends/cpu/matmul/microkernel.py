"""The micro-kernels. Each keeps one tile of the result in registers while it sums over the depth.

Operands are reached through tables of byte offsets, so one routine serves every transpose, batch and convolution.
"""

import functools

from thunkwright.backends.cpu.matmul import arm
from thunkwright.codegen.function import Function, Routine, Variable
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value, intrinsic, llvm_type, multiply_add
from thunkwright.ir.dtypes import BF16, F32, PRED, S16, S32, S64, U8, DType
from thunkwright.target import Target

_MOST_ROWS = 8  # each needs an address register

_Tile = list[list[Variable]]  # rows of vectors


def paired_type(operand: DType, total: DType, target: Target) -> DType | None:
    """The type to give operands so that one instruction multiplies and sums two steps of the depth."""
    if operand is BF16 and total is F32 and target.has_bf16_dots:
        return BF16
    fits = operand is S16 or (operand.is_integer and operand.bits <= 8)
    return S16 if fits and total is S32 and "avx2" in target.features else None


def sums_four_bytes(target: Target) -> bool:
    """Whether one instruction multiplies four bytes on the left by four s8 on the right, and sums them."""
    return bool(target.features & {"avx512vnni", "dotprod"})


def left_byte_type(operand: DType, target: Target) -> DType:
    """The type in which that instruction takes a left operand of s8 or u8."""
    return operand if "dotprod" in target.features else U8


def panel_width(columns: int, total: DType, target: Target) -> int:
    lanes = target.vector_bytes // total.size
    return min(-(-columns // lanes) * lanes, target.panel_bytes // total.size)


def most_rows(columns: int, total: DType, target: Target) -> int:
    vectors = -(-columns * total.size // target.vector_bytes)
    return min(_MOST_ROWS, (target.vector_registers - vectors - 2) // vectors)


def microkernel(operand: DType, total: DType, rows: int, columns: int, lines: int) -> Routine:
    """Takes left, right, result, row table, segment table, segments, length, left step, right step, segments in a
    run, steps in a run, accumulate, ahead and its step.

    The row table has each row's (left, result) offsets, and the segment table each segment's (left, right) offsets.
    A segment is `length` steps of the depth. A run is a few short segments or part of a long one; it is summed apart,
    and then added to the result. Each step prefetches `lines` cache lines at `ahead`, which moves on.
    """
    build = functools.partial(_build, operand=operand, total=total, rows=rows, columns=columns, lines=lines)
    return Routine(
        f"matmul_{operand}_{total}_{rows}x{columns}_{lines}", (*[ADDRESS] * 5, *[S64] * 7, ADDRESS, S64), build
    )


def gather_panel(used: int, row_bytes: int) -> Routine:
    """Takes (source, destination, rows, step), and copies `used` bytes of each row to lie `row_bytes` apart."""

    def build(fn: Function) -> None:
        source, destination = (Pointer(address, U8) for address in fn.parameters[:2])
        with fn.loop(0, fn.parameters[2]) as row:
            for start in range(0, used, fn.target.vector_bytes):
                part = (source + row * fn.parameters[3] + start).load(min(fn.target.vector_bytes, used - start))
                (destination + row * row_bytes + start).store(part)

    return Routine(f"gather_panel_{used}_{row_bytes}", (ADDRESS, ADDRESS, S64, S64), build)


def _build(fn: Function, operand: DType, total: DType, rows: int, columns: int, lines: int) -> None:
    left, right, result = (Pointer(address, U8) for address in fn.parameters[:3])
    row_table, segment_table = (Pointer(address, S64, frozen_at=0) for address in fn.parameters[3:5])
    segments, length, left_step, right_step, run_segments, run_steps, accumulate, ahead, ahead_step = fn.parameters[5:]
    lanes = fn.target.vector_bytes // total.size
    widths = {start: _width(columns - start, lanes, operand is total, fn) for start in range(0, columns, lanes)}
    masks = {
        start: fn.vector(PRED, [start + k < columns for k in range(width)]) if columns - start < width else None
        for start, width in widths.items()
    }
    word = total if operand is total else S32  # the steps that one instruction sums move as one word
    upcoming = fn.variable(ahead)

    def add_step(tile: _Tile, left_at: Value, right_at: Value) -> None:
        line = (right + right_at).cast(word)
        vectors = [(line + start).load(widths[start], mask) for start, mask in masks.items()]
        for row, totals in enumerate(tile):
            factor = (left + row_table[2 * row] + left_at).cast(word).load().splat(lanes)
            for vector, variable in zip(vectors, totals, strict=True):
                variable.set(_multiply_add(operand, _first_lanes(factor, vector.lanes), vector, variable.get()))
        for number in range(lines):
            (Pointer(upcoming.get(), U8) + 64 * number).prefetch(2)
        upcoming.set((Pointer(upcoming.get(), U8) + ahead_step).address)

    with fn.loop(0, segments, run_segments) as first_segment, fn.loop(0, length, run_steps) as first_step:
        tile = [[fn.variable(fn.constant(total, 0, width)) for width in widths.values()] for _ in range(rows)]
        with fn.loop(first_segment, intrinsic("smin", first_segment + run_segments, segments)) as segment:
            left_at = fn.variable(segment_table[2 * segment] + first_step * left_step)
            right_at = fn.variable(segment_table[2 * segment + 1] + first_step * right_step)
            with fn.loop(0, intrinsic("smin", length - first_step, run_steps)):
                add_step(tile, left_at.get(), right_at.get())
                left_at.set(left_at.get() + left_step)
                right_at.set(right_at.get() + right_step)
        # The table is read again here, so that nothing is held through the loop.
        row_starts = [(result + Pointer(row_table.address, S64)[2 * row + 1]).cast(total) for row in range(rows)]
        _store_tile(tile, row_starts, masks, (accumulate | first_segment | first_step).ne(0))


def _width(columns: int, lanes: int, is_plain: bool, fn: Function) -> int:
    """Half a register is twice as fast on processors that take two cycles over a whole one."""
    return lanes // 2 if is_plain and 2 * columns <= lanes and fn.target.vector_bytes > 16 else lanes


def _first_lanes(x: Value, lanes: int) -> Value:
    return x if x.lanes == lanes else x.shuffle(range(lanes))


def _store_tile(tile: _Tile, row_starts: list[Pointer], masks: dict[int, Value | None], adds: Value) -> None:
    places = [
        (row_start + start, mask, variable)
        for row_start, totals in zip(row_starts, tile, strict=True)
        for (start, mask), variable in zip(masks.items(), totals, strict=True)
    ]
    with adds.fn.when(adds):
        for place, mask, variable in places:
            variable.set(variable.get() + place.load(variable.lanes, mask))
    for place, mask, variable in places:
        place.store(variable.get(), mask)


def _multiply_add(operand: DType, a: Value, b: Value, total: Value) -> Value:
    fn, lanes = total.fn, total.lanes
    if operand is total.dtype:
        return multiply_add(a, b, total)
    if operand is BF16:
        name = arm.BF16_DOT if "bf16" in fn.target.features else "llvm.x86.avx512bf16.dpbf16ps.512"
        pairs, floats = f"<{2 * lanes} x bfloat>", llvm_type(F32, lanes)
        x, y = (fn.pure(BF16, 2 * lanes, f"bitcast {v} to {pairs}", v) for v in (a, b))
        fn.declare(name, f"declare {floats} @{name}({floats}, {pairs}, {pairs})")
        return fn.effect(F32, lanes, f"call {floats} @{name}({total}, {pairs} {x.ref}, {pairs} {y.ref})")
    if "dotprod" in fn.target.features:
        return arm.add_byte_products(operand, a, b, total)
    if operand is U8:
        return fn.call("llvm.x86.avx512.vpdpbusd.512", S32, total, a.bitcast(U8), b.bitcast(U8), lanes=lanes)
    halves = a.bitcast(S16), b.bitcast(S16)
    if lanes == 16 and "avx512vnni" in fn.target.features:
        return fn.call("llvm.x86.avx512.vpdpwssd.512", S32, total, *halves, lanes=lanes)
    name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    return total + fn.call(name, S32, *halves, lanes=lanes)
