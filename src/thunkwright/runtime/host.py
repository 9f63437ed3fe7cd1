"""The native runtime, loaded once into this process and tied to CPython and NumPy."""

import ctypes
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, cast

import numpy as np
from numpy._core.multiarray import _ARRAY_API

from thunkwright.codegen.function import Function
from thunkwright.codegen.native import jit
from thunkwright.codegen.native.linker import Code, Library
from thunkwright.errors import HandlerError, LimitError, UnsupportedError
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core import blas_jobs, blocks, driver, entry, pool
from thunkwright.runtime.core.language import WORD, Procedure
from thunkwright.support import cancelling, capsules, forking
from thunkwright.systems import this_system
from thunkwright.target import find_target

EXPORTS = (
    entry.call_program, entry.new_array, entry.share_block, entry.take_block, driver.execute, driver.poll,
    driver.copy_part, blocks.recover_from_fork, blas_jobs.run_blas_jobs, *blocks.NUMPY_ALLOCATOR,
)  # fmt: skip

_METH_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"thunkwright")
_CAPSULE_NAME = ctypes.create_string_buffer(b"mem_handler")


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def aligned_zeros(size: int, alignment: int = 128) -> Array:
    raw = np.zeros(size + alignment, np.uint8)
    return raw[-address_of(raw) % alignment :][:size]


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


add_reference = _python_function("Py_IncRef", None, ctypes.py_object)


def new_capsule(pointer: int, name: int) -> object:
    """The C string at `name` has to outlive it."""
    return _python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)(pointer, name, None)


def _numpy_symbols() -> dict[str, int]:
    table = ctypes.cast(capsules.address(_ARRAY_API), ctypes.POINTER(ctypes.c_size_t))
    return {name: table[position] for name, position in entry.NUMPY_API.items()}


def raise_failure(message: bytes) -> NoReturn:
    """For the message that a kernel gave to `driver.fail`."""
    if message[0] == driver.STATUS_MARK:
        raise HandlerError(message[driver.STATUS_BYTES :].decode(errors="replace"), message[1] - driver.STATUS_MARK)
    raise LimitError(message.decode(), remedy="free some memory, or use smaller arrays")


class Host:
    def __init__(self, code: Code) -> None:
        if object.__basicsize__ != 2 * WORD or sys.implementation.name != "cpython":
            raise UnsupportedError("the cpu backend needs a 64-bit CPython with the GIL", remedy="use a standard build")
        self._pool = aligned_zeros(pool.POOL_BYTES).view(np.int64)
        self._cores = min(this_system().usable_cores(), pool.MAX_THREADS)
        self._empty_pool()
        self._heap = aligned_zeros(blocks.HEAP_BYTES).view(np.int64)
        self._allocator = np.zeros(1, np.int64)
        hooks = driver.Hooks.pack(check_cancelled=id(cancelling.check), raise_failure=id(raise_failure))
        self._hooks = np.array(hooks, np.int64)
        state = {
            driver.HOOKS_SYMBOL: self._hooks,
            pool.POOL_SYMBOL: self._pool,
            blocks.HEAP_SYMBOL: self._heap,
            entry.ALLOCATOR_SYMBOL: self._allocator,
        }
        self._imports = _numpy_symbols() | {name: address_of(array) for name, array in state.items()}
        self._library = self.link(code, EXPORTS)

        # NumPy's PyDataMem_Handler: a name, a version in its last byte, a context and four functions.
        functions = np.array([0, *map(self.address, blocks.NUMPY_ALLOCATOR)], np.int64)
        self._handler = np.frombuffer(_NAME.raw.ljust(127, b"\0") + b"\1" + functions.tobytes(), np.int64).copy()
        self._capsule = new_capsule(address_of(self._handler), ctypes.addressof(_CAPSULE_NAME))
        self._allocator[0] = id(self._capsule)
        self._method = np.array([ctypes.addressof(_NAME), self.address(entry.call_program), _METH_FASTCALL, 0])
        self._new_builtin = _python_function(
            "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )

        self.execute = self._function(driver.execute, ctypes.c_int64)
        self._new_array = self._function(entry.new_array, ctypes.py_object)
        self.share_block = self._function(entry.share_block, ctypes.py_object)
        self._take_block = self._function(entry.take_block, ctypes.c_int64)
        self._recover_heap = self._function(blocks.recover_from_fork, None)
        self._heap[blocks.Heap.words["most_idle"]] = this_system().memory_bytes() // 4
        os.register_at_fork(after_in_child=self._forget_threads)
        # Workers and results outlive the interpreter's modules, so none of this may ever be freed.
        add_reference((self, _NAME, _CAPSULE_NAME))

    def _empty_pool(self) -> None:
        self._pool.fill(0)
        self._pool[pool.Pool.words["cores"]] = self._cores

    def _forget_threads(self) -> None:
        self._empty_pool()
        self._recover_heap()

    def link(self, code: Code, exports: Iterable[Procedure], imports: Mapping[str, int] | None = None) -> Library:
        """Load procedures that share this process's threads and memory pool."""
        return Library(code, [procedure.routine.name for procedure in exports], {**self._imports, **(imports or {})})

    def address(self, procedure: Procedure) -> int:
        return self._library[procedure.routine.name]

    def _function(self, procedure: Procedure, result: Any) -> Callable[..., Any]:
        """It is called with the GIL, and raises any exception that it sets."""
        return ctypes.PYFUNCTYPE(result, *[ctypes.c_int64] * procedure.arity)(self.address(procedure))

    def builtin(self, plan: Array, *kept_alive: object) -> Callable[..., Any]:
        """The function that runs an `entry.CallPlan`."""
        function: Callable[..., Any] = self._new_builtin(address_of(self._method), (plan, *kept_alive), None)
        return function

    def plan_of(self, function: Callable[..., Any]) -> int:
        """The address of the plan that `function` runs, or null if it did not come from `builtin`."""
        is_ours = isinstance(function, types.BuiltinFunctionType) and function.__name__ == _NAME.value.decode()
        return address_of(cast(Any, function).__self__[0]) if is_ours else 0

    def empty(self, size: int) -> Array:
        """Bytes from the pool."""
        leaf = np.array([*entry.Leaf.pack(descr=id(np.dtype(np.uint8)), rank=1, bytes=size), size], np.int64)
        leaf[entry.Leaf.words["dims"]] = address_of(leaf) + entry.Leaf.size
        array: Array = self._new_array(address_of(leaf))
        return array

    def take_block(self, array: Array) -> int:
        """A block that holds the array, or else a copy of it. The caller becomes an owner."""
        if not (block := self._take_block(id(array))):
            copy: Array = np.ndarray(array.shape, array.dtype, self.empty(array.nbytes))
            copy[...] = array
            block = self._take_block(id(copy))
        return int(block)

    @property
    def idle_bytes(self) -> int:
        return int(self._heap[blocks.Heap.words["idle"]])


def build_code(exports: Iterable[Procedure] = EXPORTS) -> Code:
    anchor = Function("thunkwright_runtime", [], find_target())
    for procedure in exports:
        anchor.use(procedure.routine)
    return jit.build([anchor], anchor.target, shares_routines=False)


_host: Host | None = None
_lock = forking.lock_that_delays_fork()


def start(code: Callable[[], Code] = build_code) -> Host:
    """The one host. `code` is only called the first time."""
    global _host
    with _lock:
        _host = _host or Host(code())
        return _host
