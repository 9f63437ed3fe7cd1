"""How long instructions take, and a clock that plays a schedule through."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from thunkwright.analysis import instr_cost, known_trip_count
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import Computation, Instr, ops
from thunkwright.ir.ops.collectives import kind_of
from thunkwright.scheduling.buffers.values import only_forwards
from thunkwright.scheduling.profile import Profile, profile_key

# What is assumed where no profile says better. Times are in seconds.
_LINK_BYTES_PER_SECOND = 2.5e9
_CYCLES_PER_SECOND = 3e9
_FLOPS_PER_SECOND = 50e9
_MEMORY_BYTES_PER_SECOND = 20e9

ANY = "any"  # the resource that every operation in flight holds, besides the one of its kind


def is_start(instr: Instr) -> bool:
    """Whether it starts something whose done follows in the same computation."""
    return isinstance(instr.op, ops.Start | ops.Transfer) and any(isinstance(x.op, ops.Done) for x in instr.users)


def is_done(instr: Instr) -> bool:
    return isinstance(instr.op, ops.Done) and isinstance(instr.operands[0].op, ops.Start | ops.Transfer)


def resources_of(start: Instr) -> tuple[str, str]:
    return ANY, kind_of(start)


def estimate(instr: Instr, latency: float) -> float:
    """From shapes alone, so it is the same on every machine."""
    if isinstance(instr.op, ops.Collective):
        return latency + _transfer(instr, instr)
    if only_forwards(instr):
        return 0
    cost = instr_cost(instr)
    return max(cost.flops / _FLOPS_PER_SECOND, cost.bytes / _MEMORY_BYTES_PER_SECOND)


def trip_through_memory(instr: Instr) -> float:
    return 2 * instr.shape.bytes / _MEMORY_BYTES_PER_SECOND


def _transfer(start: Instr, done: Instr) -> float:
    return max(done.shape.bytes, sum(x.shape.bytes for x in start.operands)) / _LINK_BYTES_PER_SECOND


class Prediction(NamedTuple):
    seconds: float
    exposed: float  # the part of `seconds` that is spent waiting for other devices
    peak: Mapping[str, int]  # the most that is held of each resource at once


class CostModel:
    """`predictions` holds one for each computation that a loop or a conditional runs, in its present order."""

    def __init__(
        self, profile: Profile, collectives: Iterable[Instr], latency: float, fusions_are_planned: bool
    ) -> None:
        self.predictions: dict[Computation, Prediction] = {}
        self._measured = {key: time * 1e-6 for key, time in profile.microseconds.items()}
        self._planned = fusions_are_planned
        self._seconds: dict[Instr, float] = {}
        keys = map(profile_key, collectives)
        self._latency = min((self._measured[key] for key in keys if key in self._measured), default=latency)

    def flight(self, start: Instr) -> tuple[float, float]:
        """How long an operation has the link to itself, and how much longer it takes to arrive."""
        done = next(user for user in start.users if isinstance(user.op, ops.Done))
        transfer = _transfer(start, done)
        total = self._measured.get(profile_key(done), self._latency + transfer)
        transfer = min(total, max(transfer, total - self._latency))
        return transfer, total - transfer

    def seconds(self, instr: Instr) -> float:
        if (seconds := self._seconds.get(instr)) is None:
            seconds = self._measured.get(profile_key(instr)) if self._measured else None
            if seconds is None:
                planned = self._planned and has_plan(instr)
                seconds = plan_of(instr).cycles / _CYCLES_PER_SECOND if planned else estimate(instr, self._latency)
            self._seconds[instr] = seconds
        return seconds

    def inner(self, instr: Instr) -> Prediction:
        """A loop whose trip count is unknown counts once, and a conditional as its longest branch."""
        parts = [self.predictions[callee] for callee in instr.op.called]
        peak: Counter[str] = Counter()
        for part in parts:
            peak |= Counter(part.peak)
        if isinstance(instr.op, ops.Conditional):
            return max(parts, key=lambda part: part.seconds)._replace(peak=peak)
        trips = 1 if (count := known_trip_count(instr)) is None else count
        seconds = self._measured.get(profile_key(instr), trips * sum(part.seconds for part in parts))
        return Prediction(seconds, trips * sum(part.exposed for part in parts), peak)

    def predict(self, order: Iterable[Instr]) -> Prediction:
        clock = Clock(self)
        for instr in order:
            clock.run(instr)
        return Prediction(clock.now, clock.exposed, clock.peak)


class Clock:
    """One device that computes, and one link that carries one transfer at a time."""

    def __init__(self, costs: CostModel) -> None:
        self.now = self.exposed = self._link_free = 0.0
        self.held: Counter[str] = Counter()
        self.peak: Counter[str] = Counter()
        self._costs = costs
        self._arrivals: dict[Instr, float] = {}

    def arrival(self, done: Instr) -> float:
        return self._arrivals.get(done.operands[0], -math.inf)

    def run(self, instr: Instr) -> None:
        if not isinstance(instr.op, ops.DeviceOp | ops.While | ops.Conditional):
            self.now += self._costs.seconds(instr)
        elif is_start(instr):
            transfer, latency = self._costs.flight(instr)
            self._link_free = max(self._link_free, self.now) + transfer
            self._arrivals[instr] = self._link_free + latency
            self.held.update(resources_of(instr))
            self.peak |= self.held
        elif is_done(instr):
            self._wait(max(self.arrival(instr) - self.now, 0))
            if self._arrivals.pop(start := instr.operands[0], None) is not None:
                self.held.subtract(resources_of(start))
        elif isinstance(instr.op, ops.Collective):
            self._wait(self._costs.seconds(instr))
        elif isinstance(instr.op, ops.While | ops.Conditional):
            inner = self._costs.inner(instr)
            self.now += inner.seconds
            self.exposed += inner.exposed
            self.peak |= self.held + Counter(inner.peak)

    def _wait(self, seconds: float) -> None:
        self.now += seconds
        self.exposed += seconds
