"""Device memory that is kept for the next call.

Its blocks are handed out in the order of one stream, which every other stream has joined by the end of a call. So
a block may be used again as soon as it is dropped, even though the device is still at work on it.
"""

import functools
import heapq
from collections import defaultdict, deque

from thunkwright.backends.gpu.runtime.driver import Driver, Region
from thunkwright.errors import LimitError

_SMALLEST = 256
_ALWAYS_KEPT = 16 << 20  # bytes


class Block:
    """Memory that lasts as long as this object. `owner` is its pool, or else whatever keeps another's memory alive."""

    __slots__ = ("address", "is_exported", "owner", "size")

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.address, self.size, self.owner = address, size, owner
        self.is_exported = False  # then streams that we know nothing of may use it

    @property
    def region(self) -> Region:
        return Region(self.address, self.size)

    @property
    def is_ours_alone(self) -> bool:
        return isinstance(self.owner, Pool) and not self.is_exported

    def __del__(self) -> None:
        if isinstance(self.owner, Pool):  # this may run on any thread, and in the middle of a capture
            self.owner.dropped.append((self.address, self.size, self.is_exported))


class Pool:
    def __init__(self, driver: Driver, stream: int) -> None:
        self._driver, self._stream = driver, stream
        self.dropped: deque[tuple[int, int, bool]] = deque()
        # Heaps, so that the same calls get the same addresses, and with them the graphs that were recorded before.
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        self._spare_bytes = self._used_bytes = self._peak_bytes = 0

    def allocate(self, size: int) -> Block:
        if self.dropped:
            self._take_back()
        capacity = _capacity(size)
        if spare := self._spare[capacity]:
            address = heapq.heappop(spare)
            self._spare_bytes -= capacity
        else:
            address = self._from_driver(capacity)
        self._used_bytes += capacity
        self._peak_bytes = max(self._peak_bytes, self._used_bytes)
        block = Block(address, size, self)
        self._driver.forget(Region(address, capacity), self._stream)
        return block

    def _take_back(self) -> None:
        exported = []
        while self.dropped:
            address, size, is_exported = self.dropped.popleft()
            self._used_bytes -= (capacity := _capacity(size))
            if is_exported:
                exported.append(address)
            else:
                heapq.heappush(self._spare[capacity], address)
                self._spare_bytes += capacity
        if exported:
            self._driver.free(exported)

    def _from_driver(self, capacity: int) -> int:
        if self._spare_bytes > self._peak_bytes + _ALWAYS_KEPT:
            self._release()
        if (address := self._driver.allocate(capacity)) is None:
            self._release()
            address = self._driver.allocate(capacity)
        if address is None:
            free, total = self._driver.memory()
            raise LimitError(
                f"{self._driver.name} has no room for {capacity:,} more bytes: {free:,} of {total:,} are free, "
                f"and thunkwright holds {self._used_bytes:,}",
                remedy="use smaller arrays, donate arguments, or drop arrays that are on the device",
            )
        return address

    def _release(self) -> None:
        addresses = [address for spare in self._spare.values() for address in spare]
        self._spare.clear()
        self._spare_bytes = 0
        self._driver.free(addresses)


@functools.lru_cache(4096)
def _capacity(size: int) -> int:
    """At most an eighth more than `size`, so that nearly equal sizes share their blocks."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return max(-(-size // step), 1) * step
