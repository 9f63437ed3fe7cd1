"""How a dynamic array crosses a call: as a tuple of the padded array and one s32[] for each dynamic dimension."""

from typing import Any

import numpy as np

from thunkwright.errors import ArgumentError
from thunkwright.ir import Shape
from thunkwright.ir.dtypes import S32


def is_dynamic(shape: Shape) -> bool:
    return bool(shape.dynamic) or any(map(is_dynamic, shape.elements))


def static_shape(shape: Shape) -> Shape:
    def static(leaf: Shape) -> Shape:
        array = Shape(leaf.dtype, leaf.dims)
        return Shape.tuple_of([array, *(Shape(S32) for _ in leaf.dynamic)]) if leaf.dynamic else array

    return shape.map_leaves(static)


def to_static(shape: Shape, value: Any, where: str = "the argument") -> Any:
    """A value of `shape` as one of `static_shape(shape)`. Only its dynamic dimensions are checked here."""
    if shape.is_tuple and isinstance(value, tuple | list) and len(value) == len(shape.elements):
        return tuple(to_static(element, part, where) for element, part in zip(shape.elements, value, strict=True))
    if not shape.dynamic:
        return value
    array = (
        np.from_dlpack(value) if hasattr(value, "__dlpack__") and not hasattr(value, "__array__") else np.asarray(value)
    )
    fits = array.ndim == shape.rank and all(
        size <= bound if d in shape.dynamic else size == bound
        for d, (size, bound) in enumerate(zip(array.shape, shape.dims, strict=True))
    )
    if not fits:
        raise ArgumentError(
            f"{where} needs {shape._replace(layout=None)}, but was given dimensions {list(array.shape)}",
            remedy="pass an array within those bounds",
        )
    padded = np.zeros(shape.dims, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return (padded, *(np.int32(array.shape[d]) for d in shape.dynamic))


def from_static(shape: Shape, value: Any) -> Any:
    """The inverse of `to_static`."""
    if shape.is_tuple:
        return tuple(map(from_static, shape.elements, value))
    if not shape.dynamic:
        return value
    padded, *given = map(np.asarray, value)  # they may be on a GPU
    sizes = dict(zip(shape.dynamic, map(int, given), strict=True))
    return padded[tuple(slice(sizes.get(d)) for d in range(shape.rank))].copy()
