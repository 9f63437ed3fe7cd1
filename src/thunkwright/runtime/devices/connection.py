"""This process's use of MPI. mpi4py starts it, makes communicators and carries Python's parcels."""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from thunkwright.errors import DeviceError, UnsupportedError
from thunkwright.runtime.devices import messages, mpi_calls
from thunkwright.runtime.devices.mpi_calls import Mpi, Tag
from thunkwright.runtime.devices.structs import OwnedStruct

NAP_SECONDS = 1e-4

_EXIT_NAP_SECONDS = 2e-3
_EXIT_GRACE_SECONDS = 1.0  # for the last rank's arrival to become known, if that rank then goes on calling
_OUTPUT_SECONDS = 0.2  # for the launcher to pass on our last words, which an abort would cut off

Wait = Callable[[Any], None]  # for a request of mpi4py's. It raises if that takes too long


@functools.cache
def connection() -> "Connection":
    """The first call starts MPI."""
    return Connection()


class Connection:
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
            from mpi4py.util import pkl5
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(
                f"MPI cannot be loaded: {error}", remedy="pip install '.[mpi]' in the checkout"
            ) from None
        self.rank: int = MPI.COMM_WORLD.rank
        self.size: int = MPI.COMM_WORLD.size
        self.serves_threads: bool = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.last_call_failed = False  # even if it sent nothing, the others may be waiting for it
        self._mpi: Any = MPI
        last_tag = self._mpi.COMM_WORLD.Get_attr(MPI.TAG_UB)
        self.state = OwnedStruct(Mpi, tag_count=last_tag + 1 - Tag.FIRST_OF_EXCHANGES)
        self._wrap: Any = pkl5.Intracomm  # its pickles may pass 2 GiB
        self._communicator: Any = None
        self._groups: dict[Hashable, Any] = {}
        self._inbox: dict[Hashable, deque[Any]] = defaultdict(deque)
        self._inbox_lock = threading.Lock()
        self._process = os.getpid()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.state))  # the thread that moves data outlives the modules
        atexit.register(self._leave)

    def connect(self, wait: Wait) -> None:
        """All ranks call it. A communicator of our own keeps our messages apart from the user's."""
        if self._communicator is not None:
            return
        mpi = self._mpi
        communicator, request = mpi.COMM_WORLD.Idup()
        wait(request)
        communicator.Set_errhandler(mpi.ERRORS_RETURN)
        self._communicator = self._wrap(communicator)
        library = ctypes.CDLL(mpi.__file__)  # a look-up also searches the libraries that it needs
        for name in mpi_calls.FUNCTIONS:
            self.state.set(**{name: ctypes.cast(library[f"MPI_{name.title()}"], ctypes.c_void_p).value or 0})
        self.state.set(communicator=communicator.handle, byte_type=mpi.BYTE.handle, any_source=mpi.ANY_SOURCE)
        if self.serves_threads:
            mover = messages.from_python(mpi_calls.keep_moving)
            threading.Thread(target=mover, args=(self.state.address,), daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        """That of each rank."""
        return list(self._communicator.allgather(value))

    # Runs

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """For one run, since the messages of two would mix."""
        if not messages.from_python(mpi_calls.claim)(self.state.address):
            raise self.refusal()
        try:
            yield
        finally:
            self.state.set(is_claimed=0)

    def refusal(self) -> DeviceError:
        """Why a claim failed."""
        if self.state["is_out_of_step"]:
            return DeviceError(f"rank {self.rank} is out of step since a run failed", remedy="start the job again")
        return DeviceError(f"rank {self.rank} is already running a program", remedy="call one at a time")

    def give_up(self) -> None:
        self._stop_moving(is_out_of_step=1)

    def _stop_moving(self, **reason: int) -> None:
        self.state.set(**reason)
        time.sleep(0)  # also keeps the store ahead of the load
        while self.state["is_moving"]:
            time.sleep(NAP_SECONDS)

    def communicator_of(self, ranks: Sequence[int], slots: Sequence[int], wait: Wait) -> int:
        """The handle for a group of devices, one in each of `ranks`. All of them ask at the same point of a run."""
        key = tuple(ranks), tuple(slots)
        if key not in self._groups:
            # Making one cannot time out, so each first hears from the one before. A missing rank then ends the job.
            world, position = self._communicator, ranks.index(self.rank)
            greeting = world.Isend(b"", ranks[(position + 1) % len(ranks)], Tag.GREETING)
            wait(world.Irecv(bytearray(), ranks[position - 1], Tag.GREETING))
            wait(greeting)
            tag = zlib.crc32(repr(key).encode()) % self.state["tag_count"]
            try:
                self._groups[key] = world.Create_group(world.group.Incl(ranks), tag)
            except self._mpi.Exception as error:
                raise DeviceError(f"MPI cannot make a communicator for {len(ranks)} ranks: {error}") from None
            self._groups[key].Set_errhandler(self._mpi.ERRORS_RETURN)
        return int(self._groups[key].handle)

    # Parcels

    def post(self, rank: int, key: Hashable, parcel: Any) -> Any:
        """Gives the request."""
        with self._inbox_lock:  # a parcel is several messages
            return self._communicator.isend((key, parcel), rank, Tag.PARCEL)

    def collect(self, key: Hashable) -> Any:
        """The next parcel with a key, or None."""
        with self._inbox_lock:
            while message := self._communicator.improbe(self._mpi.ANY_SOURCE, Tag.PARCEL):
                its_key, parcel = message.recv()
                self._inbox[its_key].append(parcel)
            return self._inbox[key].popleft() if self._inbox[key] else None

    # The end of the process

    def _leave(self) -> None:
        """End the job if the others might wait for this rank, which itself would wait for them in MPI_Finalize."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        self._stop_moving(is_closing=1)
        has_crashed = hasattr(sys, "last_value")  # Python has printed an uncaught exception
        if self.size > 1 and (has_crashed or self.last_call_failed or self.state["is_out_of_step"]):
            self._abort()
        if self._communicator is not None and (waiting := self._wait_for_all_to_leave()) is not None:
            message = f"rank {self.rank} is exiting, but rank {waiting} waits for it in a collective"
            print(DeviceError(message, remedy="have all ranks make the same calls"), file=sys.stderr)
            self._abort()

    def _wait_for_all_to_leave(self) -> int | None:
        """Or else give a rank that has sent us a message which no run will receive."""
        everyone, status, deadline = self._communicator.Ibarrier(), self._mpi.Status(), None
        while not everyone.Test():
            time.sleep(_EXIT_NAP_SECONDS)
            self.collect(None)  # a send need not be received
            if self._communicator.Iprobe(status=status) and status.tag != Tag.PARCEL:
                deadline = deadline or time.monotonic() + _EXIT_GRACE_SECONDS
                if time.monotonic() > deadline:
                    return int(status.source)
        return None

    def _abort(self) -> None:
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        time.sleep(_OUTPUT_SECONDS)
        self._mpi.COMM_WORLD.Abort(1)
