"""libnccl, for devices that are threads of this process."""

import collections
import ctypes
import os
import queue
import threading
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stand_ins import device
from stand_ins.shared_objects import SharedObject, constant_text, i32, put

INVALID_ARGUMENT = 4
TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
OPERATORS = [np.add, np.multiply, np.fmax, np.fmin]
_PATIENCE_SECONDS = 20

library = SharedObject("libnccl.so.2", INVALID_ARGUMENT)
install, export = library.load, library.export
_mail = collections.defaultdict(queue.SimpleQueue)
_group = threading.local()


class UniqueId(ctypes.Structure):
    _fields_ = (("secret", ctypes.c_uint8 * 128),)


@dataclass
class Communicator:
    secret: bytes
    size: int
    rank: int

    def post(self, peer, data):
        _mail[self.secret, self.rank, peer].put(data.copy())

    def receive(self, peer):
        return _mail[self.secret, peer, self.rank].get(timeout=_PATIENCE_SECONDS)


def _finish(action):
    """Sends happen at once, and what waits for a peer at the end of the group."""
    if getattr(_group, "depth", 0):
        _group.actions.append(action)
    else:
        action()


def _open(handle, stream):
    device.outside_capture(stream)
    return device.behind(handle, Communicator)


def _collective(source, count, result, result_count, kind, handle, stream, combine):
    communicator, y = _open(handle, stream), device.array(result, TYPES[kind], (result_count,))
    peers = range(communicator.size)

    def run():
        for peer in peers:
            communicator.post(peer, device.array(source, TYPES[kind], (count,)))
        y[...] = combine([communicator.receive(peer) for peer in peers])

    _finish(run)


export(lambda status: constant_text("an error of the stand-in"), "ncclGetErrorString", "ncclGetLastError")


@export
def ncclGetVersion(version):
    put(version, 22809, i32)


@export
def ncclGetUniqueId(found):
    ctypes.memmove(found, os.urandom(128), 128)


@export
def ncclCommInitRank(found, size: i32, secret: UniqueId, rank: i32):
    assert 0 <= rank < size and any(secret.secret)
    put(found, device.new_handle(Communicator(bytes(secret), size, rank)))


@export
def ncclCommAbort(handle):
    device.destroy(handle, Communicator)


@export
def ncclCommGetAsyncError(handle, status):
    put(status, 0, i32)


@export
def ncclGroupStart():
    _group.depth, _group.actions = 1, []


@export
def ncclGroupEnd():
    _group.depth = 0
    for action in _group.actions:
        action()


@export
def ncclSend(source, count, kind: i32, peer: i32, handle, stream):
    _open(handle, stream).post(peer, device.array(source, TYPES[kind], (count,)))


@export
def ncclRecv(result, count, kind: i32, peer: i32, handle, stream):
    communicator, y = _open(handle, stream), device.array(result, TYPES[kind], (count,))
    _finish(lambda: np.copyto(y, communicator.receive(peer).reshape(count)))


@export
def ncclAllReduce(source, result, count, kind: i32, operator: i32, handle, stream):
    _collective(source, count, result, count, kind, handle, stream, OPERATORS[operator].reduce)


@export
def ncclReduceScatter(source, result, count, kind: i32, operator: i32, handle, stream):
    communicator = _open(handle, stream)

    def own_part(parts):
        return OPERATORS[operator].reduce(parts).reshape(-1, count)[communicator.rank]

    _collective(source, count * communicator.size, result, count, kind, handle, stream, own_part)


@export
def ncclAllGather(source, result, count, kind: i32, handle, stream):
    _collective(source, count, result, count * _open(handle, stream).size, kind, handle, stream, np.concatenate)


@export
def ncclBroadcast(source, result, count, kind: i32, root: i32, handle, stream):
    _collective(source, count, result, count, kind, handle, stream, lambda parts: parts[root])
