"""Calling a handler of XLA's typed FFI. The structs follow `xla/ffi/api/c_api.h`; each starts with its size."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from thunkwright import forking
from thunkwright.errors import Error, UnsupportedError
from thunkwright.interpreter.devices import current
from thunkwright.ir import Shape, dtypes
from thunkwright.pjrt.records import Arena, words_at
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core.language import WORD
from thunkwright.runtime.host import add_reference, address_of
from thunkwright.target import find_target

Buffers = Sequence[tuple[Shape, Array]]  # each with the memory that holds it

_STAGES = ("instantiate", "prepare", "initialize", "execute")
_ARRAY, _DICTIONARY, _SCALAR, _STRING = 1, 2, 3, 4
_BUFFER = 1
_VERSION = 0 | 3 << 32
_SPARE_FUNCTIONS = 32  # for a handler that was built against a later header
# The FFI numbers types as XLA does, and PJRT does not.
_CODES = {
    "pred": 1, "s8": 2, "s16": 3, "s32": 4, "s64": 5, "u8": 6, "u16": 7, "u32": 8, "u64": 9, "f16": 10, "f32": 11,
    "f64": 12, "c64": 15, "bf16": 16, "token": 17, "c128": 18, "f8e5m2": 19, "f8e4m3fn": 20, "f8e4m3b11fnuz": 23,
    "f8e5m2fnuz": 24, "f8e4m3fnuz": 25, "f8e4m3": 28, "f8e3m4": 29, "f8e8m0fnu": 33,
}  # fmt: skip
_NUMPY_CODES = {dtypes.BY_NAME[name].numpy: code for name, code in _CODES.items() if name != "token"}

_C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class Handler:
    """One call site of a handler."""

    def __init__(self, name: str, capsules: Any, attributes: Mapping[str, Any], shapes: Sequence[Shape]) -> None:
        if not isinstance(capsules, Mapping):
            raise UnsupportedError(f"{name} is an untyped custom call", remedy="port it to XLA's typed FFI")
        if narrow := [shape for shape in shapes if shape.dtype.name not in _CODES]:
            raise UnsupportedError(f"{name} cannot be given {narrow[0]}, whose elements XLA packs")
        self._name, self._arena = name, Arena()
        self._stages = {
            _STAGES.index(stage): _C_FUNCTION(_capsule_pointer(capsule, _capsule_name(capsule)))
            for stage, capsule in capsules.items()
            if stage in _STAGES
        }
        self._attributes = _dictionary(self._arena, attributes)
        self._states: dict[int, int] = {}
        self._instantiating = forking.Lock()

    def __call__(self, operands: Buffers, results: Buffers) -> None:
        # Ctrl-C is only raised on the main thread, and must not strike in a function that the handler calls.
        if threading.current_thread() is threading.main_thread():
            _api().deputy.submit(self._run, operands, results).result()
        else:
            self._run(operands, results)

    def _run(self, operands: Buffers, results: Buffers) -> None:
        call = _Call(self._states)
        lists = [*_buffers(call.arena, operands), *_buffers(call.arena, results), *self._attributes]
        with self._instantiating.held():
            if 0 in self._stages:
                self._run_stage(0, call, lists)
                del self._stages[0]
            self._states = dict(call.states)
        for stage in sorted(self._stages):
            self._run_stage(stage, call, lists)

    def _run_stage(self, stage: int, call: "_Call", lists: list[int]) -> None:
        api = _api()
        frame = [*_struct(api.table, id(call), stage, *lists), 0]  # its size does not count the handler's future
        error = self._stages[stage](address := call.arena.array(frame))
        if not error and (future := words_at(address)[len(frame) - 1]):
            error = api.futures[future].result()
            del api.futures[future]
        if error:
            raise Error(f"{self._name} failed: {api.errors.pop(error)[0].decode(errors='replace')}", cause="ffi")


class _Call:
    """A handler's context."""

    numbers = itertools.count(1)

    def __init__(self, states: Mapping[int, int]) -> None:
        self.arena, self.states, self.number = Arena(), dict(states), next(self.numbers)

    @staticmethod
    def at(address: int) -> "_Call":
        call: _Call = ctypes.cast(address, ctypes.py_object).value
        return call


def _struct(*words: int) -> list[int]:
    return [(2 + len(words)) * WORD, 0, *words]


def _buffers(arena: Arena, buffers: Buffers) -> list[int]:
    each = [
        arena.array(_struct(_CODES[shape.dtype.name], address_of(memory), shape.rank, arena.array(shape.dims)))
        for shape, memory in buffers
    ]
    return _struct(len(each), arena.array([_BUFFER] * len(each), np.int32), arena.array(each))


