"""A driver whose device is the CPU. Work runs as soon as it is given, and `Order` checks that a GPU would agree."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thunkwright.backends.gpu.runtime.driver import Binary, Handle, Prepared, Region, Test
from thunkwright.backends.gpu.sim import blocks
from thunkwright.backends.gpu.sim.memory import POISON, Memory
from thunkwright.backends.gpu.sim.order import Clock, Order, SimulatedFault
from thunkwright.backends.gpu.vendor.base import Descriptor
from thunkwright.errors import UnsupportedError
from thunkwright.runtime.arguments import Array
from thunkwright.target import Target

_MOST_DEVICES = 1024
_DLPACK_OTHER = 12  # kDLExtDev, so that nothing takes it for a GPU
_WORKSPACE_BYTES = 256  # so that two streams that share a workspace are caught
_H100_RATES = 67e12, 3.35e12
Action = Callable[[], object]


def count_devices() -> int:
    return _MOST_DEVICES


def open_device(number: int) -> "SimulatedDriver":
    return SimulatedDriver(number)


@dataclass(eq=False)
class _Graph:
    """While it is being captured, `order` tells whether its streams have joined."""

    stream: int
    actions: list[Action] = field(default_factory=list)
    order: Order = field(default_factory=Order)


@dataclass
class _Event:
    graph: _Graph | None  # that it was recorded into
    when_captured: Clock
    when_run: Clock = field(default_factory=dict)


@dataclass
class _Condition:
    graph: _Graph | None  # until its one node has been made
    is_set: bool | None = None


class SimulatedDriver:
    model = "simulated GPU"
    architecture = 90
    is_simulated = True

    def __init__(self, number: int) -> None:
        self.name, self.dlpack_device = f"simulated device {number}", (_DLPACK_OTHER, number)
        self.storage, self._order = Memory(), Order()
        self._streams = itertools.count(100)
        self._capturing: dict[int, _Graph] = {}

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def submit(self, stream: int, name: str, regions: Sequence[Region], work: Callable[..., object]) -> None:
        """`work` is given the bytes of each region."""

        def action() -> None:
            self._order.step(stream, name, regions)
            work(*map(self.storage.bytes, regions))

        if graph := self._capturing.get(stream):
            graph.order.step(stream, name)
        self._do(stream, action)

    def _do(self, stream: int, action: Action) -> None:
        if graph := self._capturing.get(stream):
            graph.actions.append(action)
        else:
            action()

    def outside_capture(self, stream: int, what: str) -> None:
        if stream in self._capturing:
            raise SimulatedFault(f"a graph cannot record {what}")

    def memory(self) -> tuple[int, int]:
        return self.storage.total - self.storage.used, self.storage.total

    def peak_rates(self) -> tuple[float, float]:
        return _H100_RATES

    def allocate(self, size: int) -> int | None:
        return self.storage.allocate(size)

    def free(self, addresses: Sequence[int]) -> None:
        if self._capturing:
            raise SimulatedFault("memory is freed during a capture")
        self._order = Order()
        for address in addresses:
            self.storage.free(address)

    def forget(self, region: Region, stream: int) -> None:
        self.submit(stream, "a reuse of memory", [region._replace(is_written=True)], lambda x: x.fill(POISON))

    def upload(self, address: int, source: Array, stream: int) -> None:
        self.outside_capture(stream, "an upload")
        region = Region(address, source.nbytes, True)
        self.submit(stream, "an upload", [region], lambda x: np.copyto(x, _as_bytes(source)))

    def download(self, destination: Array, address: int, stream: int) -> None:
        self.outside_capture(stream, "a download")
        region = Region(address, destination.nbytes)
        self.submit(stream, "a download", [region], lambda x: np.copyto(_as_bytes(destination), x))
        self.synchronize(stream)

    def copy(self, destination: int, source: Region, stream: int) -> None:
        if 0 < abs(destination - source.address) < source.size:
            raise SimulatedFault("a copy overlaps its source")
        regions = Region(destination, source.size, True), Region(source.address, source.size)
        self.submit(stream, "a copy", regions, np.copyto)

    def fill(self, destination: Region, word: int, stream: int) -> None:
        region = destination._replace(is_written=True)
        self.submit(stream, "a fill", [region], lambda x: (x.view(np.uint32) if word else x).fill(word))

    def build(self, kernels: Sequence[Any], target: Target) -> blocks.Image:
        return blocks.build(kernels, target)

    def load(self, code: blocks.Image) -> list[Handle]:
        return [(simulated.kernel.name, simulated.launch) for simulated in blocks.load(code)]

    def load_binary(self, binary: Binary, parameters: int) -> Handle:
        return binary.entry, functools.partial(self.run_binary, binary)

    def run_binary(self, binary: Binary, arguments: Sequence[tuple[int, int]]) -> None:
        raise UnsupportedError(
            f"cuda-sim cannot run the PTX or the cubin of the kernel {binary.entry!r}", remedy="use the cuda backend"
        )

    def launch(self, function: Handle, arguments: Sequence[Region], stream: int) -> None:
        (name, run), spans = function, [(x.address, x.size) for x in arguments]
        self.submit(stream, f"the kernel {name}", arguments, lambda *_: run(spans))

    def prepare(self, descriptor: Descriptor) -> Prepared:
        descriptor.check()

        def enqueue(stream: int, inputs: Sequence[Region], outputs: Sequence[Region], workspace: Region) -> None:
            if not descriptor.capturable:
                self.outside_capture(stream, str(descriptor))
            if workspace.size < _WORKSPACE_BYTES:
                raise SimulatedFault(f"{descriptor} has too small a workspace")

            def work(_: Array, *arrays: Array) -> None:
                descriptor.simulate(arrays[: len(inputs)], arrays[len(inputs) :])

            self.submit(stream, f"a call of {descriptor.library}", [workspace, *inputs, *outputs], work)

        return Prepared(enqueue, _WORKSPACE_BYTES)

    def bindings(self, library: str) -> Any:
        from thunkwright.backends.gpu.sim import network  # which imports this module

        return {"nccl": network.Nccl, "nvshmem": network.Nvshmem}[library](self)

    def call_with_stream(self, function: Callable[[], None], regions: Sequence[Region], stream: int) -> None:
        self.outside_capture(stream, "a handler")
        self.submit(stream, "a handler", regions, lambda *_: function())

    def new_stream(self) -> int:
        return next(self._streams)

    def synchronize(self, stream: int) -> None:
        self.outside_capture(stream, "a wait of the host")
        self._order.synchronize(stream)

    def is_idle(self, stream: int) -> bool:
        self.synchronize(stream)
        return True

    def record(self, stream: int) -> Handle:
        graph = self._capturing.get(stream)
        event = _Event(graph, graph.order.now(stream) if graph else {})
        self._do(stream, lambda: setattr(event, "when_run", self._order.now(stream)))
        return event

    def wait(self, stream: int, event: Handle) -> None:
        if event.graph in self._capturing.values():
            self._capturing.setdefault(stream, event.graph)
            event.graph.order.wait(stream, event.when_captured)
        if self._capturing.get(stream) is not event.graph:
            raise SimulatedFault(f"stream {stream} waits for an event across the edge of a capture")
        self._do(stream, lambda: self._order.wait(stream, event.when_run))

    def wait_on_host(self, event: Handle) -> None:
        """The work is done by now. No order is learnt from that, so the checks only become stricter."""

    def mark_time(self, stream: int) -> Handle:
        self.outside_capture(stream, "a reading of the clock")
        return time.perf_counter()

    def seconds_between(self, earlier: Handle, later: Handle) -> float:
        return float(later - earlier)

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Handle:
        return self._recorded(stream, enqueue)

    def _recorded(self, stream: int, enqueue: Callable[[], None]) -> _Graph:
        self.outside_capture(stream, "the start of another capture")
        graph = self._capturing[stream] = _Graph(stream)
        try:
            enqueue()
        finally:
            self._capturing = {other: its for other, its in self._capturing.items() if its is not graph}
        if not graph.order.has_joined_all(stream):
            raise SimulatedFault("a capture ends with a stream that no event has joined")
        return graph

    def launch_graph(self, graph: Handle, stream: int) -> None:
        self.outside_capture(stream, "the launch of another")
        self._replay(graph, stream)

    def _replay(self, graph: _Graph, stream: int) -> None:
        self._order.wait(graph.stream, self._order.now(stream))
        try:
            for action in graph.actions:
                action()
        finally:
            self._order.wait(stream, self._order.now(graph.stream))

    def new_condition(self, stream: int) -> Handle:
        return _Condition(self._capturing[stream])

    def set_condition(self, condition: Handle, test: Test, stream: int) -> None:
        def work(array: Array) -> None:
            value = array.view(f"u{array.size}")
            condition.is_set = test.low <= int(value[0]) <= test.high
            if test.counts_down:
                value -= 1

        self.submit(stream, "a condition", [test.value._replace(is_written=test.counts_down)], work)

    def conditional(
        self, condition: Handle, repeats: bool, stream: int, inner: int, enqueue: Callable[[], None]
    ) -> None:
        if condition.graph is not self._capturing[stream]:
            raise SimulatedFault("a condition has been used before, or belongs to another graph")
        condition.graph.order.step(stream, "a conditional node")
        condition.graph, body = None, self._recorded(inner, enqueue)

        def is_set() -> bool:
            value, condition.is_set = condition.is_set, None
            if value is None:
                raise SimulatedFault("a conditional node runs, but nothing has set its condition")
            return bool(value)

        def action() -> None:
            while is_set():
                self._replay(body, stream)
                if not repeats:
                    break

        self._do(stream, action)


def _as_bytes(array: Array) -> Array:
    if not array.flags.c_contiguous:
        raise SimulatedFault("an array on the host is not contiguous")
    return array.reshape(-1).view(np.uint8)
