"""Python's side of the timers: a table of commands that hands each run over to them, and the log that they write."""

import ctypes
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from thunkwright.debugging import timers
from thunkwright.debugging.timers import Entry, Log, Sheet, Timer
from thunkwright.runtime import host
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core.driver import Command, Opcode
from thunkwright.runtime.core.language import WORD
from thunkwright.runtime.host import address_of, aligned_zeros


@functools.cache
def timed_walk() -> tuple[int, int]:
    """The address of the timed walk, and the nanoseconds that reading the clock takes."""
    exports = timers.timed_walk, timers.time_the_clock
    library = host.start().link(host.build_code(exports), exports)
    host.add_reference(library)  # workers that it starts run its code for good
    walk, calibrate = (library[procedure.routine.name] for procedure in exports)
    time_the_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(calibrate)
    return walk, min(time_the_clock() for _ in range(10)) // timers.CALIBRATION_READS


class Timeline:
    """A log, which several tables may share. Tasks are only added to its first `task_limit` entries."""

    def __init__(self, capacity: int, task_limit: int) -> None:
        self._entries = np.zeros((capacity, Entry.size // WORD), np.int64)
        self.log = aligned_zeros(Log.size).view(np.int64)
        self.log[:] = Log.pack(entries=address_of(self._entries), capacity=capacity, task_limit=task_limit)

    @property
    def _written(self) -> Array:
        return self._entries[: self.log[Log.words["used"]]]

    @property
    def is_full(self) -> bool:
        return len(self._written) == len(self._entries)

    def clear(self) -> None:
        self._written[...] = 0
        self.log[Log.words["used"]] = 0

    def __iter__(self) -> Iterator[list[int]]:
        """The words of each `Entry`, but for those that are still being written."""
        return (entry for entry in self._written.tolist() if entry[Entry.words["timer"]])


class TimedTable:
    """`commands` stands in for the table `own`, which it does not change. `walks` are where a walk may start."""

    def __init__(
        self, own: Array, walks: Sequence[int], devices: int, timeline: Timeline, runs_in_full: int = 0
    ) -> None:
        self._kept = own, timeline
        self.timers = np.zeros((devices, len(own) + 1, Timer.size // WORD), np.int64)
        self.reset()
        walk, clock_cost = timed_walk()
        sheet = Sheet.pack(
            commands=address_of(own),
            timers=address_of(self.timers),
            row_bytes=self.timers.strides[0],
            devices=devices,
            clock_cost=clock_cost,
            runs_in_full=runs_in_full,
            log=address_of(timeline.log),
        )
        self._sheet = np.array(sheet, np.int64)
        self.commands = own.copy()
        for first in walks:
            self.commands[first] = Command.pack(
                opcode=Opcode.HAND_OVER, kernel=walk, slot=address_of(own[first]), count=address_of(self._sheet)
            )

    def reset(self) -> None:
        self.timers[...] = Timer.pack(typical=timers.LONGEST_TYPICAL_NS)

    def locate(self, timer: int) -> tuple[int, int]:
        """The device of the timer at an address, and its place in that device's row."""
        return divmod((timer - address_of(self.timers)) // Timer.size, self.timers.shape[1])
