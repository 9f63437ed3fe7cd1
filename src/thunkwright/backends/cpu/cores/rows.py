"""Gives each core its own rows of a loop, such as a batch of sequences or chains, for all the turns."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.analysis.parts import unmark
from thunkwright.backends.cpu.cores.axes import Axis, axes_of, may_be_divided
from thunkwright.backends.cpu.cores.estimates import Estimates
from thunkwright.backends.cpu.cores.fission import split_off_mixing
from thunkwright.backends.cpu.cores.narrowing import in_parts, used_elements
from thunkwright.fusion import costs
from thunkwright.ir import Builder, Computation, Instr, Module, ops
from thunkwright.passes import Context
from thunkwright.passes.cleanup import remove_dead
from thunkwright.passes.loop_state import Loop
from thunkwright.target import Target
from thunkwright.thunks.passes import needs_plain_thunks

_WORTH_IT = 1.25  # times as fast, by estimates that are rough
_MOST_PARTS_PER_THREAD = 8


class _Plan(NamedTuple):
    cycles: float
    axis: Axis | None = None  # None leaves the loop as it is
    rows: int = 0  # in each part


@dataclass
class GiveCoresRows:
    """The outermost loops that gain by it become loops over parts, which run at once and meet at no barrier."""

    target: Target
    name = "give_cores_rows"

    def __call__(self, module: Module, context: Context | None = None) -> bool:
        changed = any([unmark(x) for each in control_flow_computations(module) for x in each.callers])  # noqa: C419
        if self.target.threads == 1 or (context and needs_plain_thunks(context.options)):
            return changed
        pending, seen = [module.entry], {module.entry}
        while pending:
            for instr in [x for x in pending.pop().callers if isinstance(x.op, ops.While | ops.Conditional)]:
                if isinstance(instr.op, ops.While) and self._divide(instr):
                    changed = True
                else:
                    pending += [callee for callee in instr.op.called if callee not in seen]
                    seen.update(instr.op.called)
        return changed

    def _divide(self, instr: Instr) -> bool:
        if instr not in instr.parent or not (loop := Loop.of(instr)) or not may_be_divided(loop):
            return False
        axes = axes_of(loop)
        plan = self._plan(loop, axes)
        most = max((len(axis.dimensions) for axis in axes), default=0)
        wide = [axis for axis in axes if 2 * len(axis.dimensions) >= most]  # each try rewrites the loop
        return any(self._divide_halves(loop, axis, plan.cycles) for axis in wide) or self._carry_out(loop, plan)

    def _plan(self, loop: Loop, axes: list[Axis]) -> _Plan:
        estimates, threads = Estimates(loop, self.target), self.target.threads
        best = _Plan(estimates.with_barriers())
        for axis in (axis for axis in axes if axis.is_free):
            for count in _part_counts(axis.rows, threads):
                cycles = estimates.in_parts(axis, axis.rows // count) * _WORTH_IT
                best = min(best, _Plan(cycles, axis, axis.rows // count), key=lambda plan: plan.cycles)
        return best

    def _carry_out(self, loop: Loop, plan: _Plan) -> bool:
        if plan.axis is None or all(map(loop.is_invariant, used_elements(loop))):
            return False
        _replace(loop.instr, in_parts(Builder(loop.instr.parent, loop.instr), loop, plan.axis, plan.rows))
        return True

    def _divide_halves(self, loop: Loop, axis: Axis, cycles_in_one: float) -> bool:
        computation, moving = loop.instr.parent, costs.SHARED_LEVEL / costs.memory_speedup(self.target.threads)
        halves = split_off_mixing(Builder(computation, loop.instr), loop, axis) if not axis.is_free else None
        if halves is None:
            return False
        first, second = (self._plan(half, axes_of(half)) for half in (halves.first, halves.second))
        if first.axis is None or first.cycles + second.cycles + halves.stacked_bytes * moving >= cycles_in_one:
            remove_dead(computation)
            return False
        _replace(loop.instr, halves.results)
        for half, plan in (halves.second, second), (halves.first, first):
            if half.instr in computation:
                self._carry_out(Loop(half.instr), plan)
        return True


def _part_counts(rows: int, threads: int) -> list[int]:
    """Parts are of one size, so that they share their kernels."""
    counts = [count for count in range(2, min(rows, _MOST_PARTS_PER_THREAD * threads) + 1) if rows % count == 0]
    return sorted(counts, key=lambda count: math.ceil(count / threads) / count)[:6] + counts[:1]


def _replace(loop: Instr, results: Instr) -> None:
    """Its elements are replaced one by one, so that loops which read them are still in plain form."""
    computation: Computation = loop.parent
    for user in list(loop.users):
        assert isinstance(user.op, ops.GetTupleElement)
        computation.replace(user, results.operands[user.op.index])
    remove_dead(computation)
