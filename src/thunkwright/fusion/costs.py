"""Rough costs, in cycles of one core, for the choices that fusion makes."""

from thunkwright.fusion.loops import definitions
from thunkwright.ir import Instr, ops

VIEWS = (ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.DynamicSlice, ops.Iota, ops.Constant)

SERIAL_LAUNCH = 40
PARALLEL_LAUNCH = 4000  # handing out tasks and waiting for them
STAGE_START = 30

# Per byte moved.
FIRST_LEVEL = 0.01
SECOND_LEVEL = 0.03
SHARED_LEVEL = 0.12
BETWEEN_CORES = 0.25
FIRST_LEVEL_BYTES = 24 << 10

_PER_VECTOR: dict[type[ops.Op], int] = {
    ops.Divide: 5, ops.Sqrt: 6, ops.Rsqrt: 8, ops.Power: 50, ops.Atan2: 40, ops.Remainder: 40, ops.Gather: 2,
}  # fmt: skip


def vector_cost(instr: Instr) -> int:
    """Cycles to compute one vector of the result from operands that are at hand."""
    op, dtype = instr.op, instr.shape.dtype
    if isinstance(op, VIEWS):
        return 0
    cost = _PER_VECTOR.get(type(op)) or (20 if isinstance(op, ops.Elementary) else 1)
    if dtype.is_integer and cost > 2:
        cost *= 1 if isinstance(op, ops.Gather) else 4
    return cost * (4 if dtype.is_complex else 1) * definitions.reduction_size(instr)
