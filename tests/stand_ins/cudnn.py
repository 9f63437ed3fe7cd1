"""libcudnn's backend API, and the little of libcudart that its front end calls.

A descriptor is a table of attributes, by their numbers in cudnn_graph.h. Running a plan interprets its graph.
"""

import ctypes
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from stand_ins import device
from stand_ins.device import Session, behind, session_of
from stand_ins.shared_objects import SharedObject, constant_text, i32, put, words

BAD_PARAMETER, NOT_SUPPORTED = 2000, 3000
WORKSPACE_BYTES = 256
ENGINE_NOTES = [[0, 1], [5], [9]]  # it rounds to TF32; it is Winograd's; it keeps NaN

_DATA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 4: np.int32, 9: ml_dtypes.bfloat16, 10: np.int64, 11: bool}
_VALUE_TYPES = {0: "i8", 2: "?", 3: "i8", 4: "f4", 5: "f8", 6: "i8", 15: "i8"}  # all others are enums
_DESCRIPTOR = 15
_HEURISTIC_GRAPH, _HEURISTIC_RESULTS, _CONFIG_ENGINE, _CONFIG_WORKSPACE, _CONFIG_SHARED = 201, 202, 300, 303, 304
_PLAN_CONFIG, _PLAN_WORKSPACE, _OPERATIONS = 401, 402, 801
_ENGINE_GRAPH, _ENGINE_INDEX, _ENGINE_NOTES = 1300, 1301, 1303
_TYPE, _DIMS, _STRIDES, _UID, _IS_VIRTUAL, _IS_BY_VALUE = 901, 902, 903, 906, 907, 908
_PACK_UIDS, _PACK_ADDRESSES, _PACK_WORKSPACE = 1000, 1001, 1003

library, runtime = SharedObject("libcudnn.so.9", BAD_PARAMETER), SharedObject("libcudart.so.13")
export = library.export
engines_run = []


def install():
    runtime.load()
    handle = library.load()._handle
    import cudnn

    cudnn._pybind_module._set_dlhandle_cudnn(handle)  # it prefers the real library, if that is installed


@runtime.export
def cudaGetDevice(number):
    put(number, device.current_device(), i32)


@runtime.export
def cudaGetDeviceProperties(properties, number: i32):
    put(properties + 360, 9, i32)  # the major compute capability
    put(properties + 364, 0, i32)


export(lambda: 91200, "cudnnGetVersion")
export(lambda status: constant_text("an error of the stand-in"), "cudnnGetErrorString")
export(lambda text, size: put(text, 0, ctypes.c_char), "cudnnGetLastErrorString")


@export
def cudnnCreate(handle):
    put(handle, device.new_handle(Session()))


@export
def cudnnSetStream(handle, stream):
    session_of(handle).stream = stream


@export
def cudnnGetStream(handle, stream):
    put(stream, session_of(handle).stream)


@dataclass
class Descriptor:
    kind: int
    attributes: dict = field(default_factory=dict)

    def __getitem__(self, attribute):
        return self.attributes[attribute][0]

    def get(self, attribute, otherwise=None):
        return self.attributes.get(attribute, [otherwise])[0]


@export
def cudnnBackendCreateDescriptor(kind: i32, found):
    put(found, device.new_handle(Descriptor(kind)))


@export
def cudnnBackendDestroyDescriptor(handle):
    device.destroy(handle, Descriptor)


@export
def cudnnBackendSetAttribute(handle, attribute: i32, kind: i32, count, source):
    dtype = np.dtype(_VALUE_TYPES.get(kind, "i4"))
    values = np.frombuffer(ctypes.string_at(source, count * dtype.itemsize), dtype).tolist()
    values = [behind(x, Descriptor) for x in values] if kind == _DESCRIPTOR else values
    behind(handle, Descriptor).attributes[attribute] = values


@export
def cudnnBackendFinalize(handle):
    behind(handle, Descriptor)


def _answer(descriptor, attribute):
    if attribute == _HEURISTIC_RESULTS:
        graph = [descriptor[_HEURISTIC_GRAPH]]
        tables = ({_ENGINE_GRAPH: graph, _ENGINE_INDEX: [n], _ENGINE_NOTES: x} for n, x in enumerate(ENGINE_NOTES))
        return [Descriptor(3, {_CONFIG_ENGINE: [Descriptor(2, table)]}) for table in tables]
    fixed = {_CONFIG_WORKSPACE: [WORKSPACE_BYTES], _PLAN_WORKSPACE: [WORKSPACE_BYTES], _CONFIG_SHARED: [0]}
    return fixed.get(attribute) or descriptor.attributes.get(attribute, [])


@export
def cudnnBackendGetAttribute(handle, attribute: i32, kind: i32, room, count, destination):
    values, room = _answer(behind(handle, Descriptor), attribute), room * bool(destination)
    put(count, min(len(values), room) if room else len(values))
    if kind == _DESCRIPTOR:
        for empty, value in zip(words(destination, room), values, strict=False):
            behind(empty, Descriptor).attributes = value.attributes
    elif room:
        data = np.array(values[:room], _VALUE_TYPES.get(kind, "i4")).tobytes()
        ctypes.memmove(destination, data, len(data))


