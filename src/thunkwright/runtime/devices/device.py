"""What every device has: its number, its link, its mail, its handlers and its patience."""

import contextlib
import ctypes
import functools
import queue
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from thunkwright.errors import ArgumentError, DeviceError
from thunkwright.interpreter import devices as rules
from thunkwright.ir import Shape
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.arguments import checked_value
from thunkwright.runtime.devices import links, messages
from thunkwright.runtime.devices.connection import NAP_SECONDS
from thunkwright.runtime.devices.links import WATCH_SECONDS, WHOLE_GROUP, Exchange, Fault, Link, Message, Role
from thunkwright.runtime.devices.mpi_calls import Group
from thunkwright.runtime.devices.routes import Routes
from thunkwright.runtime.devices.structs import OwnedStruct, read

Handlers = Mapping[str | int, Callable[..., Any]]


class Device:
    def __init__(self, number: int, routes: Routes) -> None:
        self.number, self.routes = number, routes
        self.grid, self.timeout = DeviceGrid(), 0.0
        self.link = OwnedStruct(Link, number=number, **routes.link_fields())
        self.has_posted = False  # a parcel to another process, in this run
        self._handlers: Handlers = {}
        self._sends: list[tuple[int, Any]] = []  # the peer and the request of each that is under way
        self._groups: list[OwnedStruct] = []
        self._for_native_code = [functools.partial(self.serve, task) for task in (self._watch_native, self._join)]
        self.link.set(watch=id(self._for_native_code[0]), join=id(self._for_native_code[1]))

    def prepare(self, grid: DeviceGrid, handlers: Handlers, timeout: float) -> None:
        self.grid, self._handlers, self.timeout, self.has_posted = grid, handlers, timeout, False
        replica, partition = divmod(self.number, grid.partitions)
        self.link.set(replica=replica, partition=partition, devices=grid.devices, last=0, has_finished=0)
        self.link.set(largest_message=messages.LARGEST_MESSAGE)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Within this, programs on the calling thread run as this device."""
        outer, token = rules.current.get(None), rules.current.set(self)
        links.bind(self.link.address)
        try:
            yield
            while self._sends:
                peer, request = self._sends.pop()
                self.wait_for(request, "a send that it has not received", peer)
            self.link.set(has_finished=1)
        finally:
            rules.current.reset(token)
            links.bind(outer.link.address if isinstance(outer, Device) else 0)

    def stop(self) -> None:
        """After this, native code moves none of this device's messages."""
        self.link.set(stopped=1)
        time.sleep(0)  # also keeps the store ahead of the load
        while self.link["busy"]:
            time.sleep(NAP_SECONDS)

    def abandon(self) -> None:
        if self.link["first"]:
            messages.from_python(messages.abandon)(self.link.address)

    # Mail

    def post(self, peer: int, key: Hashable, parcel: Any) -> None:
        """Send without waiting. Parcels with one key arrive in order."""
        if connection := self.routes.connection_to(peer):
            self.has_posted = True
            self._sends = [(other, request) for other, request in self._sends if not request.test()[0]]
            self._sends.append((peer, connection.post(self.routes.ranks[peer], (self.number, peer, key), parcel)))
        else:
            self.routes.mailbox((self.number, peer, key)).put(parcel)

    def collect(self, peer: int, key: Hashable) -> Any:
        """The next parcel, or None if none comes soon."""
        if connection := self.routes.connection_to(peer):
            if (parcel := connection.collect((peer, self.number, key))) is None:
                time.sleep(NAP_SECONDS)
            return parcel
        with contextlib.suppress(queue.Empty):
            if not self.link["stopped"]:
                return self.routes.mailbox((peer, self.number, key)).get(timeout=WATCH_SECONDS)
        return None

    def receive(self, peer: int, key: Hashable, label: str) -> Any:
        since = time.monotonic()
        while (parcel := self.collect(peer, key)) is None:
            self.watch(label, peer, since)
        return parcel

    # Waiting

    def wait_for(self, request: Any, label: str, peer: int = WHOLE_GROUP) -> None:
        """One of mpi4py's."""
        since = time.monotonic()
        while not request.test()[0]:
            time.sleep(NAP_SECONDS)
            self.watch(label, peer, since)

    def watch(self, label: str, peer: int, since: float) -> None:
        """Called while nothing has moved `since` a time. It raises if the wait should end."""
        if time.monotonic() - since > self.timeout:
            raise self.failure(
                f"device {self.number} waited {self.timeout:g} s for {name_of(peer)} in {label}",
                "check that all devices run the same program and take the same branches, or raise collective_timeout",
            )

    def failure(self, message: str, remedy: str = "") -> BaseException:
        """The error to raise."""
        return DeviceError(message, remedy=remedy)

    # For native code

    def serve(self, task: Callable[[], None]) -> None:
        """Every call from native code passes through here."""
        task()

    def _watch_native(self) -> None:
        fault, awaited = self.link["fault"], self.link["awaited"]
        if fault == Fault.NOT_SHARED:
            raise self.failure("the program was compiled for devices in one process", "leave out shared_memory=true")
        if fault == Fault.MEMORY or not awaited:
            raise self.failure(f"device {self.number} could not start a collective ({Fault(fault).name} fault)")
        label, peer = _label(read(Message, awaited, "exchange")), read(Message, awaited, "peer")
        if fault == Fault.MISMATCH:
            raise self.failure(*rules.mismatch(self.number, label, peer, _label(self.link["other_exchange"])))
        if fault == Fault.MPI:
            raise self.failure(f"MPI reported an error while device {self.number} was in {label}")
        self.watch(label, peer, self.link["idle_since"] * 1e-9)

    def _join(self) -> None:
        role, routes = self.link["role"], self.routes
        first, count = self.link["roles"] + read(Role, role, "members"), read(Role, role, "member_count")
        members = list((ctypes.c_int64 * count).from_address(first))
        ranks, slots = [routes.ranks[x] for x in members], [routes.slots[x] for x in members]
        group = OwnedStruct(Group, next=self.link["groups"], group_key=read(Role, role, "group_key"))
        if routes.connection and len(set(ranks)) == count:
            label, before = _label(self.link["exchange"]), members[members.index(self.number) - 1]
            handle = routes.connection.communicator_of(ranks, slots, lambda x: self.wait_for(x, label, before))
            group.set(has_communicator=1, communicator=handle)
        self._groups.append(group)
        self.link.set(groups=group.address)

    # The host

    def to_host(self, channel: str | int, value: Any, label: str) -> None:
        self._handler(channel, label, "device, value")(self.number, value)

    def from_host(self, channel: str | int, shape: Shape, label: str) -> Any:
        return checked_value(self._handler(channel, label, "device")(self.number), shape, f"the data of {label}")

    def _handler(self, channel: str | int, label: str, parameters: str) -> Callable[..., Any]:
        if channel not in self._handlers:
            remedy = f"set executable.handlers[{channel!r}] to a function of ({parameters})"
            raise ArgumentError(f"{label} has no handler on the host", remedy=remedy)
        return self._handlers[channel]


def name_of(peer: int) -> str:
    return "the others" if peer == WHOLE_GROUP else f"device {peer}"


def _label(exchange: int) -> str:
    return ctypes.string_at(exchange + read(Exchange, exchange, "label")).decode()
