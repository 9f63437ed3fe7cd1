"""What joins one GPU to the others of a run: NCCL's communicators, and NVSHMEM's symmetric memory.

Devices find each other through the host, by the mail that the CPU's devices use.
"""

import contextlib
import ctypes
import functools
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from thunkwright.backends.gpu.runtime.device import Gpu, count_gpus, find_gpu
from thunkwright.backends.gpu.runtime.pool import Block
from thunkwright.backends.gpu.vendor.base import LibraryError, MissingLibrary
from thunkwright.errors import DeviceError, Error
from thunkwright.interpreter.devices import current
from thunkwright.runtime.devices import mpi
from thunkwright.runtime.devices.device import Device

_SPIN_SECONDS = 1e-3
_NAP_SECONDS = 1e-4
_NVSHMEM_ID_BYTES = 128
_NVSHMEM_WITH_ID = 8  # NVSHMEMX_INIT_WITH_UNIQUEID

_failures = 0  # after one, devices may disagree on which communicators exist, so all start afresh


class Team(NamedTuple):
    """The devices of one communicator, by rank."""

    members: tuple[int, ...]
    purpose: Hashable = ""


def own_gpu(backend: str, device: Any = None) -> Gpu | None:
    """That of the device that this thread runs as, if it is one of several. A machine's ranks take GPUs in turn."""
    device = device or current.get(None)
    if isinstance(device, mpi.Rank):
        return find_gpu(backend, mpi.place_on_this_machine(device) % count_gpus(backend))
    return find_gpu(backend, device.number) if device and device.grid.devices > 1 else None


@functools.cache
def network_of(gpu: Gpu) -> "Network":
    return Network(gpu)


class Communicates(Protocol):
    def connect(self, network: "Network") -> None: ...


@contextlib.contextmanager
def connected(gpu: Gpu, operations: Sequence[Communicates]) -> Iterator[Callable[[int], None]]:
    """For one call. It gives the way to wait for a stream before the host reads from it."""
    global _failures
    if not operations:
        yield lambda stream: None
        return
    network = network_of(gpu)
    try:
        if network.failures != _failures:
            network.disconnect()
        for operation in operations:
            operation.connect(network)
        yield network.settle
        for stream in (gpu.main, *network.sending):
            network.settle(stream)
    except BaseException:
        _failures += network.device.grid.devices > 1
        network.disconnect()
        raise
    finally:
        network.sending.clear()
        network.own_mail.clear()


class _Checked:
    """A library's functions, whose failures become ours."""

    def __init__(self, name: str, bindings: Any) -> None:
        self._name, self.bindings = name, bindings

    def __getattr__(self, function: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                return getattr(self.bindings, function)(*arguments)
            except Error:
                raise
            except Exception as error:
                raise LibraryError(f"{self._name}'s {function} failed: {error}") from error

        return call


class Network:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.failures = gpu, _failures
        self.communicators: dict[Team, Any] = {}
        self.sending: dict[int, list[Block]] = {}  # what each stream of sends has still to read
        self.own_mail: dict[int, list[list[Block]]] = {}  # what the device has sent to itself, by channel
        self.symmetric = 0, 0  # the address and the size of NVSHMEM's memory
        self._nvshmem_devices = 0

    @property
    def device(self) -> Device:
        device = current.get(None)
        if not isinstance(device, Device):
            raise DeviceError("a collective needs a device", remedy="run it through thunkwright.compile")
        return device

    @functools.cached_property
    def nccl(self) -> _Checked:
        return _Checked("NCCL", self.gpu.driver.bindings("nccl"))

    @functools.cached_property
    def nvshmem(self) -> _Checked:
        return _Checked("NVSHMEM", self.gpu.driver.bindings("nvshmem"))

    def exchange(self, members: Sequence[int], parcels: Sequence[Any], label: str) -> list[Any]:
        """Through the host: a parcel for each member in, and one from each out."""
        for member, parcel in zip(members, parcels, strict=True):
            self.device.post(member, ("gpu", label), (parcel,))
        return [self.device.receive(member, ("gpu", label), label)[0] for member in members]

    def _shared(self, members: Sequence[int], make: Callable[[], bytes], label: str) -> bytes:
        """The first member's secret. All wait for all here, where a failure is noticed, and not in the library."""
        secret = make() if self.device.number == members[0] else b""
        return bytes(self.exchange(members, [secret] * len(members), label)[0])

    def join(self, team: Team) -> bool:
        """Whether this device has just made its end of the team's communicator."""
        if team in self.communicators or self.device.number not in team.members:
            return False
        nccl, rank = self.nccl, team.members.index(self.device.number)
        secret = self._shared(team.members, lambda: bytes(nccl.get_unique_id()), "the start of NCCL")
        self.communicators[team] = nccl.comm_init_rank(len(team.members), bytearray(secret), rank)
        return True

    def reserve_symmetric(self, size: int) -> None:
        """Leaves `symmetric` empty, with a warning, if NVSHMEM cannot be used."""
        devices = self.device.grid.devices
        if self._nvshmem_devices != devices:
            try:
                if not (self.gpu.driver.is_simulated or isinstance(self.device, mpi.Rank)):
                    raise MissingLibrary("NVSHMEM needs a process for each GPU")
                self._start_nvshmem(devices)
            except MissingLibrary as error:
                self.symmetric = 0, 0
                warnings.warn(f"{error.message}, so NCCL stands in for it", stacklevel=1)
                return
        if size > self.symmetric[1]:
            self._free_symmetric()
            if not (address := self.nvshmem.malloc(size)):
                raise LibraryError(f"NVSHMEM has no room for {size:,} bytes", remedy="raise NVSHMEM_SYMMETRIC_SIZE")
            self.symmetric = address, size

    def _start_nvshmem(self, devices: int) -> None:
        nvshmem, secret = self.nvshmem, ctypes.create_string_buffer(_NVSHMEM_ID_BYTES)

        def make() -> bytes:
            nvshmem.get_uniqueid(ctypes.addressof(secret))
            return secret.raw

        self._free_symmetric()
        secret.raw = self._shared(range(devices), make, "the start of NVSHMEM")
        attributes = nvshmem.InitAttr()
        nvshmem.set_attr_uniqueid_args(self.device.number, devices, ctypes.addressof(secret), attributes.ptr)
        nvshmem.hostlib_init_attr(_NVSHMEM_WITH_ID, attributes.ptr)
        self._nvshmem_devices = devices

    def _free_symmetric(self) -> None:
        (address, _), self.symmetric = self.symmetric, (0, 0)
        if address:
            self.nvshmem.free(address)

    def settle(self, stream: int) -> None:
        """A collective whose peer has failed never ends, so the host must not block on it."""
        device, start = self.device, time.monotonic()
        while not self.gpu.driver.is_idle(stream):
            if (now := time.monotonic()) - start > _SPIN_SECONDS:
                time.sleep(_NAP_SECONDS)
                device.watch("a collective", device.number, now)  # from now, as a busy GPU is no sign of a deadlock
                for communicator in self.communicators.values():
                    if status := self.nccl.comm_get_async_error(communicator):
                        raise device.failure(f"NCCL has failed on device {device.number}, with the status {status}")
                if now - start > device.timeout:
                    raise device.failure(
                        f"device {device.number} waited {device.timeout:g} s for its GPU",
                        "check that all devices take the same branches, or raise collective_timeout",
                    )

    def disconnect(self) -> None:
        self.failures, self._nvshmem_devices = _failures, 0
        while self.communicators:
            with contextlib.suppress(LibraryError):
                self.nccl.comm_abort(self.communicators.popitem()[1])
