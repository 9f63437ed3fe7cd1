"""Operations on whole rows of tiles, which may differ from problem to problem."""

from collections.abc import Callable, Sequence

from thunkwright.backends.cpu.linalg.matrices import Index, Matrix
from thunkwright.codegen.maths.floats import sqrt, with_sign
from thunkwright.codegen.values import Value, any_lane, multiply_add, select
from thunkwright.ir.dtypes import PRED, S32, S64

Matrices = Sequence[tuple[Matrix, Index]]  # to be changed alike, each with its count of columns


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


def swap_rows(matrices: Matrices, top: Value, chosen: Value, stop: Index) -> None:
    """`chosen` is from `top` up to `stop`."""
    fn = top.fn
    with fn.when(any_lane(chosen.ne(top.to(S32)))):
        if chosen.lanes == 1:
            swap_where(matrices, top, chosen.to(S64), fn.constant(PRED, True))
            return
        with fn.loop(top + 1, stop) as i:
            swap_where(matrices, top, i, chosen.eq(i.to(S32)))


def swap_where(matrices: Matrices, first: Value, second: Value, wanted: Value) -> None:
    """Swaps two rows in the problems that want it."""
    with wanted.fn.when(any_lane(wanted)):
        for a, columns in matrices:
            with wanted.fn.loop(0, columns, a.form.columns) as j:
                upper, lower = a.vector(first, j), a.vector(second, j)
                a.at(first, j).store(select(wanted, lower, upper))
                a.at(second, j).store(select(wanted, upper, lower))


def sort_rows(matrices: Matrices, key: Callable[[Value], Value], rows: int) -> None:
    """By falling key."""
    with matrices[0][0].start.fn.loop(0, rows - 1) as k:
        swap_rows(matrices, k, first_largest(key, k, rows), rows)


def mix_rows(matrices: Matrices, first: Value, second: Value, weights: Sequence[tuple[Value, Value]]) -> None:
    """Multiplies two rows by a 2 x 2 matrix."""
    for a, columns in matrices:
        with first.fn.loop(0, columns, a.form.columns) as j:
            upper, lower = a.vector(first, j), a.vector(second, j)
            for row, (of_upper, of_lower) in zip((first, second), weights, strict=True):
                a.at(row, j).store(multiply_add(upper, of_upper, lower * of_lower))


def rotate_rows(matrices: Matrices, first: Value, second: Value, sine: Value, cosine: Value) -> None:
    mix_rows(matrices, first, second, [(cosine, -sine), (sine, cosine)])


def diagonalising_tangent(first: Value, second: Value, beside: Value) -> Value:
    """Of the smaller rotation that diagonalises a symmetric 2 x 2 matrix. `first` then loses it times `beside`."""
    half = (second - first) * 0.5
    return beside / (half + with_sign(sqrt(multiply_add(half, half, beside * beside)), half))


def make_identity(a: Matrix, start: Index, stop: Index, columns: Index) -> None:
    """In the rows from `start` to `stop`."""
    fn = a.start.fn
    zero, one = (fn.constant(a.form.dtype, number, a.form.lanes) for number in (0, 1))
    with fn.loop(start, stop) as i, fn.loop(0, columns, a.form.columns) as j:
        a.at(i, j).store(a.by_side(j, i, zero, one, zero))
