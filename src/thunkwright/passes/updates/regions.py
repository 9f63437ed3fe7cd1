"""The part of an array that a dynamic slice, an update, a gather or a scatter touches, in one form for them all."""

import math
from dataclasses import dataclass

from thunkwright.ir import Builder, Instr, Shape, define, ops
from thunkwright.ir.arrays import Array, stack
from thunkwright.ir.dtypes import S32, S64
from thunkwright.ir.ops import Dims
from thunkwright.passes.algebra.table import integer_range


@dataclass(frozen=True, eq=False)
class Region:
    """`count` equal boxes in an array of `dims`, for each index of its `batch` dimensions. They may overlap.

    What they hold is an array of the dimensions `(*batch, count, *box)`.
    """

    dims: Dims
    sizes: Dims  # of one box: 1 along the batch dimensions
    batch: Dims
    count: int
    starts: dict[int, Array]  # in bounds, shaped `(*batch, count)`; a dimension that is left out starts at 0

    @property
    def boxes(self) -> Dims:
        return (*(self.dims[d] for d in self.batch), self.count)

    @property
    def inner(self) -> Dims:
        return tuple(d for d in range(len(self.dims)) if d not in self.batch)

    @property
    def contents(self) -> Dims:
        return (*self.boxes, *(self.sizes[d] for d in self.inner))

    @property
    def is_one_box(self) -> bool:
        return not self.batch and self.count == 1

    def spread(self, per_box: Array) -> Array:
        """A value for each box, given to all its elements."""
        return per_box.broadcast(self.contents, range(len(self.boxes)))

    def read(self, x: Array) -> Array:
        if self.is_one_box:
            return x.window(self._scalar_starts(), self.sizes).reshape(self.contents)
        lead = len(self.boxes)
        window = tuple(range(lead, len(self.contents)))
        op = ops.Gather(window, (), tuple(self.starts), lead, self.sizes, self.batch, tuple(range(lead - 1)))
        return x.build(op, self._indices(x))

    def write(self, x: Array, contents: Array) -> Array:
        """Where boxes overlap, their contents must agree."""
        if self.is_one_box:
            return x.updated(contents.reshape(self.sizes), self._scalar_starts())
        lead = len(self.boxes)
        window = tuple(range(lead, len(self.contents)))
        assign = define("assign", [Shape(x.dtype)] * 2, lambda b, old, new: new)
        op = ops.Scatter(window, (), tuple(self.starts), lead, assign, self.batch, tuple(range(lead - 1)))
        return x.build(op, self._indices(x), contents)

    def _scalar_starts(self) -> dict[int, Array]:
        return {d: start.reshape(()) for d, start in self.starts.items()}

    def _indices(self, x: Array) -> Array:
        if not self.starts:
            return x.scalar(0, S32).broadcast((*self.boxes, 0))
        return stack(list(self.starts.values()), -1)


@dataclass(frozen=True, eq=False)
class Access:
    """What an instruction touches. `order` sorts the dimensions of its result or its update as the region's are."""

    region: Region
    order: Dims
    fits: Array | None = None  # for each box of a scatter, which skips those that do not

    def to_contents(self, update: Array) -> Array:
        return update.transpose(self.order).reshape(self.region.contents)

    def from_contents(self, contents: Array, dims: Dims) -> Array:
        return contents.reshape(dims[d] for d in self.order).transpose(map(self.order.index, range(len(dims))))


def one_box(dims: Dims, sizes: Dims, starts: dict[int, Array]) -> Region:
    return _clamped(dims, sizes, (), 1, {d: start.reshape([1]) for d, start in starts.items()})


def access_of(b: Builder, instr: Instr) -> Access:
    op, dims = instr.op, instr.operands[0].shape.dims
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        part = instr if isinstance(op, ops.DynamicSlice) else instr.operands[1]
        starts = {d: Array(b, start) for d, start in enumerate(instr.operands[-len(dims) :])}
        return Access(one_box(dims, part.shape.dims, starts), tuple(range(len(dims))))
    if isinstance(op, ops.Gather):
        part, window, sizes, indexed = instr, op.offset_dims, op.slice_sizes, op.start_index_map
        batching = dict(zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True))
    else:
        assert isinstance(op, ops.Scatter)
        part, window, indexed = instr.operands[2], op.update_window_dims, op.scatter_dims_to_operand_dims
        batching = dict(zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True))
        extents = (part.shape.dims[d] for d in window)
        sizes = tuple(1 if d in op.inserted_window_dims or d in batching else next(extents) for d in range(len(dims)))

    batch, indices = tuple(sorted(batching)), Array(b, instr.operands[1])
    indices = indices.reshape((*indices.dims, 1)) if op.index_vector_dim == indices.rank else indices
    listed = [d for d in range(indices.rank) if d != op.index_vector_dim]
    ordered = [batching[d] for d in batch] + [d for d in listed if d not in batching.values()]
    count = math.prod(indices.dims[d] for d in ordered[len(batch) :])
    vectors = indices.transpose([*ordered, op.index_vector_dim])
    vectors = vectors.reshape([*(dims[d] for d in batch), count, len(indexed)])
    starts = {d: vectors[..., place] for place, d in enumerate(indexed)}

    outside_window = [d for d in range(part.shape.rank) if d not in window]
    order = (*(outside_window[listed.index(d)] for d in ordered), *window)
    fits = None
    for d, start in starts.items() if isinstance(op, ops.Scatter) else ():
        is_inside = _clamp(start, dims[d] - sizes[d]).equals(start)
        fits = is_inside if fits is None else fits & is_inside
    return Access(_clamped(dims, sizes, batch, count, starts), order, fits)


def _clamped(dims: Dims, sizes: Dims, batch: Dims, count: int, starts: dict[int, Array]) -> Region:
    dtype = S32 if math.prod(dims) < 1 << 31 else S64
    moving = {d: _clamp(starts[d], dims[d] - sizes[d]).to(dtype) for d in sorted(starts) if sizes[d] < dims[d]}
    return Region(dims, sizes, batch, count, moving)


def _clamp(start: Array, most: int) -> Array:
    return start.maximum(0).minimum(min(most, integer_range(start.dtype)[1]))
