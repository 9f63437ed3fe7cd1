"""Takes over the runs of one executable, and turns what its timers hold into a profile."""

import ctypes
import functools
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thunkwright import forking
from thunkwright.debugging import timers
from thunkwright.debugging.ceilings import measure_ceilings
from thunkwright.debugging.profile import Event, Profile, ThunkTime, Work
from thunkwright.debugging.shares import Accountant
from thunkwright.debugging.timers import Entry, Sheet, Timer
from thunkwright.emit.thunks import HostFunction
from thunkwright.interpreter import devices
from thunkwright.ir import Module
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime import host
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core.driver import Command, Opcode
from thunkwright.runtime.core.language import WORD
from thunkwright.runtime.host import address_of, aligned_zeros
from thunkwright.runtime.image import Image
from thunkwright.runtime.linked import Linked
from thunkwright.thunks.tree import HostCall, Thunk

MOST_EVENTS = 50_000

_python_lock = forking.Lock()
_thread_numbers: dict[str, dict[int, int]] = {"caller": {}, "worker": {}}  # shared, so that traces can be joined


@functools.cache
def _timed_walk() -> tuple[int, int]:
    """The address of the timed walk, and the nanoseconds that reading the clock takes."""
    exports = timers.timed_walk, timers.time_the_clock
    library = host.start().link(host.build_code(exports), exports)
    host.add_reference(library)  # workers that it starts run its code for good
    walk, calibrate = (library[procedure.routine.name] for procedure in exports)
    time_the_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(calibrate)
    return walk, min(time_the_clock() for _ in range(10)) // timers.CALIBRATION_READS


class _Total(NamedTuple):
    runs: int
    measured: int  # nanoseconds
    estimated: int


class _Span(NamedTuple):
    thunk: Thunk | None
    device: int
    thread: int
    start: int
    end: int
    is_task: bool


class Recorder:
    def __init__(self, module: Module, image: Image, linked: Linked) -> None:
        self._module, self._walks = module, [0, *image.host_calls]  # where a walk may start
        self._native = {number + 1: x for number, x in image.thunks.items() if not isinstance(x, HostCall)}  # by timer
        self._ceilings = measure_ceilings(image.threads)  # now, since no thread can be started at exit
        self._devices = DeviceGrid.of(module.attributes).devices
        self._commands = linked.commands.copy()
        self._timers = np.zeros((self._devices, len(self._commands) + 1, Timer.size // WORD), np.int64)
        self._entries = np.zeros((MOST_EVENTS, Entry.size // WORD), np.int64)
        self._sheet = aligned_zeros(Sheet.size).view(np.int64)
        walk, clock_cost = _timed_walk()
        self._sheet[:] = Sheet.pack(
            commands=address_of(self._commands),
            timers=address_of(self._timers),
            row_bytes=self._timers.strides[0],
            devices=self._devices,
            clock_cost=clock_cost,
            entries=address_of(self._entries),
            capacity=MOST_EVENTS,
        )
        self.reset()
        for first in self._walks:
            own, sheet = address_of(self._commands[first]), address_of(self._sheet)
            linked.commands[first] = Command.pack(opcode=Opcode.HAND_OVER, kernel=walk, slot=own, count=sheet)
        linked.kept_alive.append(self)
        for thunk in dict.fromkeys(image.host_calls.values()):
            thunk.function = functools.partial(self._timed_in_python, thunk, thunk.function)

    def reset(self) -> None:
        """Forget the calls so far. None may be running."""
        self._timers[...] = Timer.pack(typical=timers.LONGEST_TYPICAL_NS)
        self._entries[: self._sheet[Sheet.words["used"]]] = 0
        self._sheet[Sheet.words["used"]] = 0
        self._in_python: dict[Thunk, _Total] = {}
        self._python_spans: list[_Span] = []

    def _timed_in_python(self, thunk: Thunk, function: HostFunction, *arrays: list[Array]) -> None:
        start = time.monotonic_ns()
        function(*arrays)
        end = time.monotonic_ns()
        with _python_lock.held():
            runs, measured, _ = self._in_python.get(thunk, (0, 0, 0))
            self._in_python[thunk] = _Total(runs + 1, measured + end - start, 0)
        if len(self._python_spans) < MOST_EVENTS:
            self._python_spans.append(_Span(thunk, devices.current_number(), threading.get_ident(), start, end, False))

    def profile(self) -> Profile:
        timed, in_python = self._native_totals(), dict(self._in_python)
        totals = {thunk: timed[number] for number, thunk in self._native.items() if timed[number].runs}
        in_driver = sum(timed[first].measured + timed[first].estimated for first in self._walks)
        # Alone between two readings of the clock, a short kernel takes longer than it does among its neighbours.
        unclaimed = max(in_driver - sum(x.measured for x in totals.values()), 0)
        scale = min(1, unclaimed / max(sum(x.estimated for x in totals.values()), 1))
        calls = max(timed[0].runs, 1)  # of all devices
        times = {
            thunk: (x.runs / calls, (x.measured + scale * x.estimated) / calls / 1e9)
            for thunk, x in (totals | in_python).items()
        }
        thunks = [
            ThunkTime(thunk, times[thunk][0], Work.total(share.work for share in shares), shares)
            for thunk, shares in Accountant(self._module).divide(times)
        ]
        thunks.sort(key=lambda each: -each.work.seconds)
        whole = (in_driver + sum(x.measured for x in in_python.values())) / calls / 1e9
        seconds = max(whole, sum(each.work.seconds for each in thunks))
        active = max(int(np.count_nonzero(self._timers[:, 0, Timer.words["runs"]])), 1)
        return Profile(self._module, timed[0].runs // active, seconds, thunks, self._events(), self._ceilings)

    def _native_totals(self) -> list[_Total]:
        """Over all devices. The runs since a command was last timed count as its others did on average."""
        column = {name: self._timers[..., word].sum(0) for name, word in Timer.words.items()}
        latest = np.maximum(column["skipping"] - column["to_skip"], 0)
        estimated = column["estimated"] * (1 + latest / np.maximum(column["runs"], 1))
        rows = np.stack([column["runs"] + latest, column["measured"], estimated.astype(np.int64)], 1)
        return [_Total(*row) for row in np.maximum(rows, 0).tolist()]

    def _native_spans(self) -> Iterator[_Span]:
        first = address_of(self._timers)
        for timer, thread, start, end, is_task in self._entries[: self._sheet[Sheet.words["used"]]].tolist():
            device, number = divmod((timer - first) // Timer.size, self._timers.shape[1])
            if timer:  # or else it is still being written
                yield _Span(self._native.get(number), device, thread, start, end, bool(is_task))

    def _events(self) -> list[Event]:
        spans = [*self._native_spans(), *self._python_spans]
        callers = {(device, thread) for _, device, thread, _, _, is_task in spans if not is_task}

        @functools.cache
        def lane(device: int, thread: int) -> str:
            role = "caller" if (device, thread) in callers else "worker"
            if role == "caller" and self._devices > 1:
                return f"device {device}"
            return f"{role} {_thread_numbers[role].setdefault(thread, len(_thread_numbers[role]) + 1)}"

        events = [Event(x.thunk, lane(x.device, x.thread), x.start, x.end, x.is_task) for x in spans]
        return sorted(events, key=lambda event: (event.start, -event.end, event.is_task))
