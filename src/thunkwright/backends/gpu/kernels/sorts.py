"""Bitonic sorts, with the comparator inlined. Short distances are covered in shared memory, and long ones in registers.

Every exchange puts the lesser element first, so a row of any length acts as if padded with elements that never move.
An element carries its first position, which breaks ties, unless equal elements cannot be told apart.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from thunkwright.analysis.orders import find_keys
from thunkwright.backends.gpu.kernels.device import SHARED_BYTES, WARP, DeviceFrame, DeviceKernel, DevicePointer
from thunkwright.backends.gpu.kernels.teams import BLOCK, power_of_two
from thunkwright.codegen import elements
from thunkwright.codegen.kernel import Implementation
from thunkwright.codegen.orders import own_key
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Instr, ops
from thunkwright.ir.dtypes import S32, S64, DType

LARGEST_TILE = 2048
_SMALLEST_TILE = 512  # short rows share one
_STEPS_IN_REGISTERS = 3

Element = Sequence[Value]


def log2(number: int) -> int:
    return number.bit_length() - 1


def threads_for(tile: int) -> int:
    return max(WARP, min(tile // 2, 512))


class Tile:
    """Elements in shared memory. `precedes(a, b)` is their strict order."""

    def __init__(
        self, frame: DeviceFrame, types: Sequence[DType], size: int, precedes: Callable[[Element, Element], Value]
    ) -> None:
        self._frame, self._size, self._precedes = frame, size, precedes
        self._arrays = [frame.shared(dtype, size) for dtype in types]

    def __getitem__(self, cell: Value) -> Element:
        return [array[cell] for array in self._arrays]

    def __setitem__(self, cell: Value, element: Element) -> None:
        for array, x in zip(self._arrays, element, strict=True):
            array[cell] = x

    @contextmanager
    def each(self, count: int | Value) -> Iterator[Value]:
        """Deals out `count` jobs, and waits for them all."""
        with self._frame.fn.loop(self._frame.thread.to(S64), count, threads_for(self._size)) as job:
            yield job.to(S32)
        self._frame.barrier()

    def exchange(self, low: Value, high: Value) -> None:
        a, b = self[low], self[high]
        with self._frame.fn.when(self._precedes(b, a)):
            self[low], self[high] = b, a

    def merge(self, levels: int | Value, mirrored: bool, exists: Callable[[Value], Value] | None = None) -> None:
        """Sorts stretches of 2**`levels`: from two sorted halves if `mirrored`, and else from a bitonic order."""
        fn = self._frame.fn
        with fn.loop(0, levels) as done, self.each(self._size // 2) as pair:
            half = pair.like(1) << (fn.index(levels) - 1 - done).to(S32)
            low = lower_of(pair, half)
            high = low ^ (select(done.eq(0), 2 * half - 1, half) if mirrored else half)
            with fn.when(exists(high)) if exists else fn.scope():
                self.exchange(low, high)

    def sort(self, length: int, exists: Callable[[Value], Value] | None = None) -> None:
        with self._frame.fn.loop(1, log2(length) + 1) as levels:
            self.merge(levels, True, exists)


def lower_of(pair: Value, half: Value | int) -> Value:
    """The lower place of one of the pairs that differ in the bit `half`."""
    return pair + (pair & -half)


class _Sort:
    def __init__(self, instr: Instr) -> None:
        assert isinstance(instr.op, ops.Sort)
        shape = instr.operands[0].shape
        self._comparator, self._count = instr.op.to_apply, len(instr.operands)
        self._length, self._padded = shape.dims[-1], power_of_two(shape.dims[-1])
        self._rows = shape.size // self._length
        key = own_key(instr, find_keys(self._comparator))
        self._has_ties = key is None or (shape.dtype.is_float and not key.total_order)
        self._position = S32 if self._length < 1 << 31 else S64
        self._types = [x.shape.dtype for x in instr.operands] + [self._position] * self._has_ties
        room = (SHARED_BYTES - 16 * len(self._types)) // sum(dtype.size for dtype in self._types)
        if room < 2:
            raise UnsupportedError(f"sort {instr.name} has too many operands for a GPU", location=instr.location)
        wanted = max(self._padded, min(_SMALLEST_TILE, power_of_two(self._rows) * self._padded))
        self._tile = min(wanted, LARGEST_TILE, 1 << log2(room))

    def implementation(self) -> Implementation:
        kernels, tail = [self._in_tiles(first=True)], self._in_tiles(first=False)
        most = _STEPS_IN_REGISTERS if len(self._types) <= 3 else 1
        for levels in range(log2(self._tile) + 1, log2(self._padded) + 1):
            for top in range(levels, log2(self._tile), -most):
                kernels.append(self._in_registers(top, min(most, top - log2(self._tile)), mirrored=top == levels))
            kernels.append(tail)
        has_positions = self._has_ties and len(kernels) > 1
        return Implementation(kernels, has_positions * self._rows * self._length * self._position.size)

    def _precedes(self, a: Element, b: Element) -> Value:
        def less(a: Element, b: Element) -> Value:
            return elements.evaluate(self._comparator, [x for k in range(self._count) for x in (a[k], b[k])])[0]

        forwards = less(a, b)
        return select(forwards ^ less(b, a), forwards, a[-1] < b[-1]) if self._has_ties else forwards

    def _results(self, frame: DeviceFrame) -> list[DevicePointer]:
        """The positions lie in the workspace, if a later kernel needs them."""
        types = self._types if self._padded > self._tile else self._types[: self._count]
        return [frame.argument(self._count + number, dtype) for number, dtype in enumerate(types)]

    def _locate(self, cell: Value) -> tuple[Value, Value, Value]:
        """For a place among the padded rows: its column, its offset, and whether it holds an element."""
        row, column = cell >> log2(self._padded), cell & (self._padded - 1)
        return column, row * self._length + column, (column < self._length) & (row < self._rows)

    def _in_tiles(self, first: bool) -> DeviceKernel:
        def body(frame: DeviceFrame) -> None:
            tile, results = Tile(frame, self._types, self._tile, self._precedes), self._results(frame)

            def locate(cell: Value) -> tuple[Value, Value, Value]:
                return self._locate(frame.block.to(S64) * self._tile + cell.to(S64))

            with tile.each(self._tile) as cell:
                column, offset, exists = locate(cell)
                with frame.fn.when(exists):
                    if first:
                        operands = [frame.argument(k, self._types[k])[offset] for k in range(self._count)]
                        tile[cell] = operands + [column.to(self._position)] * self._has_ties
                    else:
                        tile[cell] = [array[offset] for array in results]
            is_full = self._length == self._padded and self._rows * self._length % self._tile == 0
            test = None if is_full else lambda cell: locate(cell)[2]
            if first:
                tile.sort(min(self._tile, self._padded), test)
            else:
                tile.merge(log2(self._tile), False, test)
            with tile.each(self._tile) as cell:
                _, offset, exists = locate(cell)
                with frame.fn.when(exists):
                    for array, x in zip(results, tile[cell], strict=False):
                        array[offset] = x

        blocks = -(-self._rows * self._padded // self._tile)
        return DeviceKernel("sort_tiles" if first else "merge_tiles", body, blocks, threads_for(self._tile))

    def _in_registers(self, top: int, steps: int, mirrored: bool) -> DeviceKernel:
        """The first `steps` of merging stretches of 2**`top`."""
        count, apart = 1 << steps, 1 << top - steps

        def body(frame: DeviceFrame) -> None:
            results, number = self._results(frame), frame.block.to(S64) * BLOCK + frame.thread.to(S64)
            first = (number & (apart - 1)) + ((number & -apart) << steps)
            cells = [first + k * apart for k in range(count)]
            if mirrored:
                cells[count // 2 :] = [cell ^ ((1 << top) - 1) for cell in reversed(cells[: count // 2])]
            places = [self._locate(cell)[1:] for cell in cells]
            last = self._rows * self._length - 1
            held: list[Element] = [[array[intrinsic("smin", at, last)] for array in results] for at, _ in places]
            for half in (count >> k for k in range(1, steps + 1)):
                for low in (k for k in range(count) if not k & half):
                    high = low ^ (count - 1 if mirrored and 2 * half == count else half)
                    a, b = held[low], held[high]
                    swaps = places[high][1] & self._precedes(b, a)
                    held[low] = [select(swaps, y, x) for x, y in zip(a, b, strict=True)]
                    held[high] = [select(swaps, x, y) for x, y in zip(a, b, strict=True)]
            for (offset, exists), element in zip(places, held, strict=True):
                with frame.fn.when(exists):
                    for array, x in zip(results, element, strict=True):
                        array[offset] = x

        return DeviceKernel("merge", body, -(-self._rows * self._padded // (count * BLOCK)), BLOCK)


def implement_sort(instr: Instr) -> Implementation:
    """For a sort of the last dimension, whose rows have two elements or more."""
    return _Sort(instr).implementation()
