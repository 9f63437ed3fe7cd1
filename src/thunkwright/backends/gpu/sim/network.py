"""NCCL and NVSHMEM for simulated devices: the functions that we call, computed from the same arguments.

The data goes by the host's mail, on which the devices of a communicator share one address. Devices that disagree on
a call fail, where real ones would hang.
"""

import ctypes
import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from thunkwright.backends.gpu.operations.reductions import NCCL_OPERATORS, NCCL_TYPES, NVSHMEM_TYPES, NVSHMEM_WORLD
from thunkwright.backends.gpu.runtime.driver import Region
from thunkwright.backends.gpu.sim.driver import SimulatedDriver
from thunkwright.backends.gpu.sim.order import SimulatedFault
from thunkwright.interpreter.devices import current
from thunkwright.ir import DType
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.devices.device import Device

_ID_BYTES = 128
_UFUNCS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.fmax, "min": np.fmin}


def _new_secret() -> bytes:
    """It begins with the number of the device that will introduce the others."""
    return current.get().number.to_bytes(4) + os.urandom(_ID_BYTES - 4)


def _reduced(parts: Sequence[Array], dtype: DType, operator: str) -> Array:
    with np.errstate(all="ignore"):
        total: Array = functools.reduce(_UFUNCS[operator], [part.view(dtype.numpy) for part in parts])
    return total.view(np.uint8)


class _Communicator(NamedTuple):
    secret: bytes
    rank: int
    devices: tuple[int, ...]  # by rank

    @classmethod
    def meet(cls, secret: bytes, rank: int, size: int) -> "_Communicator":
        device, host, label = current.get(), int.from_bytes(secret[:4]), "the start of a communicator"
        assert isinstance(device, Device)
        device.post(host, (secret, "rank"), (rank,))
        ranks: dict[int, int] = {}
        since = time.monotonic()
        while device.number == host and len(ranks) < size:
            device.watch(label, host, since)
            for peer in range(device.grid.devices):
                if len(ranks) < size and peer not in ranks and (parcel := device.collect(peer, (secret, "rank"))):
                    ranks[peer], since = parcel[0], time.monotonic()
        if ranks and sorted(ranks.values()) != list(range(size)):
            raise SimulatedFault(f"a communicator of {size} has the ranks {sorted(ranks.values())}")
        for member in ranks:
            device.post(member, (secret, "members"), tuple(sorted(ranks, key=ranks.__getitem__)))
        return cls(secret, rank, device.receive(host, (secret, "members"), label))

    def post(self, peer: int, call: str, data: Any) -> None:
        current.get().post(self.devices[peer], self.secret, (call, data))

    def receive(self, peer: int, call: str) -> Any:
        device = current.get()
        theirs, data = device.receive(self.devices[peer], self.secret, call)
        if theirs != call:
            raise device.failure(f"device {device.number} is in {call}, but device {self.devices[peer]} is in {theirs}")
        return data

    def gather(self, call: str, data: Any) -> list[Any]:
        for peer in range(len(self.devices)):
            self.post(peer, call, data)
        return [self.receive(peer, call) for peer in range(len(self.devices))]


