"""Shapes and layouts, both immutable."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from thunkwright.ir.dtypes import TOKEN, TUPLE, DType

ShapeIndex = tuple[int, ...]  # a path into nested tuples


def _listed(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


class Layout(NamedTuple):
    """How an array lies in memory. It never changes the logical value."""

    minor_to_major: tuple[int, ...]
    tiles: tuple[tuple[int, ...], ...] = ()  # -1 is written `*`
    element_bits: int = 0
    memory_space: int = 0
    other: str = ""  # fields that only XLA interprets, as written

    @staticmethod
    def row_major(rank: int) -> "Layout":
        return Layout(tuple(reversed(range(rank))))

    def __str__(self) -> str:
        details = "T" * bool(self.tiles) + "".join(f"({_listed(tile).replace('-1', '*')})" for tile in self.tiles)
        early = re.split(r"SC|P|M", self.other, maxsplit=1)[0]  # XLA reads the fields in one order only
        details += early
        details += f"E({self.element_bits})" if self.element_bits else ""
        details += f"S({self.memory_space})" if self.memory_space else ""
        details += self.other.removeprefix(early)
        return f"{{{_listed(self.minor_to_major)}{':' * bool(details)}{details}}}"


class Shape(NamedTuple):
    """An array, a token or a tuple. No layout means row-major."""

    dtype: DType
    dims: tuple[int, ...] = ()
    layout: Layout | None = None
    elements: tuple["Shape", ...] = ()
    dynamic: tuple[int, ...] = ()  # the dimensions whose entry in `dims` is only a bound

    @staticmethod
    def tuple_of(elements: Iterable["Shape"]) -> "Shape":
        return Shape(TUPLE, elements=tuple(elements))

    @property
    def is_tuple(self) -> bool:
        return self.dtype is TUPLE

    @property
    def is_array(self) -> bool:
        return self.dtype is not TUPLE and self.dtype is not TOKEN

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        if self.dtype is TUPLE:
            return sum(element.bytes for element in self.elements)
        return math.prod(self.dims) * self.dtype.size

    def with_dims(self, dims: Iterable[int]) -> "Shape":
        return Shape(self.dtype, tuple(dims))

    def with_dtype(self, dtype: DType) -> "Shape":
        return Shape(dtype, self.dims, dynamic=self.dynamic)

    def leaves(self, prefix: ShapeIndex = ()) -> Iterator[tuple[ShapeIndex, "Shape"]]:
        """Every array and token, depth first, with its path."""
        if self.dtype is not TUPLE:
            yield prefix, self
        for number, element in enumerate(self.elements):
            yield from element.leaves((*prefix, number))

    def map_leaves(self, change: Callable[["Shape"], "Shape"]) -> "Shape":
        return Shape.tuple_of(e.map_leaves(change) for e in self.elements) if self.is_tuple else change(self)

    def compatible(self, other: "Shape") -> bool:
        """Equal but for layouts and which dimensions are dynamic."""
        if self.dtype is not other.dtype or self.dims != other.dims or len(self.elements) != len(other.elements):
            return False
        return self.elements == other.elements or all(map(Shape.compatible, self.elements, other.elements))

    def __str__(self) -> str:
        if self.dtype is TUPLE:
            return f"({', '.join(map(str, self.elements))})"
        if self.elements:
            return f"b({self.elements[0]})"  # XLA's buffer type, which is opaque to us
        dims = _listed(f"<={size}" if d in self.dynamic else size for d, size in enumerate(self.dims))
        layout = str(self.layout or "")
        return f"{self.dtype}[{dims}]{'' if layout == '{}' else layout}"

    def __repr__(self) -> str:
        return str(self)
