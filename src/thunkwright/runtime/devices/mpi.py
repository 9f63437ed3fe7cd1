"""A device for each MPI rank. mpi4py starts MPI and carries Python's parcels; native code calls the library itself."""

import atexit
import ctypes
import functools
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from thunkwright.errors import ArgumentError, DeviceError, UnsupportedError
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.devices import messages
from thunkwright.runtime.devices.device import Device, Handlers

_SET_BY_LAUNCHERS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_RANKS_ON_THIS_MACHINE = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_PLACE_ON_THIS_MACHINE = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_NAP_SECONDS = 1e-4


def world() -> "Rank | None":
    """This process's device, if it is one of several that MPI launched."""
    launched = "mpi4py.MPI" in sys.modules or any(name in os.environ for name in _SET_BY_LAUNCHERS)
    return _rank() if launched and _rank().size > 1 else None


def ranks_on_this_machine() -> int:
    """0 outside MPI."""
    return max(int(os.environ.get(name, 0)) for name in _RANKS_ON_THIS_MACHINE)


def place_on_this_machine(rank: "Rank") -> int:
    """Among the ranks here, as the launcher counts them. If it does not say, the rank itself."""
    return next((int(os.environ[name]) for name in _PLACE_ON_THIS_MACHINE if name in os.environ), rank.number)


@functools.cache
def _rank() -> "Rank":
    return Rank()


class Rank(Device):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI, run
            from mpi4py.util import pkl5
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(
                f"MPI cannot be loaded: {error}", remedy="pip install '.[mpi]' in the checkout"
            ) from None
        super().__init__(MPI.COMM_WORLD.rank)
        self.size: int = MPI.COMM_WORLD.size
        self._mpi: Any = MPI
        self._wrap: Any = pkl5.Intracomm  # its pickles may pass 2 GiB
        self._has_failed = False  # then the others would wait for this rank in MPI_Finalize, so its exit ends them
        atexit.register(lambda: run.set_abort_status(int(self._has_failed)))
        self._communicator: Any = None
        self._sends: list[tuple[int, Any]] = []
        self._has_posted = False
        self._inbox: dict[Hashable, deque[Any]] = defaultdict(deque)
        self._lock = threading.Lock()

    def run(
        self, call: Callable[..., Any], arguments: Sequence[Any], grid: DeviceGrid, handlers: Handlers, timeout: float
    ) -> Any:
        if grid.devices != self.size:
            raise DeviceError(
                f"the program is for {grid.devices} devices, but MPI has {self.size} ranks",
                remedy=f"start it with mpiexec -n {grid.devices}",
            )
        if self["stopped"]:
            raise DeviceError(f"device {self.number} is out of step since a run failed", remedy="start the job again")
        if not self._lock.acquire(blocking=False):
            raise DeviceError(f"device {self.number} is already running a program", remedy="call one at a time")
        self.set(last=0)
        self._has_posted = False
        try:
            with self.running(grid, handlers, timeout):
                if self._communicator is None:
                    self._connect()
                result = call(*arguments)
                while self._sends:
                    peer, request = self._sends.pop()
                    self._await(request, "a send that it has not received", peer)
            self._has_failed = False
            return result
        except BaseException as error:
            self._has_failed = True
            if self["last"] or self._has_posted or not isinstance(error, ArgumentError):
                self._give_up()
            raise
        finally:
            self._lock.release()

    def _connect(self) -> None:
        """A communicator of our own keeps our messages apart from the user's."""
        mpi = self._mpi
        communicator, request = mpi.COMM_WORLD.Idup()
        self._await(request, "the first run", (self.number + 1) % self.size)
        communicator.Set_errhandler(mpi.ERRORS_RETURN)
        self._communicator = self._wrap(communicator)
        library = ctypes.CDLL(mpi.__file__)  # a look-up also searches the libraries that it needs
        for name in ("isend", "irecv", "test", "iprobe", "cancel"):
            self.set(**{name: ctypes.cast(library[f"MPI_{name.title()}"], ctypes.c_void_p).value or 0})
        self.set(communicator=communicator.handle, byte_type=mpi.BYTE.handle, any_source=mpi.ANY_SOURCE)
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            mover = messages.from_python(messages.keep_moving)
            threading.Thread(target=mover, args=(self.link_address,), daemon=True).start()
            atexit.register(self.stop)

    def _await(self, request: Any, label: str, peer: int) -> None:
        since = time.monotonic()
        while not request.test()[0]:
            time.sleep(_NAP_SECONDS)
            self.watch(label, peer, since)

    def _give_up(self) -> None:
        self.stop()
        self.abandon()

    def failure(self, message: str, remedy: str = "") -> BaseException:
        self._give_up()
        return super().failure(message, remedy)

    def post(self, peer: int, key: Hashable, parcel: Any) -> None:
        self._has_posted = True
        self._sends = [(other, request) for other, request in self._sends if not request.test()[0]]
        self._sends.append((peer, self._communicator.isend((key, parcel), peer, messages.TAGS)))

    def collect(self, peer: int, key: Hashable) -> Any:
        status = self._mpi.Status()
        while message := self._communicator.improbe(self._mpi.ANY_SOURCE, messages.TAGS, status):
            source, (its_key, parcel) = status.source, message.recv()
            self._inbox[source, its_key].append(parcel)
        if self._inbox[peer, key]:
            return self._inbox[peer, key].popleft()
        time.sleep(_NAP_SECONDS)
        return None
