"""Takes over the runs of one executable, and turns what its timers hold into a profile."""

import functools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thunkwright.debugging.ceilings import measure_ceilings
from thunkwright.debugging.profile import Event, Profile, ThunkTime, Work
from thunkwright.debugging.shares import Accountant
from thunkwright.debugging.timed_table import TimedTable, Timeline
from thunkwright.debugging.timers import Timer
from thunkwright.interpreter import devices
from thunkwright.ir import Module
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.image import Image
from thunkwright.runtime.linked import Linked
from thunkwright.support import forking
from thunkwright.thunks.tree import HostCall, Thunk

MOST_EVENTS = 50_000

_python_lock = forking.Lock()
_thread_numbers: dict[str, dict[int, int]] = {"caller": {}, "worker": {}}  # shared, so that traces can be joined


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
        self._module, self._walks = module, linked.walks
        self._native = {number + 1: x for number, x in image.thunks.items() if not isinstance(x, HostCall)}  # by timer
        self._ceilings = measure_ceilings(image.threads)  # now, since no thread can be started at exit
        self._devices = DeviceGrid.of(module.attributes).devices
        self._thunks, self._timeline = image.thunks, Timeline(MOST_EVENTS, task_limit=MOST_EVENTS)
        self._table = TimedTable(linked.commands.copy(), self._walks, self._devices, self._timeline)
        self._timers = self._table.timers
        self.reset()
        linked.commands[:] = self._table.commands
        linked.host_call_watchers[self] = self._note_host_call  # which also keeps the timers alive

    def reset(self) -> None:
        """Forget the calls so far. None may be running."""
        self._table.reset()
        self._timeline.clear()
        self._in_python: dict[Thunk, _Total] = {}
        self._python_spans: list[_Span] = []

    def _note_host_call(self, command: int, start: int, end: int) -> None:
        thunk = self._thunks[command]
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
        for timer, thread, start, end, is_task in self._timeline:
            device, number = self._table.locate(timer)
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
