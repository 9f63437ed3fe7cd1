"""Rules for the ops that take sizes as operands. Their result types are static or bounded, which settles most sizes."""

import dataclasses
from collections.abc import Sequence

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Instr, Shape, dtypes, ops
from thunkwright.text.stablehlo.contractions import convolution_op
from thunkwright.text.stablehlo.dense import Dense
from thunkwright.text.stablehlo.lowering import Site, rule
from thunkwright.text.stablehlo.plain import gather_op, stretched


def _known(s: Site, number: int, count: int) -> tuple[int, ...] | None:
    """The `count` integers of an operand, if it is a constant."""
    value = s.op.operands[number]
    s.require(value.shape.dtype.is_integer and value.shape.size == count, f"needs {count} integers, not {value.shape}")
    if value.definition is None or value.definition.kind != "constant":
        return None
    dense = value.definition.attributes.typed("value", Dense)
    return None if dense.is_resource else dense.integers()


def _scalars(s: Site, number: int, count: int, dtype: dtypes.DType = dtypes.S64) -> list[Instr]:
    if (known := _known(s, number, count)) is not None:
        return [s.convert(s.constant(value), dtype) for value in known]
    flat = s.reshape(s.convert(s.operands[number], dtype), [count])
    return [s.reshape(s.slice(flat, 0, i, i + 1), []) for i in range(count)]


def _sized(s: Site, x: Instr, number: int) -> Instr:
    """Give the bounded dimensions of the result their sizes, from operand `number`."""
    if not s.shape.dynamic:
        known = _known(s, number, s.shape.rank)
        s.require(
            known in (None, s.shape.dims), f"is given the sizes {list(known or ())}, but is declared as {s.shape}"
        )
        return x
    sizes = _scalars(s, number, s.shape.rank, dtypes.S32)
    for d in s.shape.dynamic:
        x = s.add(ops.SetDimensionSize((d,)), x, sizes[d])
    return x


@rule("dynamic_iota", operands=1)
def dynamic_iota(s: Site) -> Instr:
    return _sized(s, s.iota(s.shape.with_dims(s.shape.dims), s.attributes.typed("iota_dimension", int)), 0)


@rule("dynamic_broadcast_in_dim", operands=2)
def dynamic_broadcast_in_dim(s: Site) -> Instr:
    return _sized(s, stretched(s, s.operands[0], s.attributes.integers("broadcast_dimensions"), s.shape.dims), 1)


@rule("dynamic_reshape", operands=2)
def dynamic_reshape(s: Site) -> Instr:
    x = s.operands[0]
    if s.shape.dynamic or x.shape.dynamic:
        return s.emit(ops.DynamicReshape(), [x, *_scalars(s, 1, s.shape.rank, dtypes.S32)])
    return _sized(s, s.emit(ops.Reshape(), [x]), 1)


@rule("dynamic_gather", operands=3)
def dynamic_gather(s: Site) -> Instr:
    rank = s.operands[0].shape.rank
    if (sizes := _known(s, 2, rank)) is None:
        _require_static(s)
        op = gather_op(s.attributes, ())
        window = iter(size for d, size in enumerate(s.shape.dims) if d in op.offset_dims)
        dropped = op.collapsed_slice_dims + op.operand_batching_dims
        sizes = tuple(1 if d in dropped else next(window, 0) for d in range(rank))
    return s.emit(gather_op(s.attributes, sizes), s.operands[:2])


@rule("real_dynamic_slice", operands=4)
def real_dynamic_slice(s: Site) -> Instr:
    x, rank = s.operands[0], s.operands[0].shape.rank
    s.require(s.shape.rank == rank, f"cannot cut {s.shape} from {x.shape}")
    starts, limits, strides = (_known(s, number, rank) for number in (1, 2, 3))
    if starts is not None and limits is not None and strides is not None:
        return s.add(ops.Slice(tuple(zip(starts, limits, strides, strict=True))), x)
    _require_static(s)
    if strides == (1,) * rank:
        return s.emit(ops.DynamicSlice(s.shape.dims), [x, *_scalars(s, 1, rank)])
    for d, (start, stride) in enumerate(zip(_scalars(s, 1, rank), _scalars(s, 3, rank), strict=True)):
        steps = _with_scalar(s, ops.Multiply(), _positions(s, s.shape.dims[d]), stride)
        x = _take(s, x, d, _with_scalar(s, ops.Add(), steps, start))
    return x


