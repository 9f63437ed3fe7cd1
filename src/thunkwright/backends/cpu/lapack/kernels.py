"""Kernels that call a LAPACK routine on each problem. Our threads share a batch; the library's, one problem."""

import math
from typing import Any

from numpy.typing import NDArray

from thunkwright.backends.cpu.algorithms.support import share, task_count
from thunkwright.backends.cpu.lapack.threads import limit_threads, restore_threads
from thunkwright.codegen.function import Function
from thunkwright.codegen.kernel import ALIGNMENT, Frame, Implementation, Kernel
from thunkwright.codegen.maths.floats import is_finite
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.native import symbols
from thunkwright.codegen.values import Value, pair, select
from thunkwright.custom_calls.lapack import LapackArray, LapackPlan, library
from thunkwright.custom_calls.lapack.plans import NOT_FINITE
from thunkwright.ir.dtypes import PRED, S32, U8
from thunkwright.target import Target

_LAPACK = "lapack."  # the prefix of symbols
_LARGEST_UNTHREADED = 128 * 128  # elements; waking the library's threads for less costs more than they save
_BLOCKED = ("getrf", "potrf", "trsm", "geqrf", "orgqr", "ormqr")
# The threads of the other routines meet at every column. That gains little, and costs a lot when a core is busy.
_LARGEST_UNTHREADED_BY_COLUMNS = 768 * 768
_CALL_NANOSECONDS = 200

symbols.provide(_LAPACK, lambda symbol: library.address(symbol.removeprefix(_LAPACK)))


def implement(plan: LapackPlan, target: Target) -> Implementation:
    """`plan` is for transposed matrices."""
    count, arguments = math.prod(plan.batch), plan.arguments()
    operands = sum(buffer.operand is not None for buffer in plan.buffers)
    workspace = operands + sum(buffer.result is not None for buffer in plan.buffers)
    offsets, scratch_bytes = {}, 0
    for buffer in dict.fromkeys([*plan.buffers, *(x for x in arguments if isinstance(x, LapackArray))]):
        if buffer.result is None and not buffer.read_only:
            offsets[buffer] = scratch_bytes
            scratch_bytes += (buffer.size * buffer.dtype.size // ALIGNMENT + 1) * ALIGNMENT
    largest = max(buffer.size for buffer in plan.buffers if buffer.operand is not None)
    large = largest > (_LARGEST_UNTHREADED if plan.kind in _BLOCKED else _LARGEST_UNTHREADED_BY_COLUMNS)
    is_threaded = large and not target.fixed_plans  # OpenBLAS cuts its sums by the threads that it has
    tasks = task_count(target, count, count * (_CALL_NANOSECONDS + 10 * largest))

    def solve_share(frame: Frame, scratch: Pointer, tasks: int) -> None:
        with share(frame, count, tasks) as problem:
            memory = {buffer: (scratch + offset).cast(buffer.dtype) for buffer, offset in offsets.items()}
            for buffer in plan.buffers:
                start = problem * buffer.size
                if buffer.result is not None:
                    memory[buffer] = frame.argument(operands + buffer.result, buffer.dtype) + start
                if buffer.operand is not None:
                    source = frame.argument(buffer.operand, buffer.dtype) + start
                    if memory.setdefault(buffer, source) is not source:
                        memory[buffer].copy_from(source, buffer.size)
                elif buffer.result is not None:
                    memory[buffer].clear(buffer.size)
            _solve(frame.fn, plan, arguments, memory)

    def alone(frame: Frame) -> None:
        saved = frame.fn.stack(S32, 1)
        limit_threads(saved, target.threads if is_threaded else 1)
        solve_share(frame, frame.argument(workspace, U8), 1)
        restore_threads(saved)

    if tasks == 1 or (is_threaded and count < target.threads):
        return Implementation([Kernel(plan.routine, alone)], max(scratch_bytes, 1))
    kernels = [
        Kernel("limit_threads", lambda frame: limit_threads(frame.argument(workspace, S32), 1)),
        Kernel(plan.routine, lambda frame: solve_share(frame, frame.local(U8, scratch_bytes), tasks), tasks),
        Kernel("restore_threads", lambda frame: restore_threads(frame.argument(workspace, S32))),
    ]
    return Implementation(kernels, S32.size)


def _solve(
    fn: Function, plan: LapackPlan, arguments: list[LapackArray | NDArray[Any]], memory: dict[LapackArray, Pointer]
) -> None:
    solvable = fn.constant(PRED, True)
    if plan.finite:
        matrix, info = plan.finite
        solvable = _all_finite(memory[matrix], matrix.size)
        memory[info][0] = NOT_FINITE
    with fn.when(solvable):
        pointers = [memory[x] + x.skipped if isinstance(x, LapackArray) else fn.table(x) for x in arguments]
        fn.call(_LAPACK + plan.routine, None, *(pointer.address for pointer in pointers))
        for imaginary, packed, vectors in plan.eigenvectors:
            _unpack(memory[imaginary], memory[packed], memory[vectors], imaginary.size)


def _all_finite(numbers: Pointer, count: int) -> Value:
    fn, parts = numbers.fn, numbers.cast(numbers.dtype.real)
    finite = fn.variable(fn.constant(PRED, True))
    with fn.loop(0, count * numbers.dtype.size // parts.dtype.size) as i:
        finite.set(finite.get() & is_finite(parts[i]))
    return finite.get()


def _unpack(imaginary: Pointer, packed: Pointer, vectors: Pointer, n: int) -> None:
    """For a conjugate pair of eigenvalues, LAPACK stores one vector's real part and then its imaginary part."""
    fn = packed.fn
    with fn.loop(0, n) as column:
        first, second = (imaginary[column] > 0) & (column < n - 1), (imaginary[column] < 0) & (column > 0)
        real_start = select(second, column - 1, column) * n
        imaginary_start = select(first, column + 1, column) * n
        with fn.loop(0, n) as row:
            part = packed[imaginary_start + row]
            vectors[column * n + row] = pair(packed[real_start + row], select(first, part, select(second, -part, 0)))
