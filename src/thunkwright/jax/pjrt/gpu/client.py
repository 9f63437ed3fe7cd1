"""The client for GPUs: how its devices look, and what Python does for its buffers and calls."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from thunkwright.backends.gpu.runtime import arrays, dlpack
from thunkwright.backends.gpu.runtime.arrays import DeviceArray
from thunkwright.backends.gpu.runtime.calls import staying_on
from thunkwright.backends.gpu.runtime.device import Gpu, find_gpu
from thunkwright.backends.gpu.runtime.pool import Block
from thunkwright.backends.gpu.vendor.base import ALIGNMENT
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Shape
from thunkwright.jax.pjrt import api
from thunkwright.jax.pjrt.client import Client, failure_of
from thunkwright.jax.pjrt.core import events, table
from thunkwright.jax.pjrt.core.handles import Call, Device, DeviceBuffer, Memory
from thunkwright.jax.pjrt.gpu import entries, memory
from thunkwright.jax.pjrt.gpu.completions import Completions
from thunkwright.jax.pjrt.loaded import LoadedProgram
from thunkwright.jax.pjrt.program import Compiler
from thunkwright.jax.pjrt.records import Record, words_at
from thunkwright.jax.pjrt.topology import Topology
from thunkwright.support import provenance


class GpuClient(Client):
    """It has the names of JAX's own CUDA backend, by which libraries know a GPU."""

    platform, device_class = "cuda", "CudaDevice"
    version = f"thunkwright {provenance.VERSION}\ncuda 13000"
    memory_names = {kind: (kind.upper(), "CudaMemory") for kind in Client.memory_names}
    functions, other_exports = entries.ENTRIES, entries.OTHER_EXPORTS
    extensions = api.EXTENSIONS | {entries.STREAM_EXTENSION: entries.STREAM_FUNCTIONS}

    def __init__(self, backend: str, count: int, compiler: Compiler, stablehlo_version: Sequence[int]) -> None:
        self._gpus = [find_gpu(backend, number) for number in range(count)]
        for gpu in self._gpus:  # JAX takes all its GPUs for CUDA's, so a simulated one has to pass for that too
            gpu.driver.dlpack_device = dlpack.CUDA, gpu.number
        super().__init__(Topology.of_one_process(count), compiler, stablehlo_version)
        self._give_back = self._address(entries.give_back)
        self._share_event = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._address(events.share_event))
        self._conclude_event = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2)(self._address(entries.conclude_event))
        self._lasting_outcome = functools.cache(self._arena.data)  # a fault repeats itself in every later call
        self._completions = Completions(self._conclude)

    def _conclude(self, event: int, error: Exception | None) -> None:
        self._conclude_event(event, self._lasting_outcome(failure_of(error, owners=0)) if error else 0)

    def _gpu_of_device(self, device: int) -> Gpu:
        return self._gpus[Record(Device, device)["id"]]

    def _gpu_of(self, buffer: Record) -> Gpu:
        return self._gpu_of_device(Record(Memory, buffer["memory"])["device"])

    # Devices

    def name_model(self, address: int, _: int) -> None:
        args = Record(api.Args, address)
        kind = self._arena.sized(kind=self._gpu_of_device(args["handle"]).driver.model)
        args.set(first=kind["kind"], second=kind["kind_size"])

    def _attributes(self, args: Record) -> int:
        major, minor = divmod(self._gpu_of_device(args["handle"]).driver.architecture, 10)
        return self._arena.array(self._arena.named_value("compute_capability", f"{major}.{minor}"))

    def list_attributes_of_description(self, address: int, _: int) -> None:
        args = Record(api.Args, address)
        args.set(first=1, second=self._attributes(args))

    def list_attributes(self, address: int, _: int) -> None:
        """Their count is followed by what the client is to free, and the function with which."""
        start, attributes = api.Args.words["first"], self._attributes(Record(api.Args, address))
        words_at(address)[start : start + 4] = attributes, 1, 0, self._address(table.nothing)

    def name_stream(self, address: int, _: int) -> None:
        args = Record(entries.StreamArgs, address)
        args.set(stream=self._gpu_of_device(args["device"]).main)

    # Buffers

    def upload(self, buffer_address: int, address: int) -> None:
        buffer, args = Record(DeviceBuffer, buffer_address), Record(api.FromHostArgs, address)
        gpu, array = self._gpu_of(buffer), np.empty(0)
        if buffer["bytes"]:
            strides = words_at(args["strides"])[: args["stride_count"]] if args["stride_count"] else ()
            array = memory.on_host(buffer, args["data"], memory.dims_of(buffer), strides)
            array = array.transpose(memory.major_to_minor(buffer, buffer["order"]))
        with gpu.in_use():
            memory.Holder(buffer, gpu.upload(array), self._give_back)

    def download(self, buffer_address: int, target: int) -> None:
        """`target` holds the address on the host, and the order that is wanted there."""
        buffer, (address, order) = Record(DeviceBuffer, buffer_address), words_at(target)[:2]
        if not buffer["bytes"]:
            return
        gpu, dims = self._gpu_of(buffer), memory.dims_of(buffer)
        stored, wanted = (list(memory.major_to_minor(buffer, each)) for each in (buffer["order"], order))
        destination = memory.on_host(buffer, address, [dims[d] for d in wanted])
        staged = destination if stored == wanted else np.empty([dims[d] for d in stored], destination.dtype)
        with gpu.in_use():
            gpu.driver.download(staged, buffer["data"], gpu.main)
        if staged is not destination:
            destination[...] = staged.transpose([stored.index(d) for d in wanted])

    def copy(self, source_address: int, copy_address: int) -> None:
        source, copy = Record(DeviceBuffer, source_address), Record(DeviceBuffer, copy_address)
        array = DeviceArray(self._gpu_of(source), memory.block_of(source), (source["bytes"],), np.dtype(np.uint8))
        is_local = self._gpu_of(copy) is self._gpu_of(source)
        made = array.__deepcopy__() if is_local else arrays.place(array, self._gpu_of(copy))
        memory.Holder(copy, arrays.block_of(made.block_until_ready()), self._give_back)

    def borrow(self, buffer_address: int, address: int) -> None:
        """The lender has made our stream wait for the data. Memory that is not aligned is copied."""
        buffer, args = Record(DeviceBuffer, buffer_address), Record(api.ViewArgs, address)
        gpu, block = self._gpu_of(buffer), Block(args["data"], buffer["bytes"], None)
        with gpu.in_use():
            held = gpu.duplicate(block) if block.address % ALIGNMENT or not block.size else block
            gpu.driver.synchronize(gpu.main)
        block.owner = memory.Loan(args["give_back"], args["data"], args["lender"])  # only now that nothing can fail
        memory.Holder(buffer, held, self._give_back)

    def lend(self, buffer_address: int, _: int) -> None:
        """It waits for the device, so the borrower may use any stream."""
        buffer = Record(DeviceBuffer, buffer_address)
        if Record(Memory, buffer["memory"])["kind_id"]:
            raise UnsupportedError(
                "an array of a host's memory kind is on the GPU all the same, so DLPack would misdescribe it",
                remedy="put it in the memory kind device",
            )
        self._gpu_of(buffer).wait()
        memory.block_of(buffer).is_exported = True

    # Calls

    def enqueue(self, address: int, _: int) -> None:
        call = Record(Call, address)
        loaded, count = LoadedProgram.behind(call["loaded"]), call["argument_count"]
        handles = words_at(address + Call.size)[: count + call["result_count"]]
        buffers = [Record(DeviceBuffer, handle) for handle in handles]
        gpus, given = [self._gpus[id_] for id_ in loaded.program.devices], iter(buffers[:count])
        arguments = [
            [
                self._argument(next(given), shape, n in loaded.program.donated)
                for n, shape in enumerate(loaded.parameters)
            ]
            for _ in gpus
        ]
        loaded.take_callbacks(call)
        with staying_on(gpus[0]):
            results = loaded.program.executable.run_replicated(arguments)
        leaves = [leaf for result in results for leaf in (result if isinstance(result, tuple) else (result,))]
        for buffer, leaf in zip(buffers[count:], leaves, strict=True):
            memory.Holder(buffer, arrays.block_of(arrays.place(leaf, self._gpu_of(buffer))), self._give_back)
        self._completions.after_all_so_far(gpus, functools.partial(self._share_event, call["event"]))

    def _argument(self, buffer: Record, shape: Shape, is_donated: bool) -> DeviceArray:
        """The program may write one that is donated, so that is a copy unless this call is all that still uses it."""
        array = DeviceArray(self._gpu_of(buffer), memory.block_of(buffer), shape.dims, shape.dtype.numpy)
        return array.__deepcopy__() if is_donated and buffer["users"] > 1 else array