@export
def cudnnBackendExecute(handle, plan, pack):
    engine, pack = behind(plan, Descriptor)[_PLAN_CONFIG][_CONFIG_ENGINE], behind(pack, Descriptor)
    device.span(pack[_PACK_WORKSPACE], WORKSPACE_BYTES)
    tensors = _Tensors(dict(zip(pack.attributes[_PACK_UIDS], pack.attributes[_PACK_ADDRESSES], strict=True)))
    engines_run.append(engine[_ENGINE_INDEX])

    def run():
        for operation in engine[_ENGINE_GRAPH].attributes[_OPERATIONS]:
            _OPERATION_KINDS[operation.kind](operation, tensors)

    device.submit(session_of(handle).stream, run)


class _Tensors:
    def __init__(self, addresses):
        self._addresses, self._virtual = addresses, {}

    def _view(self, tensor):
        layout = _DATA_TYPES[tensor[_TYPE]], tensor.attributes[_DIMS], tensor.attributes[_STRIDES]
        return device.array(self._addresses[tensor[_UID]], *layout)

    def __getitem__(self, tensor):
        if tensor.get(_IS_BY_VALUE):
            dtype = np.dtype(_DATA_TYPES[tensor[_TYPE]])
            return np.frombuffer(ctypes.string_at(self._addresses[tensor[_UID]], dtype.itemsize), dtype).astype(float)
        return self._virtual[tensor[_UID]] if tensor.get(_IS_VIRTUAL) else self._view(tensor).astype(float)

    def __setitem__(self, tensor, values):
        if tensor.get(_IS_VIRTUAL):
            self._virtual[tensor[_UID]] = np.broadcast_to(values, tensor.attributes[_DIMS])
        else:
            self._view(tensor)[...] = values


def _convolution(settings, result, **given):
    """Any one of x, w and y from the other two, a tap at a time. `given` has the result's dimensions in its place."""
    dilation, step, after, before = (settings.attributes[attribute] for attribute in (102, 103, 104, 105))
    assert settings[101] == 1, "it would flip the filter"
    x, w, y = (np.zeros(given[name]) if name == result else given[name] for name in "xwy")
    inside = (..., *(slice(low, low + n) for low, n in zip(before, x.shape[2:], strict=True)))
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    features = w.shape[0] * w.shape[1] // x.shape[1]
    for group, tap in ((g, tap) for g in range(x.shape[1] // w.shape[1]) for tap in np.ndindex(w.shape[2:])):
        places = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in zip(tap, dilation, step, y.shape[2:])]  # noqa: B905
        outputs, inputs = (slice(group * n, (group + 1) * n) for n in (features, w.shape[1]))
        parts = {"x": x[:, inputs, *places], "w": w[outputs, :, *tap], "y": y[:, outputs]}
        axes = {"x": "ni" + "abc"[: len(tap)], "w": "oi", "y": "no" + "abc"[: len(tap)]}
        first, second = (name for name in "xwy" if name != result)
        parts[result] += np.einsum(f"{axes[first]},{axes[second]}->{axes[result]}", parts[first], parts[second])
    return {"x": x[inside], "w": w, "y": y}[result]


def _convolving(result, settings, **attributes):
    def run(operation, tensors):
        roles = {name: operation[attribute] for name, attribute in attributes.items()}
        given = {name: x.attributes[_DIMS] if name == result else tensors[x] for name, x in roles.items()}
        tensors[roles[result]] = _convolution(operation[settings], result, **given)

    return run


_POINTWISE = {
    0: np.add, 1: np.multiply, 6: np.divide, 9: np.subtract, 13: np.exp, 15: np.log, 21: np.positive,
    100: lambda x: np.maximum(x, 0), 303: np.greater_equal, 601: lambda x, y, mask: np.where(mask, x, y),
}  # fmt: skip


def _pointwise(operation, tensors):
    operands = [tensors[operation[attribute]] for attribute in (751, 752, 758) if attribute in operation.attributes]
    settings = operation[750]
    is_index = settings[0] == 501
    tensors[operation[753]] = (
        np.indices(operands[0].shape)[settings[9]] if is_index else _POINTWISE[settings[0]](*operands)
    )


def _matmul(operation, tensors):
    tensors[operation[1522]] = tensors[operation[1520]] @ tensors[operation[1521]]


def _reduction(operation, tensors):
    axes = tuple(d for d, n in enumerate(operation[1611].attributes[_DIMS]) if n == 1)
    reduce = {0: np.sum, 3: np.max}[operation[1612][1600]]
    tensors[operation[1611]] = reduce(tensors[operation[1610]], axes, keepdims=True)


def _layer_norm(operation, tensors):
    x, scale, bias, epsilon = (tensors[operation[attribute]] for attribute in (2002, 2005, 2006, 2007))
    assert operation[2000] == 0, "it is no layer norm"
    normal = (x - x.mean((1, 2, 3), keepdims=True)) / np.sqrt(x.var((1, 2, 3), keepdims=True) + epsilon)
    tensors[operation[2013]] = normal * scale + bias


_OPERATION_KINDS = {
    10: _convolving("y", 702, w=703, x=704, y=705),
    11: _convolving("w", 714, w=715, x=716, y=717),
    12: _convolving("x", 708, w=709, x=710, y=711),
    13: _pointwise,
    19: _matmul,
    22: _reduction,
    29: _layer_norm,
}
