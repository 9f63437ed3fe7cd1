"""How each op carries run-time sizes, and what it must do about the padding, whose contents are arbitrary."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Builder, Instr, Shape, ops
from thunkwright.ir.arrays import Array, Operand, function, one_or_tuple, stack, where
from thunkwright.ir.dtypes import PRED, S32, S64, U64
from thunkwright.ir.ops import Dims, WindowDim
from thunkwright.support import provenance

Sizes = dict[int, Array]  # by dimension; an s32[] from 0 to the bound


class Padded(NamedTuple):
    """An array as large as its bounds, and the sizes of its dynamic dimensions."""

    array: Array
    sizes: Sizes

    def size(self, dimension: int) -> Array:
        return self.array.scalar(self.sizes.get(dimension, self.array.dims[dimension]), S32)

    def masked(self, dimensions: Sequence[int], fill: Operand) -> Array:
        return _masked(self.array, {d: size for d, size in self.sizes.items() if d in dimensions}, fill)


class Site:
    """An instruction that is being made static."""

    def __init__(self, b: Builder, instr: Instr, op: ops.Op) -> None:
        self.b, self.instr, self.op = b, instr, op
        self.shape = instr.shape.map_leaves(lambda leaf: Shape(leaf.dtype, leaf.dims))

    def emit(self, *operands: Array) -> Array:
        """The same op on static operands."""
        instrs = [x.instr for x in operands]
        return Array(self.b, self.b.computation.add(self.op, instrs, self.shape, like=self.instr))

    def require(self, holds: object, what: str) -> None:
        if not holds:
            raise UnsupportedError(
                f"{self.instr.op.opcode} with {what} cannot be run (in {self.instr.name})",
                location=self.instr.location,
                remedy="make the array static with PadToStatic, and mask its padding",
            )


# A rule takes the op, its site and its operands. If its array is a tuple, the sizes hold for every element.
Rule = Callable[..., Padded]
RULES: dict[type[ops.Op], Rule] = provenance.Table()


def _rule(*classes: type[ops.Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(classes, rule))
        return rule

    return register


def _live(x: Array, sizes: Sizes) -> Array:
    return functools.reduce(operator.and_, (x.iota(d) < size for d, size in sizes.items()))


def _masked(x: Array, sizes: Sizes, fill: Operand) -> Array:
    return where(_live(x, sizes), x, fill) if sizes else x


def _merged(*several: Sizes) -> Sizes:
    """Sizes that should be equal. Taking the least keeps padding out of the result even if they are not."""
    merged: Sizes = {}
    for sizes in several:
        for d, size in sizes.items():
            merged[d] = size if merged.get(d, size).instr is size.instr else merged[d].minimum(size)
    return merged


def _moved(sizes: Sizes, sources: Sequence[int], targets: Sequence[int] | None = None) -> Sizes:
    """Dimension `sources[i]` becomes `targets[i]`, or i."""
    pairs = zip(sources, range(len(sources)) if targets is None else targets, strict=True)
    return {target: sizes[source] for source, target in pairs if source in sizes}


def _others(rank: int, dimensions: Sequence[int]) -> list[int]:
    return [d for d in range(rank) if d not in dimensions]


def _dilated(size: Array, dilation: int) -> Array:
    return size if dilation == 1 else ((size - 1) * dilation + 1).maximum(0)


def _window_positions(size: Array, w: WindowDim) -> Array:
    span = (w.size - 1) * w.window_dilation + 1
    return (_dilated(size, w.base_dilation) + (w.low + w.high - span + w.stride)).maximum(0) / w.stride


@_rule(ops.Elementwise, ops.Map, ops.StochasticConvert)
def _elementwise(op: ops.Op, site: Site, *operands: Padded) -> Padded:
    sizes = _merged(*(x.sizes for x in operands))
    site.require(all(d < site.shape.rank for d in sizes), "a dynamic dimension that it takes away")
    return Padded(site.emit(*(x.array for x in operands)), sizes)


@_rule(ops.Cholesky, ops.TriangularSolve, ops.Fft, ops.TopK)
def _batched(op: ops.Op, site: Site, *operands: Padded) -> Padded:
    inner = len(op.fft_length) if isinstance(op, ops.Fft) else 1 if isinstance(op, ops.TopK) else 2
    sizes = _merged(*(x.sizes for x in operands))
    site.require(max(sizes) < operands[0].array.rank - inner, "a dynamic dimension outside its batch")
    return Padded(site.emit(*(x.array for x in operands)), sizes)


@_rule(ops.Broadcast)
def _broadcast(op: ops.Broadcast, site: Site, x: Padded) -> Padded:
    site.require(all(x.array.dims[d] == site.shape.dims[op.dimensions[d]] for d in x.sizes), "a stretched dynamic size")
    return Padded(site.emit(x.array), _moved(x.sizes, range(x.array.rank), op.dimensions))


@_rule(ops.Transpose)
def _transpose(op: ops.Transpose, site: Site, x: Padded) -> Padded:
    return Padded(site.emit(x.array), _moved(x.sizes, op.dimensions))


@_rule(ops.Reverse)
def _reverse(op: ops.Reverse, site: Site, x: Padded) -> Padded:
    dims = x.array.dims
    starts = {d: dims[d] - size for d, size in x.sizes.items() if d in op.dimensions}
    roomy = site.emit(x.array).pad_to(2 * n if d in starts else n for d, n in enumerate(dims))
    return Padded(roomy.window(starts, dims), x.sizes)


@_rule(ops.Slice)
def _slice(op: ops.Slice, site: Site, x: Padded) -> Padded:
    sizes = {}
    for d, size in x.sizes.items():
        start, limit, stride = op.slice[d]
        if d in site.instr.shape.dynamic or site.shape.dims[d] == x.array.dims[d]:
            sizes[d] = (size.minimum(limit) + (stride - 1 - start)).maximum(0) / stride
    return Padded(site.emit(x.array), sizes)


@_rule(ops.Pad)
def _pad(op: ops.Pad, site: Site, x: Padded, fill: Padded) -> Padded:
    sizes = {
        d: (_dilated(size, op.padding[d][2] + 1) + sum(op.padding[d][:2])).maximum(0) for d, size in x.sizes.items()
    }
    return Padded(site.emit(_masked(x.array, x.sizes, fill.array), fill.array), sizes)


@_rule(ops.Concatenate)
def _concatenate(op: ops.Concatenate, site: Site, *parts: Padded) -> Padded:
    (axis,) = op.dimensions
    sizes = _merged(*({d: size for d, size in part.sizes.items() if d != axis} for part in parts))
    if not any(axis in part.sizes for part in parts):
        return Padded(site.emit(*(part.array for part in parts)), sizes)
    joined, end = parts[0].array.pad_to(site.shape.dims), parts[0].size(axis)
    for part in parts[1:]:
        joined, end = joined.updated(part.array, {axis: end}), end + part.size(axis)
    return Padded(joined, sizes | {axis: end})


def _clamped(start: Array, last: Array) -> Array:
    wide = start.minimum(2**31).to(S64) if start.dtype is U64 else start.to(S64)
    return wide.minimum(last.to(S64)).maximum(0).to(S32)


@_rule(ops.DynamicSlice)
def _dynamic_slice(op: ops.DynamicSlice, site: Site, x: Padded, *starts: Padded) -> Padded:
    site.require(not any(start.array.rank for start in starts), "a dynamic operand and a vector of starts")
    window = op.dynamic_slice_sizes
    clamped = [_clamped(start.array, x.size(d) - window[d]) for d, start in enumerate(starts)]
    return Padded(site.emit(x.array, *clamped), {d: n for d, n in x.sizes.items() if window[d] == x.array.dims[d]})


@_rule(ops.DynamicUpdateSlice)
def _dynamic_update_slice(op: ops.Op, site: Site, x: Padded, update: Padded, *starts: Padded) -> Padded:
    site.require(not any(start.array.rank for start in starts), "a dynamic operand and a vector of starts")
    clamped = {d: _clamped(start.array, x.size(d) - update.size(d)) for d, start in enumerate(starts)}
    dims, window = x.array.dims, update.array.dims
    roomy = x.array.pad_to(n + window[d] if d in update.sizes else n for d, n in enumerate(dims))
    patch = _masked(update.array, update.sizes, roomy.window(clamped, window))
    return Padded(roomy.updated(patch, clamped).crop(dims), x.sizes)


def _groups(before: Dims, after: Dims) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements on both sides of a reshape."""
    i = j = 0
    while i < len(before) or j < len(after):
        left: list[int] = []
        right: list[int] = []
        have = want = 1
        while have != want or (have == 1 and (i < len(before) or j < len(after))):
            if have <= want and i < len(before):
                left.append(i)
                have, i = have * before[i], i + 1
            else:
                right.append(j)
                want, j = want * after[j], j + 1
        yield left, right


