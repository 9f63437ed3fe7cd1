"""The client: its devices, its table of functions, and what Python does for it."""

import ctypes
import signal
import threading
import traceback
from collections.abc import Sequence

import numpy as np

import thunkwright
from thunkwright import cache
from thunkwright.compiler.identity import runtime_key
from thunkwright.errors import Error, HandlerError, LimitError, UnsupportedError
from thunkwright.pjrt import api
from thunkwright.pjrt.api import Status
from thunkwright.pjrt.core import table
from thunkwright.pjrt.core.handles import PLUGIN_SYMBOL, Device, Memory, Plugin, pack_outcome
from thunkwright.pjrt.loaded import LoadedProgram
from thunkwright.pjrt.program import MEMORY_KINDS, Compiler
from thunkwright.pjrt.records import Arena, Record
from thunkwright.runtime import host
from thunkwright.runtime.core.language import WORD

PLATFORM = "thunkwright"

_SPARE_ENTRIES = 128  # for a newer client that does not look at our version
_VERSION_BYTES = 24


def plugin(device_count: int, compile: Compiler, stablehlo_version: Sequence[int]) -> object:
    """A `pjrt_c_api` capsule. Programs are sent to `compile` in the given version of StableHLO."""
    client = _Client(device_count, compile, stablehlo_version)
    host.add_reference(client)  # buffers are destroyed after the interpreter's modules are
    return client.capsule


class _Client:
    def __init__(self, device_count: int, compile: Compiler, stablehlo_version: Sequence[int]) -> None:
        self._compile, self._arena, self._serve = compile, Arena(), self.serve
        arena = self._arena
        devices = [self._device(number) for number in range(device_count)]
        self._devices = [device for device, _ in devices]
        state = arena.record(
            Plugin,
            serve=id(self._serve),
            attributes=arena.array(arena.named_value("stablehlo_current_version", list(stablehlo_version))),
            attribute_count=1,
            devices=arena.array(self._devices),
            device_count=device_count,
            memories=arena.array(memory for _, memories in devices for memory in memories),
            memory_count=device_count * len(MEMORY_KINDS),
            **arena.sized(name=PLATFORM, version=f"{PLATFORM} {thunkwright.__version__}"),
        )
        runtime = host.start(lambda: cache.code(runtime_key(), host.build_code))
        code = cache.code(runtime_key("plugin"), lambda: host.build_code(table.EXPORTS))
        self._library = runtime.link(code, table.EXPORTS, {PLUGIN_SYMBOL: state.address})
        self.capsule = host.new_capsule(self._table(), arena.data(b"pjrt_c_api\0"))

    def _device(self, number: int) -> tuple[int, list[int]]:
        """Its handle, and those of its memories."""
        arena = self._arena
        names = arena.sized(label=f"{PLATFORM}:{number}", text=f"ThunkwrightDevice(id={number})")
        device = arena.record(Device, id=number, **names)
        memories = []
        for kind_id, kind in enumerate(MEMORY_KINDS):
            id_ = number * len(MEMORY_KINDS) + kind_id
            names = arena.sized(kind=kind, text=f"ThunkwrightMemory(id={id_}, kind={kind})")
            memories.append(arena.record(Memory, id=id_, kind_id=kind_id, device=device.address, **names).address)
        device.set(memories=arena.array(memories), memory_count=len(memories), default_memory=memories[0])
        return device.address, memories

    def _table(self) -> int:
        entries = [table.ENTRIES.get(name, table.unimplemented) for name in api.FUNCTIONS + [""] * _SPARE_ENTRIES]
        major, minor = api.VERSION
        head = [0, _VERSION_BYTES, 0, major | minor << 32]
        size = (1 + len(head) + len(api.FUNCTIONS)) * WORD
        return self._arena.array([size, *head, *(self._library[entry.routine.name] for entry in entries)])

    def serve(self, request: str, first: int, second: int) -> bytes:
        """Gives a packed error, or nothing. Only Ctrl-C and its like are raised, which happen on the main thread."""
        try:
            if request == "execute":
                LoadedProgram.behind(first).execute(second)
            elif request == "fail":
                host.raise_failure(ctypes.string_at(first))
            elif request == "compile":
                self.compile(Record(api.CompileArgs, first))
            elif request == "assign_devices":
                self.assign_devices(Record(api.DefaultAssignmentArgs, first))
            else:
                args = Record(api.Args, first)
                getattr(LoadedProgram.behind(args["handle"]), request)(args)
        except BaseException as error:
            if _is_interruption(error) and threading.current_thread() is threading.main_thread():
                raise
            return pack_outcome(_status(error), _message(error), is_allocated=True)
        return b""

    def compile(self, args: Record) -> None:
        program = self._compile(Record(api.Code, args["code"]).bytes("data"), args.bytes("options"))
        loaded = LoadedProgram(program, self._devices)
        host.add_reference(loaded)  # until the client destroys the handle
        args.set(executable=loaded.handle)

    def assign_devices(self, args: Record) -> None:
        if args["count"] > len(self._devices):
            raise LimitError(f"the program needs {args['count']} devices, and there are {len(self._devices)}")
        ids = np.arange(args["count"], dtype=np.int32)
        ctypes.memmove(args["ids"], ids.tobytes(), ids.nbytes)


def _is_interruption(error: BaseException) -> bool:
    """Whether it is Ctrl-C or its like, or comes from the handler of a signal."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(frame.f_code in codes for frame, _ in frames)


def _status(error: BaseException) -> int:
    if isinstance(error, HandlerError):
        return error.code
    if isinstance(error, UnsupportedError):
        return Status.UNIMPLEMENTED
    if isinstance(error, LimitError | MemoryError):
        return Status.RESOURCE_EXHAUSTED
    return Status.INVALID_ARGUMENT if isinstance(error, Error) else Status.INTERNAL


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else "".join(traceback.format_exception(error))
