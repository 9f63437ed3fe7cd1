"""Matrices as our factorisations see them: rows of whole vectors, whose lanes are either columns or problems.

Each algorithm is written once for both, in terms of a matrix's entries and vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value, select
from thunkwright.ir.dtypes import S32, S64, DType

Index = int | Value

MATRIX = ADDRESS, S64, S64  # the parameters by which a routine takes one


@dataclass(frozen=True)
class Form:
    """What a vector holds: one entry of each of several problems if `across`, or else adjacent entries of one row."""

    dtype: DType
    lanes: int
    across: bool

    @property
    def problems(self) -> int:
        return self.lanes if self.across else 1

    @property
    def columns(self) -> int:
        return 1 if self.across else self.lanes

    def fold(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """Combines its columns into one entry."""
        while vector.lanes > self.problems:
            half = vector.lanes // 2
            vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector

    def __str__(self) -> str:
        return f"{self.dtype}_{self.problems}x{self.columns}"


@dataclass(frozen=True)
class Matrix:
    """A view of memory. Its steps count elements, and may be negative."""

    form: Form
    start: Pointer
    row_step: Index
    column_step: Index

    @staticmethod
    def from_parameters(form: Form, parameters: list[Value], is_tile: bool = True) -> Matrix:
        """The columns of a tile are adjacent, if a vector holds several."""
        start, row_step, column_step = parameters
        return Matrix(form, Pointer(start, form.dtype), row_step, 1 if is_tile and form.columns > 1 else column_step)

    @property
    def arguments(self) -> tuple[Pointer, Index, Index]:
        return self.start, self.row_step, self.column_step

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + row * self.row_step + column * self.column_step

    def __getitem__(self, place: tuple[Index, Index]) -> Value:
        """An entry, with a lane for each problem."""
        return self.at(*place).load(self.form.problems)

    def __setitem__(self, place: tuple[Index, Index], entry: Value) -> None:
        self.at(*place).store(entry.splat(self.form.problems))

    def vector(self, row: Index, column: Index) -> Value:
        return self.at(row, column).load(self.form.lanes)

    def part(self, row: Index, column: Index) -> Matrix:
        """From that entry on."""
        return replace(self, start=self.at(row, column))

    def transposed(self) -> Matrix:
        return replace(self, row_step=self.column_step, column_step=self.row_step)

    def upside_down(self, rows: int) -> Matrix:
        return replace(self, start=self.at(rows - 1, 0), row_step=-self.row_step)

    def by_side(self, first: Value, column: Value, before: Value, at: Value, after: Value) -> Value:
        """For the vector that starts at the column `first`, chooses each lane by which side of `column` it is on."""
        lane, place = first.fn.vector(S32, range(self.form.columns)), (column - first).to(S32)
        return select(lane > place, after, select(lane < place, before, at))
