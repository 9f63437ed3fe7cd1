"""Working copies of operands and results, which are aligned and padded so that the algorithms need no masks."""

from collections.abc import Iterator
from dataclasses import dataclass

from thunkwright.backends.cpu.algorithms.support import ceil_div, each_vector, invoke, smaller
from thunkwright.backends.cpu.algorithms.transposes import transpose, transpose_with_masks
from thunkwright.backends.cpu.linalg.matrices import Form, Index, Matrix
from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.kernel import ALIGNMENT, Frame
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value
from thunkwright.ir.dtypes import S64, DType

_ALIASING_BYTES = 1024  # rows that are a multiple of this apart crowd into a few of the cache's sets


@dataclass(frozen=True)
class Group:
    """The problems that share vectors, and their scratch."""

    frame: Frame
    form: Form
    scratch: Pointer
    first: Value
    count: Index

    def argument(self, number: int, rows: int, columns: int, dtype: DType | None = None) -> Matrix:
        """The first problem's part of an operand or a result."""
        start = self.frame.argument(number, dtype or self.form.dtype) + self.first * (rows * columns)
        return Matrix(self.form, start, columns, 1)


class Scratch:
    """Hands out a group's scratch."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.size = 0

    def tile(self, rows: int, columns: int, turned: bool = False, dtype: DType | None = None) -> "Tile":
        form, dtype = self.form, dtype or self.form.dtype
        stays_turned = form.across and turned  # since any steps will do
        lines, length = (columns, rows) if stays_turned else (rows, columns)
        step = ceil_div(length, form.columns) * form.lanes
        if lines > 1 and step * dtype.size % _ALIASING_BYTES == 0:
            step += ALIGNMENT // dtype.size
        steps = (form.problems, step) if stays_turned else (step, form.problems)
        tile = Tile(rows, columns, turned, dtype, self.size, steps)
        self.size += ceil_div(lines * step * dtype.size, ALIGNMENT) * ALIGNMENT
        return tile


@dataclass(frozen=True)
class Tile:
    """A matrix in scratch. If `turned`, the operand that it is read from and the result hold its transpose."""

    rows: int
    columns: int
    turned: bool
    dtype: DType
    offset: int
    steps: tuple[int, int]

    def matrix(self, group: Group) -> Matrix:
        return Matrix(group.form, (group.scratch + self.offset).cast(self.dtype), *self.steps)

    def argument(self, group: Group, number: int, columns: int | None = None) -> Matrix:
        """The operand or result, the same way round as the tile. It may have more `columns`."""
        columns = columns or self.columns
        if self.turned:
            return group.argument(number, columns, self.rows, self.dtype).transposed()
        return group.argument(number, self.rows, columns, self.dtype)

    def read(self, group: Group, number: int) -> Matrix:
        for inside, outside, rows, columns in self._pieces(group, number):
            copy(inside, outside, rows, columns, pads=True)
        return self.matrix(group)

    def write(self, group: Group, number: int) -> None:
        for inside, outside, rows, columns in self._pieces(group, number):
            copy(outside, inside, rows, columns, pads=False)

    def _pieces(self, group: Group, number: int) -> Iterator[tuple[Matrix, Matrix, Index, Index]]:
        """Parts of the tile and the argument, and their size. Across problems, each problem is taken as a column."""
        inside, outside, form = self.matrix(group), self.argument(group, number), group.form
        if not form.across:
            yield inside, outside, self.rows, self.columns
            return
        size = self.rows * self.columns
        length, step = (self.rows, self.steps[1]) if self.turned else (self.columns, self.steps[0])
        piece = size if step == length * form.lanes else length  # all at once, unless there are gaps
        with group.frame.fn.loop(0, size // piece) as line:
            vectors = Matrix(form, inside.start + line * step, form.lanes, 1)
            yield vectors, Matrix(form, outside.start + line * length, 1, size), piece, group.count


def copy(target: Matrix, source: Matrix, rows: Index, columns: Index, pads: bool) -> None:
    """Each has one step that is the constant 1. With `pads`, the target's rows are filled out to whole vectors."""
    form, fn = target.form, target.start.fn
    if form.lanes == 1 and (target.row_step, source.row_step) == (1, 1) and columns == 1:
        target.start.copy_from(source.start, rows)
        return
    if form.lanes == 1 or target.start.dtype is not form.dtype:
        with fn.loop(0, rows) as row, fn.loop(0, columns) as column:
            target.at(row, column).store(source.at(row, column).load())
        return
    turns = target.column_step != source.column_step
    if source.column_step != 1:
        source, rows, columns = source.transposed(), columns, rows
    elif turns:
        target = target.transposed()
    invoke(fn, _copier(form, turns, pads), target.start, target.row_step, source.start, source.row_step, rows, columns)


def _copier(form: Form, turns: bool, pads: bool) -> Routine:
    """Takes the target, its row step, the source, its row step, and the source's rows and columns."""
    dtype, lanes = form.dtype, form.lanes

    def build(fn: Function) -> None:
        target, source = Pointer(fn.parameters[0], dtype), Pointer(fn.parameters[2], dtype)
        _, target_step, _, source_step, rows, columns = fn.parameters
        if turns:
            with fn.loop(0, rows, lanes) as i, fn.loop(0, columns, lanes) as j:
                block, turned = source + i * source_step + j, target + j * target_step + i
                width = lanes if pads else smaller(rows - i, lanes)
                square = block, source_step, rows - i, columns - j, turned, target_step, width
                is_ragged = smaller(rows - i, columns - j) < lanes
                with fn.when(is_ragged):
                    (transpose_with_masks if fn.target.has_masks else transpose)(*square)
                with fn.when(~is_ragged):
                    transpose(*square)
            return
        with fn.loop(0, rows) as i:
            for j, mask in each_vector(fn, columns, lanes):
                vector = (source + i * source_step + j).load(lanes, mask)
                (target + i * target_step + j).store(vector, None if pads else mask)

    name = f"linalg_{'turn' if turns else 'copy'}_{dtype}_{'in' if pads else 'out'}"
    return Routine(name, (ADDRESS, S64, ADDRESS, S64, S64, S64), build)
