"""Makes what native code needs for one call of a handler, when a program is loaded."""

import ctypes
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thunkwright.codegen.native import symbols
from thunkwright.codegen.native.linker import Library
from thunkwright.compiler import cache
from thunkwright.compiler.identity import runtime_key
from thunkwright.custom_calls import foreign
from thunkwright.custom_calls.config import parse_config
from thunkwright.custom_calls.foreign import ForeignCall, Leaf
from thunkwright.errors import UnsupportedError
from thunkwright.ir import dtypes
from thunkwright.jax.ffi import api, calls, handlers, structs, tasks
from thunkwright.jax.ffi.structs import (
    AttributeKind,
    Attributes,
    Buffers,
    CallFrame,
    FfiBuffer,
    HandlerStage,
    Site,
    State,
)
from thunkwright.jax.pjrt.records import Arena
from thunkwright.runtime import host
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core.driver import DriverState
from thunkwright.runtime.core.language import WORD, Procedure
from thunkwright.target import find_target

_TYPED_API, _API_WITH_CONFIG = "API_VERSION_TYPED_FFI", "API_VERSION_STATUS_RETURNING_UNIFIED"
_NUMPY_CODES = {dtypes.BY_NAME[name].numpy: code for name, code in structs.TYPE_CODES.items() if name != "token"}
_EXPORTS = (
    *dict.fromkeys(api.TABLE), api.ffi_free_state, calls.ffi_instantiate, calls.ffi_call_typed, calls.ffi_call_untyped,
)  # fmt: skip


class _Native:
    """The code that all sites share, and its table for handlers."""

    def __init__(self) -> None:
        libc, self._arena = ctypes.CDLL(None), Arena()
        queue, message_key = host.aligned_zeros(tasks.Queue.size), self._arena.array([0])
        libc.pthread_key_create(ctypes.c_void_p(message_key), libc.free)
        os.register_at_fork(after_in_child=lambda: queue.fill(0))
        imports = {
            tasks.QUEUE_SYMBOL: host.address_of(queue),
            calls.MESSAGE_KEY_SYMBOL: message_key,
            api.RUN_COUNT_SYMBOL: self._arena.array([0]),
        }
        code = cache.code(runtime_key("ffi"), lambda: host.build_code(_EXPORTS))
        self._library = Library(code, [procedure.routine.name for procedure in _EXPORTS], imports)
        version, no_internal_api = [structs.HEADER + WORD, 0, structs.VERSION], 0
        rest = [*version, no_internal_api, *map(self.address, api.TABLE)]
        self.table = self._arena.array([structs.HEADER + len(rest) * WORD, 0, *rest])
        host.add_reference((self, queue))  # threads may still be in it when Python exits

    def address(self, procedure: Procedure) -> int:
        return self._library[procedure.routine.name]


_native = functools.cache(_Native)


def _call(function: int, *words: int) -> None:
    """Without the GIL."""
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(function)(*words)


class OpenSite:
    """Opening one instantiates its handler, and dropping it frees the state that this made."""

    def __init__(self, call: ForeignCall) -> None:
        handler, native = _checked_handler(call), _native()
        self._arena = arena = Arena()
        leaves, config = (*call.operands, *call.results), call.config.encode("latin-1")
        sources = list(range(len(leaves)))
        for result, operand in call.aliases:  # the result's buffer may be a copy of the operand's
            sources[operand] = len(call.operands) + result
        attributes = parse_config(config, call.name, numpy_scalars=True) if handler.is_typed else {}
        deleters, state = list(handlers.deleters.items()), arena.array(State.pack())
        self._site = arena.record(
            Site,
            run=native.address(calls.ffi_call_typed if handler.is_typed else calls.ffi_call_untyped),
            stages=arena.array(handler.stages.get(stage.name.lower(), 0) for stage in HandlerStage),
            frame=arena.array(_frame(arena, call, attributes)),
            buffers=arena.array(word for leaf in leaves for word in _buffer(arena, leaf)),
            sources=arena.array(sources),
            operand_count=len(call.operands),
            buffer_count=len(leaves),
            state=state,
            deleters=arena.array(word for pair in deleters for word in pair),
            deleter_count=len(deleters),
            no_attributes=arena.array(_dictionary(arena, {})),
            threads=find_target().threads,
            replicas=call.grid[0],
            partitions=call.grid[1],
            failure_prefix=arena.data(f"{call.target} failed: \0".encode(errors="replace")),
            gives_tuple=call.gives_tuple,
            config=arena.data(config + b"\0") if call.api_version == _API_WITH_CONFIG else 0,
            config_size=len(config),
        )
        self.address = self._site.address
        # Not at exit, when a call may still be running.
        weakref.finalize(self, _free_state, state, arena).atexit = False
        if handler.stages.get("instantiate"):
            self._run(native.address(calls.ffi_instantiate), [0] * len(leaves))

    def __call__(self, operands: list[Array], results: list[Array]) -> None:
        self._run(self._site["run"], [host.address_of(array) for array in (*operands, *results)])

    def _run(self, function: int, buffers: Sequence[int]) -> None:
        arena = Arena()
        run = arena.record(DriverState)
        _call(function, self.address, arena.array(buffers), run.address)
        if run["failure"]:
            host.raise_failure(ctypes.string_at(run["failure"]))


