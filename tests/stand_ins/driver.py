"""libcuda, for three cards. It knows our own PTX by its text, and runs that kernel in the simulator."""

import copy
import ctypes
import dataclasses
import functools
import os
import re
import time

import numpy as np

from stand_ins import device
from stand_ins.device import Graph, Stream, behind, new_handle, span, stream_of, submit
from stand_ins.shared_objects import SharedObject, constant_text, i32, put, words
from thunkwright.backends.gpu.kernels import ptx
from thunkwright.backends.gpu.sim import blocks

OUT_OF_MEMORY, INVALID_VALUE, NO_DEVICE, NOT_FOUND = 2, 1, 100, 500
ATTRIBUTES = {13: 1_980_000, 16: 132, 36: 2_619_000, 37: 5120, 75: 9, 76: 0}  # those of an H100
CONDITIONAL_NODE, WHILE = 13, 1

library = SharedObject("libcuda.so.1")
export = library.export
_kernels = {}  # by their PTX
_sizes = {}  # of allocations


def install():
    compile_kernels = ptx.compile_kernels

    def remembering(kernels, target):
        codes = compile_kernels(kernels, target)
        _kernels.update({code.text: (kernel, target) for code, kernel in zip(codes, kernels, strict=True)})
        return codes

    ptx.compile_kernels = remembering
    library.load()


@export
def cuGetProcAddress_v2(name: ctypes.c_char_p, found, version: i32, flags, status):
    put(found, address := library.addresses.get(name.decode(), 0))
    put(status, not address, i32)


@export
def cuDriverGetVersion(version):
    put(version, 13000, i32)


@export
def cuGetErrorString(status: i32, text):
    put(text, constant_text(f"status {status} of the stand-in"))


@export
def cuInit(flags: i32):
    return NO_DEVICE * (os.environ.get("CUDA_VISIBLE_DEVICES") == "")


@export
def cuDeviceGetCount(count):
    put(count, 3, i32)


@export
def cuDeviceGet(found, number: i32):
    put(found, number, i32)


@export
def cuDeviceGetName(name, room: i32, number: i32):
    ctypes.memmove(name, b"stand-in\0", 9)


@export
def cuDeviceGetAttribute(value, attribute: i32, number: i32):
    put(value, ATTRIBUTES[attribute], i32)


@export
def cuDevicePrimaryCtxRetain(context, number: i32):
    put(context, number + 1)


@export
def cuCtxPushCurrent(context):
    device.contexts().append(context)


@export
def cuCtxPopCurrent(context):
    put(context, device.contexts().pop())


@export
def cuCtxGetDevice(number):
    put(number, device.current_device(), i32)


@export
def cuCtxSynchronize():
    here = device.current_device()
    assert not any(x.capture for x in list(device.objects.values()) if isinstance(x, Stream) and x.device == here)


# Memory


@export
def cuMemGetInfo(free, total):
    put(free, device.memory.total - device.memory.used)
    put(total, device.memory.total)


@export
def cuMemAlloc(found, size):
    device.current_device()
    if (address := device.memory.allocate(size)) is None:
        return OUT_OF_MEMORY
    _sizes[address] = size
    return put(found, address)


@export
def cuMemFree(address):
    device.memory.free(address)
    del _sizes[address]


@export
def cuPointerGetAttribute(value, attribute: i32, address):
    return INVALID_VALUE  # no memory of the host is pinned


@export
def cuMemcpyHtoDAsync(destination, source, size, stream):
    device.outside_capture(stream)
    ctypes.memmove(span(destination, size).ctypes.data, source, size)


@export
def cuMemcpyDtoHAsync(destination, source, size, stream):
    device.outside_capture(stream)
    ctypes.memmove(destination, span(source, size).ctypes.data, size)


@export
def cuMemcpyDtoDAsync(destination, source, size, stream):
    assert abs(destination - source) >= size, "the copy overlaps its source"
    submit(stream, functools.partial(np.copyto, span(destination, size), span(source, size)))


@export
def cuMemsetD8Async(address, byte: ctypes.c_uint8, count, stream):
    submit(stream, functools.partial(span(address, count).fill, byte))


@export
def cuMemsetD32Async(address, word: ctypes.c_uint32, count, stream):
    submit(stream, functools.partial(device.array(address, np.uint32, (count,)).fill, word))


# Kernels


@dataclasses.dataclass
class Module:
    text: str

    @functools.cached_property
    def simulated(self):
        kernel, target = _kernels[self.text]
        return blocks.load(blocks.build([kernel], target))[0]

    @functools.cached_property
    def parameter_bytes(self):
        declared = re.search(r"\.entry [^(]*\(([^)]*)\)", self.text)[1]
        return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]


@export
def cuModuleLoadDataEx(module, image: ctypes.c_char_p, count: i32, options, values):
    device.current_device()
    put(module, new_handle(Module(image.decode())))


@export
def cuModuleUnload(module):
    device.destroy(module, Module)


@export
def cuModuleGetFunction(function, module, name: ctypes.c_char_p):
    put(function, module)
    return NOT_FOUND * (f".entry {name.decode()}(" not in behind(module, Module).text)


@export
def cuFuncSetAttribute(function, attribute: i32, value: i32):
    behind(function, Module)


@export
def cuFuncGetParamInfo(function, number, offset, size):
    sizes = behind(function, Module).parameter_bytes
    return put(size, sizes[number]) if number < len(sizes) else INVALID_VALUE