class Nccl:
    def __init__(self, driver: SimulatedDriver) -> None:
        self._driver = driver
        self._waiting: list[Callable[[], None]] | None = None  # in a group: all but the sends, which go first

    def get_unique_id(self) -> bytes:
        return _new_secret()

    def comm_init_rank(self, size: int, secret: bytearray, rank: int) -> _Communicator:
        return _Communicator.meet(bytes(secret), rank, size)

    def comm_abort(self, communicator: _Communicator) -> None:
        self._waiting = None

    def group_start(self) -> None:
        self._waiting = []

    def group_end(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for action in waiting:
            action()

    def _submit(self, stream: int, call: str, regions: Sequence[Region], work: Callable[..., object]) -> None:
        self._driver.outside_capture(stream, call)
        if self._waiting is None:
            self._driver.submit(stream, call, regions, work)
        else:
            self._waiting.append(functools.partial(self._driver.submit, stream, call, regions, work))

    def _collective(
        self,
        call: str,
        x: Region,
        y: Region,
        combine: Callable[[list[Array]], Array],
        communicator: _Communicator,
        stream: int,
    ) -> None:
        def work(source: Array, destination: Array) -> None:
            destination[:] = combine(communicator.gather(call, source.copy()))

        self._submit(stream, call, [x, y._replace(is_written=True)], work)

    def all_reduce(self, x: int, y: int, count: int, kind: int, operator: int, *where: Any) -> None:
        dtype, name = NCCL_TYPES[kind], NCCL_OPERATORS[operator]
        call, size = f"all-reduce ({name} of {count} {dtype})", count * dtype.size
        self._collective(call, Region(x, size), Region(y, size), lambda parts: _reduced(parts, dtype, name), *where)

    def reduce_scatter(self, x: int, y: int, count: int, kind: int, operator: int, *where: Any) -> None:
        dtype, name, (_, rank, devices) = NCCL_TYPES[kind], NCCL_OPERATORS[operator], where[0]
        call, size = f"reduce-scatter ({name} to {count} {dtype})", count * dtype.size
        regions = Region(x, size * len(devices)), Region(y, size)
        self._collective(call, *regions, lambda parts: _reduced(parts, dtype, name)[rank * size :][:size], *where)

    def all_gather(self, x: int, y: int, count: int, kind: int, communicator: _Communicator, stream: int) -> None:
        size = count * NCCL_TYPES[kind].size
        regions = Region(x, size), Region(y, size * len(communicator.devices))
        self._collective(f"all-gather ({size} bytes)", *regions, np.concatenate, communicator, stream)

    def broadcast(self, x: int, y: int, count: int, kind: int, root: int, *where: Any) -> None:
        size = count * NCCL_TYPES[kind].size
        call = f"broadcast ({size} bytes from rank {root})"
        self._collective(call, Region(x, size), Region(y, size), lambda parts: parts[root], *where)

    def send(self, x: int, count: int, kind: int, peer: int, communicator: _Communicator, stream: int) -> None:
        call = f"a transfer ({count} {NCCL_TYPES[kind]})"
        region = Region(x, count * NCCL_TYPES[kind].size)
        self._driver.submit(stream, call, [region], lambda source: communicator.post(peer, call, source.copy()))

    def recv(self, y: int, count: int, kind: int, peer: int, communicator: _Communicator, stream: int) -> None:
        call = f"a transfer ({count} {NCCL_TYPES[kind]})"
        region = Region(y, count * NCCL_TYPES[kind].size, True)
        self._submit(stream, call, [region], lambda array: np.copyto(array, communicator.receive(peer, call)))


class Nvshmem:
    """A put only arrives at the next barrier."""

    def __init__(self, driver: SimulatedDriver) -> None:
        self._driver = driver
        self._heap = Region(0, 0)
        self._puts: list[tuple[int, int, Array]] = []  # each a device, an offset and bytes

    def InitAttr(self) -> Any:
        return SimpleNamespace(ptr=1)

    def get_uniqueid(self, address: int) -> None:
        ctypes.memmove(address, _new_secret(), _ID_BYTES)

    def set_attr_uniqueid_args(self, rank: int, size: int, secret: int, attributes: int) -> None:
        self._arguments = ctypes.string_at(secret, _ID_BYTES), rank, size

    def hostlib_init_attr(self, flags: int, attributes: int) -> None:
        self._world, self._puts = _Communicator.meet(*self._arguments), []

    def malloc(self, size: int) -> int:
        self._world.gather(f"nvshmem_malloc ({size} bytes)", None)
        self._heap = Region(self._driver.allocate(size) or 0, size)
        return self._heap.address

    def free(self, address: int) -> None:
        self._driver.free([address])
        self._heap = Region(0, 0)

    def _offset(self, address: int, size: int) -> int:
        if not 0 <= (offset := address - self._heap.address) <= self._heap.size - size:
            raise SimulatedFault(f"NVSHMEM is given {size} bytes that are not in its symmetric memory")
        return offset

    def putmem_on_stream(self, y: int, x: int, size: int, peer: int, stream: int) -> None:
        offset = self._offset(y, size)
        self._driver.submit(stream, "a put", [Region(x, size)], lambda a: self._puts.append((peer, offset, a.copy())))

    def barrier_all_on_stream(self, stream: int) -> None:
        def work(heap: Array) -> None:
            own, self._puts = self._puts, []
            for puts in self._world.gather("nvshmem_barrier_all", own):
                for peer, offset, data in puts:
                    if peer == self._world.rank:
                        heap[offset:][: data.size] = data

        self._driver.submit(stream, "a barrier", [self._heap._replace(is_written=True)], work)

    def __getattr__(self, name: str) -> Callable[..., None]:
        found = re.fullmatch(r"(\w+)_(sum|min|max)_reduce_on_stream", name)
        dtype = next((dtype for dtype, word in NVSHMEM_TYPES.items() if found and word == found[1]), None)
        if not found or dtype is None:
            raise AttributeError(name)

        def reduce(team: int, y: int, x: int, count: int, stream: int) -> None:
            size = count * dtype.size
            call = f"{name} ({count} from {self._offset(x, size)} to {self._offset(y, size)})"
            if team != NVSHMEM_WORLD:
                raise SimulatedFault(f"NVSHMEM has no team {team}")

            def work(source: Array, destination: Array) -> None:
                destination[:] = _reduced(self._world.gather(call, source.copy()), dtype, found[2])

            self._driver.submit(stream, call, [Region(x, size), Region(y, size, True)], work)

        return reduce