def _free_state(state: int, owner: Arena) -> None:
    _call(_native().address(api.ffi_free_state), state)


def _checked_handler(call: ForeignCall) -> handlers.Handler:
    if not (handler := handlers.find(call.target)):  # only stored code gets here, and this cause has it compiled again
        raise UnsupportedError(f"the program calls {call.target!r}, which is not registered", cause="library")
    if handler.is_typed != (call.api_version == _TYPED_API):
        raise UnsupportedError(
            f"{call.target} is registered with api_version={int(handler.is_typed)}, and {call.name} uses the other API",
            remedy="a custom_call_api_version of 4 goes with api_version=1, and a lower one with api_version=0",
        )
    if narrow := [name for name, _ in (*call.operands, *call.results) if name not in structs.TYPE_CODES]:
        raise UnsupportedError(f"{call.target} cannot be given an array of {narrow[0]}, whose elements XLA packs")
    return handler


def _frame(arena: Arena, call: ForeignCall, attributes: Mapping[str, Any]) -> list[int]:
    """But for what differs between calls."""
    frame = CallFrame.pack(own_size=CallFrame.words["future"] * WORD, api=_native().table)

    def buffers(count: int) -> list[int]:
        kinds = arena.array([structs.BUFFER_KIND] * count, np.int32)
        return Buffers.pack(own_size=Buffers.size, count=count, kinds=kinds)

    lists = [*buffers(len(call.operands)), *buffers(len(call.results)), *_dictionary(arena, attributes)]
    frame[CallFrame.words["operands"] : CallFrame.words["future"]] = lists
    return frame


def _buffer(arena: Arena, leaf: Leaf) -> list[int]:
    name, dims = leaf
    return FfiBuffer.pack(
        own_size=FfiBuffer.size, dtype=structs.TYPE_CODES[name], rank=len(dims), dims=arena.array(dims)
    )


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _span(arena: Arena, text: str) -> int:
    data = _encoded(text)
    return arena.array([arena.data(data + b"\0"), len(data)])


def _dictionary(arena: Arena, entries: Mapping[str, Any]) -> list[int]:
    names = sorted(entries, key=_encoded)
    values = [_attribute(arena, entries[name]) for name in names]
    return Attributes.pack(
        own_size=Attributes.size,
        count=len(names),
        kinds=arena.array((kind for kind, _ in values), np.int32),
        names=arena.array(_span(arena, name) for name in names),
        items=arena.array(address for _, address in values),
    )


def _attribute(arena: Arena, value: Any) -> tuple[AttributeKind, int]:
    if isinstance(value, str):
        return AttributeKind.STRING, _span(arena, value)
    if isinstance(value, dict):
        return AttributeKind.DICTIONARY, arena.array(_dictionary(arena, value))
    if (array := np.asarray(value)).dtype not in _NUMPY_CODES:
        raise UnsupportedError(f"{value!r} cannot be an attribute of an FFI call")
    code, data = _NUMPY_CODES[array.dtype], arena.data(array.tobytes())
    if array.ndim:
        return AttributeKind.ARRAY, arena.array([code, array.size, data])
    return AttributeKind.SCALAR, arena.array([code, data])


class _OwningAddress(int):
    """Loaded code keeps the addresses that it was given, so the site lasts as long as its program."""

    site: OpenSite


def _resolve(symbol: str) -> int:
    site = OpenSite(ForeignCall.from_symbol(symbol))
    address = _OwningAddress(site.address)
    address.site = site
    return address


symbols.provide(foreign.SYMBOL_PREFIX, _resolve)
