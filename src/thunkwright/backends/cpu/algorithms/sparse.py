"""Sparse rows times a dense matrix or vector. One task sums a whole row, so the bits do not depend on the threads."""

from collections.abc import Callable, Sequence

from thunkwright.backends.cpu.algorithms.support import ceil_div, each_vector, smaller, task_count
from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.maths import complexes
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, clamp, intrinsic, multiply_add, select
from thunkwright.custom_calls.sparse import SparseProduct
from thunkwright.fusion.loops.sums import RUN
from thunkwright.ir.dtypes import PRED, S64, U64
from thunkwright.target import Target

_ENTRY_NANOSECONDS, _VECTOR_NANOSECONDS = 0.5, 0.5  # for an entry, and for each vector of the row that it scales
_MOST_SUMS = 8  # vectors of a result's row that are in registers at once
_MOST_LEVELS = 64  # of partial sums: one for each bit of the number of runs
_PREFETCH_ENTRIES = 8
_CACHE_LINE = 64

SumOfRun = Callable[[Value, Value], list[Value]]  # from the first entry and the end


def implement_sparse_product(product: SparseProduct, target: Target) -> Implementation:
    if not product.rows * product.width:
        return Implementation([])
    vectors = product.width * product.dtype.size / target.vector_bytes
    nanoseconds = (product.entries + product.rows) * (_ENTRY_NANOSECONDS + vectors * _VECTOR_NANOSECONDS)
    tasks = task_count(target, product.rows, nanoseconds)
    return Implementation([Kernel("sparse_product", lambda frame: _Emitter(frame, product).emit(tasks), tasks)])


