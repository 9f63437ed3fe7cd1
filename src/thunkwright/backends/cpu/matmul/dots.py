"""Chooses which operand of a dot fills the vector lanes, and arranges both for that."""

import math
from collections.abc import Sequence

from thunkwright.backends.cpu.matmul import microkernel
from thunkwright.backends.cpu.matmul.operands import TRANSPOSING, Operands, Product, is_worthwhile
from thunkwright.fusion.loops.views import strides
from thunkwright.ir import DType, Instr, ops
from thunkwright.ir.dtypes import S8, S32, U8


def _size(x: Instr, dimensions: Sequence[int]) -> int:
    return math.prod(x.shape.dims[d] for d in dimensions)


def as_matmul(operands: Operands, instr: Instr) -> Product | None:
    op, (lhs, rhs), dims = instr.op, instr.operands, instr.shape.dims
    assert isinstance(op, ops.Dot)
    swapped = op.swapped
    batch, split = len(op.lhs_batch_dims), lhs.shape.rank - len(op.lhs_contracting_dims)
    wanted: Sequence[int] = range(len(dims))
    if len(instr.users) == 1 and isinstance(user := next(iter(instr.users)).op, ops.Transpose):
        wanted = user.dimensions
    minor = next((d for d in reversed(wanted) if dims[d] > 1), 0)
    straight = _cycles(operands, op, lhs, rhs, transposed=minor < split)
    turned = _cycles(operands, swapped, rhs, lhs, transposed=not batch <= minor < split)
    if straight == turned == math.inf:
        return None
    if straight <= turned:
        return lambda left, right, total: _product(operands, op, left, right, total)
    middle = batch + len(dims) - split
    order = [*range(batch), *range(middle, len(dims)), *range(batch, middle)]
    return lambda left, right, total: operands.b.transpose(_product(operands, swapped, right, left, total), order)


def _cycles(operands: Operands, op: ops.Dot, left: Instr, right: Instr, transposed: bool) -> float:
    """Per batch entry. `transposed` says that users want the result the other way round."""
    free = op.rhs_free(right.shape.rank)
    rows, columns = _size(left, op.lhs_free(left.shape.rank)), _size(right, free)
    depth = _size(left, op.lhs_contracting_dims)
    if not is_worthwhile(rows, columns, depth):
        return math.inf
    left_steps, right_steps = strides(left), strides(right)
    multiplying = rows * depth * (operands.vectors(columns, left) + 0.3)
    packing = depth * columns * (0.3 if any(right_steps[d] == 1 for d in free) else 1.2)
    striding = rows * depth * (0 if any(left_steps[d] == 1 for d in op.lhs_contracting_dims) else 0.3)
    return multiplying + packing + striding + rows * columns * TRANSPOSING * transposed


def _product(operands: Operands, op: ops.Dot, left: Instr, right: Instr, total: DType) -> Instr:
    b, dims, left_steps = operands.b, op.infer([left.shape, right.shape], None).dims, strides(left)
    pairs = zip(op.lhs_contracting_dims, op.rhs_contracting_dims, strict=True)
    summed, right_summed = (
        tuple(side) for side in zip(*sorted(pairs, key=lambda p: left_steps[p[0]] == 1), strict=True)
    )
    dtype = right_dtype = operands.dtype(left, right, total, pairs_up=left.shape.dims[summed[-1]] % 2 == 0)
    in_fours = left.shape.dims[summed[-1]] % 4 == 0 and total is S32 and microkernel.sums_four_bytes(operands.target)
    if in_fours and right.shape.dtype is S8 and left.shape.dtype is U8:
        dtype, right_dtype = U8, S8
    elif in_fours and right.shape.dtype is left.shape.dtype is S8:
        return _with_left_unsigned(operands, op, left, right)
    left_batch, free = op.lhs_batch_dims, op.lhs_free(left.shape.rank)
    rows = _size(left, free)
    if dtype is not total and left_steps[summed[-1]] != 1:
        left = b.add(ops.Copy(), b.convert(b.transpose(left, left_batch + free + summed), dtype))
        left_batch, summed = tuple(range(len(left_batch))), tuple(range(left.shape.rank)[-len(summed) :])

    *others, last = op.rhs_free(right.shape.rank)
    if others and right.shape.dims[last] * total.size % operands.target.panel_bytes:
        columns = _size(right, [*others, last])
        right = b.transpose(right, [*op.rhs_batch_dims, *right_summed, *others, last])
        right = b.reshape(right, [*right.shape.dims[: -1 - len(others)], columns])
    else:
        right = b.transpose(right, [*op.rhs_batch_dims, *others, *right_summed, last])
    right = operands.packed(b.convert(right, right_dtype), len(summed), rows, total)
    depth = tuple(range(right.shape.rank)[-1 - len(summed) : -1])
    product = ops.Dot(summed, depth, left_batch, tuple(range(len(left_batch))))
    return b.reshape(operands.matmul(product, b.convert(left, dtype), right, total), dims)


def _with_left_unsigned(operands: Operands, op: ops.Dot, left: Instr, right: Instr) -> Instr:
    """left . right = (left + 128) . right - 128 * sum(right), exactly, since integers wrap."""
    b = operands.b
    raised = b.add(ops.Xor(), b.convert(left, U8), b.full(left.shape.with_dtype(U8), 128))
    product = _product(operands, op, raised, right, S32)
    free = op.rhs_free(right.shape.rank)
    ordered = b.transpose(b.convert(right, S32), op.rhs_batch_dims + free + op.rhs_contracting_dims)
    sums = b.reduce(ordered, ops.Add(), 0, range(len(op.rhs_batch_dims + free), right.shape.rank))
    excess = b.add(ops.Multiply(), sums, b.full(sums.shape, 128))
    places = [*range(len(op.rhs_batch_dims)), *range(product.shape.rank - len(free), product.shape.rank)]
    return b.add(ops.Subtract(), product, b.broadcast(excess, product.shape.dims, places))
