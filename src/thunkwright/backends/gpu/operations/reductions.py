"""Which reductions across devices the libraries compute, and their numbers for types and operators."""

from typing import NamedTuple

from thunkwright.ir import DType, Instr, ops
from thunkwright.ir.dtypes import BF16, F16, F32, F64, S8, S32, S64, U8, U32, U64

NCCL_TYPES = [S8, U8, S32, U32, S64, U64, F16, F32, F64, BF16]  # by ncclDataType_t
NCCL_OPERATORS = ["sum", "prod", "max", "min"]  # by ncclRedOp_t
NCCL_BYTE = NCCL_TYPES.index(U8)
NVSHMEM_TYPES = {
    dtype: {"f16": "half", "f32": "float", "f64": "double"}.get(dtype.name, dtype.numpy.name) for dtype in NCCL_TYPES
}
NVSHMEM_WORLD = 0
_OPERATORS = {ops.Add: "sum", ops.Multiply: "prod", ops.Maximum: "max", ops.Minimum: "min"}


class Reduction(NamedTuple):
    operator: str
    dtype: DType


def library_reduction(instr: Instr) -> Reduction | None:
    """None for any other op too. The libraries' maximum and minimum lose a NaN, so those of floats stay ours."""
    op = instr.op.wrapped if isinstance(instr.op, ops.Start) else instr.op
    if not isinstance(op, ops.AllReduce | ops.ReduceScatter) or getattr(op, "dimensions", (0,)) != (0,):
        return None
    root = op.to_apply.root
    operator, dtype = _OPERATORS.get(type(root.op)), root.shape.dtype  # type: ignore[arg-type]
    if operator is None or set(root.operands) != set(op.to_apply.parameters) or dtype not in NCCL_TYPES:
        return None
    if any(x.shape.dtype is not dtype for x in instr.operands) or (dtype.is_float and operator in ("max", "min")):
        return None
    return Reduction(operator, dtype)
