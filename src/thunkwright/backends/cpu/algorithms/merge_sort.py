"""A stable sort for any comparator. Whatever the comparator says, the result is a permutation."""

from collections.abc import Sequence

from thunkwright.backends.cpu.algorithms.support import ceil_div, pieces_per_row, share, smaller, task_count
from thunkwright.codegen import elements
from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import S32, S64
from thunkwright.ir.graph import Computation
from thunkwright.ir.shapes import Shape
from thunkwright.target import Target

_NANOSECONDS_PER_COMPARISON = 3


def merge_sort(comparator: Computation, operands: Sequence[Shape], target: Target) -> Implementation:
    """Merges runs of positions, back and forth between two buffers, and moves the elements once at the end."""
    length = operands[0].dims[-1]
    rows, levels = operands[0].size // length, (length - 1).bit_length()
    position = S32 if length < 1 << 31 else S64
    row_nanoseconds = length * levels * _NANOSECONDS_PER_COMPARISON
    # A long row is first sorted in pieces, each on its own thread.
    piece_levels = max(0, levels - (pieces_per_row(target, rows, row_nanoseconds) - 1).bit_length())
    pieces = ceil_div(length, 1 << piece_levels)
    piece_tasks = task_count(target, rows * pieces, rows * row_nanoseconds)
    row_tasks = task_count(target, rows, rows * row_nanoseconds)

    def arrays(frame: Frame, row: Value, first: int) -> list[Pointer]:
        return [frame.argument(first + n, shape.dtype) + row * length for n, shape in enumerate(operands)]

    def merge(frame: Frame, row: Value, buffers: Pointer, start: Value, stop: Value, which: range) -> None:
        fn, inputs = frame.fn, arrays(frame, row, 0)
        if which.start == 0:
            with fn.loop(start, stop) as i:
                buffers[i] = i.to(position)
        with fn.loop(which.start, which.stop) as level:
            source, merged = buffers + (level & 1) * length, buffers + (~level & 1) * length
            width = fn.index(1) << level
            with fn.loop(start, stop, 2 * width) as first:
                middle, end = smaller(first + width, stop), smaller(first + 2 * width, stop)
                left, right = fn.variable(first), fn.variable(middle)
                with fn.repeat() as leave_if:
                    i, j = left.get(), right.get()
                    leave_if((i >= middle) | (j >= end))
                    a, b = source[i], source[j]
                    [overtakes] = elements.evaluate(comparator, [x[at.to(S64)] for x in inputs for at in (b, a)])
                    merged[i + j - middle] = select(overtakes, b, a)
                    left.set(i + (~overtakes).to(S64))
                    right.set(j + overtakes.to(S64))
                i, j = left.get(), right.get()
                rest = source + select(i < middle, middle - end, 0)
                with fn.loop(i + j - middle, end) as k:
                    merged[k] = rest[k]

    def shared_buffers(frame: Frame, row: Value) -> Pointer:
        return frame.argument(2 * len(operands), position) + row * (2 * length)

    def sort_pieces(frame: Frame) -> None:
        with share(frame, rows * pieces, piece_tasks) as item:
            row, start = item / pieces, item % pieces << piece_levels
            stop = smaller(start + (1 << piece_levels), length)
            merge(frame, row, shared_buffers(frame, row), start, stop, range(piece_levels))

    def sort_rows(frame: Frame) -> None:
        fn = frame.fn
        with share(frame, rows, row_tasks) as row:
            buffers = shared_buffers(frame, row) if pieces > 1 else frame.local(position, 2 * length)
            merge(frame, row, buffers, fn.index(0), fn.index(length), range(piece_levels if pieces > 1 else 0, levels))
            with fn.loop(0, length) as i:
                at = (buffers + levels % 2 * length)[i].to(S64)
                for operand, result in zip(arrays(frame, row, 0), arrays(frame, row, len(operands)), strict=True):
                    result[i] = operand[at]

    finish = Kernel("merge_sort", sort_rows, row_tasks)
    if pieces == 1:
        return Implementation([finish])
    return Implementation([Kernel("sort_pieces", sort_pieces, piece_tasks), finish], 2 * rows * length * position.size)
