"""Each routine's operands and results, as JAX lays them out, and its arguments, in LAPACK's order."""

from collections.abc import Callable

import numpy as np

from thunkwright.custom_calls.lapack.plans import Argument, LapackArray, LapackPlan, Work
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import S32

Arguments = list[Argument]
ROUTINES: dict[str, Callable[[LapackPlan], Arguments]] = {}
COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}


def _routine(declare: Callable[[LapackPlan], Arguments]) -> Callable[[LapackPlan], Arguments]:
    ROUTINES[declare.__name__] = declare
    return declare


def _strided(matrix: LapackArray) -> Arguments:
    """A matrix and its leading dimension."""
    return [matrix, max(1, matrix.dims[0])]


def _in_place(p: LapackPlan, rows: int, columns: int, operand: int = 0) -> Arguments:
    return _strided(p.buffer(rows, columns, operand=operand, result=0))


def _info(p: LapackPlan, result: int | None = None) -> LapackArray:
    return p.buffer(dtype=S32, result=result)


def _real_work(p: LapackPlan, length: int) -> Arguments:
    """An argument that only the complex routine has."""
    return [p.buffer(length, dtype=p.dtype.real)] if p.dtype.is_complex else []


@_routine
def trsm(p: LapackPlan) -> Arguments:
    (m, n), side = p.dims(1), p.letter("side", "LR")
    order = m if side == "L" else n
    letters = [side, p.letter("uplo", "LU"), p.letter("trans_x", "NTC"), p.letter("diag", "NU")]
    triangle = p.buffer(order, order, operand=0)
    triangle.read_only = True
    return [*letters, m, n, np.array(1, p.dtype.numpy), *_strided(triangle), *_in_place(p, m, n, operand=1)]


@_routine
def getrf(p: LapackPlan) -> Arguments:
    m, n = p.dims(0)
    return [m, n, *_in_place(p, m, n), p.buffer(min(m, n), dtype=S32, result=1), _info(p, 2)]


@_routine
def potrf(p: LapackPlan) -> Arguments:
    n, _ = p.dims(0)
    return [p.letter("uplo", "LU"), n, *_in_place(p, n, n), _info(p, 1)]


@_routine
def geqrf(p: LapackPlan) -> Arguments:
    m, n = p.dims(0)
    return [m, n, *_in_place(p, m, n), p.buffer(min(m, n), result=1), Work(p.dtype), _info(p)]


@_routine
def geqp3(p: LapackPlan) -> Arguments:
    m, n = p.dims(0)
    pivots, tau = p.buffer(n, dtype=S32, operand=1, result=1), p.buffer(min(m, n), result=2)
    return [m, n, *_in_place(p, m, n), pivots, tau, Work(p.dtype), *_real_work(p, 2 * n), _info(p)]


@_routine
def orgqr(p: LapackPlan) -> Arguments:
    (m, n), (k,) = p.dims(0), p.dims(1, rank=1)
    p.require(m >= n >= k, "it needs as many rows as columns, and as many columns as reflectors")
    return [m, n, k, *_in_place(p, m, n), p.buffer(k, operand=1), Work(p.dtype), _info(p)]


@_routine
def ormqr(p: LapackPlan) -> Arguments:
    (_, columns), (k,), (m, n) = p.dims(0), p.dims(1, rank=1), p.dims(2)
    side, order = ("L", m) if p.number("left", (0, 1)) else ("R", n)
    transpose = ("C" if p.dtype.is_complex else "T") if p.number("transpose", (0, 1)) else "N"
    p.require(k <= min(order, columns), "it has too many reflectors")
    reflectors, tau = p.buffer(order, columns, operand=0), p.buffer(k, operand=1)  # the routine scribbles on the first
    return [side, transpose, m, n, k, *_strided(reflectors), tau, *_in_place(p, m, n, 2), Work(p.dtype), _info(p)]


def _svd(p: LapackPlan) -> tuple[str, int, Arguments, LapackArray]:
    """What both algorithms share: the mode, the rank, the middle arguments and `info`."""
    (m, n), mode = p.dims(0), p.letter("mode", "ASN")
    rank = min(m, n)
    a, values, info = p.buffer(m, n, operand=0, result=0), p.buffer(rank, dtype=p.dtype.real, result=1), _info(p, 4)
    full = mode == "A" or (mode == "N" and p.has_square_result(2) and p.has_square_result(3))
    u, vt = p.buffer(m, m if full else rank, result=2), p.buffer(n if full else rank, n, result=3)
    p.finite = a, info
    return mode, rank, [m, n, *_strided(a), values, *_strided(u), *_strided(vt), Work(p.dtype)], info


