"""Forward substitution on a panel of columns, which is where LU, Cholesky and triangular solves spend their time."""

from dataclasses import dataclass, replace

from thunkwright.backends.cpu.algorithms.support import ceil_div, invoke, smaller
from thunkwright.backends.cpu.linalg.matrices import MATRIX, Form, Index, Matrix
from thunkwright.codegen.function import Function, Routine, Variable
from thunkwright.codegen.values import Value, multiply_add, select
from thunkwright.ir.dtypes import PRED, S64
from thunkwright.target import Target

_MOST_ROWS = 8  # each needs an address register
_FEW_ROWS = 4  # where registers are few, or entries are whole vectors
_MOST_VECTORS = 4
_LONGEST_IN_ORDER = 64  # more terms than this are summed apart, so that they are not rounded at the size of the entry

_Block = list[list[Variable]]  # rows of vectors


@dataclass(frozen=True)
class Sweep:
    """Goes down a panel that is `vectors` wide, with `rows` rows in registers at a time."""

    form: Form
    rows: int
    vectors: int
    sums_apart: bool

    @staticmethod
    def widest(form: Form, order: int, target: Target) -> "Sweep":
        registers = target.vector_registers
        rows = _FEW_ROWS if form.problems > 1 or registers < 4 * _MOST_ROWS else _MOST_ROWS
        return Sweep(form, rows, min(_MOST_VECTORS, (registers - 1) // (rows + 1)), order > _LONGEST_IN_ORDER)

    @property
    def columns(self) -> int:
        return self.vectors * self.form.columns

    def at_most(self, columns: int) -> "Sweep":
        return replace(self, vectors=min(self.vectors, ceil_div(columns, self.form.columns)))

    def evened(self, order: int) -> "Sweep":
        """With as few repeated rows as can be, for a solve of that order."""
        return replace(self, rows=ceil_div(order, ceil_div(order, self.rows)))

    def __str__(self) -> str:
        return f"{self.form}_{self.rows}x{self.vectors}{'_apart' * self.sums_apart}"

    def __call__(self, lower: Matrix, x: Matrix, solved: Index, start: Index, stop: Index, unit_diagonal: bool) -> None:
        """For rows of `x` from `start` to `stop`: solves those before `solved`, and takes multiples from the rest."""
        routine = Routine(f"linalg_sweep_{self}", (*MATRIX, *MATRIX, S64, S64, S64, PRED), self._build)
        invoke(x.start.fn, routine, *lower.arguments, *x.arguments, solved, start, stop, not unit_diagonal)

    def _build(self, fn: Function) -> None:
        lower = Matrix.from_parameters(self.form, fn.parameters[:3], is_tile=False)
        x = Matrix.from_parameters(self.form, fn.parameters[3:6])
        solved, start, end, divides = fn.parameters[6:]
        columns = range(0, self.columns, self.form.columns)
        position = fn.variable(start)
        with fn.repeat() as leave_if:
            first = position.get()
            leave_if(first >= end)
            stop = smaller(first + self.rows, select(first < solved, solved, end))
            rows = [smaller(first + number, stop - 1) for number in range(self.rows)]  # a short block repeats its last
            block = self._updated(lower, x, rows, smaller(first, solved))
            with fn.when(first < solved):
                _substitute(lower, block, rows, divides)
            for row, vectors in reversed(list(zip(rows, block, strict=True))):  # so that the repeats are overwritten
                for column, vector in zip(columns, vectors, strict=True):
                    x.at(row, column).store(vector.get())
            position.set(stop)

    def _updated(self, lower: Matrix, x: Matrix, rows: list[Value], depth: Value) -> _Block:
        """Those rows of `x`, less the multiples of its first `depth` rows."""
        fn, columns = depth.fn, range(0, self.columns, self.form.columns)
        zero = fn.constant(self.form.dtype, -0.0, self.form.lanes)  # which, added, changes nothing
        block = [[fn.variable(zero if self.sums_apart else x.vector(i, j)) for j in columns] for i in rows]
        with fn.loop(0, depth) as k:
            known = [x.vector(k, column) for column in columns]
            for row, vectors in zip(rows, block, strict=True):
                _subtract(vectors, lower[row, k], known)
        if self.sums_apart:
            for row, vectors in zip(rows, block, strict=True):
                for column, vector in zip(columns, vectors, strict=True):
                    vector.set(vector.get() + x.vector(row, column))
        return block


def _subtract(vectors: list[Variable], factor: Value, known: list[Value]) -> None:
    for vector, other in zip(vectors, known, strict=True):
        vector.set(multiply_add(-factor.splat(other.lanes), other, vector.get()))


def _substitute(lower: Matrix, block: _Block, rows: list[Value], divides: Value) -> None:
    for number, (row, vectors) in enumerate(zip(rows, block, strict=True)):
        with divides.fn.when(divides):
            diagonal = lower[row, row]
            for vector in vectors:
                vector.set(vector.get() / diagonal)
        known = [vector.get() for vector in vectors]
        for later in range(number + 1, len(rows)):
            _subtract(block[later], lower[rows[later], row], known)
