"""Devices as threads of this process."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from thunkwright.errors import DeviceError, Error
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.devices import threads
from thunkwright.runtime.devices.device import Device, Handlers, name_of
from thunkwright.runtime.devices.routes import Placement, Routes
from thunkwright.support import cancelling

_LOOKS_BEFORE_DEADLOCK = 3
_WAKE_SECONDS = 0.1  # a signal that comes just before a wait begins does not end it


class Cluster:
    """The devices that this process has in a run. Python starts them, so they can call it."""

    def __init__(
        self, grid: DeviceGrid, handlers: Handlers, timeout: float, placement: Placement | None = None
    ) -> None:
        placement = placement or Placement.in_one_process(grid.devices)
        self.routes, self._timeout = Routes(placement), timeout
        self.devices = [_Thread(number, self) for number in placement.own_devices]
        for device in self.devices:
            device.prepare(grid, handlers, timeout)
        self.errors: list[BaseException] = []  # the first is the cause of the others
        self._results: dict[int, Any] = {}
        self._waits: dict[int, tuple[float, str]] = {}  # since when each device has been stuck, and in what
        self._running: list[int] = []
        self._looks: dict[int, int] = {}  # how often each has tried again since those two last changed
        self._lock = threading.Lock()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run_alone(self, call: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """The first device, on the calling thread."""
        with self.devices[0].running():
            return call(*arguments)

    def run(self, call: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """The caller only waits, so that Ctrl-C never takes buffers away from under a peer that is reading them."""
        with self.routes.connection.claimed() if self.routes.connection else contextlib.nullcontext():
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
            with device.running(), cancelling.watched_by(self._end_if_failed):
                self._results[device.number] = call(*arguments)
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
        if self.routes.connection:
            self.routes.connection.give_up()

    def serve(self, task: Callable[[], None]) -> None:
        """Do what a device's native code asks for. An exception leaves through that code."""
        task()

    def is_deadlocked(self, number: int, since: float, place: str) -> bool:
        """Whether all devices that still run have tried again and again, with none getting any further."""
        if self.routes.connection:
            return False  # a device of another process may yet come
        with self._lock:
            running = [device.number for device in self.devices if not device.link["has_finished"]]
            if self._waits.get(number) != (since, place) or running != self._running:
                self._waits[number], self._running, self._looks = (since, place), running, {}
            self._looks[number] = self._looks.get(number, 0) + 1
            return all(self._looks.get(other, 0) >= _LOOKS_BEFORE_DEADLOCK for other in running)

    def states(self) -> str:
        numbers = [device.number for device in self.devices]
        return "; ".join(f"device {n} {self._waits[n][1] if n in self._running else 'has finished'}" for n in numbers)


class _Thread(Device):
    def __init__(self, number: int, cluster: Cluster) -> None:
        super().__init__(number, cluster.routes)
        self._cluster = cluster

    def serve(self, task: Callable[[], None]) -> None:
        self._cluster.serve(task)

    def watch(self, label: str, peer: int, since: float) -> None:
        if self._cluster.errors:
            raise self.failure(f"device {self.number} stopped in {label}, since another failed")
        if self._cluster.is_deadlocked(self.number, since, f"waits for {name_of(peer)} in {label}"):
            remedy = "have all devices take the same branches and turns, and put a send before the recv-done for it"
            raise self.failure(f"the devices are deadlocked: {self._cluster.states()}", remedy)
        super().watch(label, peer, since)

    def failure(self, message: str, remedy: str = "") -> BaseException:
        self._cluster.fail(error := super().failure(message, remedy))
        return error
