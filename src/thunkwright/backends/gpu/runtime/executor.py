"""Putting a program's thunks on the streams of one GPU."""

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from thunkwright.backends.gpu.graphs import MOST_TURNS
from thunkwright.backends.gpu.operations.base import DeviceOperation
from thunkwright.backends.gpu.runtime.device import Gpu
from thunkwright.backends.gpu.runtime.driver import Driver, Handle, Prepared, Region, Test
from thunkwright.backends.gpu.runtime.pool import Block
from thunkwright.backends.gpu.runtime.stopwatch import Report, Stopwatch
from thunkwright.backends.gpu.vendor.base import LibraryError, LibraryWarning
from thunkwright.codegen.kernel import Kernel
from thunkwright.errors import DeviceError, Error, PassError
from thunkwright.ir.dtypes import PRED
from thunkwright.runtime.arguments import Array, dims_of
from thunkwright.support import cancelling
from thunkwright.target import Target
from thunkwright.thunks import tree
from thunkwright.thunks.tree import Slice, Thunk

_GRAPHS_KEPT = 8  # for each command buffer


class Built(NamedTuple):
    """A program with the code of its kernels, which any GPU of its kind can load."""

    program: tree.Program
    kernels: list[Kernel]
    code: Any

    @staticmethod
    def of(program: tree.Program, target: Target, driver: Driver) -> "Built":
        kernels = list(dict.fromkeys(x.kernel for x in program.root.walk() if isinstance(x, tree.Launch)))
        return Built(program, kernels, driver.build(kernels, target) if kernels else None)


class Loaded:
    """A program's code, constants and graphs on one GPU."""

    def __init__(self, built: Built, gpu: Gpu) -> None:
        self.gpu, (program, kernels, code) = gpu, built
        thunks = list(program.root.walk())
        self.functions = dict(zip(kernels, gpu.driver.load(code) if kernels else [], strict=True))
        operations = dict.fromkeys(x.operation for x in thunks if isinstance(x, tree.StreamCall))
        self.prepared: dict[tree.Operation, Prepared] = {
            x: x.prepare(gpu) for x in operations if isinstance(x, DeviceOperation)
        }
        self.constants = {x.index: gpu.upload(x.contents) for x in program.allocations if x.contents is not None}
        self.graphs = {x: _Graphs(x) for x in thunks if isinstance(x, tree.CommandBuffer)}
        self.counters = {x: gpu.pool.allocate(4) for x in thunks if isinstance(x, tree.While) and x.trip_count}
        lanes = {y: x.stream for x in thunks if isinstance(x, tree.AsyncStart) for y in x.body.thunks}
        self.workspace_bytes: dict[int, int] = {}  # the libraries' scratch, for each stream
        for x in thunks:
            if isinstance(x, tree.StreamCall) and (size := self.prepared[x.operation].workspace_bytes):
                self.workspace_bytes[lanes.get(x, 0)] = max(size, self.workspace_bytes.get(lanes.get(x, 0), 0))


class _Graphs:
    """Those of one command buffer. A graph holds addresses, so each is for one placing of the allocations."""

    def __init__(self, buffer: tree.CommandBuffer) -> None:
        thunks = list(buffer.walk())
        self.allocations = sorted({where.allocation.index for x in thunks for where in (*x.reads, *x.writes)})
        self._has_control_flow = any(isinstance(x, tree.While | tree.Conditional) for x in thunks)
        self._recent: OrderedDict[tuple[int, ...], Handle] = OrderedDict()
        self._was_refused = False

    def find(self, addresses: tuple[int, ...], record: Callable[[], Handle]) -> Handle | None:
        """Recording costs more than launching, so a plain run of thunks waits until its addresses come again."""
        if (graph := self._recent.get(addresses)) is None:
            is_worth_it = self._has_control_flow or addresses in self._recent
            try:
                graph = record() if is_worth_it and not self._was_refused else None
            except (DeviceError, LibraryError) as error:  # none of it has run, so the plain thunks still can
                message = f"some thunks run one by one, since no graph could hold them: {error.message}"
                warnings.warn(message, LibraryWarning, stacklevel=1)
                self._was_refused = True
            self._recent[addresses] = graph
        self._recent.move_to_end(addresses)
        if len(self._recent) > _GRAPHS_KEPT:
            self._recent.popitem(last=False)
        return graph


