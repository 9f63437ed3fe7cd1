"""The calling convention that every backend shares: what a caller may pass, and how values nest."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.errors import ArgumentError
from thunkwright.ir import Shape, dtypes

Array = NDArray[Any]
_KINDS_TAKEN = {
    bool: ("pred",),
    int: ("signed", "unsigned", "float", "complex"),
    float: ("float", "complex"),
    complex: ("complex",),
}


def dims_of(leaf: Shape) -> tuple[int, ...]:
    """The dimensions with which a leaf crosses the API. A token is an empty array."""
    return leaf.dims if leaf.is_array else (0,)


def is_numpy_type(dtype: np.dtype[Any]) -> bool:
    return issubclass(dtype.type, np.number | np.bool_)


def storable(array: Array) -> Array:
    """NumPy's files hold the types of `ml_dtypes` as raw bytes."""
    return array if is_numpy_type(array.dtype) else array.view(f"V{array.itemsize}")


def nest(shape: Shape, leaves: Iterator[Any]) -> Any:
    """Nested tuples in the form of `shape`, filled depth first."""
    return tuple([nest(element, leaves) for element in shape.elements]) if shape.is_tuple else next(leaves)


class Signature:
    """An entry computation's parameters. `donated` holds the numbers of those that a call may overwrite."""

    def __init__(
        self, names: Sequence[str], shapes: Sequence[Shape], donated: Collection[int] = (), result: Shape | None = None
    ) -> None:
        self.names = list(names)
        self.shapes = list(shapes)
        self.donated = donated
        self.result = result  # given by a backend whose `module` is slow to get

    def check(self, *arguments: Any) -> list[Array]:
        """The leaves of `arguments`, depth first, as aligned row-major arrays. A donated one is safe to write."""
        if len(arguments) != len(self.shapes):
            raise self._wrong_count(len(arguments))
        leaves: list[Array] = []
        donated: list[int] = []
        for number, argument in enumerate(arguments):
            first = len(leaves)
            self._flatten(argument, self.shapes[number], f"parameter {number} ({self.names[number]})", leaves)
            if number in self.donated:
                donated.extend(range(first, len(leaves)))
        if donated:
            shared = _overlapping(leaves)
            for position in donated:
                if position in shared or not leaves[position].flags.writeable:
                    leaves[position] = leaves[position].copy()
        return leaves

    def _wrong_count(self, given: int) -> ArgumentError:
        count = len(self.shapes)
        message = f"the program takes {count} argument{'s' * (count != 1)}, but was given {given}"
        if given < count:
            message += f": parameter {given} ({self.names[given]}), {_plain(self.shapes[given])}, is missing"
        return ArgumentError(message, remedy="pass one argument for each parameter of the entry computation")

    def _flatten(self, value: Any, shape: Shape, where: str, leaves: list[Array]) -> None:
        if not shape.is_tuple:
            leaves.append(_leaf(value, shape, where))
            return
        if not isinstance(value, tuple | list) or len(value) != len(shape.elements):
            given = f"a tuple of {len(value)}" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
            raise ArgumentError(f"{where} is {_plain(shape)}, but was given {given}", remedy="pass a tuple like it")
        for number, element in enumerate(shape.elements):
            self._flatten(value[number], element, f"element {number} of {where}", leaves)


def checked_value(value: Any, shape: Shape, where: str) -> Any:
    """What `value` would be as an argument of that shape."""
    leaves: list[Array] = []
    Signature([], [])._flatten(value, shape, where, leaves)
    return nest(shape, iter(leaves))


def _plain(shape: Shape) -> Shape:
    return shape.map_leaves(lambda leaf: leaf._replace(layout=None))


def _leaf(value: Any, shape: Shape, where: str) -> Array:
    if not shape.is_array:
        return np.zeros(0, np.bool_)  # a token carries nothing, so anything stands for one
    expected = shape.dtype.numpy
    array = _as_array(value, shape, where)
    if array.shape != shape.dims or (array.dtype != expected and array.dtype.newbyteorder() != expected):
        native = array.dtype.newbyteorder("=") if array.dtype.kind in "iufc" else array.dtype
        name = next((dtype.name for dtype in dtypes.BY_NAME.values() if dtype.numpy == native), array.dtype)
        raise ArgumentError(
            f"{where} is {_plain(shape)}, but was given {name}[{','.join(map(str, array.shape))}]",
            remedy=f"pass an array of shape {shape.dims} and dtype {expected}",
        )
    if array.dtype == expected and array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.astype(expected, order="C")


def _as_array(value: Any, shape: Shape, where: str) -> Array:
    try:
        if shape.dtype.kind in _KINDS_TAKEN.get(type(value), ()):  # a Python number has no width of its own
            with np.errstate(over="ignore"):
                scalar = np.asarray(value, shape.dtype.numpy)
            if shape.dtype.is_integer and int(scalar) != value:
                raise OverflowError(f"{value} is out of range")
            return scalar
        if hasattr(value, "__array__") or type(value) in _KINDS_TAKEN:  # unlike DLPack, it carries the narrow types
            return np.asarray(value)
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{where} is {_plain(shape)}, and its argument cannot be read as that: {error}") from None
    raise ArgumentError(
        f"{where} is {_plain(shape)}, but was given a {type(value).__name__}",
        remedy="pass a NumPy array, a scalar or an object with DLPack",
    )


def _overlapping(arrays: Sequence[Array]) -> set[int]:
    """The positions of the contiguous arrays that share memory with another."""
    found: set[int] = set()
    reach, owner = 0, 0
    for start, position in sorted((array.ctypes.data, i) for i, array in enumerate(arrays) if array.nbytes):
        if start < reach:
            found.update((owner, position))
        if start + arrays[position].nbytes > reach:
            reach, owner = start + arrays[position].nbytes, position
    return found
