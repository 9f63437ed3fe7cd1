"""The devices of all the processes that run one JAX program."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from thunkwright.runtime.devices.connection import Connection


class Topology(NamedTuple):
    processes: tuple[int, ...]  # JAX's number for the process of each device, by the device's id. They ascend
    own_process: int = 0
    ranks: tuple[int, ...] = (0,)  # MPI's number for each process
    connection: "Connection | None" = None

    @staticmethod
    def of_one_process(device_count: int) -> "Topology":
        return Topology((0,) * device_count)

    def own_among(self, ids: Sequence[int]) -> list[int]:
        """The positions in `ids` of the devices that this process has."""
        return [position for position, id_ in enumerate(ids) if self.processes[id_] == self.own_process]
