"""LU and Cholesky. Both go from left to right, and bring columns up to date by a sweep before they factor them.

A strip is one vector wide, and a panel is as wide as a sweep. A large matrix is first cut into blocks of panels:
once a block is factored, threads can share the panels to its right.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from thunkwright.backends.cpu.algorithms.support import ceil_div, invoke, smaller
from thunkwright.backends.cpu.linalg.matrices import MATRIX, Form, Index, Matrix
from thunkwright.backends.cpu.linalg.methods import Method, Step
from thunkwright.backends.cpu.linalg.rows import first_largest, swap_rows
from thunkwright.backends.cpu.linalg.sweeps import Sweep
from thunkwright.backends.cpu.linalg.tiles import Group, Scratch, copy
from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.maths.floats import sqrt
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value, multiply_add, select
from thunkwright.custom_calls import LapackPlan
from thunkwright.ir.dtypes import S32, S64
from thunkwright.target import Target

_FEWEST_PANELS = 3  # for a wide sweep to be worth compiling
_LARGEST_UNBLOCKED = 256  # order
_BLOCK_COLUMNS = 96  # at least
_MOST_BLOCKS = 12  # each is three kernels
_ROWS_COPIED = 64  # by one item


@dataclass(frozen=True)
class _Factorisation(ABC):
    """The code for a matrix in scratch. `numbers` holds `info` in its first row, and any pivots below."""

    unit_diagonal: ClassVar[bool]

    wide: Sweep
    a: Matrix
    numbers: Matrix
    rows: Value
    columns: Value

    @abstractmethod
    def _lower(self) -> Matrix:
        """The lower factor."""

    @abstractmethod
    def _rows_needed(self, column_stop: Value) -> Value:
        """How many rows matter in the columns before that one."""

    @abstractmethod
    def _eliminate(self, strip: Value, k: Value) -> None:
        """One step of the plain algorithm, kept within the strip."""

    def factor(self, first: int, stop: int) -> None:
        """Those columns, which are up to date with all before them."""
        cls, wide = type(self), self.wide

        def build(fn: Function) -> None:
            a = Matrix.from_parameters(wide.form, fn.parameters[:3])
            numbers, rows, columns, first, stop = fn.parameters[3:]
            cls(wide, a, _numbers(wide.form, Pointer(numbers, S32)), rows, columns)._factor(first, stop)

        routine = Routine(f"linalg{cls.__name__}_{wide}", (*MATRIX, ADDRESS, S64, S64, S64, S64), build)
        invoke(self.rows.fn, routine, *self.a.arguments, self.numbers.start, self.rows, self.columns, first, stop)

    def _factor(self, first: Value, stop: Value) -> None:
        fn, wide, width = first.fn, self.wide, self.wide.form.columns
        with fn.loop(first, stop, wide.columns) as panel:
            with fn.when(panel > first):
                self.update_panel(panel, first, panel, first, self.rows)
            with fn.loop(panel, smaller(panel + wide.columns, stop), width) as strip:
                if wide.vectors > 1:
                    with fn.when(strip > panel):
                        self._update(wide.at_most(1), strip, panel, strip, panel, self.rows)
                with fn.loop(strip, smaller(smaller(strip + width, stop), self.rows)) as k:
                    self._eliminate(strip, k)

    def update_panel(self, panel: Value, since: Index, until: Index, start: Index, stop: Index) -> None:
        """Brings its rows from `start` to `stop` up to date with the factored columns from `since` to `until`."""
        fn, wide, width = panel.fn, self.wide, self.wide.form.columns
        is_whole = panel + (wide.columns - width) < self.columns
        with fn.when(is_whole):
            self._update(wide, panel, since, until, start, stop)
        if wide.vectors > 1:
            with fn.when(~is_whole), fn.loop(panel, self.columns, width) as strip:
                self._update(wide.at_most(1), strip, since, until, start, stop)

    def _update(self, sweep: Sweep, column: Value, since: Index, until: Index, start: Index, stop: Index) -> None:
        solved, stop = smaller(self.rows, until), smaller(self._rows_needed(column + sweep.columns), stop)
        lower, x = self._lower().part(since, since), self.a.part(since, column)
        sweep(lower, x, solved - since, start - since, stop - since, self.unit_diagonal)

    def _note_failure(self, failed: Value, k: Value) -> None:
        info = self.numbers[0, 0]
        self.numbers[0, 0] = select(failed & info.eq(0), (k + 1).to(S32), info)


class _LU(_Factorisation):
    unit_diagonal = True

    def _lower(self) -> Matrix:
        return self.a

    def _rows_needed(self, column_stop: Value) -> Value:
        return self.rows

    def _eliminate(self, strip: Value, k: Value) -> None:
        a = self.a
        chosen = first_largest(lambda i: abs(a[i, k]), k, self.rows)
        self.numbers[k + 1, 0] = chosen + 1
        swap_rows([(a, self.columns)], k, chosen, self.rows)
        pivot, pivot_row = a[k, k], a.vector(k, strip)
        self._note_failure(pivot.eq(0), k)
        divisor = select(pivot.eq(0), 1, pivot)
        with k.fn.loop(k + 1, self.rows) as i:
            result = multiplier = a[i, k] / divisor
            if a.form.columns > 1:
                row = a.vector(i, strip)
                result = a.by_side(strip, k, row, multiplier, multiply_add(-pivot_row, multiplier, row))
            a.at(i, strip).store(result)


class _Cholesky(_Factorisation):
    """Makes the upper factor. Nothing depends on the lower triangle, but it is overwritten next to the diagonal."""

    unit_diagonal = False

    def _lower(self) -> Matrix:
        return self.a.transposed()

    def _rows_needed(self, column_stop: Value) -> Value:
        return smaller(self.rows, column_stop)

    def _eliminate(self, strip: Value, k: Value) -> None:
        a, pivot = self.a, self.a[k, k]
        self._note_failure(pivot <= 0, k)
        root = sqrt(pivot)
        if a.form.columns == 1:
            a[k, k] = root
            return
        row = a.by_side(strip, k, root, root, a.vector(k, strip) / root)
        a.at(k, strip).store(row)
        with k.fn.loop(k + 1, self._rows_needed(strip + a.form.columns)) as i:
            a.at(i, strip).store(multiply_add(-row, a[k, i], a.vector(i, strip)))


def _numbers(form: Form, start: Pointer) -> Matrix:
    return Matrix(form, start, form.problems, 0)


def factorisation(plan: LapackPlan, form: Form, target: Target) -> Method:
    return _Steps(plan, form, target).method()


class _Steps:
    def __init__(self, plan: LapackPlan, form: Form, target: Target) -> None:
        self._form, self._is_lu = form, plan.kind == "getrf"
        self._rows, self._columns = rows, columns = plan.dims(0)
        self._order = min(rows, columns)
        wide = Sweep.widest(form, self._order, target)
        self._wide = wide if columns >= _FEWEST_PANELS * wide.columns else wide.at_most(1)
        self._scratch = scratch = Scratch(form)
        self._tile = scratch.tile(rows, columns, turned=not self._is_lu and plan.letter("uplo", "LU") == "L")
        self._integers = scratch.tile(1, 1 + self._order * self._is_lu, dtype=S32)
        self._kept = None if self._is_lu or self._wide.columns == 1 else scratch.tile(rows, self._wide.columns)

    def method(self) -> Method:
        if self._order <= _LARGEST_UNBLOCKED or self._form.across:
            return Method(self._scratch, [Step(self._all_at_once)], self._cycles())
        panel, bands = self._wide.columns, ceil_div(self._rows, _ROWS_COPIED)
        block = ceil_div(max(_BLOCK_COLUMNS, self._order // _MOST_BLOCKS), panel) * panel
        steps = [Step(functools.partial(self._copy_band, inwards=True), bands)]
        for first in range(0, self._order, block):
            stop = min(first + block, self._columns)
            steps.append(Step(functools.partial(self._factor, first=first, stop=stop)))
            if panels := ceil_div(self._columns - stop, panel):
                # Below the block, Cholesky reads what other panels have beside it. So those rows come first.
                for rows in ((first, stop), (stop, self._rows)):
                    steps.append(Step(functools.partial(self._update, first=first, stop=stop, rows=rows), panels))
        steps += [Step(self._finish), Step(functools.partial(self._copy_band, inwards=False), bands)]
        return Method(self._scratch, steps, self._cycles())

    def _cycles(self) -> float:
        form, order, size = self._form, self._order, self._rows * self._columns
        products = size * order / (3 if self._is_lu else 6) / form.columns
        if form.across:
            return 1.5 * products + (30 if self._is_lu else 20) * size + 60 * order
        return 1.5 * products + (4 if self._is_lu else 1) * size + 100 * order + 200

    def _code(self, group: Group) -> _Factorisation:
        fn, numbers = group.frame.fn, _numbers(self._form, self._integers.matrix(group).start)
        cls = _LU if self._is_lu else _Cholesky
        return cls(self._wide, self._tile.matrix(group), numbers, fn.index(self._rows), fn.index(self._columns))

    def _all_at_once(self, group: Group, item: Value) -> None:
        self._tile.read(group, 0)
        self._factor(group, item, 0, self._columns)
        self._finish(group, item)
        self._tile.write(group, 1)

    def _copy_band(self, group: Group, band: Value, inwards: bool) -> None:
        first = band * _ROWS_COPIED
        inside, outside = self._tile.matrix(group), self._tile.argument(group, 0 if inwards else 1)
        target, source = (inside, outside) if inwards else (outside, inside)
        rows = smaller(self._rows - first, _ROWS_COPIED)
        copy(target.part(first, 0), source.part(first, 0), rows, self._columns, pads=inwards)

    def _factor(self, group: Group, item: Value, first: int, stop: int) -> None:
        code = self._code(group)
        if first == 0:
            code.numbers[0, 0] = item.fn.constant(S32, 0)
            self._keep_other_triangle(group, restores=False)
        code.factor(first, stop)

    def _update(self, group: Group, item: Value, first: int, stop: int, rows: tuple[int, int]) -> None:
        """The last panel, which may be the longest, comes first."""
        width = self._wide.columns
        last = (self._columns - 1) // width * width
        self._code(group).update_panel(last - item * width, first, stop, *rows)

    def _finish(self, group: Group, item: Value) -> None:
        self._keep_other_triangle(group, restores=True)
        numbers = Matrix(self._form, self._integers.matrix(group).start, 1, self._form.problems)  # a row a problem
        copy(group.argument(3 if self._is_lu else 2, 1, 1, S32), numbers, group.count, 1, pads=False)
        if self._is_lu:
            copy(group.argument(2, 1, self._order, S32), numbers.part(0, 1), group.count, self._order, pads=False)

    def _keep_other_triangle(self, group: Group, restores: bool) -> None:
        """Saves what Cholesky overwrites below the diagonal, or puts it back."""
        if self._kept is None:
            return
        fn, a, kept, width = group.frame.fn, self._tile.matrix(group), self._kept.matrix(group), self._wide.columns
        with fn.loop(0, self._rows) as i:
            panel = i / width * width
            with fn.loop(panel, i, self._form.columns) as j:
                now = a.vector(i, j)
                if restores:
                    a.at(i, j).store(a.by_side(j, i, kept.vector(i, j - panel), now, now))
                else:
                    kept.at(i, j - panel).store(now)
