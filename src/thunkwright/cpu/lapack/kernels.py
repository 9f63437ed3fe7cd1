"""A kernel that calls a LAPACK routine on each problem of a batch. The library threads large problems itself."""

import math
from typing import Any

from numpy.typing import NDArray

from thunkwright.codegen.function import Function
from thunkwright.codegen.kernel import ALIGNMENT, Frame, Implementation, Kernel
from thunkwright.codegen.maths.floats import is_finite
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, pair, select
from thunkwright.cpu.library.support import share, task_count
from thunkwright.custom_calls.lapack import Buffer, Plan
from thunkwright.custom_calls.lapack.plans import NOT_FINITE
from thunkwright.ir.dtypes import PRED, U8
from thunkwright.target import Target

SYMBOL_PREFIX = "lapack."
_LARGEST_UNTHREADED = (
    128 * 128
)  # elements. On larger matrices, calls from several tasks fight for the library's threads
_CALL_NANOSECONDS = 200


def implement(plan: Plan, target: Target) -> Implementation:
    """`plan` is for transposed matrices."""
    count, arguments = math.prod(plan.batch), plan.arguments()
    buffers = list(dict.fromkeys([*plan.buffers, *(x for x in arguments if isinstance(x, Buffer))]))
    operands = sum(buffer.operand is not None for buffer in buffers)
    results = sum(buffer.result is not None for buffer in buffers)
    offsets, scratch_bytes = {}, 0
    for buffer in buffers:
        if buffer.result is None and not buffer.read_only:
            offsets[buffer] = scratch_bytes
            scratch_bytes += (buffer.size * buffer.dtype.size // ALIGNMENT + 1) * ALIGNMENT
    largest = max(buffer.size for buffer in plan.buffers if buffer.operand is not None)
    tasks = (
        task_count(target, count, count * (_CALL_NANOSECONDS + 10 * largest)) if largest <= _LARGEST_UNTHREADED else 1
    )

    def body(frame: Frame) -> None:
        scratch = frame.local(U8, scratch_bytes) if tasks > 1 or not scratch_bytes else None
        scratch = scratch or frame.argument(operands + results, U8)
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
                    _clear(memory[buffer], buffer.size)
            _solve(frame.fn, plan, arguments, memory)

    return Implementation([Kernel(plan.routine, body, tasks)], scratch_bytes if tasks == 1 else 0)


def _clear(pointer: Pointer, count: int) -> None:
    fn = pointer.fn
    size, volatile = fn.index(count * pointer.dtype.size), fn.constant(PRED, False)
    fn.call("llvm.memset.p0.i64", None, pointer.address, fn.constant(U8, 0), size, volatile)


def _solve(fn: Function, plan: Plan, arguments: list[Buffer | NDArray[Any]], memory: dict[Buffer, Pointer]) -> None:
    solvable = fn.constant(PRED, True)
    if plan.finite:
        matrix, info = plan.finite
        solvable = _all_finite(memory[matrix], matrix.size)
        memory[info][0] = NOT_FINITE
    with fn.when(solvable):
        pointers = [memory[x] + x.skipped if isinstance(x, Buffer) else fn.table(x) for x in arguments]
        fn.call(SYMBOL_PREFIX + plan.routine, None, *(pointer.address for pointer in pointers))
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
