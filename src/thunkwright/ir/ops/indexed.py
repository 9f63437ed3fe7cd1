"""Gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from thunkwright.ir.ops.base import Dims, Op, one_or_tuple, op
from thunkwright.ir.shapes import Shape

if TYPE_CHECKING:
    from thunkwright.ir.graph import Computation


def _batch_sizes(
    which: Op, x: Shape, indices: Shape, vector_dim: int, index_map: Dims, batching: tuple[Dims, Dims]
) -> list[int]:
    """Check what gather and scatter share. Returns the sizes of the indices' other dimensions."""
    which.require(indices.dtype.is_integer, f"needs integer indices, not {indices}")
    which.require(0 <= vector_dim <= indices.rank, f"finds no dimension {vector_dim} in {indices}", "index_vector_dim")
    length = (*indices.dims, 1)[vector_dim]
    which.require(length == len(index_map), f"has index vectors of length {length} for {len(index_map)} dimensions")
    which.require_dims(index_map + batching[0], x.rank, "")
    which.require_dims(batching[1], indices.rank, "")
    same = [x.dims[d] for d in batching[0]] == [indices.dims[d] for d in batching[1]]
    which.require(same and vector_dim not in batching[1], f"has batching dimensions that differ in {x} and {indices}")
    return [size for d, size in enumerate(indices.dims) if d != vector_dim]


@op("gather", 2)
class Gather(Op):
    """Windows of the operand, one per index vector. Starts are clamped so that the window fits."""

    offset_dims: Dims
    collapsed_slice_dims: Dims
    start_index_map: Dims
    index_vector_dim: int
    slice_sizes: Dims
    operand_batching_dims: Dims = ()
    start_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        x, indices = operands
        batching = self.operand_batching_dims, self.start_indices_batching_dims
        batch = _batch_sizes(self, x, indices, self.index_vector_dim, self.start_index_map, batching)
        sizes, dropped = self.slice_sizes, self.collapsed_slice_dims + self.operand_batching_dims
        fits = len(sizes) == x.rank and all(0 <= size <= n for size, n in zip(sizes, x.dims, strict=True))
        self.require(fits, f"has a window that does not fit in {x}", "slice_sizes")
        self.require_dims(dropped, x.rank, "collapsed_slice_dims")
        self.require(all(sizes[d] <= 1 for d in dropped), "drops a dimension wider than 1", "collapsed_slice_dims")
        window = [size for d, size in enumerate(sizes) if d not in dropped]
        self.require_dims(self.offset_dims, rank := len(batch) + len(window), "offset_dims")
        ordered = len(self.offset_dims) == len(window) and list(self.offset_dims) == sorted(self.offset_dims)
        self.require(ordered, f"needs {len(window)} ascending offset dimensions", "offset_dims")
        return x.with_dims((window if d in self.offset_dims else batch).pop(0) for d in range(rank))


@op("scatter")
class Scatter(Op):
    """Operands are n arrays, the indices and n updates. A window that does not fit is skipped whole."""

    update_window_dims: Dims
    inserted_window_dims: Dims
    scatter_dims_to_operand_dims: Dims
    index_vector_dim: int
    to_apply: Computation
    input_batching_dims: Dims = ()
    scatter_indices_batching_dims: Dims = ()
    indices_are_sorted: bool = False
    unique_indices: bool = False

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        count = len(operands) // 2
        self.require(count and len(operands) % 2, "needs n arrays, the indices and n updates")
        self.require_arrays(operands)
        arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        x, update = arrays[0], updates[0]
        self.require(len({a.dims for a in arrays}) == len({u.dims for u in updates}) == 1, "mixes dimensions")
        self.require([a.dtype for a in arrays] == [u.dtype for u in updates], "has updates of another type")
        batching = self.input_batching_dims, self.scatter_indices_batching_dims
        batch = _batch_sizes(self, x, indices, self.index_vector_dim, self.scatter_dims_to_operand_dims, batching)
        dropped, window = self.inserted_window_dims + self.input_batching_dims, self.update_window_dims
        self.require_dims(dropped, x.rank, "inserted_window_dims")
        self.require_dims(window, update.rank, "update_window_dims")
        room = [size for d, size in enumerate(x.dims) if d not in dropped]
        fits = len(room) == len(window) and all(update.dims[d] <= n for d, n in zip(window, room, strict=True))
        self.require(fits and list(window) == sorted(window), f"cannot put windows of {update} in {x}")
        rest = [size for d, size in enumerate(update.dims) if d not in window]
        self.require(rest == batch, f"needs one window of {update} per index vector of {indices}")
        scalars = [Shape(a.dtype) for a in arrays]
        self.require_signature("to_apply", self.to_apply, scalars * 2, one_or_tuple(scalars))
        return one_or_tuple(arrays)
