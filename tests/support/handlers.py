"""Handlers of XLA's typed FFI, written with ctypes. The offsets are those of `c_api.h`, and not the product's."""

import ctypes
import itertools

import jax
import numpy as np

C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
INSTANTIATE, PREPARE, INITIALIZE = 0, 1, 2

_API = {
    "create_error": 0, "stream": 4, "set_state": 7, "get_state": 8, "schedule": 11, "count_threads": 12,
    "create_future": 13, "succeed": 14, "fail": 15, "run_id": 16, "device_ordinal": 17, "place_in_grid": 20,
}  # fmt: skip
_FIRST_FUNCTION = 6
_DTYPES = {4: np.int32, 11: np.float32}
_numbers = itertools.count()
_kept_alive = []


def words(address):
    return (ctypes.c_int64 * 64).from_address(address)


class Failed(Exception):
    """Its argument is an error that the handler has to return."""


class Frame:
    def __init__(self, address):
        self.words = words(address)
        self.context = self.words[3]
        self.api = words(self.words[2])
        self.operands, self.results = self._buffers(7, 9), self._buffers(12, 14)

    def _buffers(self, count_at, items_at):
        return [words(words(self.words[items_at])[number]) for number in range(self.words[count_at])]

    def scalar(self, number):
        """An attribute of f32."""
        return ctypes.c_float.from_address(words(words(self.words[20])[number])[1]).value

    def ask(self, function, *fields):
        """Calls the API with a struct of these fields, and gives them back. It must not write past them."""
        args = (ctypes.c_int64 * (len(fields) + 3))(8 * (len(fields) + 2), 0, *fields, -1)
        error = C_FUNCTION(self.api[_FIRST_FUNCTION + _API[function]])(ctypes.addressof(args))
        assert args[-1] == -1
        if error:
            raise Failed(error)
        return args[2:-1]

    def fail(self, message, code):
        self.ask("create_error", ctypes.addressof(text := ctypes.create_string_buffer(message)), code)
        del text

    def give_future(self):
        [self.words[21]] = self.ask("create_future", 0)
        return self.words[21]


def dims(buffer):
    return words(buffer[5])[: buffer[4]] if buffer[4] else []


def elements(buffer):
    """In the order of memory."""
    dtype = np.dtype(_DTYPES[buffer[2] & 0xFF])
    size = int(np.prod(dims(buffer))) * dtype.itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(buffer[3]), dtype)


def capsule(function):
    _kept_alive.append(function)
    return jax.ffi.pycapsule(function)


def _stage(function):
    def handler(address):
        if extension := words(address)[1]:  # XLA asks for the version when it registers a handler
            words(words(extension)[3])[3] = 3 << 32
            return 0
        try:
            function(Frame(address))
        except Failed as failure:
            return failure.args[0]
        return 0

    return capsule(C_FUNCTION(handler))


def register(execute, name="", **stages):
    """Gives the name of the target."""
    name = name or f"{execute.__name__}_{next(_numbers)}"
    bundle = {stage: _stage(function) for stage, function in {"execute": execute, **stages}.items()}
    jax.ffi.register_ffi_target(name, bundle)
    return name


def register_type(delete):
    """Gives the address of its id."""
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_int64)(delete)
    type_id, info = ctypes.c_int64(), (ctypes.c_int64 * 3)(24, 0, ctypes.cast(deleter, ctypes.c_void_p).value)
    _kept_alive.extend([deleter, type_id, info])
    capsules = {"type_id": type_id, "type_info": info}
    registration = {key: capsule(C_FUNCTION(ctypes.addressof(x))) for key, x in capsules.items()}
    jax.ffi.register_ffi_type(f"type_{next(_numbers)}", registration)
    return ctypes.addressof(type_id)
