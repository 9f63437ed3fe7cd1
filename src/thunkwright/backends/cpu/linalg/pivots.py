"""Choosing a row and bringing it to the top, where each problem may choose another."""

from collections.abc import Callable, Sequence

from thunkwright.backends.cpu.linalg.matrices import Index, Matrix
from thunkwright.codegen.values import Value, any_lane, select
from thunkwright.ir.dtypes import PRED, S32, S64


def first_largest(key: Callable[[Value], Value], start: Value, stop: Index) -> Value:
    """The first row with the largest key, as an s32 for each problem."""
    fn = start.fn
    largest = fn.variable(key(start))
    chosen = fn.variable(start.to(S32).splat(largest.lanes))
    with fn.loop(start + 1, stop) as i:
        size, so_far = key(i), largest.get()
        chosen.set(select(size > so_far, i.to(S32), chosen.get()))
        largest.set(select(size > so_far, size, so_far))
    return chosen.get()


def swap_rows(matrices: Sequence[tuple[Matrix, Index]], top: Value, chosen: Value, stop: Index) -> None:
    """In each matrix, which comes with its count of columns. `chosen` is from `top` up to `stop`."""
    fn = top.fn
    with fn.when(any_lane(chosen.ne(top.to(S32)))):
        if chosen.lanes == 1:
            swap_where(matrices, top, chosen.to(S64), fn.constant(PRED, True))
            return
        with fn.loop(top + 1, stop) as i:
            swap_where(matrices, top, i, chosen.eq(i.to(S32)))


def swap_where(matrices: Sequence[tuple[Matrix, Index]], first: Value, second: Value, wanted: Value) -> None:
    """Swaps two rows in the problems that want it."""
    with wanted.fn.when(any_lane(wanted)):
        for a, columns in matrices:
            with wanted.fn.loop(0, columns, a.form.columns) as j:
                upper, lower = a.vector(first, j), a.vector(second, j)
                a.at(first, j).store(select(wanted, lower, upper))
                a.at(second, j).store(select(wanted, upper, lower))
