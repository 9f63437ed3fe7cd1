"""What all operations have in common, and the call of a library."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from thunkwright.backends.gpu.runtime.device import Gpu
from thunkwright.backends.gpu.runtime.driver import Prepared, Region
from thunkwright.backends.gpu.runtime.network import Network, network_of
from thunkwright.backends.gpu.vendor.base import Descriptor
from thunkwright.thunks.tree import Operation

Regions = Sequence[Region]


class DeviceOperation(Operation):
    @abstractmethod
    def prepare(self, gpu: Gpu) -> Prepared:
        """Called once for each GPU that the program runs on."""


@dataclass(frozen=True)
class LibraryCall(DeviceOperation):
    descriptor: Descriptor

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        return self.descriptor.capturable

    def prepare(self, gpu: Gpu) -> Prepared:
        return gpu.driver.prepare(self.descriptor)

    def __str__(self) -> str:
        return str(self.descriptor)


class Communication(DeviceOperation):
    """It depends on which device runs it."""

    capturable = False
    overlaps = False  # whether it goes on the stream of collectives

    def connect(self, network: Network) -> None:
        """Called at the start of each call, in the same order on all devices."""

    @abstractmethod
    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None: ...

    def prepare(self, gpu: Gpu) -> Prepared:
        return Prepared(lambda stream, inputs, outputs, _: self.enqueue(network_of(gpu), stream, inputs, outputs))
