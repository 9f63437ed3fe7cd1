"""Compiles a program for many cores, and times each of its tasks on one."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from thunkwright.compiler import cpu
from thunkwright.compiler.progress import Progress
from thunkwright.compiler.request import Request
from thunkwright.debugging.timed_table import TimedTable, Timeline, timed_walk
from thunkwright.options import Options
from thunkwright.runtime import loader
from thunkwright.runtime.image import Image, build_image
from thunkwright.target import find_target

_MOST_ENTRIES = 4_000_000
_CALLS = 4


class Step(NamedTuple):
    """One run of a command."""

    command: int
    tasks: list[float]  # seconds


class Trace(NamedTuple):
    image: Image
    steps: list[Step]


class OnOneCore:
    """A program that is planned for `cores`, and whose tasks all run on the calling thread."""

    def __init__(self, text: str, cores: int, deterministic: bool = False) -> None:
        options = Options(threads=cores, libraries="none", deterministic=deterministic)
        target, module = find_target(threads=cores), Request(text, options).verified_module()
        with Progress() as progress:
            program = cpu.lower(module, options, target, progress)
        self._image = build_image(program, target)
        alone, linked = dataclasses.replace(self._image, threads=1), []
        self._call = loader.load(alone, target, options, lambda: (module, program.root), linked.append)
        [self._linked] = linked

    def seconds(self, arguments: Sequence[Any]) -> float:
        """Of the processor's time, so that other work on the machine matters little."""
        return _least_cpu_seconds(lambda: self._call(*arguments))

    def trace(self, arguments: Sequence[Any]) -> Trace:
        """Each task's least time in a few calls, scaled so that they add up to a call that reads no clock."""
        whole, commands = self.seconds(arguments), self._linked.commands
        own, timeline = commands.copy(), Timeline(_MOST_ENTRIES, task_limit=_MOST_ENTRIES)
        table = TimedTable(own, self._linked.walks, 1, timeline, runs_in_full=_MOST_ENTRIES)
        commands[:] = table.commands
        calls = []
        for _ in range(_CALLS):
            timeline.clear()
            self._call(*arguments)
            if timeline.is_full:
                raise SystemExit(f"the program runs more than {_MOST_ENTRIES} tasks, which is too many to time")
            calls.append([end - start for _, _, start, end, _ in timeline])
        commands[:] = own
        nanoseconds = np.maximum(np.min(calls, 0) - timed_walk()[1], 1)

        steps, tasks = [], []
        for (timer, _, _, _, is_task), took in zip(timeline, nanoseconds.tolist(), strict=True):
            command = table.locate(timer)[1] - 1
            if is_task:
                tasks.append(took)
            elif command in self._image.thunks:
                steps.append(Step(command, tasks or [took]))
                tasks = []
        scale = whole / max(sum(sum(step.tasks) for step in steps), 1)
        return Trace(self._image, [Step(command, [scale * took for took in tasks]) for command, tasks in steps])


def _least_cpu_seconds(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < _CALLS or (sum(times) < 0.15 and len(times) < 100):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return min(times)
