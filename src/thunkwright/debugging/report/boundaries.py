"""Why the two ends of an edge are in different kernels, as fusion recorded it and the final graph bears out."""

import functools
from collections.abc import Callable

from thunkwright.debugging.report.history import History
from thunkwright.debugging.report.names import Names
from thunkwright.fusion import reasons
from thunkwright.fusion.loops.plan import has_plan
from thunkwright.ir import Computation, Instr
from thunkwright.scheduling.buffers.values import only_forwards


class Boundaries:
    def __init__(self, history: History, names: Names, is_drawn: Callable[[Instr], bool]) -> None:
        self._recorded, self._names, self._is_drawn = history.boundaries, names, is_drawn
        self._places = functools.cache(_places)

    def why_apart(self, writer: Instr, value: Instr, reader: Instr) -> list[str]:
        """Sentences. `value` is `writer`, or one of its results."""
        for instr in writer, reader:
            if not has_plan(instr):
                return [f"{self._names[instr]} {reasons.never_fused(instr)}."]
        recorded = self._recorded.get((writer.op.called[0], reader.op.called[0]), [])
        if not recorded:
            return [f"{reasons.JOINED_LATER}."]
        found = next((each for each in recorded if each.value.shape == value.shape), recorded[0])
        apart = found.apart_because
        if apart in (reasons.PATH_BETWEEN, reasons.PATH_CLOSED) and (third := self._between(writer, reader)):
            apart = f"{self._names[third]} has to run between them"
        elif apart == reasons.PATH_BETWEEN:
            apart = reasons.ORDERED_BETWEEN
        return [f"{apart}.", f"The value between them {found.stored_because}."]

    def _between(self, writer: Instr, reader: Instr) -> Instr | None:
        """An op that depends on `writer`, and that `reader` depends on."""
        places = self._places(reader.parent)
        pending: list[tuple[Instr, Instr | None]] = [(reader, None)]  # with the last op on the way that does work
        seen = set()
        while pending:
            instr, third = pending.pop()
            for before in (*instr.operands, *instr.control_predecessors):
                if before is writer and third:
                    return third
                step = before, before if self._is_drawn(before) and not only_forwards(before) else third
                if places[before] > places[writer] and (key := (before, step[1] is None)) not in seen:
                    seen.add(key)
                    pending.append(step)
        return None


def _places(computation: Computation) -> dict[Instr, int]:
    return {instr: place for place, instr in enumerate(computation.instructions)}
