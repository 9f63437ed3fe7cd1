"""Cholesky factors and triangular solves.

Both halve a large matrix, so that nearly all the work is in dots, down to blocks that a loop takes row by row. Tiny
matrices are unrolled into elementwise code over the batch. Neither reads the triangle that it should ignore.
"""

import math

from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array, arrays, concatenate, repeat, stack, where
from thunkwright.ir.dtypes import F32

_UNROLLED = 6  # the largest order that gets no loop
_BLOCK = 32  # the largest order that one loop takes...
_MOST_BLOCKS = 16  # ...unless that would make more loops than this


def expand_triangular_solve(b: Builder, instr: Instr) -> Instr:
    op = instr.op
    assert isinstance(op, ops.TriangularSolve)
    if not instr.shape.size:
        return instr.operands[1]
    a, rhs = map(_widened, arrays(b, instr.operands))
    lower = op.lower
    if op.transpose_a == "ADJOINT":
        a = _conjugate(a)
    if (op.transpose_a != "NO_TRANSPOSE") == op.left_side:  # x a = b is the transpose of a' x' = b'
        a, lower = _transposed(a), not lower
    x = rhs if op.left_side else _transposed(rhs)
    if lower:
        x = _solve(a, x, op.unit_diagonal, _block(a))
    else:
        rows, columns = a.rank - 2, a.rank - 1
        a, x = a.build(ops.Reverse((rows, columns))), x.build(ops.Reverse((rows,)))
        x = _solve(a, x, op.unit_diagonal, _block(a)).build(ops.Reverse((rows,)))
    return (x if op.left_side else _transposed(x)).to(instr.shape.dtype).instr


def expand_cholesky(b: Builder, instr: Instr) -> Instr:
    """A matrix that is not positive definite gives NaN throughout."""
    assert isinstance(instr.op, ops.Cholesky)
    if not instr.shape.size:
        return instr.operands[0]
    a = _widened(Array(b, instr.operands[0]))
    factor = _factor(a if instr.op.lower else _transposed(a), _block(a))
    last = _real(factor[..., a.dims[-1] - 1, a.dims[-1] - 1])  # a bad pivot makes all later ones NaN
    nan = complex(math.nan, math.nan) if a.dtype.is_complex else math.nan
    factor = where((last > 0).broadcast(a.dims, range(a.rank - 2)), factor, nan)
    return (factor if instr.op.lower else _transposed(factor)).to(instr.shape.dtype).instr


def _block(a: Array) -> int:
    return max(_BLOCK, -(-a.dims[-1] // _MOST_BLOCKS))


def _widened(x: Array) -> Array:
    return x.to(F32) if x.dtype.bits < 32 else x


def _transposed(x: Array) -> Array:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _real(x: Array) -> Array:
    return x.apply(ops.Real()) if x.dtype.is_complex else x


def _conjugate(x: Array) -> Array:
    return _real(x).apply(ops.Complex(), -x.apply(ops.Imag())) if x.dtype.is_complex else x


def _root(pivot: Array) -> Array:
    return _real(pivot).apply(ops.Sqrt()).to(pivot.dtype)


def _solve(a: Array, rhs: Array, unit_diagonal: bool, block: int) -> Array:
    """The x with lower(a) @ x = rhs."""
    n = a.dims[-1]
    if n > block:
        half = n // 2
        top = _solve(a[..., :half, :half], rhs[..., :half, :], unit_diagonal, block)
        rest = rhs[..., half:, :] - a[..., half:, :half] @ top
        return concatenate([top, _solve(a[..., half:, half:], rest, unit_diagonal, block)], -2)
    if n <= _UNROLLED:
        rows: list[Array] = []
        for i in range(n):
            row = rhs[..., i, :]
            entries = [a[..., i, j].broadcast(row.dims, range(a.rank - 2)) for j in range(i + (not unit_diagonal))]
            for entry, solved in zip(entries, rows, strict=False):
                row = row - entry * solved
            rows.append(row if unit_diagonal else row / entries[i])
        return stack(rows, -2)

    def substitute(i: Array, x: Array, a: Array, rhs: Array) -> list[Array]:
        entries = a.at(i, -2)
        row = rhs.at(i, -2) - where(entries.iota(-1) < i, entries, 0) @ x
        return [x.updated(row if unit_diagonal else row / entries.at(i, -1).stretch(row.dims), {x.rank - 2: i})]

    return repeat(n, [rhs.like(0)], [a, rhs], substitute)[0]


def _factor(a: Array, block: int) -> Array:
    """The lower factor, from the lower triangle."""
    n = a.dims[-1]
    if n > block:
        half = n // 2
        top = _factor(a[..., :half, :half], block)
        beside = _solve(top, _conjugate(_transposed(a[..., half:, :half])), False, block)
        below = _conjugate(_transposed(beside))
        corner = _factor(a[..., half:, half:] - below @ beside, block)
        return concatenate([top.pad_to((*top.dims[:-1], n)), concatenate([below, corner], -1)], -2)
    if n <= _UNROLLED:
        zero = a[..., 0, 0].like(0)
        rows = [[zero] * n for _ in range(n)]
        for i in range(n):
            for j in range(i + 1):
                entry = a[..., i, j]
                for k in range(j):
                    entry = entry - rows[i][k] * _conjugate(rows[j][k])
                rows[i][j] = _root(entry) if i == j else entry / rows[j][j]
        return stack([stack(row, -1) for row in rows], -2)

    def eliminate(j: Array, factor: Array, a: Array) -> list[Array]:
        column = a.at(j, -1) - factor @ _conjugate(_transposed(factor.at(j, -2)))
        pivot, row = _root(column.at(j, -2)).stretch(column.dims), column.iota(-2)
        return [factor.updated(where(row > j, column / pivot, where(row < j, 0, pivot)), {a.rank - 1: j})]

    return repeat(n, [a.like(0)], [a], eliminate)[0]