@export
def cuLaunchKernel(
    function, gx: i32, gy: i32, gz: i32, bx: i32, by: i32, bz: i32, shared: i32, stream, parameters, extra
):
    module = behind(function, Module)
    arguments = [words(where, 1)[0] for where in words(parameters, len(module.parameter_bytes))]
    if "cudaGraphSetConditional" in module.text:
        return submit(stream, functools.partial(_set_condition, *arguments))
    simulated = copy.copy(module.simulated)
    assert gx > 0 and (gy, gz, bx, by, bz) == (1, 1, simulated.kernel.threads, 1, 1) and not extra
    simulated.kernel = dataclasses.replace(simulated.kernel, tasks=gx)
    return submit(stream, functools.partial(simulated.launch, list(map(_rest_of_allocation, arguments))))


def _rest_of_allocation(address):
    start = max(start for start in list(_sizes) if start <= address)
    assert address % 16 == 0 and address <= start + _sizes[start], f"{address:#x} is no aligned place on the device"
    return address, start + _sizes[start] - address


# Streams and events


@dataclasses.dataclass
class Event:
    is_timed: bool
    graph: Graph | None = None
    time: float | None = None


@export
def cuStreamCreate(stream, flags: i32):
    assert flags == 1, "it would wait for the default stream"
    put(stream, new_handle(Stream(device.current_device())))


def _wait_for_stream(stream):
    device.outside_capture(stream)


export(_wait_for_stream, "cuStreamSynchronize", "cuStreamQuery")


@export
def cuEventCreate(event, flags: i32):
    put(event, new_handle(Event(is_timed=not flags & 2)))


@export
def cuEventRecord(handle, stream):
    event = behind(handle, Event)
    event.graph, event.time = stream_of(stream).capture, time.perf_counter()


@export
def cuStreamWaitEvent(handle, event, flags: i32):
    stream, graph = stream_of(handle), behind(event, Event).graph
    assert stream.capture is None or stream.capture is graph, "the event is from outside this capture"
    stream.capture = graph


@export
def cuEventSynchronize(event):
    assert behind(event, Event).graph is None


@export
def cuEventElapsedTime(milliseconds, start, end):
    start, end = behind(start, Event), behind(end, Event)
    assert start.is_timed and end.is_timed
    put(milliseconds, 1e3 * (end.time - start.time), ctypes.c_float)


# Graphs


@dataclasses.dataclass
class Condition:
    graph: Graph | None  # until it has its node
    is_set: bool = False


class ConditionalNode(ctypes.Structure):
    _fields_ = (
        ("node_type", i32), ("reserved", i32 * 3), ("condition", ctypes.c_int64), ("type", i32), ("size", i32),
        ("bodies", ctypes.c_int64), ("context", ctypes.c_int64),
    )  # fmt: skip


def _handle_of(graph):
    return next(handle for handle, thing in list(device.objects.items()) if thing is graph)


def _set_condition(condition, address, size, low, high, counts_down):
    value = device.array(address, f"u{size}", (1,))
    behind(condition, Condition).is_set = low <= int(value[0]) <= high
    value -= counts_down


@export
def cuStreamBeginCapture(stream, mode: i32):
    cuStreamBeginCaptureToGraph(stream, new_handle(Graph()), 0, 0, 0, mode)


@export
def cuStreamBeginCaptureToGraph(stream, graph, dependencies, edges, count, mode: i32):
    device.outside_capture(stream)
    stream_of(stream).capture = behind(graph, Graph)


@export
def cuStreamEndCapture(stream, found):
    put(found, _handle_of(graph := stream_of(stream).capture))
    for other in list(device.objects.values()):
        if isinstance(other, Stream) and other.capture is graph:
            other.capture = None


@export
def cuStreamGetCaptureInfo(stream, status, number, graph, dependencies, edges, count):
    put(status, 1, i32)
    put(graph, _handle_of(stream_of(stream).capture))
    put(count, 0)


@export
def cuStreamUpdateCaptureDependencies(stream, nodes, edges, count, flags: i32):
    assert stream_of(stream).capture and count == flags == 1
    behind(words(nodes, 1)[0], ConditionalNode)


@export
def cuGraphConditionalHandleCreate(condition, graph, context, default: i32, flags: i32):
    assert context == device.contexts()[-1]
    put(condition, new_handle(Condition(behind(graph, Graph))))


@export
def cuGraphAddNode(found, graph, dependencies, edges, count, parameters):
    node, body = ConditionalNode.from_address(parameters), Graph()
    condition, repeats = behind(node.condition, Condition), node.type == WHILE
    assert (node.node_type, node.size, node.context) == (CONDITIONAL_NODE, 1, device.contexts()[-1])
    assert condition.graph is behind(graph, Graph), "the condition is another graph's, or has been used"

    def run():
        while condition.is_set:
            body.run()
            if not repeats:
                break

    condition.graph.actions.append(run)
    condition.graph, node.body = None, ctypes.c_int64(new_handle(body))
    node.bodies = ctypes.addressof(node.body)
    put(found, new_handle(node))


def _instantiate(found, graph, flags):
    put(found, new_handle(Graph(list(behind(graph, Graph).actions))))


export(_instantiate, "cuGraphInstantiateWithFlags", "cuGraphInstantiate")
export(lambda graph: device.destroy(graph, Graph), "cuGraphDestroy", "cuGraphExecDestroy")


@export
def cuGraphLaunch(graph, stream):
    device.outside_capture(stream)
    behind(graph, Graph).run()
