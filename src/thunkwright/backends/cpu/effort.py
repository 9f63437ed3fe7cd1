"""How often each kernel runs, and which matter so little that they are compiled quickly rather than well."""

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.analysis.loops import known_trip_count
from thunkwright.fusion import costs
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import Computation, Instr, Module, ops

_MANY_TURNS, _FEW_TURNS = 10_000, 4  # for a loop that does not say, whichever errs on the side of good code
_COLD_SHARE = 0.003  # of the cycles. Quickly compiled code takes about four times as long
_ALWAYS_COLD = 10  # cycles, beside what a call of the program costs


def most_runs(module: Module) -> dict[Computation, int]:
    """How often each computation that becomes thunks may run in one call. Callers come first."""
    runs = dict.fromkeys(control_flow_computations(module), 0) | {module.entry: 1}
    for computation in runs:
        for instr in computation.callers:
            for called in instr.op.called if isinstance(instr.op, ops.While | ops.Conditional) else ():
                runs[called] = max(runs[called], runs[computation] * _turns(instr, _MANY_TURNS))
    return runs


class Effort:
    def __init__(self, module: Module) -> None:
        self.runs = most_runs(module)
        self._cycles: dict[Computation, float] = {}  # of one run, at least
        self.cold: set[Instr] = set()
        for computation in reversed(self.runs):
            self._cycles[computation] = sum(map(self._least_cycles, computation.instructions))
            self._choose_cold(computation, _ALWAYS_COLD * (computation is module.entry))

    def _least_cycles(self, instr: Instr) -> float:
        if isinstance(instr.op, ops.While):
            return _turns(instr, _FEW_TURNS) * self._cycles.get(instr.op.body, 0)
        if isinstance(instr.op, ops.Conditional):
            return min(self._cycles.get(branch, 0) for branch in instr.op.called)
        return plan_of(instr).cycles if has_plan(instr) else 0

    def _choose_cold(self, computation: Computation, allowance: float) -> None:
        """Each computation answers for itself, since it may be the only one that takes any time."""
        left = allowance + _COLD_SHARE * self._cycles[computation]
        for instr in sorted(filter(has_plan, computation.instructions), key=_work):
            if (left := left - _work(instr)) < 0:
                break
            self.cold.add(instr)


def _turns(instr: Instr, guess: int) -> int:
    if not isinstance(instr.op, ops.While):
        return 1
    count = known_trip_count(instr)
    return guess if count is None else count


def _work(fusion: Instr) -> float:
    plan = plan_of(fusion)
    return max(1, plan.cycles - costs.SERIAL_LAUNCH - costs.STAGE_START * len(plan.stages))
