"""A real GPU, in its primary context, which NVIDIA's libraries and other frameworks share."""

import contextlib
import ctypes
import functools
import importlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from thunkwright.backends.gpu.kernels import ptx
from thunkwright.backends.gpu.runtime import dlpack
from thunkwright.backends.gpu.runtime.conditions import SET_CONDITION
from thunkwright.backends.gpu.runtime.driver import Binary, Handle, Prepared, Region, Test
from thunkwright.backends.gpu.runtime.status import call, cu, initialise, unless
from thunkwright.backends.gpu.vendor.base import Descriptor, MissingLibrary
from thunkwright.errors import DeviceError, ShapeError
from thunkwright.runtime.arguments import Array
from thunkwright.target import Target

_LOG_BYTES = 4096
_PLANS_KEPT = 1024
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # libraries may allocate, and other threads go on
_BINDINGS = {  # the module, the library that it needs, and the packages
    "nccl": ("nccl.bindings.nccl", "nccl", "'thunkwright[nccl]'"),
    "nvshmem": ("nvshmem.bindings", "nvshmem_host", "nvshmem4py-cu13 nvidia-nvshmem-cu13"),
}


def count_devices() -> int:
    initialise()
    return int(call(cu.cuDeviceGetCount))


def open_device(number: int) -> "CudaDriver":
    if number >= (count := count_devices()):
        raise DeviceError(
            f"there is no GPU {number}: this process sees {count}",
            remedy="use fewer devices, or check the program on the cuda-sim backend",
        )
    return CudaDriver(number)


def _is_pinned(array: Array) -> bool:
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return unless(cu.CUresult.CUDA_ERROR_INVALID_VALUE, cu.cuPointerGetAttribute, kind, array.ctypes.data) is not None


class _Owned:
    """A handle that joins a queue when it is dropped, since that may happen on any thread and during a capture."""

    __slots__ = ("_queue", "handle")

    def __init__(self, handle: Any, queue: deque[Any]) -> None:
        self.handle, self._queue = handle, queue

    def __del__(self) -> None:
        self._queue.append(self.handle)


class _Function(NamedTuple):
    module: _Owned
    head: tuple[Any, ...]  # the first arguments of cuLaunchKernel


