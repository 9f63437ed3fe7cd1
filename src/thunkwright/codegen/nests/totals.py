"""Long sums in registers, which are carried into totals as `loops.sums` describes."""

from collections.abc import Sequence

from thunkwright.codegen import elements
from thunkwright.codegen.function import Variable
from thunkwright.codegen.values import Value
from thunkwright.fusion.loops import sums
from thunkwright.ir import Computation, ops


class Totals:
    """Stands behind accumulators that each take about `terms` terms. It emits nothing for a short or an exact sum."""

    def __init__(
        self, runs: Sequence[Variable], combine: ops.Op | Computation, terms: int, longest_run: int | None = None
    ) -> None:
        self._longest_run = longest_run or sums.RUN
        self._totals: dict[Variable, Variable] = {}
        if runs and terms > self._longest_run and sums.rounds(combine, runs[0].dtype):
            self._fn = fn = runs[0].fn
            nothing = fn.element(sums.nothing(runs[0].dtype).value)
            self._totals = {run: fn.variable(nothing.splat(run.lanes)) for run in runs}
            self._room, self._depth = fn.variable(fn.index(self._longest_run)), fn.depth

    def count(self, terms: int) -> None:
        """Each accumulator has taken so many more terms. Carry them, unless as many again would fit in the run."""
        if not self._totals or self._fn.depth == self._depth:  # only a loop's remainder lies outside it
            return
        room = self._room.get() - terms
        self._room.set(room)
        with self._fn.when(room < terms, rare=True):
            self._room.set(self._longest_run)
            for run, total in self._totals.items():
                joined, rest = elements.evaluate(sums.carry(run.dtype), [total.get(), run.get()])
                total.set(joined)
                run.set(rest)

    def with_carried(self, run: Variable, value: Value) -> Value:
        """`value`, which was computed from the accumulator `run`, plus all that has been carried out of that."""
        total = self._totals.get(run)
        return value if total is None else elements.apply(ops.Add(), [total.get(), value], value.dtype)

    def get(self, run: Variable) -> Value:
        """The whole sum."""
        return self.with_carried(run, run.get())