@_rule(ops.Reshape)
def _reshape(op: ops.Op, site: Site, x: Padded) -> Padded:
    dims, declared = site.shape.dims, site.instr.shape.dynamic
    if not site.shape.size:
        return Padded(site.emit(x.array), {})
    sizes = {}
    for sources, targets in _groups(x.array.dims, dims):
        if any(d in x.sizes for d in sources):
            wide = [d for d in targets if dims[d] > 1] or targets
            choices = [d for d in wide if d in declared] or wide
            site.require(len(choices) == 1, "a dynamic size that has no one dimension to go to")
            fixed = math.prod(dims[d] for d in targets if d != choices[0])
            sizes[choices[0]] = functools.reduce(operator.mul, map(x.size, sources)) / fixed
    return reshaped(x, dims, sizes)


def reshaped(x: Padded, dims: Dims, sizes: Sizes) -> Padded:
    """The live elements of `x`, in order, in an array with other bounds and sizes."""
    result = Padded(x.array.reshape(dims), sizes)
    if not x.array.shape.size or (set(x.sizes) <= {0} and set(sizes) <= {0}):
        return result  # the live elements come first on both sides
    order = place = result.array.like(x.array.scalar(0, S32))
    for d in range(len(dims)):
        order = order * result.size(d) + order.iota(d)
    for d in reversed(range(x.array.rank)):
        size = x.size(d).maximum(1)
        place, order = place + order % size * math.prod(x.array.dims[d + 1 :]), order / size
    return Padded(x.array.flatten().build(ops.Gather((), (0,), (0,), len(dims), (1,)), place), sizes)


