"""Factorisations and solves of tiny real matrices as elementwise HLO, which fuses and vectorises over the batch."""

import functools
from collections.abc import Sequence

from thunkwright.custom_calls import LapackPlan
from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array, stack, where
from thunkwright.ir.dtypes import S32
from thunkwright.passes.expand.linalg import expand_triangular_solve

LARGEST_ORDER = 6

Matrix = list[list[Array]]  # each entry has the batch's dimensions


def unroll(
    b: Builder, plan: LapackPlan, operands: Sequence[Instr], largest_order: int = LARGEST_ORDER
) -> list[Instr] | None:
    """The call's results, or None if it is better left as a call."""
    if plan.kind not in ("getrf", "potrf", "trsm") or plan.dtype.is_complex:
        return None
    if max(plan.dims(0)) > largest_order or not all(operand.shape.size for operand in operands):
        return None
    if plan.kind == "trsm":
        return [_solve(b, plan, operands)]
    a = Array(b, operands[0])
    entries = [[a[..., i, j] for j in range(a.dims[-1])] for i in range(a.dims[-2])]
    results = _lu(entries) if plan.kind == "getrf" else _cholesky(entries, plan.letter("uplo", "LU") == "L")
    return [result.instr for result in results]


def _integer(number: int, like: Array) -> Array:
    return like.like(like.scalar(number, S32))


def _transposed(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def _joined(a: Matrix) -> Array:
    return stack([stack(row, -1) for row in a], -2)


def _info(failures: list[Array]) -> Array:
    """The first step that failed, counting from one, or zero."""
    info = _integer(0, failures[0])
    for step, failed in reversed(list(enumerate(failures, 1))):
        info = where(failed, _integer(step, failed), info)
    return info


def _lu(a: Matrix) -> list[Array]:
    """The pivot is the first of the largest entries, as in LAPACK."""
    pivots, singular = [], []
    for k in range(min(len(a), len(a[0]))):
        below = range(k + 1, len(a))
        largest, pivot = a[k][k].apply(ops.Abs()), _integer(k + 1, a[k][k])
        for i in below:
            size = a[i][k].apply(ops.Abs())
            larger = size > largest
            largest, pivot = where(larger, size, largest), where(larger, _integer(i + 1, size), pivot)
        displaced = a[k]
        for i in below:
            chosen = functools.partial(where, pivot.equals(i + 1))
            a[k], a[i] = list(map(chosen, a[i], a[k])), list(map(chosen, displaced, a[i]))
        pivots.append(pivot)
        singular.append(largest.equals(0))
        divisor = where(singular[k], 1, a[k][k])
        for i in below:
            a[i][k] = a[i][k] / divisor
            for j in range(k + 1, len(a[0])):
                a[i][j] = a[i][j] - a[i][k] * a[k][j]
    return [_joined(a), stack(pivots, -1), _info(singular)]


def _cholesky(a: Matrix, lower: bool) -> list[Array]:
    a, indefinite = a if lower else _transposed(a), []
    for k in range(len(a)):
        indefinite.append(a[k][k] <= 0)
        a[k][k] = a[k][k].apply(ops.Sqrt())
        for i in range(k + 1, len(a)):
            a[i][k] = a[i][k] / a[k][k]
            for j in range(k + 1, i + 1):
                a[i][j] = a[i][j] - a[i][k] * a[j][k]
    return [_joined(a if lower else _transposed(a)), _info(indefinite)]


def _solve(b: Builder, plan: LapackPlan, operands: Sequence[Instr]) -> Instr:
    op = ops.TriangularSolve(
        left_side=plan.letter("side", "LR") == "L",
        lower=plan.letter("uplo", "LU") == "L",
        unit_diagonal=plan.letter("diag", "NU") == "U",
        transpose_a="NO_TRANSPOSE" if plan.letter("trans_x", "NTC") == "N" else "TRANSPOSE",
    )
    return expand_triangular_solve(b, b.add(op, *operands))
