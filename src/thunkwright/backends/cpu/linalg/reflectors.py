"""Householder reflections of the rows of a tile, whose padding is zero.

A reflector is `I - tau v v'`, where `v` is zero before its head and one there. The rest of `v` is kept in the row that
it cleared. To be applied, a few reflectors are written out in full, as a bundle.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from thunkwright.backends.cpu.algorithms.support import invoke, smaller
from thunkwright.backends.cpu.linalg.matrices import MATRIX, Form, Index, Matrix
from thunkwright.backends.cpu.linalg.rows import make_identity
from thunkwright.backends.cpu.linalg.scaling import power_of_range
from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.maths.floats import sqrt, with_sign
from thunkwright.codegen.values import Value, any_lane, multiply_add, select
from thunkwright.ir.dtypes import PRED, S64

_BUNDLE = 4  # reflectors that share a pass over the rows
_FEWEST_BUNDLED = 24  # reflectors, for that to pay
_REGISTERS_FOR_A_ROW = 8

# As shares of the type's largest exponent: the range of a sum of squares that is safe, and the scale otherwise.
_LEAST_SQUARE, _MOST_SQUARE, _RESCALE = -0.625, 0.75, 0.7


def bundle_size(reflectors: int) -> int:
    return _BUNDLE if reflectors >= _FEWEST_BUNDLED else 1


@dataclass(frozen=True)
class Tail:
    """The vectors of a row, from the one that holds the column `head`."""

    form: Form
    head: Value
    length: Index

    @contextmanager
    def columns(self) -> Iterator[Value]:
        with self.head.fn.loop(self.head & -self.form.columns, self.length, self.form.columns) as column:
            yield column

    def dots(self, left: Sequence[Matrix], right: Sequence[Matrix]) -> list[list[Value]]:
        """Of each left row with each right one."""
        fn = self.head.fn
        sums = [[fn.variable(fn.constant(self.form.dtype, 0, self.form.lanes)) for _ in right] for _ in left]
        with self.columns() as j:
            others = [row.vector(0, j) for row in right]
            for row, totals in zip(left, sums, strict=True):
                vector = row.vector(0, j)
                for other, total in zip(others, totals, strict=True):
                    total.set(multiply_add(vector, other, total.get()))
        return [[self.form.fold(operator.add, total.get()) for total in totals] for totals in sums]

    def subtract(self, rows: Sequence[Matrix], factors: Sequence[Sequence[Value]], others: Sequence[Matrix]) -> None:
        """Takes its own multiples of `others` from each row. A row may be repeated."""
        with self.columns() as j:
            vectors, results = [other.vector(0, j) for other in others], [row.vector(0, j) for row in rows]
            for row, result, own in zip(rows, results, factors, strict=True):
                for factor, vector in zip(own, vectors, strict=True):
                    result = multiply_add(-vector, factor, result)
                row.at(0, j).store(result)

    def after_head(self, row: Matrix, j: Value) -> Value:
        zero = j.fn.constant(self.form.dtype, 0)
        return row.by_side(j, self.head, zero, zero, row.vector(0, j))


@contextmanager
def few_rows(fn: Function, start: Index, stop: Index) -> Iterator[list[Value]]:
    """Loops over rows, as many at a time as registers allow. The last may be repeated."""
    count = fn.target.vector_registers // _REGISTERS_FOR_A_ROW
    with fn.loop(start, stop, count) as first:
        yield [smaller(first + number, stop - 1) for number in range(count)]


def make_reflector(row: Matrix, tail: Tail) -> Value:
    """Clears the row after the head, keeps the reflector there, and returns `tau`. The head changes sign."""
    fn, form = tail.head.fn, tail.form
    head, one = row[0, tail.head], fn.constant(form.dtype, 1, form.problems)
    scale, has_tail = fn.variable(one), fn.variable(fn.constant(PRED, False, form.lanes))

    def sum_of_squares(factor: Value | None) -> Value:
        total = fn.variable(fn.constant(form.dtype, 0, form.lanes))
        with tail.columns() as j:
            vector = tail.after_head(row, j)
            has_tail.set(has_tail.get() | vector.ne(0))
            vector = vector if factor is None else vector * factor
            total.set(multiply_add(vector, vector, total.get()))
        first = head if factor is None else head * factor
        return multiply_add(first, first, form.fold(operator.add, total.get()))

    square = fn.variable(sum_of_squares(None))
    small, large = square.get() < power_of_range(form, _LEAST_SQUARE), square.get() > power_of_range(form, _MOST_SQUARE)
    with fn.when(any_lane(small | large), rare=True):
        up = power_of_range(form, _RESCALE)
        scale.set(select(small, up, select(large, 1 / up, one)))
        square.set(sum_of_squares(scale.get()))
    reflects = has_tail.get() if form.across else any_lane(has_tail.get())
    factor, norm = scale.get(), with_sign(sqrt(square.get()), head)
    divisor, new_head = select(reflects, head * factor + norm, 1), select(reflects, -norm / factor, head)
    with tail.columns() as j:
        vector = row.vector(0, j)
        scaled = row.by_side(j, fn.index(tail.length), vector * factor / divisor, vector, vector)  # not the padding
        row.at(0, j).store(row.by_side(j, tail.head, vector, new_head, scaled))
    return select(reflects, divisor / norm, 0)


@dataclass(frozen=True)
class Bundle:
    """Scratch for `size` reflectors of rows of that `length`. `taus` is one row."""

    size: int
    vectors: Matrix
    taus: Matrix
    length: Index

    def put(self, slot: Value, row: Matrix, head: Value, tau: Value, start: Value) -> None:
        """The reflector that is kept in `row`. No reflector of the bundle has its head before `start`."""
        form = row.form
        with Tail(form, start, self.length).columns() as j:
            zero, one = (j.fn.constant(form.dtype, number) for number in (0, 1))
            self.vectors.at(slot, j).store(row.by_side(j, head, zero, one, row.vector(0, j)))
        self.taus[0, slot] = tau

    def only(self, slot: Value) -> "Bundle":
        return replace(self, size=1, vectors=self.vectors.part(slot, 0), taus=self.taus.part(0, slot))

    def apply(self, a: Matrix, first: Index, stop: Index, start: Value) -> None:
        """Reflects those rows by each reflector in turn."""
        form, size = a.form, self.size

        def build(fn: Function) -> None:
            a, vectors, taus = (Matrix.from_parameters(form, fn.parameters[at : at + 3]) for at in (0, 3, 6))
            first, stop, start, length = fn.parameters[9:]
            Bundle(size, vectors, taus, length)._apply(a, first, stop, Tail(form, start, length))

        routine = Routine(f"linalg_reflect_{form}_{size}", (*MATRIX * 3, S64, S64, S64, S64), build)
        matrices = (*a.arguments, *self.vectors.arguments, *self.taus.arguments)
        invoke(start.fn, routine, *matrices, first, stop, start, self.length)

    def _apply(self, a: Matrix, first: Value, stop: Value, tail: Tail) -> None:
        vectors = [self.vectors.part(slot, 0) for slot in range(self.size)]
        overlaps = [[], *tail.dots(vectors[1:], vectors[:-1])] if self.size > 1 else [[]]
        with few_rows(first.fn, first, stop) as numbers:
            rows, factors = [a.part(number, 0) for number in numbers], []
            for dots in tail.dots(rows, vectors):
                own: list[Value] = []
                for slot, dot in enumerate(dots):
                    for factor, overlap in zip(own, overlaps[slot], strict=False):  # what the earlier ones change
                        dot = multiply_add(-factor, overlap, dot)
                    own.append(dot * self.taus[0, slot])
                factors.append(own)
            tail.subtract(rows, factors, vectors)


def factor_rows(a: Matrix, rows: int, taus: Matrix, count: int, bundle: Bundle) -> None:
    """Clears the first `count` rows to the right of the diagonal, and keeps their reflectors there."""
    fn, size = a.start.fn, bundle.size
    with fn.loop(0, count, size) as first:
        stop = select(first + size <= count, first + size, rows)  # those left over are applied one at a time
        with fn.loop(first, smaller(first + size, count)) as k:
            tau = taus[0, k] = make_reflector(a.part(k, 0), Tail(a.form, k, bundle.length))
            bundle.put(k - first, a.part(k, 0), k, tau, first)
            if size > 1:
                bundle.only(k - first).apply(a, k + 1, stop, k)
        bundle.apply(a, stop, rows, first)


def expand_reflectors(a: Matrix, rows: int, taus: Matrix, count: int, bundle: Bundle, shift: int = 0) -> None:
    """Replaces the rows of `a` by the first columns of the product of the `count` reflectors that are kept there.

    That of row k has its head at column k + `shift`.
    """
    fn = a.start.fn

    def apply_before(stop: Value, part: Bundle) -> None:
        first = stop - part.size
        with fn.loop(0, part.size) as slot:
            k = stop - 1 - slot
            part.put(slot, a.part(k, 0), k + shift, taus[0, k], first + shift)
        make_identity(a, first + shift, stop + shift, bundle.length)
        part.apply(a, first + shift, rows, first + shift)

    make_identity(a, count + shift, rows, bundle.length)
    whole = count - count % bundle.size
    for start, stop, part in ((whole, count, bundle.only(fn.index(0))), (0, whole, bundle)):
        if start < stop:
            with fn.loop(0, stop - start, part.size) as done:
                apply_before(stop - done, part)
    if shift:
        make_identity(a, 0, shift, bundle.length)
