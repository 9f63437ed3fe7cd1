"""Which instructions give the same bits in the interpreter as in native code, on any processor.

Only those may be folded. The rest are left to the run, since a constant must give what an equal argument would.
"""

import math
from collections.abc import Sequence

import numpy as np

from thunkwright.interpreter.numbers import Array, widest
from thunkwright.ir import Computation, DType, Instr, ops

_APPROXIMATED = (ops.Elementary, ops.Power, ops.Atan2)
_APPROXIMATED_IF_COMPLEX = (*_APPROXIMATED, ops.Divide, ops.Abs, ops.Sign)
_ROUNDING = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Fma, ops.Sqrt)
_EXACT_IN_F32 = 1 << 24  # every whole number up to here


def _is_inexact(dtype: DType) -> bool:
    return dtype.is_float or dtype.is_complex


def is_approximated(instr: Instr) -> bool:
    """Whether it is, or calls, a function that each backend computes to within a few ulp in its own way."""
    if called := instr.op.called:
        return any(is_approximated(inner) for computation in called for inner in computation.instructions)
    if not isinstance(instr.op, _APPROXIMATED_IF_COMPLEX):
        return False
    dtype = instr.operands[0].shape.dtype
    return dtype.is_complex or (dtype.is_float and isinstance(instr.op, _APPROXIMATED) and instr.op != ops.Sqrt())


def depends_on_order(instr: Instr, operands: Sequence[Array]) -> bool:
    """Whether a backend's freedom to choose an order could show in the result, for these operands."""
    op = instr.op
    if isinstance(op, ops.Sort):  # NaN leaves most comparators with no order to follow
        return not op.is_stable or any(np.isnan(widest(x)).any() for x in operands)
    if isinstance(op, ops.Dot):
        is_inexact = any(_is_inexact(x.shape.dtype) for x in (instr, *instr.operands))
        return is_inexact and not _sums_exactly(operands)
    if isinstance(op, ops.Reduce | ops.ReduceWindow | ops.Scatter) and _rounds(op.to_apply):
        is_sum = op.to_apply.root.op == ops.Add() and len(op.to_apply) == 3
        return not (is_sum and _sums_exactly(operands))
    return False


def _rounds(reducer: Computation) -> bool:
    return any(isinstance(x.op, _ROUNDING) and _is_inexact(x.shape.dtype) for x in reducer.instructions)


def _sums_exactly(operands: Sequence[Array]) -> bool:
    """Whether all are whole numbers, so small that no sum of them or of their products is rounded in f32.

    None may be negative, since the sign of a zero could then depend on the order.
    """
    if any(x.dtype.kind == "c" for x in operands):
        return False
    values = [widest(x).astype(np.float64) for x in operands]
    largest = math.prod(float(np.abs(x).max(initial=1)) for x in values)
    is_small = largest * sum(x.size for x in values) <= _EXACT_IN_F32
    return is_small and all((x == np.floor(x)).all() and not np.signbit(x).any() for x in values)