def _span(arena: Arena, text: str) -> int:
    data = text.encode(errors="surrogateescape")
    return arena.array([arena.data(data + b"\0"), len(data)])


def _dictionary(arena: Arena, entries: Mapping[str, Any]) -> list[int]:
    names = sorted(entries)
    values = [_attribute(arena, entries[name]) for name in names]
    kinds, addresses = arena.array((kind for kind, _ in values), np.int32), arena.array(at for _, at in values)
    return _struct(len(names), kinds, arena.array(_span(arena, name) for name in names), addresses)


def _attribute(arena: Arena, value: Any) -> tuple[int, int]:
    if isinstance(value, str):
        return _STRING, _span(arena, value)
    if isinstance(value, dict):
        return _DICTIONARY, arena.array(_dictionary(arena, value))
    if (array := np.asarray(value)).dtype not in _NUMPY_CODES:
        raise UnsupportedError(f"{value!r} cannot be an attribute of an FFI call")
    code, data = _NUMPY_CODES[array.dtype], arena.data(array.tobytes())
    return (_ARRAY, arena.array([code, array.size, data])) if array.ndim else (_SCALAR, arena.array([code, data]))


class _Api:
    """What handlers may call. Each function gets the words of its arguments, and gives an error's handle or nothing."""

    def __init__(self) -> None:
        self.errors: dict[int, tuple[bytes, int]] = {}
        self.futures: dict[int, Future[int]] = {}
        self._handles, self._arena, self._threads = itertools.count(1), Arena(), find_target().threads
        self.deputy, self._pool = ThreadPoolExecutor(1), ThreadPoolExecutor(self._threads)
        functions: list[Callable[[Any], int | None]] = [
            self._create_error, self._read_error, self._destroy_error, self._refuse, self._refuse, self._refuse,
            self._refuse, self._set_state, self._get_state, self._refuse, self._refuse, self._schedule,
            self._count_threads, self._create_future, self._succeed, self._fail, self._run_id, self._device_ordinal,
            *[self._refuse] * _SPARE_FUNCTIONS,
        ]  # fmt: skip
        self._kept = [_C_FUNCTION(functools.partial(self._serve, function)) for function in functions]
        addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in self._kept]
        self.table = self._arena.array(_struct(*_struct(_VERSION), 0, *addresses))
        add_reference(self)

    def _serve(self, function: Callable[[Any], int | None], address: int) -> int:
        try:
            return function(words_at(address + 2 * WORD)) or 0
        except Exception as error:
            return self._error(str(error).encode(), 13)

    def _error(self, message: bytes, code: int) -> int:
        self.errors[handle := next(self._handles)] = message, code
        return handle

    def _refuse(self, args: Any) -> int:
        return self._error(b"thunkwright has no streams, allocator, user data or extensions for FFI handlers", 12)

    def _create_error(self, args: Any) -> int:
        return self._error(ctypes.string_at(args[0]), args[1] & 0xFF)

    def _read_error(self, args: Any) -> None:
        args[1] = ctypes.cast(ctypes.c_char_p(self.errors[args[0]][0]), ctypes.c_void_p).value
        if words_at(ctypes.addressof(args) - 2 * WORD)[0] > 4 * WORD:  # older headers do not ask for the code
            ctypes.c_int32.from_address(ctypes.addressof(args) + 2 * WORD).value = self.errors[args[0]][1]

    def _destroy_error(self, args: Any) -> None:
        self.errors.pop(args[0], None)

    def _set_state(self, args: Any) -> None:
        _Call.at(args[0]).states[args[1] & 0xFF] = args[3]

    def _get_state(self, args: Any) -> None:
        args[3] = _Call.at(args[0]).states[args[1] & 0xFF]

    def _schedule(self, args: Any) -> None:
        self._pool.submit(_C_FUNCTION(args[1]), args[2])

    def _count_threads(self, args: Any) -> None:
        words_at(args[1])[0] = self._threads

    def _create_future(self, args: Any) -> None:
        args[0] = next(self._handles)
        self.futures[args[0]] = Future()

    def _succeed(self, args: Any) -> None:
        self.futures[args[0]].set_result(0)

    def _fail(self, args: Any) -> None:
        self.futures[args[0]].set_result(args[1])

    def _run_id(self, args: Any) -> None:
        args[1] = _Call.at(args[0]).number

    def _device_ordinal(self, args: Any) -> None:
        device = current.get(None)
        ctypes.c_int32.from_address(ctypes.addressof(args) + WORD).value = device.number if device else 0


_api = functools.cache(_Api)
