"""What every device has, however it reaches the others: its number, its link, its handlers and its patience."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from thunkwright.errors import ArgumentError, DeviceError
from thunkwright.interpreter import devices as rules
from thunkwright.ir import Shape
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.arguments import checked_value
from thunkwright.runtime.core.language import WORD, Struct
from thunkwright.runtime.devices import messages
from thunkwright.runtime.devices.messages import Exchange, Fault, Link, Message
from thunkwright.runtime.host import address_of, aligned_zeros

Handlers = Mapping[str | int, Callable[..., Any]]


class Device:
    """A subclass supplies `post` and `collect`, and fills in its part of the link."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.grid, self.timeout = DeviceGrid(), 0.0
        self._handlers: Handlers = {}
        self._link = aligned_zeros(Link.size).view(np.int64)
        self.link_address = address_of(self._link)

    def __getitem__(self, field: str) -> int:
        return int(self._link[Link.words[field]])

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._link[Link.words[name]] = ctypes.c_int64(value).value  # MPI's handles come unsigned

    @contextlib.contextmanager
    def running(self, grid: DeviceGrid, handlers: Handlers, timeout: float) -> Iterator[None]:
        """Within this, programs on the calling thread run as this device."""
        self.grid, self._handlers, self.timeout = grid, handlers, timeout
        watch, outer = self._watch_native, rules.current.get(None)
        replica, partition = divmod(self.number, grid.partitions)
        self.set(number=self.number, replica=replica, partition=partition, devices=grid.devices, watch=id(watch))
        self.set(largest_message=messages.LARGEST_MESSAGE)
        token = rules.current.set(self)
        messages.bind(self.link_address)
        try:
            yield
        finally:
            rules.current.reset(token)
            messages.bind(outer.link_address if isinstance(outer, Device) else 0)

    def stop(self) -> None:
        """After this, native code moves none of this device's messages."""
        self.set(stopped=1)
        time.sleep(0)  # also keeps the store ahead of the load
        while self["busy"]:
            time.sleep(1e-4)

    def abandon(self) -> None:
        if self["first"]:
            messages.from_python(messages.abandon)(self.link_address)

    def post(self, peer: int, key: Hashable, parcel: Any) -> None:
        """Send without waiting. Parcels with one key arrive in order."""
        raise NotImplementedError

    def collect(self, peer: int, key: Hashable) -> Any:
        """The next parcel, or None if none comes soon."""
        raise NotImplementedError

    def receive(self, peer: int, key: Hashable, label: str) -> Any:
        since = time.monotonic()
        while (parcel := self.collect(peer, key)) is None:
            self.watch(label, peer, since)
        return parcel

    def watch(self, label: str, peer: int, since: float) -> None:
        """Called while nothing has moved `since` a time. It raises if the wait should end."""
        if time.monotonic() - since > self.timeout:
            raise self.failure(
                f"device {self.number} waited {self.timeout:g} s for device {peer} in {label}",
                "check that all devices run the same program and take the same branches, or raise collective_timeout",
            )

    def failure(self, message: str, remedy: str = "") -> BaseException:
        """The error to raise."""
        return DeviceError(message, remedy=remedy)

    def _watch_native(self) -> None:
        fault, awaited = self["fault"], self["awaited"]
        if fault == Fault.MEMORY or not awaited:
            raise self.failure(f"device {self.number} could not start a collective ({Fault(fault).name} fault)")
        label, peer = _label(_read(Message, awaited, "exchange")), _read(Message, awaited, "peer")
        if fault == Fault.MISMATCH:
            raise self.failure(*rules.mismatch(self.number, label, peer, _label(self["other_exchange"])))
        if fault == Fault.MPI:
            raise self.failure(f"MPI reported an error while device {self.number} waited for device {peer} in {label}")
        self.watch(label, peer, self["idle_since"] * 1e-9)

    def to_host(self, channel: str | int, value: Any, label: str) -> None:
        self._handler(channel, label, "device, value")(self.number, value)

    def from_host(self, channel: str | int, shape: Shape, label: str) -> Any:
        return checked_value(self._handler(channel, label, "device")(self.number), shape, f"the data of {label}")

    def _handler(self, channel: str | int, label: str, parameters: str) -> Callable[..., Any]:
        if channel not in self._handlers:
            remedy = f"set executable.handlers[{channel!r}] to a function of ({parameters})"
            raise ArgumentError(f"{label} has no handler on the host", remedy=remedy)
        return self._handlers[channel]


def _read(struct: type[Struct], address: int, field: str) -> int:
    return ctypes.c_int64.from_address(address + struct.words[field] * WORD).value


def _label(exchange: int) -> str:
    return ctypes.string_at(exchange + _read(Exchange, exchange, "label")).decode()
