"""The simulated device's memory. Its addresses are the host's, and it starts as bytes that floats read as NaN."""

import bisect

import numpy as np

from thunkwright.backends.gpu.runtime.driver import Region
from thunkwright.backends.gpu.sim.order import SimulatedFault
from thunkwright.runtime.arguments import Array
from thunkwright.systems import this_system

POISON = 0xFF
_ALIGNMENT = 256


class Memory:
    def __init__(self) -> None:
        self.total, self.used = this_system().memory_bytes() // 2, 0
        self._starts: list[int] = []
        self._allocations: dict[int, Array] = {}

    def allocate(self, size: int) -> int | None:
        if self.used + size > self.total:
            return None
        padded = np.full(size + _ALIGNMENT, POISON, np.uint8)
        array = padded[-padded.ctypes.data % _ALIGNMENT :][:size]
        self._allocations[address := array.ctypes.data] = array
        bisect.insort(self._starts, address)
        self.used += size
        return address

    def free(self, address: int) -> None:
        if address not in self._allocations:
            raise SimulatedFault(f"{address:#x} is freed, but is no allocation")
        self._starts.remove(address)
        self.used -= self._allocations.pop(address).size

    def bytes(self, region: Region) -> Array:
        if not region.size:
            return np.zeros(0, np.uint8)
        if place := bisect.bisect(self._starts, region.address):
            start = self._starts[place - 1]
            if (array := self._allocations[start][region.address - start :][: region.size]).size == region.size:
                return array
        raise SimulatedFault(f"the {region.size} bytes at {region.address:#x} are not within one allocation")
