"""Convolutions as matmuls over a padded input, with the vector lanes along output features or along a row of pixels."""

import dataclasses
import math
from collections.abc import Sequence

from thunkwright.backends.cpu.matmul.operands import TRANSPOSING, Operands, Product, is_worthwhile, sum_type
from thunkwright.fusion.loops import definitions
from thunkwright.fusion.loops.views import STRIDED_VIEWS, strides
from thunkwright.fusion.stages import is_fusible
from thunkwright.ir import Builder, DType, Instr, Shape, ops


def _padded(b: Builder, op: ops.Convolution, x: Instr) -> tuple[ops.Convolution, Instr]:
    padding = [(0, 0, 0)] * x.shape.rank
    for d, w in zip(op.dim_labels.input[2:], op.window, strict=True):
        padding[d] = w.low, w.high, w.base_dilation - 1
    if any(map(any, padding)):
        x = b.add(ops.Pad(tuple(padding)), x, b.constant(0, x.shape.dtype))
    return dataclasses.replace(op, window=tuple(w._replace(low=0, high=0, base_dilation=1) for w in op.window)), x


def _with_last(labels: ops.Dims, *roles: int) -> tuple[list[int], ops.Dims]:
    """The order of dimensions that puts these roles last, and the labels after that transpose."""
    last = [labels[role] for role in roles]
    order = [d for d in range(len(labels)) if d not in last] + last
    return order, tuple(map(order.index, labels))


def _restored(b: Builder, x: Instr, order: Sequence[int]) -> Instr:
    return b.transpose(x, map(order.index, range(len(order))))


