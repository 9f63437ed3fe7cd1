"""Rough costs, in cycles of one core, for the choices that fusion makes."""

import math

from thunkwright.fusion.loops import definitions
from thunkwright.ir import Instr, ops

VIEWS = (ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.DynamicSlice, ops.Iota, ops.Constant)

SERIAL_LAUNCH = 40
PARALLEL_LAUNCH = 4000  # handing out tasks to two threads, and waiting for them
_LAUNCH_PER_DOUBLING = 1500  # of the threads
STAGE_START = 30
MANY_THREADS = 3  # with fewer, barriers and serial stretches cost less than the ways round them

# Per byte moved.
FIRST_LEVEL = 0.01
SECOND_LEVEL = 0.03
SHARED_LEVEL = 0.12
BETWEEN_CORES = 0.25
FIRST_LEVEL_BYTES = 24 << 10
WORTH_JOINING_IN_PARALLEL = 128 << 10  # bytes of partial results

_PER_VECTOR: dict[type[ops.Op], int] = {
    ops.Divide: 5, ops.Sqrt: 6, ops.Rsqrt: 8, ops.Power: 50, ops.Atan2: 40, ops.Remainder: 40, ops.Gather: 2,
}  # fmt: skip


def launch(threads: int) -> float:
    """Cycles to start that many threads on a kernel and join them, which takes a tree of them."""
    return PARALLEL_LAUNCH + _LAUNCH_PER_DOUBLING * math.log2(threads / 2) if threads > 1 else SERIAL_LAUNCH


def memory_speedup(threads: int) -> float:
    """How much faster than one that many threads move data beyond their own caches, since they share the way there."""
    return min(threads, 2 * math.sqrt(threads))


def vector_cost(instr: Instr) -> int:
    """Cycles to compute one vector of the result from operands that are at hand."""
    op, dtype = instr.op, instr.shape.dtype
    if isinstance(op, VIEWS):
        return 0
    cost = _PER_VECTOR.get(type(op)) or (20 if isinstance(op, ops.Elementary) else 1)
    if dtype.is_integer and cost > 2:
        cost *= 1 if isinstance(op, ops.Gather) else 4
    return cost * (4 if dtype.is_complex else 1) * definitions.reduction_size(instr)
