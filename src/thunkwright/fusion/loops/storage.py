"""Where an array's elements lie: row-major, in another order of dimensions, or in the panels that a matmul reads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.fusion.loops.index import Affine, flatten
from thunkwright.ir import Builder, Instr, Layout, Shape, ops


def panel_layout(dims: Sequence[int], depth_rank: int, width: int, group: int = 1) -> Layout:
    """Panels of `width` columns, each whole along the `depth_rank` dimensions before the last.

    With a `group`, that many neighbours along the dimension before the last lie together.
    """
    tiles = ((*dims[len(dims) - 1 - depth_rank : -1], width), *[(group, 1)] * (group > 1))
    return Layout.row_major(len(dims))._replace(tiles=tiles)


def panel_width(layout: Layout | None) -> int | None:
    return layout.tiles[0][-1] if layout and layout.tiles else None


def group_size(layout: Layout | None) -> int:
    return layout.tiles[1][0] if layout and len(layout.tiles) > 1 else 1


def major_to_minor(shape: Shape) -> Sequence[int]:
    return shape.layout.minor_to_major[::-1] if shape.layout else range(shape.rank)


def stored_size(dims: Sequence[int], layout: Layout | None) -> int:
    """The number of elements, with a last panel's padding."""
    width = panel_width(layout)
    return math.prod(dims[:-1]) * -(-dims[-1] // width) * width if width else math.prod(dims)


def stored_bytes(shape: Shape) -> int:
    return stored_size(shape.dims, shape.layout) * shape.dtype.size


def stored_offset(index: Sequence[Affine], dims: Sequence[int], layout: Layout | None) -> Affine:
    if layout is None:
        return flatten(index, dims)
    if panel_width(layout) is None:
        order = layout.minor_to_major[::-1]
        return flatten([index[d] for d in order], [dims[d] for d in order])
    return flatten(*_in_panels(index, dims, layout))


def _in_panels(index: Sequence[Affine], dims: Sequence[int], layout: Layout) -> tuple[list[Any], list[int]]:
    """The same element in a row-major array of more dimensions, and those dimensions."""
    batch, group, width = len(dims) - len(layout.tiles[0]), group_size(layout), layout.tiles[0][-1]
    placed = [*index[:batch], index[-1] // width, *index[batch:-2], index[-2] // group, index[-1] % width]
    sizes = [*dims[:batch], -(-dims[-1] // width), *dims[batch:-2], dims[-2] // group, width]
    return [*placed, index[-2] % group], [*sizes, group]


def as_stored(b: Builder, x: Instr, layout: Layout | None) -> Instr:
    """The row-major array whose bytes are those of `x` in panels, or `x` itself if it has no layout."""
    if layout is None:
        return x
    (*front, depth, columns), group, width = x.shape.dims, group_size(layout), layout.tiles[0][-1]
    if extra := -columns % width:
        x = b.add(ops.Pad((*[(0, 0, 0)] * (len(front) + 1), (0, extra, 0))), x, b.constant(0, x.shape.dtype))
    x = b.reshape(x, [*front, depth // group, group, (columns + extra) // width, width])
    batch, steps = x.shape.rank - 2 - len(layout.tiles[0]), len(front)
    return b.transpose(x, [*range(batch), steps + 2, *range(batch, steps + 1), steps + 3, steps + 1])


def stored_array(array: NDArray[Any], layout: Layout | None) -> NDArray[Any]:
    """The same for a value that is known."""
    if layout is None or not panel_width(layout):
        return array
    index: Any = np.indices(array.shape, sparse=True)
    placed, sizes = _in_panels(index, array.shape, layout)
    stored = np.zeros(sizes, array.dtype)
    stored[tuple(placed)] = array
    return stored


def logical_array(data: NDArray[np.uint8], shape: Shape) -> NDArray[Any]:
    """The value of an array, from the bytes that store it."""
    elements, dims, layout = data[: stored_bytes(shape)].view(shape.dtype.numpy), shape.dims, shape.layout
    if layout is None or not shape.size:
        return elements.reshape(dims)
    if panel_width(layout) is None:
        order = layout.minor_to_major[::-1]
        return elements.reshape([dims[d] for d in order]).transpose(np.argsort(order).tolist())
    index: Any = np.indices(dims, sparse=True)  # they take the same arithmetic as an `Affine`
    placed, sizes = _in_panels(index, dims, layout)
    return np.asarray(elements.reshape(sizes)[tuple(placed)])