class _Emitter:
    def __init__(self, frame: Frame, product: SparseProduct) -> None:
        self._frame, self._fn, self._product = frame, frame.fn, product
        dtype, index_type = product.dtype, product.index_type
        types = dtype, index_type, index_type, dtype, dtype
        self._values, self._starts, self._columns, self._dense, self._result = map(frame.argument, range(5), types)
        self._lanes = frame.fn.target.vector_bytes // dtype.real.size
        self._most_sums = _MOST_SUMS // 2 if dtype.is_complex else _MOST_SUMS
        self._partial_sums = frame.local(dtype, _MOST_LEVELS * self._most_sums * self._lanes)

    def emit(self, tasks: int) -> None:
        task = self._frame.task
        with self._fn.loop(self._first_row(task, tasks), self._first_row(task + 1, tasks)) as row:
            entries = self._start(row), self._start(row + 1)
            if self._product.width == 1:
                self._row_times_vector(row, *entries)
            else:
                self._row_times_matrix(row, *entries)

    def _start(self, row: Value) -> Value:
        return clamp(self._starts[row].to(S64), 0, self._product.entries)

    def _first_row(self, task: Value, tasks: int) -> Value:
        """Tasks get equal numbers of entries and rows together. Even if the starts are out of order, the row that a
        bisection finds never falls as its goal rises, so each row has one task."""
        fn, rows = self._fn, self._product.rows
        if tasks == 1:
            return task * rows
        goal = task * ceil_div(self._product.entries + rows, tasks)
        low, high = fn.variable(fn.index(0)), fn.variable(fn.index(rows))
        with fn.repeat() as stop_if:
            stop_if(low.get() >= high.get())
            middle = (low.get() + high.get()) >> 1
            is_before = self._start(middle) + middle < goal
            low.set(select(is_before, middle + 1, low.get()))
            high.set(select(is_before, high.get(), middle))
        return low.get()

    def _is_in_range(self, column: Value) -> Value:
        return column.to(U64) < self._product.depth

    def _row_times_vector(self, row: Value, start: Value, end: Value) -> None:
        """The lanes take different entries."""
        fn, lanes = self._fn, self._lanes

        def sum_of_run(first: Value, last: Value) -> list[Value]:
            total = fn.variable(fn.constant(self._product.dtype, 0, lanes))
            for offset, tail in each_vector(fn, last - first, lanes):
                columns = (self._columns + first + offset).load(lanes, tail).to(S64)
                used = self._is_in_range(columns) if tail is None else self._is_in_range(columns) & tail
                values, factors = self._values + first + offset, self._dense + columns
                total.set(_multiply_add(values.load(lanes, used), factors.load(lanes, used), total.get()))
            return [total.get()]

        [total] = self._sum(start, end, RUN * lanes // 2, sum_of_run, 1)
        while (half := total.lanes // 2) > 0:
            total = _add(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        self._result[row] = total

    def _row_times_matrix(self, row: Value, start: Value, end: Value) -> None:
        """The lanes take different columns of the result, as many at a time as fit in registers."""
        fn, lanes, width = self._fn, self._lanes, self._product.width
        tile = self._most_sums * lanes
        whole, rest = width - width % tile, width % tile
        if whole:
            with fn.loop(0, whole, tile) as left:
                self._tile(row, start, end, left, [None] * self._most_sums)
        if rest:
            tail = [fn.vector(PRED, [lane < rest % lanes for lane in range(lanes)])] if rest % lanes else []
            self._tile(row, start, end, fn.index(whole), [*[None] * (rest // lanes), *tail])

    def _tile(self, row: Value, start: Value, end: Value, left: Value, masks: Sequence[Value | None]) -> None:
        fn, lanes, width = self._fn, self._lanes, self._product.width

        def sum_of_run(first: Value, last: Value) -> list[Value]:
            totals = [fn.variable(fn.constant(self._product.dtype, 0, lanes)) for _ in masks]
            with fn.loop(first, last) as entry:
                self._prefetch(entry, left, len(masks) * lanes)
                column = self._columns[entry].to(S64)
                with fn.when(self._is_in_range(column)):
                    value, factors = self._values[entry].splat(lanes), self._dense + left + column * width
                    for number, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                        total.set(_multiply_add(value, (factors + number * lanes).load(lanes, mask), total.get()))
            return [total.get() for total in totals]

        sums = self._sum(start, end, RUN, sum_of_run, len(masks))
        for number, (total, mask) in enumerate(zip(sums, masks, strict=True)):
            (self._result + row * width + left + number * lanes).store(total, mask)

    def _prefetch(self, entry: Value, left: Value, count: int) -> None:
        """The part of the dense matrix that a later entry picks, which the processor cannot foresee."""
        product, size = self._product, self._product.dtype.size
        if product.depth * product.width * size > self._fn.target.cache_bytes:
            column = self._columns[smaller(entry + _PREFETCH_ENTRIES, product.entries - 1)].to(S64)
            for offset in range(0, min(count, product.width), _CACHE_LINE // size):
                (self._dense + left + column * product.width + offset).prefetch()

    def _sum(self, start: Value, end: Value, run: int, sum_of_run: SumOfRun, count: int) -> list[Value]:
        """`count` vectors. Runs are added in pairs, and those in pairs, so that a long row stays accurate."""
        fn, lanes = self._fn, self._lanes
        totals = [fn.variable(fn.constant(self._product.dtype, 0, lanes)) for _ in range(count)]
        first, runs, height = fn.variable(start), fn.variable(fn.index(0)), fn.variable(fn.index(0))

        def slot(number: int) -> Pointer:
            return self._partial_sums + (height.get() * count + number) * lanes

        def add_partial_sum() -> None:
            height.set(height.get() - 1)
            for number, total in enumerate(totals):
                total.set(_add(total.get(), slot(number).load(lanes)))

        with fn.repeat() as stop_if:
            last = clamp(end, first.get(), first.get() + run)
            for total, value in zip(totals, sum_of_run(first.get(), last), strict=True):
                total.set(value)
            stop_if(last >= end)
            with fn.loop(0, _trailing_ones(runs.get())):
                add_partial_sum()
            for number, total in enumerate(totals):
                slot(number).store(total.get())
            first.set(last)
            runs.set(runs.get() + 1)
            height.set(height.get() + 1)
        with fn.loop(0, height.get()):
            add_partial_sum()
        return [total.get() for total in totals]


def _trailing_ones(number: Value) -> Value:
    return intrinsic("ctpop", number & ~(number + 1))


def _add(a: Value, b: Value) -> Value:
    return complexes.add(a, b) if a.parts else a + b


def _multiply_add(a: Value, b: Value, total: Value) -> Value:
    return complexes.add(complexes.multiply(a, b), total) if a.parts else multiply_add(a, b, total)
