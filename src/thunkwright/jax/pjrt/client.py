"""The client: its devices, its table of functions, and what Python does for it."""

import bisect
import ctypes
import os
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thunkwright.compiler import cache
from thunkwright.compiler.identity import runtime_key
from thunkwright.errors import Error, HandlerError, LimitError, UnsupportedError
from thunkwright.ir import Layout
from thunkwright.jax.pjrt import api, orders
from thunkwright.jax.pjrt.api import Status
from thunkwright.jax.pjrt.core import queue, table
from thunkwright.jax.pjrt.core.handles import (
    LANES,
    PLUGIN_SYMBOL,
    Call,
    Device,
    Event,
    Lane,
    Memory,
    Plugin,
    pack_outcome,
)
from thunkwright.jax.pjrt.loaded import LoadedProgram
from thunkwright.jax.pjrt.program import MEMORY_KINDS, Compiler, Program
from thunkwright.jax.pjrt.records import Arena, Record, object_at, words_at
from thunkwright.jax.pjrt.topology import Topology
from thunkwright.runtime import host
from thunkwright.runtime.core.language import WORD, Procedure
from thunkwright.runtime.devices.starting import ClusterState
from thunkwright.runtime.limits import most_packed_bytes
from thunkwright.support import provenance

_SPARE_ENTRIES = 128  # for a newer client that does not look at our version
_VERSION_BYTES = 24
_USUAL_RANKS = 12


