"""Devices as threads of this process."""

import functools
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from thunkwright.errors import DeviceError, Error, LimitError
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.devices import messages, threads
from thunkwright.runtime.devices.device import Device, Handlers
from thunkwright.runtime.host import address_of, aligned_zeros
from thunkwright.support import cancelling

MOST_DEVICES = 1024
_LOOKS_BEFORE_DEADLOCK = 3
_WAKE_SECONDS = 0.1  # a signal that comes just before a wait begins does not end it


class Cluster:
    """One run of all the devices."""

    def __init__(self, grid: DeviceGrid, handlers: Handlers, timeout: float) -> None:
        if grid.devices > MOST_DEVICES:
            raise LimitError(f"one process can run {MOST_DEVICES} devices, not {grid.devices}", remedy="use MPI")
        self._settings, self._timeout = (grid, handlers, timeout), timeout
        self.pairs = aligned_zeros(grid.devices**2 * messages.Pair.size)
        self.devices = [_Thread(number, self) for number in range(grid.devices)]
        self.mail: dict[Hashable, queue.SimpleQueue[Any]] = {}
        self.errors: list[BaseException] = []  # the first is the cause of the others
        self._results: dict[int, Any] = {}
        self._waits: dict[int, tuple[float, str]] = {}  # since when each device has been stuck, and in what
        self._looks: dict[int, int] = {}  # how often each has tried again since `_waits` last changed
        self._lock = threading.Lock()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run_alone(self, call: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Device 0, on the calling thread."""
        with self.devices[0].running(*self._settings):
            return call(*arguments)

    def run(self, call: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """The caller only waits, so that Ctrl-C never takes buffers away from under a peer that is reading them."""
        try:
            for device, given in zip(self.devices, arguments, strict=True):
                threads.start(functools.partial(self._work, device, call, given), self._ended)
            self._wait()
        except BaseException as error:
            self.fail(error)
            raise
        if self.errors:
            raise self.errors[0]
        return [self._results[device.number] for device in self.devices]

    def _wait(self) -> None:
        """Until all have ended. After a failure, not for ever: a device in a long kernel does not notice one."""
        running, patience = len(self.devices), self._timeout
        while running and patience > 0:
            try:
                self._ended.get(timeout=_WAKE_SECONDS)
                running -= 1
            except queue.Empty:
                cancelling.check()
                patience -= _WAKE_SECONDS if self.errors else 0

    def _work(self, device: Device, call: Callable[..., Any], arguments: Sequence[Any]) -> None:
        try:
            with device.running(*self._settings), cancelling.watched_by(self._end_if_failed):
                result = call(*arguments)
            with self._lock:
                self._results[device.number], self._looks = result, {}
        except BaseException as error:
            if not isinstance(error, Error):
                error.add_note(f"on device {device.number}")
            elif not isinstance(error, DeviceError):
                error.message += f" (on device {device.number})"
            self.fail(error)
            device.abandon()

    def _end_if_failed(self) -> None:
        if self.errors:
            raise DeviceError("the device stopped, since the run has failed")

    def fail(self, error: BaseException) -> None:
        """End the run on every device. Once this returns, none reads the buffers of another."""
        self.errors.append(error)
        for device in self.devices:
            device.stop()

    def is_deadlocked(self, number: int, since: float, place: str) -> bool:
        """Whether all devices that still run have tried again and again, with none getting any further."""
        with self._lock:
            if self._waits.get(number) != (since, place):
                self._waits[number], self._looks = (since, place), {}
            self._looks[number] = self._looks.get(number, 0) + 1
            running = [device.number for device in self.devices if device.number not in self._results]
            return all(self._looks.get(other, 0) >= _LOOKS_BEFORE_DEADLOCK for other in running)

    def states(self) -> str:
        numbers = range(len(self.devices))
        return "; ".join(f"device {n} {'has finished' if n in self._results else self._waits[n][1]}" for n in numbers)


class _Thread(Device):
    def __init__(self, number: int, cluster: Cluster) -> None:
        super().__init__(number)
        self._cluster = cluster
        self.set(pairs=address_of(cluster.pairs))

    def _mailbox(self, *key: Hashable) -> "queue.SimpleQueue[Any]":
        return self._cluster.mail.setdefault(key, queue.SimpleQueue())

    def post(self, peer: int, key: Hashable, parcel: Any) -> None:
        self._mailbox(self.number, peer, key).put(parcel)

    def collect(self, peer: int, key: Hashable) -> Any:
        try:
            return None if self["stopped"] else self._mailbox(peer, self.number, key).get(True, messages.WATCH_SECONDS)
        except queue.Empty:
            return None

    def watch(self, label: str, peer: int, since: float) -> None:
        if self._cluster.errors:
            raise self.failure(f"device {self.number} stopped in {label}, since another failed")
        if self._cluster.is_deadlocked(self.number, since, f"waits for device {peer} in {label}"):
            remedy = "have all devices take the same branches and turns, and put a send before the recv-done for it"
            raise self.failure(f"the devices are deadlocked: {self._cluster.states()}", remedy)
        super().watch(label, peer, since)

    def failure(self, message: str, remedy: str = "") -> BaseException:
        self._cluster.fail(error := super().failure(message, remedy))
        return error