@_routine
def gesdd(p: LapackPlan) -> Arguments:
    mode, rank, middle, info = _svd(p)
    real_length = rank * (7 if mode == "N" else max(5 * rank + 7, 2 * max(p.dims(0)) + 2 * rank + 1))
    return [mode, *middle, *_real_work(p, real_length), p.buffer(8 * rank, dtype=S32), info]


@_routine
def gesvd(p: LapackPlan) -> Arguments:
    mode, rank, middle, info = _svd(p)
    return [mode, mode, *middle, *_real_work(p, 5 * rank), info]


@_routine
def syevd(p: LapackPlan) -> Arguments:
    n, _ = p.dims(0)
    values = p.buffer(n, dtype=p.dtype.real, result=1)
    work = [Work(p.dtype), *[Work(p.dtype.real)] * p.dtype.is_complex, Work(S32)]
    return [p.letter("mode", "NV"), p.letter("uplo", "LU"), n, *_in_place(p, n, n), values, *work, _info(p, 2)]


def _eigenvalues(p: LapackPlan, n: int, first_result: int) -> list[LapackArray]:
    """A real routine gives the real and imaginary parts apart."""
    return [p.buffer(n, result=first_result + part) for part in range(1 if p.dtype.is_complex else 2)]


@_routine
def geev(p: LapackPlan) -> Arguments:
    n, _ = p.dims(0)
    a, values = p.buffer(n, n, operand=0), _eigenvalues(p, n, 0)
    jobs, sides = [p.letter(key, "NV") for key in ("compute_left", "compute_right")], Arguments()
    for result, job in enumerate(jobs, len(values)):
        vectors = p.buffer(n, n, dtype=dtypes.BY_NAME[f"c{2 * p.dtype.real.bits}"], result=result)
        if job == "V" and not p.dtype.is_complex:
            p.eigenvectors.append((values[1], p.buffer(n, n), vectors))
            vectors = p.eigenvectors[-1][1]
        sides += _strided(vectors)
    p.finite = a, _info(p, len(values) + 2)
    return [*jobs, n, *_strided(a), *values, *sides, Work(p.dtype), *_real_work(p, 2 * n), p.finite[1]]


@_routine
def gees(p: LapackPlan) -> Arguments:
    n, _ = p.dims(0)
    a, vectors, values = p.buffer(n, n, operand=0, result=0), p.buffer(n, n, result=1), _eigenvalues(p, n, 2)
    selected, info = _info(p, len(values) + 2), _info(p, len(values) + 3)
    p.finite = a, info
    only_for_sorting = 0
    return [
        p.letter("mode", "NV"), p.letter("sort", "N"), only_for_sorting, n, *_strided(a), selected, *values,
        *_strided(vectors), Work(p.dtype), *_real_work(p, n), only_for_sorting, info,
    ]  # fmt: skip


@_routine
def gehrd(p: LapackPlan) -> Arguments:
    n, _ = p.dims(0)
    low = p.number("low", range(1, max(1, n) + 1))
    high = p.number("high", range(min(low, n), n + 1))
    return [n, low, high, *_in_place(p, n, n), p.buffer(max(n - 1, 0), result=1), Work(p.dtype), _info(p, 2)]


@_routine
def sytrd(p: LapackPlan) -> Arguments:
    n, _ = p.dims(0)
    diagonal, beside = p.buffer(n, dtype=p.dtype.real, result=1), p.buffer(max(n - 1, 0), dtype=p.dtype.real, result=2)
    tau = p.buffer(max(n - 1, 0), result=3)
    return [p.letter("uplo", "LU"), n, *_in_place(p, n, n), diagonal, beside, tau, Work(p.dtype), _info(p, 4)]


@_routine
def gtsv(p: LapackPlan) -> Arguments:
    n, columns = p.dims(3)
    diagonals = [p.buffer(n, operand=number, result=number) for number in range(3)]
    diagonals[0].skipped = 1  # JAX pads the lower diagonal at its start
    return [n, columns, *diagonals, *_strided(p.buffer(n, columns, operand=3, result=3)), _info(p, 4)]