class GpuRun:
    """One call. `settle` waits for a stream, in a way that notices when another device has failed.

    A stream is named by a depth and a lane. Lane 0 is the main one. Depth 0 runs its work, while depth 1 records a
    graph, and each loop or branch in that is recorded one deeper.
    """

    def __init__(self, loaded: Loaded, blocks: Sequence[Block], settle: Callable[[int], None]) -> None:
        self._loaded, self._gpu, self._driver, self._settle = loaded, loaded.gpu, loaded.gpu.driver, settle
        self._bases = [block.address for block in blocks]
        self._workspaces = {lane: self._gpu.pool.allocate(size) for lane, size in loaded.workspace_bytes.items()}
        self._events: dict[Thunk, Handle] = {}

    def _region(self, where: Slice, is_written: bool = False) -> Region:
        return Region(self._bases[where.allocation.index] + where.offset, where.size, is_written)

    def _regions(self, thunk: Thunk) -> tuple[list[Region], list[Region]]:
        return [self._region(x) for x in thunk.reads], [self._region(x, True) for x in thunk.writes]

    def step(self, thunk: Thunk, depth: int = 0, lane: int = 0) -> None:
        driver, stream = self._driver, self._gpu.stream((depth, lane))
        match thunk:
            case tree.Launch():
                inputs, outputs = self._regions(thunk)
                driver.launch(self._loaded.functions[thunk.kernel], inputs + outputs, stream)
            case tree.Sequential():
                for inner in thunk.thunks:
                    try:
                        self.step(inner, depth, lane)
                    except Error as error:
                        if isinstance(inner, tree.Launch | tree.StreamCall) and inner.annotation:
                            error.message += f" (in {inner.annotation.removesuffix('.start')})"
                        raise
            case tree.CommandBuffer():
                graph = None if depth else self._graph(thunk)
                if graph is None:
                    self.step(thunk.commands, depth, lane)
                else:
                    driver.launch_graph(graph, stream)
            case tree.Copy():
                size = min(thunk.source.size, thunk.destination.size)
                driver.copy(self._region(thunk.destination).address, self._region(thunk.source).part(0, size), stream)
            case tree.StreamCall():
                block = self._workspaces.get(lane)
                workspace = Region(block.address, block.size, True) if block else Region(0, 0)
                self._loaded.prepared[thunk.operation].enqueue(stream, *self._regions(thunk), workspace)
            case tree.AsyncStart():
                side = self._gpu.stream((depth, thunk.stream))
                driver.wait(side, driver.record(stream))
                self.step(thunk.body, depth, thunk.stream)
                self._events[thunk] = driver.record(side)
            case tree.AsyncDone():
                driver.wait(stream, self._events.pop(thunk.start))
            case tree.While():
                self._record_loop(thunk, depth, stream) if depth else self._loop(thunk, stream)
            case tree.Conditional():
                self._record_branches(thunk, depth, stream) if depth else self._branch(thunk, stream)
            case tree.HostCall():
                self._call_host(thunk, stream)
            case _:
                raise PassError(f"a GPU cannot run a thunk of the kind {type(thunk).__name__}")

    def _graph(self, buffer: tree.CommandBuffer) -> Handle | None:
        graphs = self._loaded.graphs[buffer]
        addresses = *map(self._bases.__getitem__, graphs.allocations), *(x.address for x in self._workspaces.values())
        return graphs.find(
            addresses, lambda: self._driver.capture(self._gpu.stream((1, 0)), lambda: self.step(buffer.commands, 1))
        )

    def _fetch(self, where: Slice, stream: int) -> Array:
        array = np.empty(dims_of(where.shape), where.shape.dtype.numpy)
        self._settle(stream)
        self._driver.download(array, self._region(where).address, stream)
        return array

    def _call_host(self, call: tree.HostCall, stream: int) -> None:
        inputs, outputs = ([self._fetch(x, stream) for x in slices] for slices in (call.inputs, call.outputs))
        with self._gpu.left_to_others():
            call.function(inputs, outputs)
        for where, array in zip(call.outputs, outputs, strict=True):
            self._driver.upload(self._region(where).address, array, stream)

    def _loop(self, loop: tree.While, stream: int) -> None:
        if loop.predicate is None:
            for _ in range(loop.trip_count or 0):
                cancelling.check()
                self.step(loop.body)
            return
        self.step(loop.condition)
        while self._fetch(loop.predicate, stream):
            cancelling.check()
            self.step(loop.body)
            self.step(loop.condition)

    def _branch(self, conditional: tree.Conditional, stream: int) -> None:
        selector, branches = int(self._fetch(conditional.selector, stream)), conditional.branches
        chosen = 1 - selector if conditional.selector.shape.dtype is PRED else selector
        self.step(branches[chosen if 0 <= chosen < len(branches) else -1])

    def _record_loop(self, loop: tree.While, depth: int, stream: int) -> None:
        driver, inner = self._driver, self._gpu.stream((depth + 1, 0))
        if loop.predicate:
            test = Test(self._region(loop.predicate).part(0, 1), 1, 255)
        elif loop.trip_count:
            test = Test(self._loaded.counters[loop].region, 1, MOST_TURNS, counts_down=True)
            driver.fill(test.value, loop.trip_count, stream)
        else:
            return
        goes_on = driver.new_condition(stream)

        def decide(depth: int) -> None:
            if loop.predicate:
                self.step(loop.condition, depth)
            driver.set_condition(goes_on, test, self._gpu.stream((depth, 0)))

        def turn() -> None:
            self.step(loop.body, depth + 1)
            decide(depth + 1)

        decide(depth)
        driver.conditional(goes_on, True, stream, inner, turn)

    def _record_branches(self, conditional: tree.Conditional, depth: int, stream: int) -> None:
        driver, inner, last = self._driver, self._gpu.stream((depth + 1, 0)), len(conditional.branches) - 1
        is_pred = conditional.selector.shape.dtype is PRED
        selector = self._region(conditional.selector).part(0, 1 if is_pred else 4)
        ranges = [(1, 255), (0, 0)] if is_pred else [*((n, n) for n in range(last)), (last, 2**32 - 1)]
        taken = []
        for branch, (low, high) in zip(conditional.branches, ranges, strict=True):
            if branch.thunks:  # all are decided first, since a branch may write over the selector
                taken.append((driver.new_condition(stream), branch))
                driver.set_condition(taken[-1][0], Test(selector, low, high), stream)
        for condition, branch in taken:
            driver.conditional(condition, False, stream, inner, functools.partial(self.step, branch, depth + 1))


class TimedRun(GpuRun):
    """It uses no graphs, so that each thunk can be timed."""

    def run(self, root: Thunk, report: Report) -> None:
        self._stopwatch = Stopwatch(self._driver, self._gpu.main, report)
        self.step(root)
        self._settle(self._gpu.main)
        self._stopwatch.stop()

    def step(self, thunk: Thunk, depth: int = 0, lane: int = 0) -> None:
        if isinstance(thunk, tree.Launch | tree.Copy | tree.StreamCall | tree.HostCall):
            with self._stopwatch.timing(thunk, lane, self._gpu.stream((depth, lane))):
                super().step(thunk, depth, lane)
        else:
            super().step(thunk, depth, lane)

    def _graph(self, buffer: tree.CommandBuffer) -> None:
        return None