class CudaDriver:
    is_simulated = False

    def __init__(self, number: int) -> None:
        self._device = device = call(cu.cuDeviceGet, number)
        self.model = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode(errors="replace")
        major, minor = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.name, self.architecture = f"GPU {number} ({self.model})", 10 * major + minor
        self.dlpack_device = dlpack.CUDA, number
        self._context = call(cu.cuDevicePrimaryCtxRetain, device)
        self._streams: dict[int, Any] = {}
        self._spare_events: deque[Any] = deque()
        self._spare_marks: deque[Any] = deque()
        self._dropped_graphs: deque[Any] = deque()
        self._dropped_modules: deque[Any] = deque()
        self._plan: Callable[..., Any] = functools.lru_cache(_PLANS_KEPT)(lambda descriptor: descriptor.prepare(number))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self._device))

    def peak_rates(self) -> tuple[float, float]:
        """Its clocks are in kilohertz. A multiply-add counts as two, and memory moves data twice in a cycle."""
        lanes = self._attribute("MULTIPROCESSOR_COUNT") * (64 if self.architecture <= 80 else 128)
        bus_bytes = self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        return 2e3 * self._attribute("CLOCK_RATE") * lanes, 2e3 * self._attribute("MEMORY_CLOCK_RATE") * bus_bytes

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(cu.cuCtxPopCurrent)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with self._in_context():
            while self._dropped_graphs:  # one that is still running is freed when it ends
                call(cu.cuGraphExecDestroy, self._dropped_graphs.pop())
            yield

    def memory(self) -> tuple[int, int]:
        free, total = call(cu.cuMemGetInfo)
        return free, total

    def allocate(self, size: int) -> int | None:
        results = unless(cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, cu.cuMemAlloc, size) if size < 2**63 else None
        return None if results is None else int(results[0])

    def free(self, addresses: Sequence[int]) -> None:
        call(cu.cuCtxSynchronize)
        for address in addresses:
            call(cu.cuMemFree, address)

    def forget(self, region: Region, stream: int) -> None:
        """Only the simulator has a use for that."""

    def upload(self, address: int, source: Array, stream: int) -> None:
        if source.nbytes:
            call(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, self._streams[stream])
            if _is_pinned(source):  # it is read later, while the driver has taken a copy of any other by now
                self.synchronize(stream)

    def download(self, destination: Array, address: int, stream: int) -> None:
        if destination.nbytes:
            call(cu.cuMemcpyDtoHAsync, destination.ctypes.data, address, destination.nbytes, self._streams[stream])
        self.synchronize(stream)

    def copy(self, destination: int, source: Region, stream: int) -> None:
        if source.size and destination != source.address:
            call(cu.cuMemcpyDtoDAsync, destination, source.address, source.size, self._streams[stream])

    def fill(self, destination: Region, word: int, stream: int) -> None:
        if word:
            call(cu.cuMemsetD32Async, destination.address, word, destination.size // 4, self._streams[stream])
        elif destination.size:
            call(cu.cuMemsetD8Async, destination.address, 0, destination.size, self._streams[stream])

    def build(self, kernels: Sequence[Any], target: Target) -> list[Binary]:
        pairs = zip(kernels, ptx.compile_kernels(kernels, target), strict=True)
        return [Binary(code.text.encode(), code.entry, kernel.grid, kernel.block) for kernel, code in pairs]

    def load(self, binaries: Sequence[Binary]) -> list[Handle]:
        functions = {binary: self._load(binary) for binary in dict.fromkeys(binaries)}
        return [functions[binary] for binary in binaries]

    def _load(self, binary: Binary) -> _Function:
        if dropped := len(self._dropped_modules):
            for stream in self._streams:
                self.synchronize(stream)
            for _ in range(dropped):
                call(cu.cuModuleUnload, self._dropped_modules.popleft())
        log = bytearray(_LOG_BYTES)
        options = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            handle = call(cu.cuModuleLoadDataEx, binary.image + b"\0", len(options), options, [log, len(log)])
            module = _Owned(handle, self._dropped_modules)
            function = call(cu.cuModuleGetFunction, handle, binary.entry.encode(errors="surrogateescape"))
            if binary.shared_bytes:
                attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(cu.cuFuncSetAttribute, function, attribute, binary.shared_bytes)
        except DeviceError as error:
            details = log.split(b"\0")[0].decode(errors="replace")
            error.message = f"{self.name} cannot load the kernel {binary.entry!r}: {error.message}\n{details}".rstrip()
            raise
        return _Function(module, (function, *binary.grid, *binary.block, binary.shared_bytes))

    def load_binary(self, binary: Binary, parameters: int) -> Handle:
        function, sizes = self._load(binary), []
        for number in itertools.count():
            found = unless(cu.CUresult.CUDA_ERROR_INVALID_VALUE, cu.cuFuncGetParamInfo, function.head[0], number)
            if found is None:
                break
            sizes.append(found[1])
        if len(sizes) > parameters or set(sizes) - {8}:
            raise ShapeError(
                f"the kernel {binary.entry!r} has parameters of {sizes} bytes, but is given {parameters} addresses"
            )
        return function

    def launch(self, function: Handle, arguments: Sequence[Region], stream: int) -> None:
        self._launch(function, tuple([x.address for x in arguments]), stream)

    def _launch(self, function: _Function, words: tuple[int, ...], stream: int) -> None:
        call(cu.cuLaunchKernel, *function.head, self._streams[stream], (words, (ctypes.c_void_p,) * len(words)), 0)

    def prepare(self, descriptor: Descriptor) -> Prepared:
        plan = self._plan(descriptor)

        def enqueue(stream: int, inputs: Sequence[Region], outputs: Sequence[Region], workspace: Region) -> None:
            plan.enqueue(stream, [x.address for x in inputs], [y.address for y in outputs], workspace.address)

        return Prepared(enqueue, plan.workspace_bytes, plan.trial_bytes)

    def bindings(self, library: str) -> Any:
        module, shared_object, packages = _BINDINGS[library]
        try:
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(shared_object)
            return importlib.import_module(module)
        except (ImportError, OSError, RuntimeError) as error:
            reason = str(error).strip().split("\n")[0]
            message = f"{library.upper()} cannot be loaded ({reason})"
            raise MissingLibrary(message, remedy=f"pip install {packages}") from None

    def call_with_stream(self, function: Callable[[], None], regions: Sequence[Region], stream: int) -> None:
        function()

    def new_stream(self) -> int:
        stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._streams[int(stream)] = stream
        return int(stream)

    def synchronize(self, stream: int) -> None:
        call(cu.cuStreamSynchronize, self._streams[stream])

    def is_idle(self, stream: int) -> bool:
        return unless(cu.CUresult.CUDA_ERROR_NOT_READY, cu.cuStreamQuery, self._streams[stream]) is not None

    def record(self, stream: int) -> Handle:
        return self._record(stream, self._spare_events, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def mark_time(self, stream: int) -> Handle:
        return self._record(stream, self._spare_marks, cu.CUevent_flags.CU_EVENT_DEFAULT)

    def _record(self, stream: int, spare: deque[Any], flags: Any) -> Handle:
        """A wait is for what the event held at that moment, so a dropped one can be recorded again."""
        event = spare.pop() if spare else call(cu.cuEventCreate, flags)
        call(cu.cuEventRecord, event, self._streams[stream])
        return _Owned(event, spare)

    def wait(self, stream: int, event: Handle) -> None:
        call(cu.cuStreamWaitEvent, self._streams[stream], event.handle, 0)

    def wait_on_host(self, event: Handle) -> None:
        with self._in_context():
            call(cu.cuEventSynchronize, event.handle)

    def seconds_between(self, earlier: Handle, later: Handle) -> float:
        call(cu.cuEventSynchronize, later.handle)
        return float(call(cu.cuEventElapsedTime, earlier.handle, later.handle)) / 1e3

    def _recorded(self, stream: int, enqueue: Callable[[], None], is_body: bool) -> Any:
        """Ends the capture that the stream has begun, whatever happens. A node's body belongs to the node."""
        try:
            enqueue()
        except BaseException:
            status, graph = cu.cuStreamEndCapture(self._streams[stream])  # the first error is the one to tell
            if not status and not is_body:
                call(cu.cuGraphDestroy, graph)
            raise
        return call(cu.cuStreamEndCapture, self._streams[stream])

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Handle:
        if not hasattr(self, "_set_condition"):
            self._set_condition = self._load(SET_CONDITION)
        call(cu.cuStreamBeginCapture, self._streams[stream], _RELAXED)
        graph = self._recorded(stream, enqueue, is_body=False)
        try:
            return _Owned(call(cu.cuGraphInstantiate, graph, 0), self._dropped_graphs)
        finally:
            call(cu.cuGraphDestroy, graph)

    def launch_graph(self, graph: Handle, stream: int) -> None:
        call(cu.cuGraphLaunch, graph.handle, self._streams[stream])

    def _frontier(self, stream: int) -> tuple[Any, list[Any]]:
        """The graph that the stream records into, and the nodes that its next one follows."""
        _, _, graph, nodes, *_ = call(cu.cuStreamGetCaptureInfo, self._streams[stream])
        return graph, nodes

    def new_condition(self, stream: int) -> Handle:
        return call(cu.cuGraphConditionalHandleCreate, self._frontier(stream)[0], self._context, 0, 0)

    def set_condition(self, condition: Handle, test: Test, stream: int) -> None:
        words = int(condition), test.value.address, test.value.size, test.low, test.high, int(test.counts_down)
        self._launch(self._set_condition, words, stream)

    def conditional(
        self, condition: Handle, repeats: bool, stream: int, inner: int, enqueue: Callable[[], None]
    ) -> None:
        parameters, kinds = cu.CUgraphNodeParams(), cu.CUgraphConditionalNodeType
        parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        fields = parameters.conditional
        fields.handle, fields.size, fields.ctx = condition, 1, self._context
        fields.type = kinds.CU_GRAPH_COND_TYPE_WHILE if repeats else kinds.CU_GRAPH_COND_TYPE_IF
        graph, before = self._frontier(stream)
        node = call(cu.cuGraphAddNode, graph, before, None, len(before), parameters)
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        call(cu.cuStreamUpdateCaptureDependencies, self._streams[stream], [node], None, 1, replace)
        call(cu.cuStreamBeginCaptureToGraph, self._streams[inner], fields.phGraph_out[0], None, None, 0, _RELAXED)
        self._recorded(inner, enqueue, is_body=True)
