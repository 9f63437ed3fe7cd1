"""Targets that users define."""

import _ctypes
import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.custom_calls.config import config_bytes, read_config
from thunkwright.errors import ArgumentError, ShapeError, UnsupportedError
from thunkwright.ir import Instr, Shape

_NATIVE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_char_p)
_NATIVE_ON_STREAM = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_char_p, ctypes.c_void_p)
_targets: dict[str, Callable[..., Any] | int] = {}
_stream_targets: dict[str, Callable[..., Any] | int] = {}
_kept_alive: list[Any] = []  # compiled code may call a pointer after its name has been given to another


def register_custom_call(name: str, function: Callable[..., Any] | int, *, on_stream: bool = False) -> None:
    """Define the custom-call target `name`, for programs that are compiled from now on.

    A Python function is called as `function(*operands, **attributes)`, and returns an array or a tuple of them.
    A ctypes function, or an address, is called from native code as
    `void function(void *const *operands, void *const *results, const int64_t *shapes, const char *config)`.

    With `on_stream`, it is for GPUs only, and puts its work on a CUDA stream. A Python function is then called as
    `function(stream, operands, results, **attributes)` with lists of device arrays, and a native one gets device
    addresses and a last parameter `CUstream stream`.
    """
    if not isinstance(name, str):
        raise ArgumentError(f"the name of a custom call must be a string, not {name!r}")
    if isinstance(function, _ctypes.CFuncPtr):
        _kept_alive.append(function)
        function = ctypes.cast(function, ctypes.c_void_p).value or 0
    if not callable(function) and not (type(function) is int and 0 < function < 2**64):
        raise ArgumentError(
            f"custom call {name!r} cannot be {function!r}",
            remedy="give a Python function, a ctypes function or the address of a C function",
        )
    (_stream_targets if on_stream else _targets)[name] = function


def forget(name: str) -> None:
    """Programs that are already compiled keep their function."""
    _targets.pop(name, None)
    _stream_targets.pop(name, None)


def is_registered(name: str) -> bool:
    return name in _targets


def is_registered_on_stream(name: str) -> bool:
    return name in _stream_targets


def python_function(name: str) -> Callable[..., Any] | None:
    return function if callable(function := _targets.get(name)) else None


def native_address(name: str) -> int:
    address = _targets.get(name)
    if not isinstance(address, int):
        raise UnsupportedError(f"the program calls {name!r}, which is not registered as a native function")
    return address


@dataclass(frozen=True)
class _Call:
    name: str
    operands: tuple[Shape, ...]  # leaves, tokens included; the target sees only the arrays
    results: tuple[Shape, ...]

    @property
    def shapes(self) -> NDArray[np.int64]:
        """The rank and then the dimensions of each operand and result."""
        arrays = [shape for shape in (*self.operands, *self.results) if shape.is_array]
        return np.array([number for shape in arrays for number in (shape.rank, *shape.dims)], np.int64)


@dataclass(frozen=True)
class PythonCall(_Call):
    function: Callable[..., Any]
    attributes: dict[str, Any]

    def __call__(self, operands: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        # The function gets copies, since it may write them or keep them.
        returned = self.function(*map(np.array, _arrays(operands, self.operands)), **self.attributes)
        values, outputs = _leaves(returned), _arrays(results, self.results)
        if _described(values) != _described(outputs):
            raise ShapeError(
                f"custom call {self.name!r} returned ({_described(values)}), not ({_described(outputs)})",
                remedy="return the shapes and element types that the program declares",
            )
        for output, value in zip(outputs, values, strict=True):
            output[...] = value


@dataclass(frozen=True)
class NativeCall(_Call):
    address: int
    config: bytes

    def __call__(self, operands: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        groups = _arrays(operands, self.operands), _arrays(results, self.results)
        tables = [*(np.array([x.ctypes.data for x in group], np.uintp) for group in groups), self.shapes]
        _NATIVE(self.address)(*(table.ctypes.data for table in tables), self.config)


@dataclass(frozen=True)
class StreamHandler(_Call):
    function: Callable[..., Any] | int
    config: Any  # the attributes, or their bytes for a native function

    def __call__(self, stream: int, operands: list[Any], results: list[Any]) -> None:
        groups = _arrays(operands, self.operands), _arrays(results, self.results)
        if isinstance(self.function, int):
            tables = [*(np.array([x.address for x in group], np.uintp) for group in groups), self.shapes]
            _NATIVE_ON_STREAM(self.function)(*(table.ctypes.data for table in tables), self.config, stream)
        else:
            self.function(stream, *groups, **self.config)


def bind(name: str, instr: Instr) -> PythonCall | NativeCall | None:
    function = _targets.get(name)
    if function is None:
        return None
    if isinstance(function, int):
        return NativeCall(name, *_leaf_shapes(instr), function, config_bytes(instr))
    return PythonCall(name, *_leaf_shapes(instr), function, read_config(instr))


def bind_on_stream(name: str, instr: Instr) -> StreamHandler | None:
    function = _stream_targets.get(name)
    if function is None:
        return None
    config = config_bytes(instr) if isinstance(function, int) else read_config(instr)
    return StreamHandler(name, *_leaf_shapes(instr), function, config)


def _leaf_shapes(instr: Instr) -> tuple[tuple[Shape, ...], tuple[Shape, ...]]:
    operands = tuple(leaf for operand in instr.operands for _, leaf in operand.shape.leaves())
    return operands, tuple(leaf for _, leaf in instr.shape.leaves())


def _arrays(values: list[Any], shapes: tuple[Shape, ...]) -> list[Any]:
    return [value for value, shape in zip(values, shapes, strict=True) if shape.is_array]


def _leaves(value: Any) -> list[NDArray[Any]]:
    if isinstance(value, tuple | list):
        return [leaf for element in value for leaf in _leaves(element)]
    return [] if value is None else [np.asarray(value)]


def _described(arrays: list[NDArray[Any]]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
