"""A device for each MPI rank."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from thunkwright.errors import ArgumentError, DeviceError
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.devices.connection import Connection, connection
from thunkwright.runtime.devices.device import Device, Handlers
from thunkwright.runtime.devices.routes import Placement, Routes

_SET_BY_LAUNCHERS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_RANKS_ON_THIS_MACHINE = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_PLACE_ON_THIS_MACHINE = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")

_devices_on_these_cores = 0


def may_be_launched() -> bool:
    """Whether this process may be one of several ranks. Asking does not start MPI."""
    return "mpi4py.MPI" in sys.modules or any(name in os.environ for name in _SET_BY_LAUNCHERS)


def world() -> "Rank | None":
    """This process's device, if it is one of several that MPI launched."""
    return _rank() if may_be_launched() and connection().size > 1 else None


def share_cores_among(devices: int) -> None:
    """For a caller that knows better than the launcher how many devices run on this process's cores."""
    global _devices_on_these_cores
    _devices_on_these_cores = devices


def devices_on_these_cores() -> int:
    """0 outside MPI."""
    return _devices_on_these_cores or max(int(os.environ.get(name, 0)) for name in _RANKS_ON_THIS_MACHINE)


def place_on_this_machine(rank: "Rank") -> int:
    """Among the ranks here, as the launcher counts them. If it does not say, the rank itself."""
    return next((int(os.environ[name]) for name in _PLACE_ON_THIS_MACHINE if name in os.environ), rank.number)


@functools.cache
def _rank() -> "Rank":
    return Rank(connection())


class Rank(Device):
    def __init__(self, to_others: Connection) -> None:
        super().__init__(to_others.rank, Routes(Placement(tuple(range(to_others.size)), to_others.rank, to_others)))
        self.size, self._connection = to_others.size, to_others

    def run(
        self, call: Callable[..., Any], arguments: Sequence[Any], grid: DeviceGrid, handlers: Handlers, timeout: float
    ) -> Any:
        if grid.devices != self.size:
            raise DeviceError(
                f"the program is for {grid.devices} devices, but MPI has {self.size} ranks",
                remedy=f"start it with mpiexec -n {grid.devices}",
            )
        with self._connection.claimed():
            self.prepare(grid, handlers, timeout)
            self._connection.last_call_failed = False
            try:
                with self.running():
                    self._connection.connect(lambda request: self.wait_for(request, "the first run"))
                    return call(*arguments)
            except BaseException as error:
                self._connection.last_call_failed = True
                if self.link["last"] or self.has_posted or not isinstance(error, ArgumentError):
                    self._give_up()
                raise

    def _give_up(self) -> None:
        self.stop()
        self._connection.give_up()
        self.abandon()

    def failure(self, message: str, remedy: str = "") -> BaseException:
        self._give_up()
        return super().failure(message, remedy)
