"""What keeps long sums accurate.

Terms are added plainly only within a short run. A few runs are then added plainly too. Many are carried into a total,
and each run starts from what the carry before it rounded away, so the error does not grow with their number.
"""

import functools

from thunkwright.fusion.loops import definitions, idioms
from thunkwright.fusion.loops.index import Index
from thunkwright.fusion.loops.nodes import Const, Store
from thunkwright.fusion.loops.reader import Array
from thunkwright.ir import Builder, Computation, DType, Instr, Shape, define, ops

MOST_IN_A_ROW = 160  # plain additions that the documented bound has room for, since each may lose half an ulp
RUN = 128  # terms
MOST_RUNS = MOST_IN_A_ROW - RUN
MOST_RUNS_IN_A_TASK = MOST_RUNS // 2  # joining the tasks' partial results takes the other half


def rounds(combine: ops.Op | Computation, dtype: DType) -> bool:
    """Whether this is a sum whose error depends on its order."""
    return isinstance(combine, ops.Add) and (dtype.is_float or dtype.is_complex)


def nothing(dtype: DType) -> Const:
    """The sum of no terms."""
    return Const(idioms.identity(ops.Add(), dtype))


@functools.cache
def carry(dtype: DType) -> Computation:
    """From a total and a run, their sum and the part of the run that the sum lacks."""

    def body(b: Builder, total: Instr, run: Instr) -> Instr:
        joined = b.add(ops.Add(), total, run)
        rest = b.add(ops.Subtract(), run, b.add(ops.Subtract(), joined, total))  # -0 if both were
        is_finite = b.add(ops.Compare("EQ"), b.add(ops.Subtract(), rest, rest), b.constant(0, dtype))
        return b.pack([joined, b.add(ops.Select(), is_finite, rest, b.constant(nothing(dtype).value))])

    return define("carry", [Shape(dtype)] * 2, body)


def carried(total: Array, run: Array, index: Index) -> tuple[Store, ...]:
    """The stores that carry one element of `run` into `total`."""
    joined, rest = definitions.apply_reducer(carry(total.buffer.dtype), [total.load(index), run.load(index)])
    return total.store(index, joined), run.store(index, rest)
