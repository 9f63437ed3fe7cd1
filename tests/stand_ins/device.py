"""What all the stand-ins share: memory, handles, contexts and streams. Work runs as soon as it is given."""

import itertools
import threading
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from thunkwright.backends.gpu.runtime.driver import Region
from thunkwright.backends.gpu.sim.memory import Memory

CUDA_TYPES = {
    0: np.float32, 1: np.float64, 2: np.float16, 3: np.int8, 4: np.complex64, 5: np.complex128, 10: np.int32,
    14: ml_dtypes.bfloat16, 28: ml_dtypes.float8_e4m3fn, 29: ml_dtypes.float8_e5m2,
}  # fmt: skip

memory = Memory()
objects = {}
_numbers = itertools.count(0x1000, 16)
_thread = threading.local()


def new_handle(thing):
    objects[handle := next(_numbers)] = thing
    return handle


def behind(handle, kind):
    assert isinstance(thing := objects.get(handle), kind), f"{handle:#x} is no live {kind.__name__}"
    return thing


def destroy(handle, kind):
    behind(handle, kind)
    del objects[handle]


def contexts():
    """This thread's stack of them. A context is the number of its device, plus one."""
    return vars(_thread).setdefault("contexts", [])


def current_device():
    assert contexts(), "no context is current"
    return contexts()[-1] - 1


@dataclass
class Graph:
    actions: list = field(default_factory=list)

    def run(self):
        for action in self.actions:
            action()


@dataclass
class Stream:
    device: int
    capture: Graph | None = None


def stream_of(handle):
    stream = behind(handle, Stream)
    assert stream.device == current_device(), "the stream is of another device"
    return stream


def submit(handle, action):
    if graph := stream_of(handle).capture:
        graph.actions.append(action)
    else:
        action()


def outside_capture(handle):
    assert not stream_of(handle).capture, "a graph cannot record this"


def span(address, size):
    """It fails unless the bytes are within one allocation."""
    return memory.bytes(Region(address, size))


def array(address, dtype, dims, strides=None):
    """Strides count elements."""
    size = np.dtype(dtype).itemsize
    assert address % size == 0, "misaligned"
    strides = strides or [int(np.prod(dims[d + 1 :])) for d in range(len(dims))]
    reach = 1 + sum((n - 1) * stride for n, stride in zip(dims, strides, strict=True))
    return np.ndarray(dims, dtype, span(address, reach * size), strides=[size * stride for stride in strides])


def matrices(address, dtype, rows, columns, leading, stride=0, batch=1):
    assert leading >= rows, "the leading dimension is too small"
    return array(address, dtype, (batch, rows, columns), (stride, 1, leading))


def widened(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


@dataclass
class Session:
    """A library's handle."""

    device: int = field(default_factory=current_device)
    stream: int = 0
    workspace: tuple = (0, 0)


def session_of(handle):
    session = behind(handle, Session)
    assert session.device == current_device(), "the handle is of another device"
    return session