@rule("dynamic_pad", operands=5)
def dynamic_pad(s: Site) -> Instr:
    (x, fill), rank = s.operands[:2], s.operands[0].shape.rank
    s.require(s.shape.rank == rank and fill.shape == Shape(x.shape.dtype), f"cannot pad {x.shape} to {s.shape}")
    lows, highs, gaps = (_known(s, number, rank) for number in (2, 3, 4))
    if lows is not None and highs is not None and gaps is not None:
        return s.add(ops.Pad(tuple(zip(lows, highs, gaps, strict=True))), x, fill)
    _require_static(s)
    for d, (low, gap) in enumerate(zip(_scalars(s, 2, rank), _scalars(s, 4, rank), strict=True)):
        x = _spread(s, x, fill, d, s.shape.dims[d], low, s.add(ops.Add(), gap, s.constant(1, dtypes.S64)))
    return x


@rule("dynamic_conv", operands=3)
def dynamic_conv(s: Site) -> Instr:
    op, (x, kernel) = convolution_op(s), s.operands[:2]
    count = 2 * len(op.window)
    if (padding := _known(s, 2, count)) is not None:
        taps = [w._replace(low=padding[2 * d], high=padding[2 * d + 1]) for d, w in enumerate(op.window)]
    else:
        _require_static(s)
        zero, lows = s.constant(0, x.shape.dtype), _scalars(s, 2, count)[::2]
        spatial = op.dim_labels.input[2:], op.dim_labels.output[2:]
        for w, low, axis, output_axis in zip(op.window, lows, *spatial, strict=True):
            extent = (s.shape.dims[output_axis] - 1) * w.stride + (w.size - 1) * w.window_dilation + 1
            s.require(0 < w.base_dilation < 2**63 and 0 <= extent < 2**63, "has a window that does not fit its result")
            x = _spread(s, x, zero, axis, extent, low, s.constant(w.base_dilation, dtypes.S64))
        taps = [w._replace(low=0, high=0, base_dilation=1) for w in op.window]
    return s.emit(dataclasses.replace(op, window=tuple(taps)), [x, kernel])


def _require_static(s: Site) -> None:
    if s.shape.dynamic:
        raise UnsupportedError(f"{s.op.name} needs constant size operands or a static result")


def _positions(s: Site, count: int) -> Instr:
    return s.iota(Shape(dtypes.S64, (count,)), 0)


def _with_scalar(s: Site, op: ops.Op, x: Instr, scalar: Instr) -> Instr:
    return s.add(op, x, s.broadcast(scalar, x.shape.dims))


def _replaced(dims: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*dims[:axis], size, *dims[axis + 1 :])


def _take(s: Site, x: Instr, axis: int, indices: Instr) -> Instr:
    others = tuple(d for d in range(x.shape.rank) if d != axis)
    return s.add(ops.Gather(others, (axis,), (axis,), 1, _replaced(x.shape.dims, axis, 1)), x, indices)


def _spread(s: Site, x: Instr, fill: Instr, axis: int, size: int, first: Instr, step: Instr) -> Instr:
    """`size` places along `axis`, with element i of `x` at `first + i * step` and `fill` elsewhere."""
    dims = _replaced(x.shape.dims, axis, size)
    if not x.shape.dims[axis]:
        return s.broadcast(fill, dims)
    offset = _with_scalar(s, ops.Subtract(), _positions(s, size), first)
    last = s.constant(x.shape.dims[axis] - 1, dtypes.S64)
    index = s.add(ops.Clamp(), s.constant(0, dtypes.S64), _with_scalar(s, ops.Divide(), offset, step), last)
    hit = s.add(ops.Compare("EQ"), _with_scalar(s, ops.Multiply(), index, step), offset)
    return s.add(ops.Select(), s.broadcast(hit, dims, [axis]), _take(s, x, axis, index), s.broadcast(fill, dims))
