"""Replays timed tasks on a machine of many cores, dealt out as the thread pool deals them."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.cores.tasks import Trace
from thunkwright.analysis.cost import instr_cost
from thunkwright.ir import Instr, ops
from thunkwright.runtime.core.driver import Command, Opcode
from thunkwright.thunks import waves
from thunkwright.thunks.tree import Launch, Thunk

BARRIER_SECONDS = 1e-6  # to start and join two threads
BARRIER_SECONDS_PER_DOUBLING = 0.5e-6
CLAIM_SECONDS = 0.02e-6  # to take a task of one's own
STEAL_SECONDS = 0.2e-6  # or another thread's
CACHE_BYTES_PER_CORE = 3 << 20  # its own, and its part of the shared one


def usual_bandwidth(cores: int) -> float:
    """In bytes a second: 100 GB/s for 16 cores, and twice that for 64."""
    return 25e9 * math.sqrt(cores)


@dataclass(frozen=True)
class Machine:
    cores: int
    bandwidth: float = math.inf

    def launch_seconds(self, tasks: Sequence[float]) -> float:
        threads = min(self.cores, len(tasks))
        if threads == 1:
            return sum(tasks)
        return BARRIER_SECONDS + BARRIER_SECONDS_PER_DOUBLING * math.log2(threads / 2) + _last_to_end(tasks, threads)


def _last_to_end(tasks: Sequence[float], threads: int) -> float:
    """Each thread takes its own range of tasks, and then what is left of the following threads'."""
    ranges = [deque(tasks[len(tasks) * n // threads : len(tasks) * (n + 1) // threads]) for n in range(threads)]
    free_at = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        now, thread = heapq.heappop(free_at)
        owner = next(n % threads for n in range(thread, thread + threads) if ranges[n % threads])
        overhead = CLAIM_SECONDS if owner == thread else STEAL_SECONDS
        heapq.heappush(free_at, (now + overhead + ranges[owner].popleft(), thread))
    return max(free_at)[0]


class _Caches:
    """An array is still in some core's cache if less than they all hold has been touched since."""

    def __init__(self, cores: int) -> None:
        self._capacity, self._touched = cores * CACHE_BYTES_PER_CORE, 0
        self._last_touch: dict[tuple[int, int], int] = {}
        self._arrays: dict[Thunk, list[tuple[tuple[int, int], int]]] = {}

    def missed_bytes(self, thunk: Thunk) -> int:
        if thunk not in self._arrays:
            self._arrays[thunk] = list(_arrays_touched(thunk))
        missed = 0
        for place, size in self._arrays[thunk]:
            self._touched += size
            missed += size * (self._touched - self._last_touch.get(place, -math.inf) > self._capacity)
            self._last_touch[place] = self._touched
        return missed


def _arrays_touched(thunk: Thunk) -> Iterator[tuple[tuple[int, int], int]]:
    """Where each is, and how many of its bytes. A fusion may take only a part of an operand, or update one in place."""
    sizes = {(x.allocation.index, x.offset): x.size for inner in thunk.walk() for x in (*inner.writes, *inner.reads)}
    if isinstance(thunk, Launch) and thunk.instr and isinstance(thunk.instr.op, ops.Fusion):
        for x, parameter in zip(thunk.inputs, thunk.instr.op.calls.parameters, strict=True):
            sizes[x.allocation.index, x.offset] = min(x.size, sum(map(_bytes_taken, parameter.users)))
    return iter(sizes.items())


def _bytes_taken(user: Instr) -> float:
    takes_part = isinstance(user.op, ops.Slice | ops.DynamicSlice | ops.Gather | ops.DynamicUpdateSlice)
    return instr_cost(user).bytes // 2 if takes_part else math.inf


def launches(trace: Trace) -> Iterator[tuple[list[Thunk], list[float]]]:
    """What runs between two barriers: the thunks, and the seconds of each task."""
    image, steps = trace.image, iter(trace.steps)
    for step in steps:
        before = image.commands[step.command - 1]  # for the first, it is the END
        if before[Command.words["opcode"]] != Opcode.SIDE_BY_SIDE:
            yield [image.thunks[step.command]], step.tasks
            continue
        members = [step, *itertools.islice(steps, before[Command.words["jump"]] - 2)]  # which were timed in turn
        order = waves.deal([len(member.tasks) for member in members], image.threads)
        tasks = [members[entry[0]].tasks[entry[1]] if entry else 0.0 for entry in order]
        yield [image.thunks[member.command] for member in members], tasks


def projected_seconds(trace: Trace, machines: Sequence[Machine]) -> list[float]:
    """For machines that differ only in bandwidth. A launch takes at least as long as its traffic to memory does."""
    caches, totals = _Caches(machines[0].cores), [0.0] * len(machines)
    for thunk in (trace.image.thunks[step.command] for step in trace.steps):  # as the call before leaves them
        caches.missed_bytes(thunk)
    for thunks, tasks in launches(trace):
        seconds, missed = machines[0].launch_seconds(tasks), sum(map(caches.missed_bytes, thunks))
        for number, machine in enumerate(machines):
            totals[number] += max(seconds, min(missed / machine.bandwidth, sum(tasks)))
    return totals
