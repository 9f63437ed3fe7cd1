"""Which instructions must run before which."""

from thunkwright.ir import Computation, Instr


class Reachability:
    """Follows operands and control edges. A query searches only between its two instructions, so no table is built."""

    def __init__(self, computation: Computation) -> None:
        self._place = {instr: place for place, instr in enumerate(computation.instructions)}

    def reaches(self, source: Instr, target: Instr) -> bool:
        """Whether `target` is `source` or depends on it."""
        earliest = self._place[source]
        pending, seen = [target], {target}
        while pending:
            instr = pending.pop()
            if instr is source:
                return True
            for before in instr.operands + instr.control_predecessors:
                if before not in seen and self._place[before] >= earliest:
                    seen.add(before)
                    pending.append(before)
        return False

    def are_independent(self, first: Instr, second: Instr) -> bool:
        return not (self.reaches(first, second) or self.reaches(second, first))
