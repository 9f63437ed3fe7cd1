"""Tridiagonal solves, by elimination that swaps a row with the next when that has the larger entry."""

from dataclasses import dataclass

from thunkwright.backends.cpu.algorithms.support import ceil_div, smaller
from thunkwright.backends.cpu.linalg.matrices import Form, Matrix
from thunkwright.backends.cpu.linalg.methods import Method, Step
from thunkwright.backends.cpu.linalg.tiles import Group, Scratch
from thunkwright.codegen.values import Value, multiply_add, select
from thunkwright.custom_calls import LapackPlan
from thunkwright.ir.dtypes import S32
from thunkwright.target import Target

_MOST_VECTORS = 4  # of right-hand sides that go through one elimination

_BELOW, _DIAGONAL, _ABOVE, _GIVEN, _FIRST_RESULT = range(5)  # the rows of a band, and the kernel's arguments


def tridiagonal_solve(plan: LapackPlan, form: Form, target: Target) -> Method:
    (order, count), scratch = plan.dims(_GIVEN), Scratch(form)
    # The band of one problem is only read an entry at a time, so it needs no copy.
    band, factor = ([scratch.tile(1, order) for _ in range(_GIVEN) if form.problems > 1] for _ in range(2))
    tile, info = scratch.tile(order, count), scratch.tile(1, 1, dtype=S32)
    vectors = ceil_div(count, form.columns)
    width = min(vectors, _MOST_VECTORS)

    def solve(group: Group, _: Value) -> None:
        if band:
            given = [row.read(group, number) for number, row in enumerate(band)]
            upper = [row.matrix(group) for row in factor]
        else:
            given, upper = ([group.argument(at + row, 1, order) for row in range(_GIVEN)] for at in (0, _FIRST_RESULT))
        x = tile.read(group, _GIVEN)
        with group.frame.fn.loop(0, vectors, width) as first:
            columns = [smaller(first + number, vectors - 1) * form.columns for number in range(width)]
            elimination = _Elimination(order, upper, x, columns)
            info.matrix(group)[0, 0] = elimination.forwards(*given)
            elimination.backwards()
        for number, result in [*enumerate(factor, _FIRST_RESULT), *enumerate([tile, info], _FIRST_RESULT + _GIVEN)]:
            result.write(group, number)

    move = 1 if form.lanes == 1 else 5
    cycles = order * (45 * ceil_div(vectors, width) + move * (2 * vectors + 6 * (form.problems > 1)))
    return Method(scratch, [Step(solve)], cycles)


@dataclass(frozen=True)
class _Elimination:
    """On the vectors of `x` at `columns`, of which the last may be repeated.

    `upper` takes the place of the band, so the factor's second diagonal above is in that of the one below.
    """

    order: int
    upper: list[Matrix]
    x: Matrix
    columns: list[Value]

    def forwards(self, below: Matrix, diagonal: Matrix, above: Matrix) -> Value:
        """Returns `info`."""
        fn, last = self.x.start.fn, self.order - 1
        info = fn.variable(fn.constant(S32, 0, self.x.form.problems))
        row = [fn.variable(value) for value in (diagonal[0, 0], above[0, 0], *self._vectors(fn.index(0)))]

        def finish_row(i: Value, pivot: Value, vectors: list[Value]) -> None:
            info.set(select(pivot.eq(0) & info.get().eq(0), (i + 1).to(S32), info.get()))
            self.upper[_DIAGONAL][0, i] = pivot
            self._store(i, vectors)

        with fn.loop(0, last) as i:
            here, there = [x.get() for x in row], [below[0, i + 1], diagonal[0, i + 1], *self._vectors(i + 1)]
            swaps, far = ~(abs(here[0]) >= abs(there[0])), above[0, i + 1]
            kept = [select(swaps, y, x) for x, y in zip(here, there, strict=True)]
            other = [select(swaps, x, y) for x, y in zip(here, there, strict=True)]
            # The next pivot is worked out both ways, so that its division need not wait for the comparison.
            if_swapped, if_not = here[0] / -there[0], -there[0] / here[0]
            row[0].set(
                select(swaps, multiply_add(there[1], if_swapped, here[1]), multiply_add(here[1], if_not, there[1]))
            )
            multiplier = select(swaps, if_swapped, if_not)
            for variable, x, y in zip(row[2:], kept[2:], other[2:], strict=True):
                variable.set(multiply_add(x, multiplier, y))
            row[1].set(select(swaps, multiplier * far, far))
            self.upper[_ABOVE][0, i], self.upper[_BELOW][0, i + 1] = kept[1], select(swaps, far, 0)
            finish_row(i, kept[0], kept[2:])
        finish_row(fn.index(last), row[0].get(), [x.get() for x in row[2:]])
        for number, given, place in ((_BELOW, below, 0), (_BELOW, below, last), (_ABOVE, above, last)):
            self.upper[number][0, place] = given[0, place]  # no part of the factor
        return info.get()

    def backwards(self) -> None:
        fn, last = self.x.start.fn, self.order - 1
        far, diagonal, above = self.upper
        solved = [vector / diagonal[0, last] for vector in self._vectors(fn.index(last))]
        self._store(fn.index(last), solved)
        known = [(fn.variable(x), fn.variable(x.like(0).splat(x.lanes))) for x in solved]
        with fn.loop(0, last) as done:
            i, solved = last - 1 - done, []
            for vector, (next_row, row_after) in zip(self._vectors(i), known, strict=True):
                rest = multiply_add(row_after.get(), -select(done > 0, far[0, i + 1], 0), vector)
                solved.append(multiply_add(next_row.get(), -above[0, i], rest) / diagonal[0, i])
                row_after.set(next_row.get())
                next_row.set(solved[-1])
            self._store(i, solved)

    def _vectors(self, row: Value) -> list[Value]:
        return [self.x.vector(row, column) for column in self.columns]

    def _store(self, row: Value, vectors: list[Value]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            self.x.at(row, column).store(vector)