class Client:
    """`capsule` is the plugin. Programs are sent to the compiler in the given version of StableHLO."""

    platform, device_class = "cpu", "CpuDevice"  # libraries take any other name for an accelerator's, or refuse it
    version = f"thunkwright {provenance.VERSION}"
    memory_names = {  # as JAX's CPU backend prints them
        "device": ("CPU_DEVICE", "CpuDeviceMemory"),
        "pinned_host": ("PINNED_HOST", "PinnedHostMemory"),
        "unpinned_host": ("UNPINNED_HOST", "UnpinnedHostMemorySpace"),
    }
    functions, extensions = table.ENTRIES, api.EXTENSIONS
    other_exports: Sequence[Procedure] = table.OTHER_EXPORTS

    def __init__(self, topology: Topology, compiler: Compiler, stablehlo_version: Sequence[int]) -> None:
        self._compiler, self._arena, self._serve = compiler, Arena(), self.serve
        arena, self._topology = self._arena, topology
        self._devices = list(map(self._device, range(len(topology.processes))))
        own_ids = topology.own_among(range(len(self._devices)))
        memories = [memory for id_ in own_ids for memory in self._add_memories(Record(Device, self._devices[id_]))]
        state = arena.record(
            Plugin,
            serve=id(self._serve),
            attributes=arena.array(arena.named_value("stablehlo_current_version", list(stablehlo_version))),
            attribute_count=1,
            devices=arena.array(self._devices),
            device_count=len(self._devices),
            process=topology.own_process,
            own_devices=arena.array(self._devices[id_] for id_ in own_ids),
            own_device_count=len(own_ids),
            memories=arena.array(memories),
            memory_count=len(memories),
            row_major=arena.array(orders.record(Layout.row_major(rank)) for rank in range(_USUAL_RANKS)),
            row_major_count=_USUAL_RANKS,
            ready=arena.record(Event, outcome=arena.data(pack_outcome(Status.OK, "", owners=0))).address,
            room_for_forms=most_packed_bytes(),
            lanes=arena.array(Lane.pack() * LANES),
            **arena.sized(name=self.platform, version=self.version),
        )
        runtime = host.start(lambda: cache.code(runtime_key(), host.build_code))
        exports = list(dict.fromkeys([*self.other_exports, *self.functions.values()]))
        code = cache.code(runtime_key(f"plugin {self.platform}"), lambda: host.build_code(exports))
        self._library = runtime.link(code, exports, {PLUGIN_SYMBOL: state.address})
        self._without_gil(queue.install_handlers)()
        os.register_at_fork(
            before=self._without_gil(queue.before_fork), after_in_child=self._without_gil(queue.in_forked_child)
        )
        self.capsule = host.new_capsule(self._table(), arena.data(b"pjrt_c_api\0"))
        host.add_reference(self)  # buffers are destroyed after the interpreter's modules are

    def _address(self, procedure: Procedure) -> int:
        return self._library[procedure.routine.name]

    def _without_gil(self, procedure: Procedure) -> Callable[[], None]:
        return ctypes.CFUNCTYPE(None)(self._address(procedure))

    def _device(self, id_: int) -> int:
        processes = self._topology.processes
        names = {"label": f"{self.platform}:{id_}", "text": f"{self.device_class}(id={id_})"}
        place = {"process": processes[id_], "local_id": id_ - bisect.bisect_left(processes, processes[id_])}
        return self._arena.record(Device, id=id_, **place, **self._arena.sized(**names)).address

    def _add_memories(self, device: Record) -> list[int]:
        """To one of this process. Gives their handles."""
        arena, memories = self._arena, []
        for kind_id, kind in enumerate(MEMORY_KINDS):
            id_, (short, long) = device["id"] * len(MEMORY_KINDS) + kind_id, self.memory_names[kind]
            label = f"{long}(id={id_}, process_index={device['process']}, client={self.platform})"
            names = arena.sized(kind=kind, text=f"{short}_{id_}", label=label)
            memories.append(arena.record(Memory, id=id_, kind_id=kind_id, device=device.address, **names).address)
        device.set(memories=arena.array(memories), memory_count=len(memories), default_memory=memories[0])
        return memories

    def _entries(self, names: Sequence[str]) -> list[int]:
        return [self._address(self.functions.get(name, table.unimplemented)) if name else 0 for name in names]

    def _with_size(self, words: Sequence[int]) -> int:
        """A struct that starts with its own size."""
        return self._arena.array([(1 + len(words)) * WORD, *words])

    def _table(self) -> int:
        profiler = self._with_size([0, *self._entries(api.PROFILER_FUNCTIONS)])
        extensions = self._with_size([api.PROFILER_EXTENSION, 0, profiler, 0])
        for kind, names in self.extensions.items():
            extensions = self._with_size([kind, extensions, *self._entries(names)])
        major, minor = api.VERSION
        head = [extensions, _VERSION_BYTES, 0, major | minor << 32]
        size = (1 + len(head) + len(api.FUNCTIONS)) * WORD
        spare = [self._address(table.unimplemented)] * _SPARE_ENTRIES
        return self._arena.array([size, *head, *self._entries(api.FUNCTIONS), *spare])

    def serve(self, request: str, first: int, second: int) -> bytes:
        """Call a method of ours, or else of the program whose handle the arguments start with.

        Gives a packed error, or nothing. Only Ctrl-C and its like are raised, which happen on the main thread.
        """
        try:
            if method := getattr(self, request, None):
                method(first, second)
            else:
                args = Record(api.Args, first)
                getattr(LoadedProgram.behind(args["handle"]), request)(args)
        except BaseException as error:
            if _is_interruption(error) and threading.current_thread() is threading.main_thread():
                raise
            return failure_of(error, owners=1)
        return b""

    def execute(self, address: int, scratch: int) -> None:
        call = Record(Call, address)
        LoadedProgram.behind(call["loaded"]).execute(call, scratch)

    def make_cluster(self, loaded: int, found: int) -> None:
        spread = LoadedProgram.behind(loaded).spread
        assert spread
        words_at(found)[0] = spread.new_cluster()

    def recover_cluster(self, cluster: int, _: int) -> None:
        _cluster_at(cluster).recover()

    def refuse_cluster(self, cluster: int, _: int) -> None:
        raise _cluster_at(cluster).routes.connection.refusal()

    def fail(self, message: int, cluster: int) -> None:
        if cluster and (errors := _cluster_at(cluster).errors):
            raise errors[0]
        host.raise_failure(ctypes.string_at(message))

    def compile(self, address: int, _: int) -> None:
        args = Record(api.CompileArgs, address)
        self._load(self._compiler.compile(Record(api.Code, args["code"]).bytes("data"), args.bytes("options")), args)

    def deserialize(self, address: int, _: int) -> None:
        args = Record(api.DeserializeArgs, address)
        self._load(self._compiler.deserialize(args.bytes("data"), args.bytes("options")), args)

    def _load(self, program: Program, args: Record) -> None:
        self._require_devices(max(program.devices) + 1)
        loaded = LoadedProgram(program, self._topology, self._devices)
        host.add_reference(loaded)  # until the client destroys the handle
        args.set(executable=loaded.handle)

    def _require_devices(self, count: int) -> None:
        if count > len(self._devices):
            raise LimitError(f"the program needs {count} devices, and there are {len(self._devices)}")

    def assign_devices(self, address: int, _: int) -> None:
        args = Record(api.DefaultAssignmentArgs, address)
        self._require_devices(args["count"])
        ids = np.arange(args["count"], dtype=np.int32)
        ctypes.memmove(args["ids"], ids.tobytes(), ids.nbytes)

    def create_tracer(self, address: int, _: int) -> None:
        from thunkwright.jax.pjrt.tracer import Tracer  # only a traced process pays for the import

        self._tracer = Tracer()
        Record(api.ProfilerCreateArgs, address).set(profiler=id(self._tracer))

    def start_trace(self, *_: int) -> None:
        self._tracer.trace.start()

    def stop_trace(self, *_: int) -> None:
        self._tracer.trace.stop()

    def collect_trace(self, address: int, _: int) -> None:
        self._tracer.collect(address)

    def find_order(self, address: int, found: int) -> None:
        layout = Record(api.Layout, address)
        words_at(found)[0] = orders.of_buffer(words_at(layout["minor_to_major"])[: layout["rank"]])

    def find_row_major(self, rank: int, found: int) -> None:
        words_at(found)[0] = orders.record(Layout.row_major(rank))


def _cluster_at(address: int) -> Any:
    return object_at(Record(ClusterState, address)["python_object"])


def _is_interruption(error: BaseException) -> bool:
    """Whether it is Ctrl-C or its like, or comes from the handler of a signal."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(frame.f_code in codes for frame, _ in frames)


def failure_of(error: BaseException, owners: int) -> bytes:
    return pack_outcome(_status(error), _message(error), owners)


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
