"""What reordering does to memory: how much is live, and which updates stay in place."""

from collections.abc import Iterator, Sequence

import numpy as np

from thunkwright.ir import ops
from thunkwright.scheduling.buffers.values import Value, Values, leaf_shapes, only_forwards
from thunkwright.scheduling.costs import is_done, is_start
from thunkwright.scheduling.units import Unit

_GONE = -(1 << 62)


class Uses:
    """Which units make and read each value. A start makes the result, and its done still reads the operands."""

    def __init__(self, values: Values, units: Sequence[Unit]) -> None:
        self._values, self._units = values, units
        self.reads: list[dict[Value, None]] = [{} for _ in units]
        self.readers: dict[Value, dict[int, None]] = {}  # in ascending order
        self.makers: dict[Value, int] = {}
        self.sizes: dict[Value, int] = {}  # of scratch only
        place = {instr: number for number, unit in enumerate(units) for instr in unit}
        results = set(values.results)
        for instr, number in place.items():
            if only_forwards(instr) or isinstance(instr.op, ops.Parameter | ops.Constant):
                continue
            maker = instr.operands[0] if is_done(instr) else instr
            for value in values.operands(maker) + (values.of[instr] if maker is not instr else []):
                self.reads[number][value] = self.readers.setdefault(value, {})[number] = None
            for value, shape in () if is_start(instr) else zip(values.of[instr], leaf_shapes(instr.shape), strict=True):
                if value[0] is instr or value[0] is maker:
                    self.makers[value] = place[maker]
                    self.sizes[value] = 0 if value in results else shape.bytes

    def read_before_overwritten(self, is_loop_body: bool) -> Iterator[tuple[int, int]]:
        """(reader, writer) pairs of units whose order spares a copy."""
        values, writes = self._values, []
        for number, unit in enumerate(self._units):
            for instr in unit:
                if positions := [operand for _, operand in values.overwrites(instr)]:
                    operands = values.operands(instr)
                    writes += [(operands[position], number) for position in positions]
        if is_loop_body:
            state = zip(values.of[values.computation.parameters[0]], values.results, strict=True)
            writes += [(before, self.makers[after]) for before, after in state if after in self.makers]
        for value, writer in writes:
            yield from ((reader, writer) for reader in self.readers.get(value, ()) if reader < writer)

    def live_bytes(self) -> np.ndarray:
        """While each unit runs."""
        growth = np.zeros(len(self._units) + 1, np.int64)
        for value, size in self.sizes.items():
            growth[self.makers[value]] += size
            growth[max(self.readers.get(value) or [self.makers[value]]) + 1] -= size
        return np.cumsum(growth[:-1])


class Budget:
    """Lets a unit run early only if it, and then all the rest in their given order, stay within the budget.

    So the first of the rest always fits, and no choice ever has to be taken back.
    """

    def __init__(self, uses: Uses, slack: int) -> None:
        self._reads, self._sizes = uses.reads, uses.sizes
        self._readers = {value: dict(readers) for value, readers in uses.readers.items()}
        self._live = uses.live_bytes()
        self._most = int(self._live.max()) + slack
        self._made, self._lasting = [0] * len(self._live), [0] * len(self._live)
        for value, maker in uses.makers.items():
            self._made[maker] += uses.sizes[value]
            if any(reader != maker for reader in uses.readers.get(value, ())):
                self._lasting[maker] += uses.sizes[value]
        self._makers = uses.makers
        self._taken = [False] * (len(self._live) + 1)
        self._first = 0

    def allows(self, unit: int) -> bool:
        first, live = self._first, self._live
        if unit == first:
            return True
        freed = sum(self._sizes[value] for value in self._inputs(unit) if len(self._readers[value]) == 1)
        while_running = live[first] - self._made[first] + self._made[unit]
        return bool(max(while_running, live[first:unit].max() + self._lasting[unit] - freed) <= self._most)

    def take(self, unit: int) -> None:
        first, live = self._first, self._live
        live[first:unit] += self._lasting[unit]
        live[unit] = _GONE
        for value in self._reads[unit]:
            del self._readers[value][unit]
        for value in self._inputs(unit):
            last_reader = next(reversed(self._readers[value]), first - 1)
            live[last_reader + 1 : unit] -= self._sizes[value]
        self._taken[unit] = True
        while self._taken[self._first]:
            self._first += 1

    def _inputs(self, unit: int) -> list[Value]:
        return [value for value in self._reads[unit] if self._makers.get(value, unit) != unit]
