"""This process's part of a program for several devices."""

from collections.abc import Sequence
from typing import Any

from thunkwright.compiler.devices import OnDevices
from thunkwright.jax.pjrt.program import Program
from thunkwright.jax.pjrt.topology import Topology
from thunkwright.runtime.devices.kept_clusters import KeptCluster, shelf_for
from thunkwright.runtime.devices.routes import Placement


class Spread:
    def __init__(self, program: Program, topology: Topology) -> None:
        assert isinstance(program.executable, OnDevices)
        self.executable = executable = program.executable
        ranks = tuple(topology.ranks[topology.processes[id_]] for id_ in program.devices)
        # Then all processes have to run their calls in one order, and none may be dropped. So each runs at once.
        self.involves_other_processes = executable.communicates and len(set(ranks)) > 1
        connection = topology.connection if self.involves_other_processes else None
        self._placement = Placement(ranks, topology.ranks[topology.own_process], connection)
        self.shelf = shelf_for(executable.grid, executable.timeout, self._placement)

    def new_cluster(self) -> int:
        """For native code to run the program on."""
        return KeptCluster(self.executable.grid, self.executable.timeout, self._placement).state.address

    def run(self, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """For a program that calls Python."""
        return self.executable.run_placed(self._placement, arguments)
