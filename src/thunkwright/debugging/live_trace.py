"""A trace of every program in the process, which starts and stops while they are loaded, or even running."""

import bisect
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from thunkwright.debugging.timed_table import TimedTable, Timeline, timed_walk
from thunkwright.interpreter import devices
from thunkwright.runtime import linked
from thunkwright.runtime.host import address_of
from thunkwright.runtime.linked import Linked
from thunkwright.support import forking

MOST_SPANS = 500_000
RUNS_IN_FULL = 1000  # of each kernel. After them a short one is sampled, so that a loop does not fill the trace


class Span(NamedTuple):
    module: str
    kernel: str  # empty for a whole walk of the driver
    device: int
    thread: int  # as `threading.get_ident` gives it
    start: int  # on the clock of `time.monotonic_ns`
    end: int
    is_task: bool = False


class _Tap:
    """It lasts as long as its program, since a call may still be walking its table when the trace stops."""

    def __init__(self, program: Linked) -> None:
        self.module, self._labels, self._walks = program.name, program.labels, frozenset(program.walks)
        self.table = TimedTable(program.commands, program.walks, program.devices, _timeline(), RUNS_IN_FULL)

    def span(self, timer: int, thread: int, start: int, end: int, is_task: int) -> Span:
        device, place = self.table.locate(timer)
        kernel = "" if place in self._walks else self._labels[place - 1]
        return Span(self.module, kernel, device, thread, start, end, bool(is_task))


_taps: weakref.WeakKeyDictionary[Linked, _Tap] = weakref.WeakKeyDictionary()
_lock = forking.Lock()


@functools.cache
def _timeline() -> Timeline:
    return Timeline(MOST_SPANS, task_limit=MOST_SPANS // 2)


class LiveTrace:
    """It runs once, and only one may run at a time."""

    def __init__(self) -> None:
        timed_walk()  # now, so that building it is not traced
        self._taps: dict[int, _Tap] = {}  # by the address of their timers. Their programs may have been dropped
        self._host_calls: list[Span] = []
        self._started = 0
        self._is_running = False

    def start(self) -> None:
        _timeline().clear()
        self._started, self._is_running = time.monotonic_ns(), True
        linked.load_watchers.append(self._attach)
        for program in linked.all_loaded():
            self._attach(program)

    def stop(self) -> None:
        with _lock.held():
            self._is_running = False
            linked.load_watchers.remove(self._attach)
            for program in linked.all_loaded():
                program.table[0] = address_of(program.commands)
                program.host_call_watchers.pop(self, None)

    def _attach(self, program: Linked) -> None:
        with _lock.held():
            if not self._is_running or not program.name:  # one with no name is a measurement of the compiler's
                return
            tap = _taps[program] = _taps.get(program) or _Tap(program)
            tap.table.reset()
            self._taps[address_of(tap.table.timers)] = tap
            program.host_call_watchers[self] = functools.partial(self._note_host_call, program.name, program.labels)
            program.table[0] = address_of(tap.table.commands)

    def _note_host_call(self, module: str, labels: list[str], command: int, start: int, end: int) -> None:
        if len(self._host_calls) < MOST_SPANS:
            device, thread = devices.current_number(), threading.get_ident()
            self._host_calls.append(Span(module, labels[command], device, thread, start, end))

    @property
    def is_cut_short(self) -> bool:
        return _timeline().is_full

    def spans(self) -> Iterator[Span]:
        addresses = sorted(self._taps)
        for timer, thread, start, end, is_task in _timeline():
            if start >= self._started:  # or else a call of an earlier trace wrote it
                tap = self._taps[addresses[bisect.bisect(addresses, timer) - 1]]
                yield tap.span(timer, thread, start, end, is_task)
        yield from self._host_calls
