"""Recognising what a reduction or an update means."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from thunkwright.ir import Computation, DType, Instr, dtypes, ops

SHORTEST_PREFIX = 8  # below this, each window is unrolled, and vectors run across the rows
_MONOIDS = (ops.Add, ops.Multiply, ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor)


def accumulator_type(dtype: DType) -> DType:
    """Narrow floats are combined as f32, and sub-byte integers as bytes."""
    if dtype.is_float and dtype.bits < 32:
        return dtypes.F32
    return dtypes.BY_NAME[f"{dtype.name[0]}8"] if dtype.is_integer and dtype.bits < 8 else dtype


def monoid(reducer: Computation) -> ops.Op | None:
    """The one commutative, associative op that `reducer` applies to its two parameters, if that is all it does."""
    root = reducer.root
    if not isinstance(root.op, _MONOIDS) or set(root.operands) != set(reducer.parameters):
        return None
    return None if root.shape.dtype.is_complex and not isinstance(root.op, ops.Add) else root.op


def identity(op: ops.Op, dtype: DType) -> NDArray[Any]:
    """The neutral element of a monoid, on an accumulator type."""
    if dtype is dtypes.PRED:
        return np.array(isinstance(op, ops.And | ops.Minimum | ops.Multiply))
    if isinstance(op, ops.Maximum | ops.Minimum):
        info = ml_dtypes.iinfo(dtype.numpy) if dtype.is_integer else None
        bounds = (info.min, info.max) if info else (-np.inf, np.inf)
        return np.array(bounds[isinstance(op, ops.Minimum)], dtype.numpy)
    if isinstance(op, ops.And):
        return np.array(-1).astype(dtype.numpy)
    if isinstance(op, ops.Multiply):
        return np.ones((), dtype.numpy)
    return np.array(-np.zeros((), dtype.numpy))  # adding -0.0 keeps both zeros


def cumulative_dimension(instr: Instr) -> int | None:
    """The dimension along which a reduce-window is a forward running sum, maximum or the like."""
    op, shape = instr.op, instr.shape
    if not isinstance(op, ops.ReduceWindow) or len(instr.operands) != 2:
        return None
    wide = [d for d, w in enumerate(op.window) if w != ops.WindowDim(1)]
    if len(wide) != 1 or shape.dims != instr.operands[0].shape.dims:
        return None
    size = shape.dims[wide[0]]
    is_running = size >= SHORTEST_PREFIX and op.window[wide[0]] == ops.WindowDim(size, low=size - 1)
    return wide[0] if is_running and monoid(op.to_apply) else None


def disjoint_update_dims(instr: Instr) -> list[int]:
    """The dimensions of a scatter's updates along which no two can meet, whatever the indices."""
    op, update = instr.op, instr.operands[-1].shape
    assert isinstance(op, ops.Scatter)
    batch = [d for d in range(update.rank) if d not in op.update_window_dims]
    rank = instr.operands[0].shape.rank
    kept = [d for d in range(rank) if d not in op.inserted_window_dims + op.input_batching_dims]
    fixed = [u for u, d in zip(op.update_window_dims, kept, strict=True) if d not in op.scatter_dims_to_operand_dims]
    return fixed + [batch[d - (d > op.index_vector_dim)] for d in op.scatter_indices_batching_dims]


def window_dim_laid_last(scatter: Instr) -> int | None:
    """The dimension of a scatter's updates that a layout other than row-major puts last in its result."""
    op, (_, shape) = scatter.op, next(scatter.shape.leaves())
    assert isinstance(op, ops.Scatter)
    if not shape.layout or shape.rank < 2 or (last := shape.layout.minor_to_major[0]) == shape.rank - 1:
        return None
    kept = [d for d in range(shape.rank) if d not in op.inserted_window_dims + op.input_batching_dims]
    return dict(zip(kept, op.update_window_dims, strict=True)).get(last)


def updates_in_turn(scatter: Instr) -> int:
    """How many elements of the updates one thread would have to apply, to keep those that may meet in order."""
    disjoint = disjoint_update_dims(scatter)
    return math.prod(size for d, size in enumerate(scatter.operands[-1].shape.dims) if d not in disjoint)


def updates_may_meet(scatter: Instr) -> bool:
    """Whether two of a scatter's updates may go to one element."""
    op, dims = scatter.op, scatter.operands[-1].shape.dims
    assert isinstance(op, ops.Scatter)
    apart = {*disjoint_update_dims(scatter), *op.update_window_dims}
    return not op.unique_indices and any(size > 1 for d, size in enumerate(dims) if d not in apart)
