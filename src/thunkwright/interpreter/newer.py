"""Rules for shuffle, scan, scaled-dot and ragged-dot."""

import numpy as np

from thunkwright.interpreter.linalg import accumulators, contract
from thunkwright.interpreter.machine import Step, Value, rule
from thunkwright.interpreter.numbers import Array, convert, widen
from thunkwright.ir import dtypes, ops


@rule(ops.Shuffle)
def _shuffle(op: ops.Shuffle, step: Step, x: Array) -> Array:
    return np.roll(x, [-shift for shift in op.shifts], op.dimensions)


@rule(ops.Scan)
def _scan(op: ops.Scan, step: Step, *operands: Value) -> Value:
    split, axis = len(operands) - op.num_carries, op.dimensions[0]
    inputs, carries = [np.moveaxis(x, axis, 0) for x in operands[:split]], operands[split:]
    shapes = step.shape.elements or (step.shape,)
    outputs = [np.empty(shape.dims, shape.dtype.numpy) for shape in shapes[: len(shapes) - op.num_carries]]
    steps = range(op.length([x.shape for x in step.instr.operands], step.shape))
    for i in reversed(steps) if op.is_reverse else steps:
        results = step.machine.call(op.to_apply, [*[x[i, ...] for x in inputs], *carries])
        results = results if step.shape.is_tuple else (results,)
        for output, result in zip(outputs, results, strict=False):
            np.moveaxis(output, axis, 0)[i, ...] = result
        carries = results[len(outputs) :]
    return (*outputs, *carries) if step.shape.is_tuple else (*outputs, *carries)[0]


@rule(ops.ScaledDot)
def _scaled_dot(op: ops.ScaledDot, step: Step, *operands: Array) -> Array:
    lhs, rhs, lhs_scale, rhs_scale = accumulators(dtypes.F64, *operands)
    return convert(contract(op.dot, _scaled(lhs, lhs_scale), _scaled(rhs, rhs_scale)), step.dtype)


def _scaled(x: Array, scale: Array) -> Array:
    for d, blocks in enumerate(scale.shape):
        scale = np.repeat(scale, x.shape[d] // max(blocks, 1), d)
    return np.asarray(x * scale)


@rule(ops.RaggedDot)
def _ragged_dot(op: ops.RaggedDot, step: Step, lhs: Array, rhs: Array, sizes: Array) -> Array:
    lhs, rhs = accumulators(step.dtype, lhs, rhs)
    ragged, dot = op.lhs_ragged_dims[0], op.dot
    if ragged in op.lhs_batch_dims:
        return convert(contract(dot, lhs, rhs), step.dtype)
    sizes = widen(sizes).astype(np.int64)
    ends, places = np.cumsum(sizes, -1), np.arange(lhs.shape[ragged])
    dims = (*op.leading_dims(lhs.ndim)[: sizes.ndim - 1], ragged)
    result = np.zeros(step.shape.dims, lhs.dtype)
    for group in range(sizes.shape[-1]):
        member = ((ends - sizes)[..., group, None] <= places) & (places < ends[..., group, None])
        if op.rhs_group_dims:
            order = op.lhs_batch_dims + dot.lhs_free(lhs.ndim)
            product = contract(dot, lhs, np.asarray(rhs.take(group, op.rhs_group_dims[0])))
            result = np.where(_placed(member, [order.index(d) for d in dims], result.ndim), product, result)
        else:
            shared = op.lhs_batch_dims + op.lhs_contracting_dims
            partner = dict(zip(shared, op.rhs_batch_dims + op.rhs_contracting_dims, strict=True))
            left = np.where(_placed(member, list(dims), lhs.ndim), lhs, 0)
            right = np.where(_placed(member, [partner[d] for d in dims], rhs.ndim), rhs, 0)
            result[group] = contract(dot, left, right)
    return convert(result, step.dtype)


def _placed(x: Array, dimensions: list[int], rank: int) -> Array:
    return np.moveaxis(x.reshape(x.shape + (1,) * (rank - x.ndim)), range(x.ndim), dimensions)
