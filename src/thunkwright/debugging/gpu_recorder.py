"""Gathers the times of a program's thunks on GPUs into a profile."""

import collections
import threading
from collections.abc import Sequence

from thunkwright.backends.gpu.operations.base import LibraryCall
from thunkwright.backends.gpu.runtime.calls import Caller
from thunkwright.backends.gpu.vendor import flops_of
from thunkwright.debugging.profile import Ceilings, Event, Profile, Share, ThunkTime, Work
from thunkwright.debugging.recorder import MOST_EVENTS
from thunkwright.debugging.shares import Accountant
from thunkwright.ir import Module
from thunkwright.thunks.tree import Launch, StreamCall, Thunk


class GpuRecorder:
    def __init__(self, module: Module, caller: Caller) -> None:
        self._module, self._ceilings = module, Ceilings(*caller.first_gpu.driver.peak_rates())
        self._lock = threading.Lock()
        self.reset()
        caller.report_times = self._note

    def reset(self) -> None:
        """Forget the calls so far. None may be running."""
        self._runs: collections.Counter[Thunk | None] = collections.Counter()
        self._nanoseconds: collections.Counter[Thunk | None] = collections.Counter()
        self._events: list[Event] = []
        self._gpus: set[int] = set()

    def _note(self, gpu: int, thunk: Thunk | None, lane: int, start: int, end: int) -> None:
        with self._lock:
            self._runs[thunk] += 1
            self._nanoseconds[thunk] += end - start
            self._gpus.add(gpu)
            if len(self._events) < MOST_EVENTS:
                self._events.append(Event(thunk, f"GPU {gpu}, stream {lane}", start, end, False))

    def profile(self) -> Profile:
        calls = max(self._runs[None], 1)  # of all devices
        times = {x: (runs / calls, self._nanoseconds[x] / calls / 1e9) for x, runs in self._runs.items() if x}
        thunks = [
            ThunkTime(thunk, times[thunk][0], Work.total(share.work for share in shares), tuple(shares))
            for thunk, shares in self._divided(times).items()
        ]
        thunks.sort(key=lambda each: -each.work.seconds)
        events = sorted(self._events, key=lambda event: (event.start, -event.end))
        seconds, count = self._nanoseconds[None] / calls / 1e9, self._runs[None] // max(len(self._gpus), 1)
        return Profile(self._module, count, seconds, thunks, events, self._ceilings)

    def _divided(self, times: dict[Thunk, tuple[float, float]]) -> dict[Thunk, list[Share]]:
        """Kernels that share a launch are all small, so each gets an equal part of its time."""
        parts = {thunk: _unmerged(thunk) for thunk in times}
        each = {part: (runs, seconds / len(parts[x])) for x, (runs, seconds) in times.items() for part in parts[x]}
        shares = {x: _with_flops(x, each[x][0], its) for x, its in Accountant(self._module).divide(each)}
        return {
            thunk: sorted((share for part in its for share in shares[part]), key=lambda share: -share.work.seconds)
            for thunk, its in parts.items()
        }


def _with_flops(thunk: Thunk, runs: float, shares: Sequence[Share]) -> Sequence[Share]:
    """A call of a library is one op, whose arithmetic only its descriptor knows."""
    if not isinstance(thunk, StreamCall) or not isinstance(thunk.operation, LibraryCall):
        return shares
    flops = runs * flops_of(thunk.operation.descriptor)
    return [x._replace(work=x.work._replace(flops=flops, f32_flops=flops)) for x in shares] if flops else shares


def _unmerged(thunk: Thunk) -> Sequence[Thunk]:
    if isinstance(thunk, Launch) and thunk.parts:
        return [inner for part in thunk.parts for inner in _unmerged(part)]
    return [thunk]
