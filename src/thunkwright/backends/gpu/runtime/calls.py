"""Calling a program on a GPU: where it runs, where its arguments go, and who owns its results."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from thunkwright.backends.gpu.operations.base import Communication
from thunkwright.backends.gpu.runtime import arrays, network
from thunkwright.backends.gpu.runtime.arrays import DeviceArray
from thunkwright.backends.gpu.runtime.device import Gpu, find_gpu
from thunkwright.backends.gpu.runtime.executor import Built, GpuRun, Loaded, TimedRun
from thunkwright.backends.gpu.runtime.pool import Block
from thunkwright.errors import ArgumentError, Error
from thunkwright.ir import Module, Shape
from thunkwright.runtime.arguments import Signature, dims_of, nest
from thunkwright.runtime.executable import Executable
from thunkwright.thunks.tree import Sequential

_one_run_at_a_time = threading.Lock()  # two that each held some of the GPUs would wait for each other
_chosen: ContextVar[Gpu | None] = ContextVar("chosen_gpu", default=None)


def run_together(backend: str, run: Callable[[list[Any]], list[Any]], arguments: Sequence[Sequence[Any]]) -> list[Any]:
    """For a run of several devices. Their arrays move first, since a GPU that waits for a peer cannot serve it."""

    def moved(value: Any, gpu: Gpu) -> Any:
        if isinstance(value, tuple | list):
            return tuple(moved(element, gpu) for element in value)
        return value if arrays.home_of(value, gpu) in (None, gpu) else arrays.place(value, gpu)

    own = [moved(given, find_gpu(backend, number)) for number, given in enumerate(arguments)]
    with _one_run_at_a_time:
        return run(own)


class _DeviceSignature(Signature):
    """It leaves an array that is on a device there."""

    def __init__(self, plain: Signature, like: Gpu) -> None:
        super().__init__(plain.names, plain.shapes)
        self._like = like

    def _flatten(self, value: Any, shape: Shape, where: str, leaves: list[Any]) -> None:
        if shape.is_array and (home := arrays.home_of(value, self._like)):
            try:
                arrays.block_of(array := arrays.borrow(value, home))
            except (BufferError, RuntimeError, TypeError, ValueError, ArgumentError) as error:
                reason, remedy = getattr(error, "message", error), getattr(error, "remedy", "")
                raise ArgumentError(f"the argument for {where} cannot be read: {reason}", remedy=remedy) from None
            if array.shape == shape.dims and array.dtype == shape.dtype.numpy:
                return leaves.append(array)
            value = np.broadcast_to(np.zeros((), array.dtype), array.shape)  # for the usual message
        return super()._flatten(value, shape, where, leaves)


@contextlib.contextmanager
def staying_on(gpu: Gpu | None) -> Iterator[None]:
    """Calls of this thread run on `gpu` and leave their results there, even those that have no argument to show it."""
    token = _chosen.set(gpu)
    try:
        yield
    finally:
        _chosen.reset(token)


class Caller:
    """Results stay on the device if any argument was there."""

    def __init__(self, built: Built, signature: Signature, gpu: Gpu) -> None:
        self._built, self._program, self._plain_signature, self.first_gpu = built, built.program, signature, gpu
        self.report_times: Callable[..., None] | None = (
            None  # a profiler's `Report`, which takes the GPU's number first
        )
        program = built.program
        self._signature = _DeviceSignature(signature, gpu)
        self._donated = [n in signature.donated for n, shape in enumerate(signature.shapes) for _ in shape.leaves()]
        self._results = [(dims_of(leaf), leaf.dtype.numpy) for _, leaf in program.result_shape.leaves()]
        with gpu.in_use():
            self._loaded = {gpu: (loaded := Loaded(built, gpu))}
        self._communications = [x for x in loaded.prepared if isinstance(x, Communication)]
        self.temp_bytes = sum(x.size for x in program.allocations if x.kind == "temp")
        self.temp_bytes += sum(loaded.workspace_bytes.values())

    def executable(self, explain: Callable[[], tuple[Module, Sequential]]) -> Executable:
        return Executable(self, self._plain_signature, self.temp_bytes, explain)

    def __call__(self, *arguments: Any) -> Any:
        leaves: list[Any] = self._signature.check(*arguments)
        homes = [arrays.home_of(leaf, self.first_gpu) for leaf in leaves]
        resident = _chosen.get() or next(filter(None, homes), None)
        gpu = network.own_gpu(self.first_gpu.backend) or resident or self.first_gpu
        leaves = [x if home in (None, gpu) else np.asarray(x) for x, home in zip(leaves, homes, strict=True)]
        with gpu.in_use():
            if gpu not in self._loaded:
                self._loaded[gpu] = Loaded(self._built, gpu)
            blocks = self._memory(self._loaded[gpu], leaves)
            with self._running(gpu):
                with network.connected(gpu, self._communications) as settle:
                    self._run(self._loaded[gpu], blocks, settle)
                if not resident or any(block.owner is not gpu.pool or block.is_exported for block in blocks):
                    gpu.driver.synchronize(gpu.main)
            pairs = zip(self._program.results, self._results, strict=True)
            results = (DeviceArray(gpu, blocks[allocation.index], *form) for allocation, form in pairs)
            return nest(self._program.result_shape, results if resident else map(np.asarray, results))

    def _run(self, loaded: Loaded, blocks: Sequence[Block], settle: Callable[[int], None]) -> None:
        with staying_on(None):  # a callback's own calls are not bound by the choice
            if self.report_times:
                report = functools.partial(self.report_times, loaded.gpu.number)
                TimedRun(loaded, blocks, settle).run(self._program.root, report)
            else:
                GpuRun(loaded, blocks, settle).step(self._program.root)

    @contextlib.contextmanager
    def _running(self, gpu: Gpu) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Error):  # the first error is the one to tell
                gpu.drain()
            raise

    def _memory(self, loaded: Loaded, leaves: Sequence[Any]) -> list[Block]:
        """A block for each allocation. Donated arrays are only given up once there is room for the call."""
        gpu, given, spent = loaded.gpu, dict(loaded.constants), []
        uses = Counter(id(leaf) for leaf in leaves) if any(self._donated) else {}
        for allocation, leaf, is_donated in zip(self._program.parameters, leaves, self._donated, strict=True):
            if not isinstance(leaf, DeviceArray):
                given[allocation.index] = gpu.upload(leaf)
                continue
            block = given[allocation.index] = arrays.block_of(leaf)
            if is_donated and block.is_ours_alone and uses[id(leaf)] == 1:
                spent.append(leaf)
            elif is_donated:
                given[allocation.index] = gpu.duplicate(block)
        blocks = [given.get(x.index) or gpu.pool.allocate(x.size) for x in self._program.allocations]
        for array in spent:
            arrays.give_up(array)
        return blocks
