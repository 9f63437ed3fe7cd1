"""Our own kernels for LAPACK's commonest real routines, at the sizes where they beat the library."""

import math
from collections.abc import Callable
from typing import NamedTuple

from thunkwright.backends.cpu.linalg.eigen import LARGEST_WITH_VECTORS, eigenproblem
from thunkwright.backends.cpu.linalg.factorisations import factorisation
from thunkwright.backends.cpu.linalg.matrices import Form
from thunkwright.backends.cpu.linalg.methods import Method, to_kernels
from thunkwright.backends.cpu.linalg.qr import qr
from thunkwright.backends.cpu.linalg.singular import singular_values
from thunkwright.backends.cpu.linalg.solves import triangular_solve
from thunkwright.backends.cpu.linalg.tridiagonal import tridiagonal_solve
from thunkwright.codegen.kernel import Implementation
from thunkwright.custom_calls import LapackPlan
from thunkwright.target import Target

__all__ = ["implement", "takes"]

_LONGEST_SUM = 1 << 14  # down a column, so that each lane has few terms
_SHORT_COLUMN = 256
_FEW_PROBLEMS = 8
_MOST_ROTATED_ROWS, _MOST_ROTATED_ROWS_ALONE, _LONGEST_ROTATED_ROW = 20, 5, 64
_LARGEST_FOR_EIGENVALUES = 200  # order


def _up_to(order: int) -> Callable[[LapackPlan], bool]:
    """As many entries as a square matrix of that order. Beyond it, the library's blocking and threads win."""
    return lambda plan: math.prod(plan.dims(0)) <= order**2 and max(plan.dims(0)) <= _LONGEST_SUM


def _is_small_lu(plan: LapackPlan) -> bool:
    """We go down a column an entry at a time, which costs too much beside the rest if the matrix is tall."""
    rows, columns = plan.dims(0)
    return _up_to(2048)(plan) and rows <= max(_SHORT_COLUMN, 2 * columns)


def _is_small_eigenproblem(plan: LapackPlan) -> bool:
    """Eigenvectors have LAPACK's signs only from the lower triangle."""
    if plan.letter("mode", "NV") == "N":
        return plan.dims(0)[0] <= _LARGEST_FOR_EIGENVALUES
    return plan.dims(0)[0] <= LARGEST_WITH_VECTORS and plan.letter("uplo", "LU") == "L"


def _is_small_for_rotations(plan: LapackPlan) -> bool:
    """They do more work than the library, which only vectors across a batch repay, unless there are very few pairs."""
    rank, length = sorted(plan.dims(0))
    most_rank = _MOST_ROTATED_ROWS if math.prod(plan.batch) >= _FEW_PROBLEMS else _MOST_ROTATED_ROWS_ALONE
    return plan.letter("mode", "ASN") == "N" and rank <= most_rank and length <= _LONGEST_ROTATED_ROW


class _Routine(NamedTuple):
    method: Callable[[LapackPlan, Form, Target], Method]
    wins: Callable[[LapackPlan], bool]
    most_bytes_across: int = 384 << 10  # of a group's scratch, which should stay in a core's own cache


_ROUTINES = {
    "getrf": _Routine(factorisation, _is_small_lu),
    "potrf": _Routine(factorisation, _up_to(2048)),
    "trsm": _Routine(triangular_solve, _up_to(4096)),
    "geqrf": _Routine(qr, _up_to(768)),
    "orgqr": _Routine(qr, _up_to(768)),
    "syevd": _Routine(eigenproblem, _is_small_eigenproblem),
    "gesdd": _Routine(singular_values, _is_small_for_rotations),
    "gtsv": _Routine(tridiagonal_solve, lambda plan: True, most_bytes_across=4 << 20),  # it reads in order
}


def takes(plan: LapackPlan) -> bool:
    if plan.kind not in _ROUTINES or plan.dtype.is_complex:
        return False
    is_empty = not math.prod(plan.batch) or not all(buffer.size for buffer in plan.buffers)
    return not is_empty and _ROUTINES[plan.kind].wins(plan)


def implement(plan: LapackPlan, target: Target) -> Implementation:
    """In the form of vector that looks quickest. The choice does not depend on the threads, so nor do the bits."""
    routine, lanes = _ROUTINES[plan.kind], target.vector_bytes // plan.dtype.size
    forms = Form(plan.dtype, lanes, False), Form(plan.dtype, lanes, True), Form(plan.dtype, 1, True)
    methods = [routine.method(plan, form, target) for form in forms]
    fitting = [x for x in methods if x.scratch.form.problems == 1 or x.scratch.size <= routine.most_bytes_across]
    return to_kernels(min(fitting, key=lambda method: method.cycles * method.groups(plan)), plan, target)