@_rule(ops.Reduce)
def _reduce(op: ops.Reduce, site: Site, *operands: Padded) -> Padded:
    inputs, initial = operands[: len(operands) // 2], [x.array for x in operands[len(operands) // 2 :]]
    sizes = _merged(*(x.sizes for x in inputs))
    masked = [Padded(x.array, sizes).masked(op.dimensions, fill) for x, fill in zip(inputs, initial, strict=True)]
    return Padded(site.emit(*masked, *initial), _moved(sizes, _others(masked[0].rank, op.dimensions)))


@_rule(ops.ReduceWindow)
def _reduce_window(op: ops.ReduceWindow, site: Site, *operands: Padded) -> Padded:
    inputs, initial = operands[: len(operands) // 2], [x.array for x in operands[len(operands) // 2 :]]
    sizes = _merged(*(x.sizes for x in inputs))
    masked = [_masked(x.array, sizes, fill) for x, fill in zip(inputs, initial, strict=True)]
    return Padded(site.emit(*masked, *initial), {d: _window_positions(n, op.window[d]) for d, n in sizes.items()})


@_rule(ops.SelectAndScatter)
def _select_and_scatter(op: ops.SelectAndScatter, site: Site, x: Padded, source: Padded, initial: Padded) -> Padded:
    sizes = _merged(x.sizes, source.sizes)
    site.require(all(op.window[d] == WindowDim(1) for d in sizes), "a window along a dynamic dimension")
    return Padded(site.emit(x.array, source.array, initial.array), sizes)


@_rule(ops.Dot)
def _dot(op: ops.Dot, site: Site, x: Padded, y: Padded) -> Padded:
    summed = _merged(_moved(x.sizes, op.lhs_contracting_dims), _moved(y.sizes, op.rhs_contracting_dims))
    lhs = _masked(x.array, {op.lhs_contracting_dims[i]: size for i, size in summed.items()}, 0)
    rhs = _masked(y.array, {op.rhs_contracting_dims[i]: size for i, size in summed.items()}, 0)
    left, right = op.lhs_batch_dims + op.lhs_free(lhs.rank), op.rhs_free(rhs.rank)
    trailing = _moved(y.sizes, right, range(len(left), site.shape.rank))
    return Padded(site.emit(lhs, rhs), _merged(_moved(x.sizes, left), _moved(y.sizes, op.rhs_batch_dims), trailing))


@_rule(ops.Convolution)
def _convolution(op: ops.Convolution, site: Site, x: Padded, kernel: Padded) -> Padded:
    labels = op.dim_labels
    given, taps = _moved(x.sizes, labels.input), _moved(kernel.sizes, labels.kernel)
    site.require(max(taps, default=0) < 2, "a dynamic window")
    grouped = bool(taps) or (1 if op.feature_group_count > 1 else 0) in given
    site.require(not grouped or op.feature_group_count == op.batch_group_count == 1, "groups of a dynamic size")
    summed = _merged(_moved(given, [1], [1]), _moved(taps, [1], [1]))
    lhs = _masked(x.array, {labels.input[role]: size for role, size in (given | summed).items() if role}, 0)
    rhs = _masked(kernel.array, _moved(summed, [1], [labels.kernel[1]]), 0)
    sizes = {role: _window_positions(size, op.window[role - 2]) for role, size in given.items() if role >= 2}
    sizes |= _moved(given, [0]) | _moved(taps, [0], [1])
    return Padded(site.emit(lhs, rhs), _moved(sizes, range(lhs.rank), labels.output))


@_rule(ops.Sort)
def _sort(op: ops.Sort, site: Site, *operands: Padded) -> Padded:
    sizes, inputs = _merged(*(x.sizes for x in operands)), [x.array for x in operands]
    if (axis := op.dimensions[0]) not in sizes:
        return Padded(site.emit(*inputs), sizes)

    def padding_last(is_live: Array, other_is_live: Array, *values: Array) -> list[Array]:
        b = is_live.b
        precedes = Array(b, b.computation.inline(op.to_apply, [x.instr for x in values])[op.to_apply.root])
        return [is_live & (precedes | ~other_is_live)]

    scalars = [Shape(PRED)] * 2 + [parameter.shape for parameter in op.to_apply.parameters]
    sort = dataclasses.replace(op, to_apply=function(op.to_apply.name, scalars, padding_last))
    results = _live(inputs[0], {axis: sizes[axis]}).build(sort, *inputs).unpack()[1:]
    return Padded(Array(site.b, one_or_tuple(results)), sizes)


@_rule(ops.Gather)
def _gather(op: ops.Gather, site: Site, x: Padded, indices: Padded) -> Padded:
    site.require(op.index_vector_dim not in indices.sizes, "index vectors of a dynamic length")
    starts, vector = indices.array, op.index_vector_dim
    if any(d in x.sizes for d in op.start_index_map):
        last = stack([x.size(d) - op.slice_sizes[d] for d in op.start_index_map], 0)
        starts = _clamped(starts, last.broadcast(starts.dims, [vector]) if vector < starts.rank else last[0])
    kept = _others(x.array.rank, op.collapsed_slice_dims + op.operand_batching_dims)
    whole = {d: size for d, size in x.sizes.items() if op.slice_sizes[d] == x.array.dims[d]}
    batch = _merged(indices.sizes, _moved(x.sizes, op.operand_batching_dims, op.start_indices_batching_dims))
    sizes = _moved(batch, _others(starts.rank, [vector]), _others(site.shape.rank, op.offset_dims))
    return Padded(site.emit(x.array, starts), sizes | _moved(whole, kept, op.offset_dims))


@_rule(ops.Scatter)
def _scatter(op: ops.Scatter, site: Site, *operands: Padded) -> Padded:
    """An update in the padding gets an index out of range, so that it is skipped."""
    count, vector, indexed = len(operands) // 2, op.index_vector_dim, op.scatter_dims_to_operand_dims
    indices, dims, update_dims = operands[count], operands[0].array.dims, operands[-1].array.dims
    sizes, updated = (_merged(*(x.sizes for x in part)) for part in (operands[:count], operands[count + 1 :]))
    kept = _others(len(dims), op.inserted_window_dims + op.input_batching_dims)
    for d, window in zip(kept, op.update_window_dims, strict=True):
        whole = d in sizes and d not in indexed and update_dims[window] == dims[d]
        narrow = window not in updated and (d not in sizes or d not in indexed or update_dims[window] == 1)
        site.require(whole or narrow, "a dynamic window, or a wide one in a dynamic dimension")
    batch = _others(len(update_dims), op.update_window_dims)
    live = _merged(indices.sizes, _moved(updated, batch, _others(indices.array.rank, [vector])))
    site.require(vector not in live and (indexed or not live), "index vectors that are empty or of a dynamic length")
    starts = _masked(indices.array.to(S64), live, -1)
    loose = dataclasses.replace(op, indices_are_sorted=False, unique_indices=False)
    first, *rest = (starts if i == count else x.array for i, x in enumerate(operands))
    return Padded(first.build(loose, *rest), sizes)
