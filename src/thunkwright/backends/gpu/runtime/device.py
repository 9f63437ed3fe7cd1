"""One GPU, real or simulated, with what all programs on it share."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from types import ModuleType

import numpy as np

from thunkwright.backends.gpu.runtime.driver import Driver
from thunkwright.backends.gpu.runtime.pool import Block, Pool
from thunkwright.backends.gpu.vendor.base import Descriptor
from thunkwright.errors import LimitError
from thunkwright.runtime.arguments import Array

MAIN = (0, 0)  # the name of the stream that calls begin and end on

_opened: dict[tuple[str, int], "Gpu"] = {}
_opening = threading.Lock()


def _driver_module(backend: str) -> ModuleType:
    if backend == "cuda":
        from thunkwright.backends.gpu.runtime import cuda

        return cuda
    from thunkwright.backends.gpu.sim import driver

    return driver


def find_gpu(backend: str, number: int = 0) -> "Gpu":
    if (key := (backend, number)) not in _opened:
        with _opening:
            if key not in _opened:
                _opened[key] = Gpu(backend, number, _driver_module(backend).open_device(number))
    return _opened[key]


def count_gpus(backend: str) -> int:
    count: int = _driver_module(backend).count_devices()
    return count


class Gpu:
    def __init__(self, backend: str, number: int, driver: Driver) -> None:
        self.backend, self.number, self.driver = backend, number, driver
        self._lock = threading.RLock()
        self._streams: dict[Hashable, int] = {}
        with self.in_use():
            self.main = self.stream(MAIN)
        self.pool = Pool(driver, self.main)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Every other method needs this. Callers on several threads take turns."""
        with self._lock, self.driver.current():
            yield

    @contextlib.contextmanager
    def left_to_others(self) -> Iterator[None]:
        """For a user's function, which may wait for a thread that needs this GPU."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def stream(self, name: Hashable) -> int:
        if name not in self._streams:
            self._streams[name] = self.driver.new_stream()
        return self._streams[name]

    def wait(self) -> None:
        """Until it has done all the calls so far. It needs no `in_use`."""
        with self.in_use():
            self.driver.synchronize(self.main)

    def drain(self) -> None:
        """Wait for all streams, since after a failure some may not have joined the main one."""
        for stream in self._streams.values():
            self.driver.synchronize(stream)

    def try_out(self, descriptor: Descriptor) -> None:
        """Raise what the library would. One that plans nothing ahead is called once, on memory that holds anything."""
        enqueue, workspace_bytes, trial_bytes = self.driver.prepare(descriptor)
        if not trial_bytes:
            return
        with contextlib.suppress(LimitError):  # there may be room by the time that the program runs
            blocks = [self.pool.allocate(size) for size in (*trial_bytes, workspace_bytes)]
            *inputs, output, workspace = (block.region for block in blocks)
            enqueue(self.main, inputs, [output], workspace)

    def upload(self, array: Array) -> Block:
        block = self.pool.allocate(array.nbytes)
        self.driver.upload(block.address, np.ascontiguousarray(array), self.main)
        return block

    def duplicate(self, block: Block) -> Block:
        copy = self.pool.allocate(block.size)
        self.driver.copy(copy.address, block.region, self.main)
        return copy