def as_matmul(operands: Operands, instr: Instr) -> Product | None:
    op, x, dims = instr.op, instr.operands[0], instr.shape.dims
    assert isinstance(op, ops.Convolution)
    labels, size, depth = op.dim_labels, instr.shape.size, definitions.reduction_size(instr)
    features = dims[labels.output[1]] // (op.feature_group_count * op.batch_group_count)
    minor = max((d for d, extent in enumerate(dims) if extent > 1), default=0)
    x_minor = next((d for d, step in enumerate(strides(x)) if step == 1), None)
    if operands.layers > 1:  # what lies between layers takes the layout that most of them want
        minor = labels.output[1]
        x_minor = labels.input[1] if _comes_from_a_layer(operands, x) else x_minor

    def cycles(role: int, rows: int, columns: int, at_once: int = 1) -> float:
        if not is_worthwhile(rows, columns, depth):
            return math.inf
        multiplying = size / columns * depth * operands.vectors(columns, x) / at_once
        return multiplying + size * TRANSPOSING * (labels.output[role] != minor)

    at_once = _steps_at_once(operands, op, x, instr.operands[1], sum_type(instr))
    by_features, by_pixels = cycles(1, size // dims[labels.output[1]], features, at_once), math.inf
    row = max(range(2, len(dims)), key=labels.output.__getitem__, default=None)
    if row is not None and op.window[row - 2].stride == 1:
        by_pixels = 1.15 * cycles(row, features, dims[labels.output[row]])  # its loads are not aligned
        by_pixels += x.shape.size * TRANSPOSING * (labels.input[row] != x_minor)
    if row is not None and by_pixels < by_features:
        return lambda x, kernel, total: _along_pixels(operands, op, row, x, kernel, total)
    return None if by_features == math.inf else lambda x, kernel, total: _along_features(operands, op, x, kernel, total)


def _steps_at_once(operands: Operands, op: ops.Convolution, x: Instr, kernel: Instr, total: DType) -> int:
    """Instructions that sum several steps take neighbouring channels."""
    ungrouped = op.feature_group_count == op.batch_group_count == 1
    return operands.steps_at_once(x, kernel, total, x.shape.dims[op.dim_labels.input[1]]) if ungrouped else 1


def _comes_from_a_layer(operands: Operands, x: Instr) -> bool:
    """Whether it is computed among other convolutions, and so may as well be written with its channels last."""
    while isinstance(x.op, (*STRIDED_VIEWS, ops.Pad)):
        x = x.operands[0]
    return operands.layers > 1 and is_fusible(x) and not isinstance(x.op, ops.GetTupleElement)


def _along_features(operands: Operands, op: ops.Convolution, x: Instr, kernel: Instr, total: DType) -> Instr:
    b, labels, rank = operands.b, op.dim_labels, x.shape.rank
    at_once = _steps_at_once(operands, op, x, kernel, total)
    dtype, kernel_dtype = operands.dtypes(x, total, at_once)
    (kernel_order, kernel_labels), (order, output_labels) = _with_last(labels.kernel, 0), _with_last(labels.output, 1)
    x_labels = labels.input
    if at_once > 1 or _comes_from_a_layer(operands, x):
        kernel_order, kernel_labels = _with_last(labels.kernel, *range(2, rank), 1, 0)
        x_order, x_labels = _with_last(labels.input, *range(2, rank), 1)
        x = b.transpose(x, x_order)
        x = operands.contiguous(x) if at_once > 1 else x  # apart from the padding, which would make it a gather
    op = dataclasses.replace(op, dim_labels=ops.ConvLabels(x_labels, kernel_labels, output_labels))
    is_raised = at_once == 4 and x.shape.dtype is not dtype
    op, x = _padded(b, op, x if is_raised else b.convert(x, dtype))
    x = operands.raised(x) if is_raised else x
    kernel = b.convert(b.transpose(kernel, kernel_order), kernel_dtype)
    rows = op.infer([x.shape, kernel.shape], Shape(total)).size // kernel.shape.dims[-1]
    ungrouped = op.feature_group_count == op.batch_group_count == 1
    packed = operands.packed(kernel, rank - 1, rows, total) if ungrouped else operands.contiguous(kernel)
    product = operands.matmul(op, x if at_once == 1 else operands.contiguous(x), packed, total)
    return _restored(b, operands.lowered(product, kernel, range(rank - 1), [rank - 1]) if is_raised else product, order)


def _along_pixels(operands: Operands, op: ops.Convolution, row: int, x: Instr, kernel: Instr, total: DType) -> Instr:
    b, labels = operands.b, op.dim_labels
    (x_order, x_labels), (order, output_labels) = _with_last(labels.input, row), _with_last(labels.output, row)
    op = dataclasses.replace(op, dim_labels=ops.ConvLabels(x_labels, labels.kernel, output_labels))
    op, x = _padded(b, op, b.convert(b.transpose(x, x_order), total))
    return _restored(b, operands.matmul(op, operands.contiguous(x), b.convert(kernel, total), total), order)


def for_plain_loops(operands: Operands, instr: Instr) -> Instr | None:
    op, (x, kernel) = instr.op, instr.operands
    assert isinstance(op, ops.Convolution)
    channels = x.shape.dims[op.dim_labels.input[1]]
    is_depthwise = op.feature_group_count == channels == instr.shape.dims[op.dim_labels.output[1]]
    lie_last = strides(x)[op.dim_labels.input[1]] == 1 or _comes_from_a_layer(operands, x)
    if is_depthwise and lie_last and channels * 4 >= operands.target.vector_bytes:
        return _along_channels(operands, op, x, kernel, instr)
    return _with_explicit_padding(operands.b, instr)


def _along_channels(operands: Operands, op: ops.Convolution, x: Instr, kernel: Instr, instr: Instr) -> Instr:
    """A depthwise convolution whose input, kernel and result all have their channels last."""
    b, labels, spatial, total = operands.b, op.dim_labels, range(2, x.shape.rank), definitions.product_type(instr)
    (x_order, x_labels), (order, output_labels) = (_with_last(y, *spatial, 1) for y in (labels.input, labels.output))
    kernel_order, kernel_labels = _with_last(labels.kernel, *spatial, 0)
    op = dataclasses.replace(op, dim_labels=ops.ConvLabels(x_labels, kernel_labels, output_labels))
    op, x = _padded(b, op, b.convert(b.transpose(x, x_order), total))
    kernel = b.convert(b.transpose(kernel, kernel_order), total)
    kernel = kernel if strides(kernel)[-1] == 1 else operands.copied(kernel)
    return _restored(b, b.add(op, x, kernel, shape=op.infer([x.shape, kernel.shape], instr.shape)), order)


def _with_explicit_padding(b: Builder, instr: Instr) -> Instr | None:
    """Padding the last dimension once beats masking the loads of every tap."""
    op, (x, kernel) = instr.op, instr.operands
    assert isinstance(op, ops.Convolution)
    minor = max((d for d, extent in enumerate(x.shape.dims) if extent > 1), default=0)
    if not any(
        d == minor and (w.low > 0 or w.high > 0) for d, w in zip(op.dim_labels.input[2:], op.window, strict=True)
    ):
        return None
    total = definitions.product_type(instr)  # not every narrow type has a zero
    op, x = _padded(b, op, b.convert(x, total))
    return b.add(op, x, b.convert(kernel, total), shape=instr.shape)
