"""Planning an FFT as steps over tiles, which hold one transform per lane.

Short rows are transposed into tiles. A long row is seen as a matrix: transform its columns, multiply by roots of unity,
transpose, and transform the columns again. A real row is a complex one of half the length, plus a mirroring step.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thunkwright.backends.cpu.algorithms import fft_routines as routines
from thunkwright.backends.cpu.algorithms.support import ceil_div, pieces_per_row, share, smaller, task_count
from thunkwright.backends.cpu.algorithms.transposes import transpose
from thunkwright.codegen.kernel import ALIGNMENT, Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value
from thunkwright.ir import ops
from thunkwright.ir.graph import Instr
from thunkwright.target import Target

_PRIMES = (3, 5, 7, 11, 13)
MAX_COLUMN = 2048  # the longest transform of a dimension other than the last
_SHORT_ROW, _SHORT_ROW_IN_BATCH = 32, 255
_TILE_CACHE_BYTES = 16 << 10
_MAX_TABLE = 4096  # larger tables of roots are kept as two factors


def radices(length: int) -> list[int] | None:
    """The passes that transform a positive length, if it has only small factors."""
    twos = (length & -length).bit_length() - 1
    eights, rest = divmod(twos, 3)
    found = [8] * (eights - 1) + [4, 4] if eights and rest == 1 else [8] * eights + [1 << rest] * bool(rest)
    length >>= twos
    for prime in _PRIMES:
        while length % prime == 0:
            found.append(prime)
            length //= prime
    return found if length == 1 else None


class _Place(NamedTuple):
    """What a step works on: one group of rows, and the memory for it."""

    source: Pointer
    result: Pointer
    rows: Value
    middle: Pointer  # passed from step to step
    tiles: Pointer  # the running thread's own


class _Step(NamedTuple):
    blocks: int  # independent of each other
    emit: Callable[[_Place, Value], None]


_Buffer = Callable[[Frame], Pointer]


def implement_fft(instr: Instr, target: Target) -> Implementation:
    assert isinstance(instr.op, ops.Fft)
    kind, lengths, operand = instr.op.fft_type, instr.op.fft_length, instr.operands[0].shape
    spectrum = operand if kind == "IRFFT" else instr.shape
    plan = _Plan(instr, target)

    def buffer(number: int) -> _Buffer:
        return lambda frame: frame.argument(number, plan.real)

    source, result, rows = buffer(0), buffer(1), spectrum.size // spectrum.dims[-1]
    columns = [(spectrum.dims[d], math.prod(spectrum.dims[d + 1 :])) for d in range(-len(lengths), -1)]
    if kind == "IRFFT":
        for length, width in columns:
            plan.workspace_bytes = ceil_div(spectrum.bytes, ALIGNMENT) * ALIGNMENT
            plan.add_columns(source, buffer(2), spectrum.size // (length * width), length, width)
            source = buffer(2)
        plan.add_rows(source, result, rows, lengths[-1])
    else:
        plan.add_rows(source, result, rows, lengths[-1])
        for length, width in columns:
            plan.add_columns(result, result, spectrum.size // (length * width), length, width)
    return Implementation(plan.kernels, plan.workspace_bytes)


class _Plan:
    def __init__(self, instr: Instr, target: Target) -> None:
        assert isinstance(instr.op, ops.Fft)
        self.kind, self.target = instr.op.fft_type, target
        self.inverse = self.kind in ("IFFT", "IRFFT")
        self.real = instr.shape.dtype.real
        self.complex = routines.complex_of(self.real)
        self.lanes = target.vector_bytes // self.real.size
        self.entry = 2 * self.lanes
        self.kernels: list[Kernel] = []
        self.workspace_bytes = 0

    # Kernels

    def add_columns(self, source: _Buffer, result: _Buffer, matrices: int, length: int, width: int) -> None:
        """Transform every column of complex matrices."""
        blocks = ceil_div(width, self.lanes)
        tasks = task_count(self.target, matrices * blocks, self._nanoseconds(length) * matrices * width)

        def body(frame: Frame) -> None:
            tiles = frame.local(self.real, 2 * length * self.entry)
            with share(frame, matrices * blocks, tasks) as item:
                column = item % blocks * self.lanes
                offset = 2 * (item / blocks * (length * width) + column)
                routines.load_columns(tiles, source(frame) + offset, 2 * width, length, width - column)
                tile = self._transform(tiles, tiles + length * self.entry, length)
                scale = 1 / length if self.inverse else 1.0
                routines.store_columns(tile, result(frame) + offset, 2 * width, length, width - column, scale)

        self.kernels.append(Kernel("fft_columns", body, tasks))

    def add_rows(self, source: _Buffer, result: _Buffer, rows: int, length: int) -> None:
        is_real = self.kind in ("RFFT", "IRFFT")
        n = length // 2 if is_real else length
        source_stride, result_stride = 2 * (n + (self.kind == "IRFFT")), 2 * (n + (self.kind == "RFFT"))
        if n <= (_SHORT_ROW_IN_BATCH if 2 * rows > self.lanes else _SHORT_ROW):
            group, tile_length, middle = self.lanes, n + 1, 0
            steps = [self._short_rows(n, source_stride, result_stride)]
        else:
            height, width = self._as_matrix(n)
            group, tile_length, middle = 1, max(height, width), ceil_div(height, self.lanes) * width * self.entry
            steps = [self._first_columns(height, width), self._second_columns(height, width)]
            if is_real:
                steps.insert(0 if self.inverse else len(steps), self._mirror(n))
        groups, nanoseconds = ceil_div(rows, group), rows * self._nanoseconds(n)
        in_pieces = group == 1 and pieces_per_row(self.target, rows, self._nanoseconds(n) / len(steps)) > 1
        middle_at = self.workspace_bytes // self.real.size

        def place(frame: Frame, number: Value) -> _Place:
            row = number * group
            shared = frame.argument(2, self.real) + (number * middle + middle_at) if in_pieces else None
            return _Place(
                source(frame) + row * source_stride,
                result(frame) + row * result_stride,
                smaller(rows - row, group) if group > 1 else frame.fn.index(1),
                shared or frame.local(self.real, middle),
                frame.local(self.real, (2 * self.entry + 2) * tile_length),
            )

        def in_turn(steps: Sequence[_Step]) -> Kernel:
            def body(frame: Frame) -> None:
                with share(frame, groups, tasks) as number:
                    here = place(frame, number)
                    for step in steps:
                        with frame.fn.loop(0, step.blocks) as block:
                            step.emit(here, block)

            tasks = task_count(self.target, groups, nanoseconds)
            return Kernel("fft", body, tasks)

        def alone(step: _Step) -> Kernel:
            def body(frame: Frame) -> None:
                with share(frame, groups * step.blocks, tasks) as item:
                    step.emit(place(frame, item / step.blocks), item % step.blocks)

            tasks = task_count(self.target, groups * step.blocks, nanoseconds / len(steps))
            return Kernel("fft_step", body, tasks)

        self.kernels += map(alone, steps) if in_pieces else [in_turn(steps)]
        self.workspace_bytes += rows * middle * self.real.size if in_pieces else 0

    def _nanoseconds(self, length: int) -> float:
        return length * length.bit_length() / self.lanes

    def _as_matrix(self, length: int) -> tuple[int, int]:
        """The height and width that need the least work, counting idle lanes and tiles that overflow the cache."""

        def cost(height: int, width: int) -> float:
            passes = len(radices(height) or ()) + 2
            overflow = max(1, height * self.entry * self.real.size / _TILE_CACHE_BYTES)
            return ceil_div(width, self.lanes) * height * passes * (1 + math.log2(overflow) / 4)

        heights = [height for height in range(1, math.isqrt(length) + 1) if length % height == 0]
        height = min(reversed(heights), key=lambda h: cost(h, length // h) + cost(length // h, h))
        return height, length // height

    # Steps

    def _short_rows(self, length: int, source_stride: int, result_stride: int) -> _Step:
        lanes, last = self.lanes, length * self.entry

        def mirror(tile: Pointer) -> None:
            factors = self._roots(np.arange(length // 2 + 1), 2 * length) * (1j if self.inverse else -1j)
            routines.mirror_tile(tile, length, tile.fn.table(factors), 0.5 / length if self.inverse else 0.5)
            self._mirror_ends(tile, tile, length, lanes)

        def emit(place: _Place, _: Value) -> None:
            fn, tile = place.rows.fn, place.tiles
            with fn.loop(0, source_stride, lanes) as i:
                left = source_stride - i
                transpose(place.source + i, source_stride, place.rows, left, tile + i * lanes, lanes, lanes)
            if self.kind == "IRFFT":
                mirror(tile)
            tile = self._transform(tile, tile + (last + self.entry), length)
            if self.kind == "RFFT":
                mirror(tile)
            elif self.kind == "IFFT":
                with fn.loop(0, last, lanes) as i:
                    tile[i] = (tile + i).load(lanes) * (1 / length)
            with fn.loop(0, result_stride, lanes) as i:
                left = result_stride - i
                transpose(tile + i * lanes, lanes, left, place.rows, place.result + i, result_stride, left)

        return _Step(1, emit)

    def _first_columns(self, height: int, width: int) -> _Step:
        lanes, entry, length = self.lanes, self.entry, height * width
        blocks, down = ceil_div(width, lanes), np.arange(height)
        period = blocks if blocks * height <= _MAX_TABLE else math.isqrt(blocks)

        def block_roots(place: _Place, block: Value) -> Pointer:
            fn = block.fn
            fine = fn.table(self._roots(np.outer(np.arange(period) * lanes, down), length))
            if period == blocks:
                return fine + block * height
            coarse = fn.table(self._roots(np.outer(np.arange(0, blocks, period) * lanes, down), length))
            product = (place.tiles + 2 * height * entry).cast(self.complex)
            for_block = fine + block % period * height, coarse + block / period * height
            with fn.loop(0, height) as i:
                product[i] = routines.multiply(for_block[0][i], for_block[1][i])
            return product

        def emit(place: _Place, block: Value) -> None:
            fn, column = block.fn, block * lanes
            source = place.result if self.kind == "IRFFT" else place.source  # mirroring comes first
            routines.load_columns(place.tiles, source + 2 * column, 2 * width, height, width - column)
            tile = self._transform(place.tiles, place.tiles + height * entry, height)
            by_lane = fn.table(self._as_tile(self._roots(np.outer(down, np.arange(lanes)), length)))
            routines.twiddle(tile, by_lane, block_roots(place, block), height)
            with fn.loop(0, height, lanes) as row, fn.loop(0, entry, lanes) as part:
                target = place.middle + (2 * width * row + column * entry + part)
                transpose(tile + (row * entry + part), entry, height - row, width - column, target, entry, lanes)

        return _Step(blocks, emit)

    def _second_columns(self, height: int, width: int) -> _Step:
        scale = 1 / (height * width) if self.kind == "IFFT" else 1.0

        def emit(place: _Place, block: Value) -> None:
            tile = self._transform(place.middle + block * (width * self.entry), place.tiles, width)
            column = block * self.lanes
            routines.store_columns(tile, place.result + 2 * column, 2 * height, width, height - column, scale)

        return _Step(ceil_div(height, self.lanes), emit)

    def _mirror(self, half: int) -> _Step:
        pairs = half // 2
        period = ceil_div(max(min(pairs, 256), math.isqrt(pairs)), self.lanes) * self.lanes
        blocks = ceil_div(pairs, period)
        fine = self._as_tile(self._roots(np.arange(period).reshape(-1, self.lanes), 2 * half))
        coarse = self._roots(1 + period * np.arange(blocks), 2 * half) * (1j if self.inverse else -1j)
        scale = 0.5 / half if self.inverse else 0.5

        def emit(place: _Place, block: Value) -> None:
            fn, done = block.fn, block * period
            source = place.source if self.inverse else place.result
            tables, count = (fn.table(fine), fn.table(coarse) + block), smaller(pairs - done, period)
            routines.mirror(source, place.result, done + 1, half - 1 - done, count, *tables, scale)
            with fn.when(block.eq(0)):
                self._mirror_ends(source, place.result, half, 1)

        return _Step(blocks, emit)

    def _mirror_ends(self, source: Pointer, result: Pointer, half: int, lanes: int) -> None:
        """Frequencies 0 and `half` are real, and share the first number of the complex transform."""
        last = 2 * half * lanes
        a, b = source.load(lanes), (source + (last if self.inverse else lanes)).load(lanes)
        if self.inverse:
            result[0], result[lanes] = (a + b) * (0.5 / half), (a - b) * (0.5 / half)
        else:
            result[0], result[last] = a + b, a - b
            result[lanes] = result[last + lanes] = a.fn.constant(self.real, 0, lanes)

    # Tiles

    def _transform(self, tile: Pointer, spare: Pointer, length: int) -> Pointer:
        """Returns whichever of the two tiles holds the transform."""
        passes, run = radices(length), 1
        assert passes is not None, "run `prepare` first"
        for radix in passes:
            groups = length // (run * radix)
            roots = tile.fn.table(self._roots(np.outer(np.arange(groups), np.arange(1, radix)), groups * radix))
            routines.butterflies(tile, spare, roots, groups, run, int(self.inverse), radix=radix)
            tile, spare, run = spare, tile, run * radix
        return tile

    def _roots(self, powers: NDArray[Any], order: int) -> NDArray[Any]:
        """Powers of the root of unity. Whole quarter turns are taken out first, since those are exact."""
        quarters = (8 * powers + order) // (2 * order)
        roots = (
            np.exp(0.5j * np.pi * ((4 * powers - quarters * order) / order)) * np.array([1, 1j, -1, -1j])[quarters % 4]
        )
        return np.asarray(roots if self.inverse else roots.conj(), self.complex.numpy)

    def _as_tile(self, entries: NDArray[Any]) -> NDArray[Any]:
        return np.stack([entries.real, entries.imag], axis=1)
