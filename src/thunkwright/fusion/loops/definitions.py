"""Each op as a function from an index to an expression. Fusion and lowering both work from these."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.index import ZERO, Affine, Index, Lookup, Var, reshape
from thunkwright.fusion.loops.nodes import Apply, Const, Expr, Fold, Pick, Position, Where
from thunkwright.ir import Computation, DType, Instr, dtypes, ops
from thunkwright.support import provenance


class Reader(Protocol):
    def read(self, instr: Instr, index: Index) -> Expr:
        """One element of an operand."""

    def loops(self, instr: Instr, index: Index, extents: Sequence[int]) -> tuple[Sequence[Var], Index]:
        """The loops over which `instr` reduces at `index`, and the point in `extents` that they stand for."""


Rule = Callable[[Any, Instr, Index, Reader], Expr]
R = TypeVar("R", bound=Rule)
RULES: dict[type[ops.Op], Rule] = provenance.Table()


def define(instr: Instr, index: Index, reader: Reader) -> Expr:
    """The element of `instr` at `index`. For a variadic reduction it is the `Fold`."""
    if isinstance(instr.op, ops.Elementwise):
        inputs = [reader.read(x, index if x.shape.dims else ()) for x in instr.operands]
        return Apply(instr.op, instr.shape.dtype, *inputs)
    return RULES[type(instr.op)](instr.op, instr, index, reader)


def _defines(op: type[ops.Op]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES[op] = rule
        return rule

    return register


def converted(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype is dtype else Apply(ops.Convert(), dtype, x)


def where(ranges: Sequence[tuple[Affine, int]], inside: Callable[[], Expr], outside: Callable[[], Expr]) -> Expr:
    """A `Where`, less what bounds already decide."""
    if any(index.high < 0 or index.low >= limit for index, limit in ranges):
        return outside()
    open_ranges = [(index, limit) for index, limit in ranges if index.low < 0 or index.high >= limit]
    return Where(open_ranges, inside(), outside()) if open_ranges else inside()


def start_index(value: Expr, room: int) -> Affine:
    """A start that the program computes, clamped to 0..room."""
    if isinstance(value, Const):
        return ZERO + min(max(int(value.value), 0), room)
    return Lookup(value, room).index


def _placed(dims: Sequence[int], at: Sequence[Affine], gaps: Sequence[int]) -> tuple[list[tuple[Affine, int]], Index]:
    """For an array with its elements `gaps` apart: the ranges in which `at` meets an element, and which that is."""
    ranges, index = [], []
    for position, gap, size in zip(at, gaps, dims, strict=True):
        span = (size - 1) * gap + 1
        ranges += [(position, span), (position % gap, 1)] if gap > 1 else [(position, span)]
        index.append((position // gap).guarded(size))
    return ranges, tuple(index)


def _padded(
    x: Instr, at: Sequence[Affine], gaps: Sequence[int], reader: Reader, fill: Callable[[], Expr], dtype: DType
) -> Expr:
    ranges, index = _placed(x.shape.dims, at, gaps)
    return where(ranges, lambda: converted(reader.read(x, index), dtype), fill)


@_defines(ops.Constant)
def _constant(op: ops.Constant, instr: Instr, index: Index, reader: Reader) -> Expr:
    return Const(op.literal.array.reshape(()))


@_defines(ops.Iota)
def _iota(op: ops.Iota, instr: Instr, index: Index, reader: Reader) -> Expr:
    counter = dtypes.S32 if instr.shape.dims[op.iota_dimension] < 1 << 31 else dtypes.S64
    return converted(Position(counter, index[op.iota_dimension]), instr.shape.dtype)


@_defines(ops.Copy)
def _copy(op: ops.Copy, instr: Instr, index: Index, reader: Reader) -> Expr:
    return reader.read(instr.operands[0], index)


@_defines(ops.GetTupleElement)
def _element(op: ops.GetTupleElement, instr: Instr, index: Index, reader: Reader) -> Expr:
    fold = reader.read(instr.operands[0], index)
    return Pick(fold, op.index) if isinstance(fold, Fold) else fold


@_defines(ops.Broadcast)
def _broadcast(op: ops.Broadcast, instr: Instr, index: Index, reader: Reader) -> Expr:
    [x] = instr.operands
    return reader.read(
        x, tuple([index[d] if n > 1 else ZERO for d, n in zip(op.dimensions, x.shape.dims, strict=True)])
    )


@_defines(ops.Reshape)
def _reshape(op: ops.Reshape, instr: Instr, index: Index, reader: Reader) -> Expr:
    [x] = instr.operands
    return reader.read(x, reshape(index, instr.shape.dims, x.shape.dims))


@_defines(ops.Transpose)
def _transpose(op: ops.Transpose, instr: Instr, index: Index, reader: Reader) -> Expr:
    return reader.read(instr.operands[0], tuple([index[op.dimensions.index(d)] for d in range(len(index))]))


@_defines(ops.Reverse)
def _reverse(op: ops.Reverse, instr: Instr, index: Index, reader: Reader) -> Expr:
    flipped = [i * -1 + (instr.shape.dims[d] - 1) if d in op.dimensions else i for d, i in enumerate(index)]
    return reader.read(instr.operands[0], tuple(flipped))


@_defines(ops.Slice)
def _slice(op: ops.Slice, instr: Instr, index: Index, reader: Reader) -> Expr:
    moved = [i * stride + start for i, (start, _, stride) in zip(index, op.slice, strict=True)]
    return reader.read(instr.operands[0], tuple(moved))


@_defines(ops.Pad)
def _pad(op: ops.Pad, instr: Instr, index: Index, reader: Reader) -> Expr:
    x, fill = instr.operands
    if not x.shape.size:
        return reader.read(fill, ())
    at = [i - low for i, (low, _, _) in zip(index, op.padding, strict=True)]
    return _padded(x, at, [gap + 1 for _, _, gap in op.padding], reader, lambda: reader.read(fill, ()), x.shape.dtype)


@_defines(ops.Concatenate)
def _concatenate(op: ops.Concatenate, instr: Instr, index: Index, reader: Reader) -> Expr:
    [axis] = op.dimensions

    def among(parts: Sequence[Instr], at: Affine) -> Expr:
        if len(parts) == 1:
            return reader.read(parts[0], (*index[:axis], at.guarded(parts[0].shape.dims[axis]), *index[axis + 1 :]))
        front, back = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        size = sum(part.shape.dims[axis] for part in front)
        return where([(at, size)], lambda: among(front, at), lambda: among(back, at - size))

    return among([x for x in instr.operands if x.shape.size], index[axis])


def window_starts(x: Instr, sizes: Sequence[int], starts: Sequence[Instr], reader: Reader) -> list[Affine]:
    rooms = [n - size for n, size in zip(x.shape.dims, sizes, strict=True)]
    return [start_index(reader.read(s, ()), room) if room else ZERO for s, room in zip(starts, rooms, strict=True)]


@_defines(ops.DynamicSlice)
def _dynamic_slice(op: ops.DynamicSlice, instr: Instr, index: Index, reader: Reader) -> Expr:
    x, *starts = instr.operands
    origin = window_starts(x, instr.shape.dims, starts, reader)
    return reader.read(x, tuple([i + start for i, start in zip(index, origin, strict=True)]))


@_defines(ops.DynamicUpdateSlice)
def _dynamic_update_slice(op: ops.DynamicUpdateSlice, instr: Instr, index: Index, reader: Reader) -> Expr:
    x, update, *starts = instr.operands
    at = [i - start for i, start in zip(index, window_starts(x, update.shape.dims, starts, reader), strict=True)]
    return _padded(update, at, [1] * len(at), reader, lambda: reader.read(x, index), x.shape.dtype)


def index_vector(indices: Instr, vector_dim: int, batch: Sequence[Affine], component: int, reader: Reader) -> Expr:
    """One component of the index vector that a gather or scatter has at `batch`."""
    place = [ZERO + component] * (vector_dim < indices.shape.rank)
    return reader.read(indices, (*batch[:vector_dim], *place, *batch[vector_dim:]))


@_defines(ops.Gather)
def _gather(op: ops.Gather, instr: Instr, index: Index, reader: Reader) -> Expr:
    x, indices = instr.operands
    batch = [i for d, i in enumerate(index) if d not in op.offset_dims]
    offsets = (index[d] for d in op.offset_dims)
    dropped = op.collapsed_slice_dims + op.operand_batching_dims
    at = [ZERO if d in dropped else next(offsets) for d in range(x.shape.rank)]
    for d, source in zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True):
        at[d] = batch[source - (source > op.index_vector_dim)]
    for component, d in enumerate(op.start_index_map):
        if room := x.shape.dims[d] - max(op.slice_sizes[d], 1):
            at[d] += start_index(index_vector(indices, op.index_vector_dim, batch, component, reader), room)
    return reader.read(x, tuple(at)) if x.shape.size else zero(x.shape.dtype)


def zero(dtype: DType) -> Const:
    return Const(np.zeros((), dtype.numpy))


def _reduction(instr: Instr, reducer: Computation, loops: Sequence[Var], values: list[Expr], reader: Reader) -> Expr:
    initial = [reader.read(x, ()) for x in instr.operands[len(instr.operands) // 2 :]]
    if combine := idioms.monoid(reducer):
        wide = idioms.accumulator_type(instr.shape.dtype)
        fold = Fold(loops, combine, [converted(initial[0], wide)], [converted(values[0], wide)])
        return converted(Pick(fold, 0), instr.shape.dtype)
    fold = Fold(loops, reducer, initial, values)
    return fold if instr.shape.is_tuple else Pick(fold, 0)


@_defines(ops.Reduce)
def _reduce(op: ops.Reduce, instr: Instr, index: Index, reader: Reader) -> Expr:
    inputs = instr.operands[: len(instr.operands) // 2]
    dims = inputs[0].shape.dims
    loops, point = reader.loops(instr, index, [dims[d] for d in sorted(op.dimensions)])
    kept, reduced = iter(index), iter(point)
    at = tuple([next(reduced if d in op.dimensions else kept) for d in range(len(dims))])
    return _reduction(instr, op.to_apply, loops, [reader.read(x, at) for x in inputs], reader)


def _slid(window: ops.Window, index: Sequence[Affine], taps: Sequence[Affine]) -> list[Affine]:
    return [i * w.stride + tap * w.window_dilation - w.low for w, i, tap in zip(window, index, taps, strict=True)]


@_defines(ops.ReduceWindow)
def _reduce_window(op: ops.ReduceWindow, instr: Instr, index: Index, reader: Reader) -> Expr:
    """As in XLA, padding and holes take no part."""
    inputs = instr.operands[: len(instr.operands) // 2]
    loops, taps = reader.loops(instr, index, [w.size for w in op.window])
    at, gaps = _slid(op.window, index, taps), [w.base_dilation for w in op.window]
    if combine := idioms.monoid(op.to_apply):
        wide = idioms.accumulator_type(instr.shape.dtype)
        values = [_padded(inputs[0], at, gaps, reader, lambda: Const(idioms.identity(combine, wide)), wide)]
    else:
        ranges, source = _placed(inputs[0].shape.dims, at, gaps)
        present = where(ranges, lambda: Const(np.array(True)), lambda: Const(np.array(False)))
        values = [*(reader.read(x, source) for x in inputs), present]
    return _reduction(instr, op.to_apply, loops, values, reader)


def _sum_of_products(instr: Instr, loops: Sequence[Var], left: Expr, right: Expr) -> Expr:
    wide = product_type(instr)
    fold = Fold(loops, ops.Add(), [zero(wide)], [converted(left, wide), converted(right, wide)])
    return converted(Pick(fold, 0), instr.shape.dtype)


def product_type(instr: Instr) -> DType:
    """The type in which a dot or a convolution multiplies and adds."""
    types = [idioms.accumulator_type(x.shape.dtype) for x in (instr, *instr.operands)]
    if types[0].kind not in ("float", "complex") and not any(t.kind in ("float", "complex") for t in types):
        return types[0]
    return max(types, key=lambda t: (t.is_complex, t.is_float, t.bits))


@_defines(ops.Dot)
def _dot(op: ops.Dot, instr: Instr, index: Index, reader: Reader) -> Expr:
    lhs, rhs = instr.operands
    loops, depth = reader.loops(instr, index, [lhs.shape.dims[d] for d in op.lhs_contracting_dims])
    batch, split = len(op.lhs_batch_dims), lhs.shape.rank - len(depth)

    def element(x: Instr, dimensions: ops.Dims, free: Index) -> Expr:
        placed = dict(zip(dimensions, (*index[:batch], *depth, *free), strict=True))
        return reader.read(x, tuple([placed[d] for d in range(x.shape.rank)]))

    left = element(lhs, op.lhs_batch_dims + op.lhs_contracting_dims + op.lhs_free(lhs.shape.rank), index[batch:split])
    right = element(rhs, op.rhs_batch_dims + op.rhs_contracting_dims + op.rhs_free(rhs.shape.rank), index[split:])
    return _sum_of_products(instr, loops, left, right)


@_defines(ops.Convolution)
def _convolution(op: ops.Convolution, instr: Instr, index: Index, reader: Reader) -> Expr:
    x, kernel = instr.operands
    labels, dims = op.dim_labels, kernel.shape.dims
    batch, feature, *position = (index[d] for d in labels.output)
    summed = [d for d in range(len(dims)) if d != labels.kernel[0]]
    loops, point = reader.loops(instr, index, [dims[d] for d in summed])
    kernel_index = (*point[: labels.kernel[0]], feature, *point[labels.kernel[0] :])
    channel, *taps = (kernel_index[d] for d in labels.kernel[1:])
    taps = [tap * -1 + (w.size - 1) if w.reversed else tap for tap, w in zip(taps, op.window, strict=True)]
    features = dims[labels.kernel[0]]
    channel += feature // (features // op.feature_group_count) * dims[labels.kernel[1]]
    batch += feature // (features // op.batch_group_count) * instr.shape.dims[labels.output[0]]
    at, gaps = [batch, channel, *_slid(op.window, position, taps)], [1, 1, *(w.base_dilation for w in op.window)]
    order = [labels.input.index(d) for d in range(len(dims))]
    dtype = product_type(instr)
    left = _padded(x, [at[r] for r in order], [gaps[r] for r in order], reader, lambda: zero(dtype), dtype)
    return _sum_of_products(instr, loops, left, reader.read(kernel, kernel_index))


def reduction_extents(instr: Instr) -> list[int]:
    """The extents of the loops over which an instruction reduces; none for any other."""
    op, operands = instr.op, instr.operands
    if isinstance(op, ops.Reduce):
        return [operands[0].shape.dims[d] for d in sorted(op.dimensions)]
    if isinstance(op, ops.ReduceWindow):
        return [w.size for w in op.window]
    if isinstance(op, ops.Dot):
        return [operands[0].shape.dims[d] for d in op.lhs_contracting_dims]
    if isinstance(op, ops.Convolution):
        return [size for d, size in enumerate(operands[1].shape.dims) if d != op.dim_labels.kernel[0]]
    return []


def reduction_size(instr: Instr) -> int:
    return math.prod(reduction_extents(instr))


def scatter_target(instr: Instr, index: Index, reader: Reader) -> tuple[Index, Expr | None]:
    """Where the update element at `index` goes, and the condition that its window fits."""
    op = instr.op
    assert isinstance(op, ops.Scatter)
    count = len(instr.operands) // 2
    dims, indices, update = instr.operands[0].shape.dims, instr.operands[count], instr.operands[-1]
    batch = [i for d, i in enumerate(index) if d not in op.update_window_dims]
    kept = [d for d in range(len(dims)) if d not in op.inserted_window_dims + op.input_batching_dims]
    window = dict(zip(kept, op.update_window_dims, strict=True))
    at = [index[window[d]] if d in window else ZERO for d in range(len(dims))]
    for d, source in zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True):
        at[d] = batch[source - (source > op.index_vector_dim)]
    condition: Expr | None = None
    for component, d in enumerate(op.scatter_dims_to_operand_dims):
        room = dims[d] - (update.shape.dims[window[d]] if d in window else 1)
        start = index_vector(indices, op.index_vector_dim, batch, component, reader)
        at[d] += start_index(start, room)
        unsigned = converted(converted(start, dtypes.S64) if start.dtype.kind == "signed" else start, dtypes.U64)
        fits = Apply(ops.Compare("LE"), dtypes.PRED, unsigned, Const(np.array(room, np.uint64)))
        condition = Apply(ops.And(), dtypes.PRED, condition, fits) if condition else fits
    return tuple(at), condition


def apply_reducer(reducer: Computation, arguments: Sequence[Expr]) -> list[Expr]:
    """A scalar computation, inlined."""
    values: dict[Instr, list[Expr]] = {p: [x] for p, x in zip(reducer.parameters, arguments, strict=True)}
    for instr in reducer.instructions:
        inputs = [leaf for operand in instr.operands for leaf in values[operand]]
        match instr.op:
            case ops.Parameter():
                pass
            case ops.Constant(literal):
                values[instr] = [Const(literal.array.reshape(()))]
            case ops.Tuple():
                values[instr] = inputs
            case ops.GetTupleElement(number):
                values[instr] = [inputs[number]]
            case op:
                values[instr] = [Apply(op, instr.shape.dtype, *inputs)]
    return values[reducer.root]
