"""Chooses which operand of a dot fills the vector lanes, and arranges both for that."""

import math
from collections.abc import Sequence

from thunkwright.backends.cpu.matmul.operands import TRANSPOSING, Operands, Product, is_worthwhile, sum_type
from thunkwright.fusion.loops.views import strides
from thunkwright.ir import Builder, DType, Instr, Shape, ops

_MOST_ALONG_DEPTH = 24  # rows or columns, which must stay in cache while the other operand passes
_STEP_ALONG_DEPTH, _SUMMING_LANES = 1.3, 5  # cycles, for each element of the result
_DEEP_ENOUGH_TO_COPY, _USES_OF_A_COPY = 32, 32  # for an operand to be transposed for such loops
_MOST_COPIED = 16  # rows or columns; with more, the micro-kernels are as fast and need no copy
_PACKING_ONCE = 0.05  # cycles per element that stand for the memory which the packed form takes
_HIDE_A_SHORT_PANEL = 4  # whole panels
_WORTH_PADDING = 32  # rows, columns and steps, from which whole groups of steps repay a copy of the operands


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
    if _cycles_along_depth(operands, op, lhs, rhs, sum_type(instr)) < min(straight, turned):
        if _is_along_depth(lhs, op.lhs_contracting_dims) and _is_along_depth(rhs, op.rhs_contracting_dims):
            return None
        return lambda left, right, total: _along_depth(operands.b, op, left, right, total)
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
    per_element = 0.3 if any(right_steps[d] == 1 for d in free) else 1.2
    packing = depth * columns * (_PACKING_ONCE if operands.is_packed_once(right) else per_element)
    striding = rows * depth * (0 if any(left_steps[d] == 1 for d in op.lhs_contracting_dims) else 0.3)
    return multiplying + packing + striding + rows * columns * TRANSPOSING * transposed


def _is_along_depth(x: Instr, summed: ops.Dims) -> bool:
    return strides(x)[summed[-1]] == 1


def _cycles_along_depth(operands: Operands, op: ops.Dot, left: Instr, right: Instr, total: DType) -> float:
    """The same for plain loops with their lanes along the depth, which suit few rows or few columns."""
    if _size(left, op.lhs_contracting_dims) < operands.target.vector_bytes // total.size:
        return math.inf
    rows, columns = _size(left, op.lhs_free(left.shape.rank)), _size(right, op.rhs_free(right.shape.rank))
    *outer, length = (left.shape.dims[d] for d in op.lhs_contracting_dims)
    sides = (left, op.lhs_contracting_dims, rows), (right, op.rhs_contracting_dims, columns)
    copied = sum(count for x, summed, count in sides if not _is_along_depth(x, summed))
    repays_copy = length >= _DEEP_ENOUGH_TO_COPY and copied * _USES_OF_A_COPY <= rows * columns
    if min(rows, columns) > _MOST_ALONG_DEPTH or copied > (_MOST_COPIED if repays_copy else 0):
        return math.inf
    steps = operands.vectors(length, left) * operands.steps_at_once(left, right, total)  # it does without those
    each = math.prod(outer) * steps * _STEP_ALONG_DEPTH + _SUMMING_LANES
    return rows * columns * each + copied * math.prod(outer) * length * TRANSPOSING


def _along_depth(b: Builder, op: ops.Dot, left: Instr, right: Instr, total: DType) -> Instr:
    """A plain dot, on operands that are contiguous along the depth."""

    def arranged(x: Instr, batch: ops.Dims, free: ops.Dims, summed: ops.Dims) -> tuple[Instr, ops.Dims]:
        turned = b.transpose(x, batch + free + summed)
        last = tuple(range(len(batch + free), x.shape.rank))
        return turned if _is_along_depth(x, summed) else b.add(ops.Copy(), turned), last

    left, left_summed = arranged(left, op.lhs_batch_dims, op.lhs_free(left.shape.rank), op.lhs_contracting_dims)
    right, right_summed = arranged(right, op.rhs_batch_dims, op.rhs_free(right.shape.rank), op.rhs_contracting_dims)
    batch = tuple(range(len(op.lhs_batch_dims)))
    plain = ops.Dot(left_summed, right_summed, batch, batch)
    return b.add(plain, left, right, shape=plain.infer([left.shape, right.shape], Shape(total)))


def _padded(b: Builder, x: Instr, dimension: int, extra: int) -> Instr:
    padding = tuple((0, extra * (d == dimension), 0) for d in range(x.shape.rank))
    return b.add(ops.Pad(padding), x, b.constant(0, x.shape.dtype))


def _product(operands: Operands, op: ops.Dot, left: Instr, right: Instr, total: DType) -> Instr:
    b, dims, left_steps = operands.b, op.infer([left.shape, right.shape], None).dims, strides(left)
    pairs = zip(op.lhs_contracting_dims, op.rhs_contracting_dims, strict=True)
    summed, right_summed = (
        tuple(side) for side in zip(*sorted(pairs, key=lambda p: left_steps[p[0]] == 1), strict=True)
    )
    at_once, length = operands.steps_at_once(left, right, total), left.shape.dims[summed[-1]]
    if length % at_once and min(length, *dims[-2:]) >= _WORTH_PADDING:
        extra = -length % at_once
        left, right = _padded(b, left, summed[-1], extra), _padded(b, right, right_summed[-1], extra)
        left_steps, length = strides(left), length + extra
    at_once = operands.steps_at_once(left, right, total, length)
    dtype, right_dtype = operands.dtypes(left, total, at_once)
    if at_once == 4 and left.shape.dtype is not dtype:
        excessive, batch = _product(operands, op, operands.raised(left), right, total), op.rhs_batch_dims
        free = op.rhs_free(right.shape.rank)
        places = [*range(len(batch)), *range(len(dims) - len(free), len(dims))]
        ordered = b.transpose(right, batch + free + right_summed)
        return operands.lowered(excessive, ordered, range(len(places), right.shape.rank), places)
    left_batch, free = op.lhs_batch_dims, op.lhs_free(left.shape.rank)
    rows = _size(left, free)
    if dtype is not total and left_steps[summed[-1]] != 1:
        left = b.add(ops.Copy(), b.convert(b.transpose(left, left_batch + free + summed), dtype))
        left_batch, summed = tuple(range(len(left_batch))), tuple(range(left.shape.rank)[-len(summed) :])

    *others, last = op.rhs_free(right.shape.rank)
    panels, rest = divmod(right.shape.dims[last] * total.size, operands.target.panel_bytes)
    if others and rest and panels < _HIDE_A_SHORT_PANEL:
        columns = _size(right, [*others, last])
        right = b.transpose(right, [*op.rhs_batch_dims, *right_summed, *others, last])
        right = b.reshape(right, [*right.shape.dims[: -1 - len(others)], columns])
    else:
        right = b.transpose(right, [*op.rhs_batch_dims, *others, *right_summed, last])
    right = operands.packed(b.convert(right, right_dtype), len(summed), rows, total)
    depth = tuple(range(right.shape.rank)[-1 - len(summed) : -1])
    product = ops.Dot(summed, depth, left_batch, tuple(range(len(left_batch))))
    return b.reshape(operands.matmul(product, b.convert(left, dtype), right, total), dims)
