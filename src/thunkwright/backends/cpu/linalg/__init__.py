"""Our own kernels for LAPACK's commonest real routines, at the sizes where they beat the library."""

import math
from collections.abc import Callable
from typing import NamedTuple

from thunkwright.backends.cpu.linalg.eigen import eigenproblem
from thunkwright.backends.cpu.linalg.factorisations import factorisation
from thunkwright.backends.cpu.linalg.matrices import Form
from thunkwright.backends.cpu.linalg.methods import Method, to_kernels
from thunkwright.backends.cpu.linalg.qr import qr
from thunkwright.backends.cpu.linalg.solves import triangular_solve
from thunkwright.codegen.kernel import Implementation
from thunkwright.custom_calls import LapackPlan
from thunkwright.target import Target

__all__ = ["implement", "takes"]

_MOST_BYTES_ACROSS = 384 << 10  # of a group's scratch, which should stay in a core's own cache
_LONGEST_SIDE = 1 << 14  # so that each lane of a sum down a column has few terms


class _Routine(NamedTuple):
    method: Callable[[LapackPlan, Form, Target], Method]
    most_entries: int  # in the first operand's matrix; beyond it the library's blocking and threads win


_ROUTINES = {
    "getrf": _Routine(factorisation, 2048**2),
    "potrf": _Routine(factorisation, 2048**2),
    "trsm": _Routine(triangular_solve, 4096**2),
    "geqrf": _Routine(qr, 768**2),
    "orgqr": _Routine(qr, 768**2),
    "syevd": _Routine(eigenproblem, 200**2),
}


def takes(plan: LapackPlan) -> bool:
    if plan.kind not in _ROUTINES or plan.dtype.is_complex:
        return False
    is_empty = not math.prod(plan.batch) or not all(buffer.size for buffer in plan.buffers)
    return (
        not is_empty
        and max(plan.dims(0)) <= _LONGEST_SIDE
        and math.prod(plan.dims(0)) <= _ROUTINES[plan.kind].most_entries
    )


def implement(plan: LapackPlan, target: Target) -> Implementation:
    """In the form of vector that looks quickest. The choice does not depend on the threads, so nor do the bits."""
    lanes = target.vector_bytes // plan.dtype.size
    forms = Form(plan.dtype, lanes, False), Form(plan.dtype, lanes, True), Form(plan.dtype, 1, True)
    methods = [_ROUTINES[plan.kind].method(plan, form, target) for form in forms]
    fitting = [x for x in methods if x.scratch.form.problems == 1 or x.scratch.size <= _MOST_BYTES_ACROSS]
    return to_kernels(min(fitting, key=lambda method: method.cycles * method.groups(plan)), plan, target)
