"""The list scheduler: starts as early as they can go, dones as late, and other work in between."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence

from thunkwright.ir import Instr, ops
from thunkwright.scheduling.costs import Clock, CostModel, is_done, is_start
from thunkwright.scheduling.memory import Budget
from thunkwright.scheduling.units import Needs, Unit

_MAY_HOLD_RESOURCES = (ops.Start, ops.Transfer, ops.While, ops.Conditional)


class ListScheduler:
    """Orders units, which it knows by their places in a valid order. `edges` are further (before, after) pairs.

    A unit's urgency is the first start that depends on it. The most urgent of the ready units runs next, so work that
    no start needs is kept to fill the waits.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        needs: Needs,
        costs: CostModel,
        limits: Mapping[str, int],
        edges: Iterable[tuple[int, int]] = (),
    ) -> None:
        self._units, self._costs, self._limits = units, costs, limits
        place = {instr: number for number, unit in enumerate(units) for instr in unit}
        self._followers: list[dict[int, None]] = [{} for _ in units]
        for instr, number in place.items():
            for before in needs[instr]:
                if place.get(before, number) != number:
                    self._followers[place[before]][number] = None
        for earlier, later in edges:
            self._followers[earlier][later] = None
        self._urgency = [math.inf] * len(units)
        self._demands: dict[int, Mapping[str, int]] = {}
        for number in reversed(range(len(units))):
            self._urgency[number] = min([self._urgency[x] for x in self._followers[number]], default=math.inf)
            if any(isinstance(instr.op, _MAY_HOLD_RESOURCES) for instr in units[number]):
                if demand := costs.predict(units[number]).peak:
                    self._demands[number] = demand
                if any(map(is_start, units[number])):
                    self._urgency[number] = number

    def order(self, budget: Budget | None = None) -> list[Instr]:
        self._clock, self._budget = Clock(self._costs), budget
        self._ready: list[tuple[float, int]] = []
        self._dones: list[int] = []  # those that are ready
        self._too_large: list[int] = []
        blockers = [0] * len(self._units)
        for followers in self._followers:
            for follower in followers:
                blockers[follower] += 1
        for number, count in enumerate(blockers):
            if not count:
                self._offer(number)
        order: list[Instr] = []
        for _ in self._units:
            number = self._choose()
            order += self._units[number]
            for instr in self._units[number]:
                self._clock.run(instr)
            if budget:
                budget.take(number)
            if self._too_large:
                self._offer(heapq.heappop(self._too_large))
            for follower in self._followers[number]:
                blockers[follower] -= 1
                if not blockers[follower]:
                    self._offer(follower)
        return order

    def _offer(self, number: int) -> None:
        unit = self._units[number]
        if len(unit) == 1 and is_done(unit[0]):
            self._dones.append(number)
        else:
            heapq.heappush(self._ready, (self._urgency[number], number))

    def _choose(self) -> int:
        blocked: list[int] = []  # what communicates is tried again at every step
        while (choice := self._arrived_done(make_room=bool(blocked))) is None and self._ready:
            _, number = heapq.heappop(self._ready)
            if self._fits(number):
                choice = number
                break
            heapq.heappush(blocked if number in self._demands else self._too_large, number)
        if choice is None and self._dones:
            choice = min(self._dones, key=self._arrival)
        if choice is None:  # only pairs that the input itself overlaps can pass a limit
            choice = blocked.pop(0)
        if choice in self._dones:
            self._dones.remove(choice)
        for number in blocked:
            self._offer(number)
        return choice

    def _arrived_done(self, make_room: bool) -> int | None:
        """A done is only taken for a reason, since the real link may be slower than its model."""
        rival = self._ready[0][0] if self._ready else math.inf
        for number in self._dones:
            if (make_room or self._urgency[number] < rival) and self._arrival(number) <= self._clock.now:
                return number
        return None

    def _arrival(self, done: int) -> float:
        return self._clock.arrival(self._units[done][0])

    def _fits(self, number: int) -> bool:
        for resource, demand in self._demands.get(number, {}).items():
            if self._clock.held[resource] + demand > self._limits.get(resource, math.inf):
                return False
        return self._budget is None or self._budget.allows(number)
