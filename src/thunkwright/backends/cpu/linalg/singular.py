"""Singular values of small matrices, by rotating pairs of rows until all are orthogonal (Jacobi's method).

The tile is turned so that its rows are the longer side. Their lengths are then the singular values. Singular vectors
are left to the library, since these would not have its signs.
"""

import math

from thunkwright.backends.cpu.algorithms.support import ceil_div, larger
from thunkwright.backends.cpu.linalg.matrices import Form, Matrix
from thunkwright.backends.cpu.linalg.methods import Method, Step
from thunkwright.backends.cpu.linalg.reflectors import Tail
from thunkwright.backends.cpu.linalg.rows import diagonalising_tangent, rotate_rows, sort_rows
from thunkwright.backends.cpu.linalg.scaling import epsilon, power_of_range, rescale
from thunkwright.backends.cpu.linalg.tiles import Group, Scratch
from thunkwright.codegen.maths.floats import is_finite, sqrt
from thunkwright.codegen.values import Value, any_lane, multiply_add, select
from thunkwright.custom_calls import LapackPlan
from thunkwright.custom_calls.lapack.plans import NOT_FINITE
from thunkwright.ir.dtypes import PRED, S32
from thunkwright.target import Target

_MOST_SWEEPS = 60  # it takes about eight

# As shares of the type's largest exponent. Fourth powers of entries must be in range.
_LARGEST_ENTRY = 0.18
_LEAST_OVERLAP = -0.86  # the square of a dot that always counts as zero

_VALUES, _INFO = 1, 4  # among the results


def singular_values(plan: LapackPlan, form: Form, target: Target) -> Method:
    dims, scratch = plan.dims(0), Scratch(form)
    rank, length = sorted(dims)
    tile = scratch.tile(rank, length, turned=dims[0] >= dims[1])
    values, info = scratch.tile(rank, 1), scratch.tile(1, 1, dtype=S32)

    def solve(group: Group, _: Value) -> None:
        fn, a, d = group.frame.fn, tile.read(group, 0), values.matrix(group)
        factor, largest = rescale(a, rank, length, _LARGEST_ENTRY)
        converged = _orthogonalise(a, rank, length)
        with fn.loop(0, rank) as k:
            row = [a.part(k, 0)]
            d[k, 0] = sqrt(Tail(form, fn.index(0), length).dots(row, row)[0][0]) / factor
        sort_rows([(d, 1)], lambda i: d[i, 0], rank)
        info.matrix(group)[0, 0] = select(is_finite(largest), (~converged).to(S32), NOT_FINITE)
        values.write(group, 1 + _VALUES)
        info.write(group, 1 + _INFO)
        for buffer in plan.buffers:  # the other results hold nothing of use
            if buffer.result is not None and buffer.result not in (_VALUES, _INFO):
                group.argument(1 + buffer.result, 1, buffer.size).start.clear(group.count * buffer.size)

    return Method(scratch, [Step(solve)], rank * rank * (300 + 15 * ceil_div(length, form.columns)))


def _orthogonalise(a: Matrix, rows: int, length: int) -> Value:
    """Returns whether that converged."""
    fn, form = a.start.fn, a.form
    sweeps, changed = fn.variable(fn.index(0)), fn.variable(fn.constant(PRED, True, form.problems))
    whole_row, tolerance = Tail(form, fn.index(0), length), epsilon(form) * math.sqrt(length)
    with fn.repeat() as leave_if:
        leave_if(~any_lane(changed.get()) | (sweeps.get() >= _MOST_SWEEPS))
        sweeps.set(sweeps.get() + 1)
        changed.set(False)
        # Pairs with the same sum share no row, so the processor can overlap them.
        with fn.loop(1, 2 * rows - 2) as total, fn.loop(larger(total - (rows - 1), 0), (total + 1) >> 1) as i:
            pair = [a.part(i, 0), a.part(total - i, 0)]
            (first, overlap), (_, second) = whole_row.dots(pair, pair)
            turns = overlap * overlap > multiply_add(first * second, tolerance**2, power_of_range(form, _LEAST_OVERLAP))
            with fn.when(any_lane(turns)):
                tangent = select(turns, diagonalising_tangent(first, second, overlap), 0)
                cosine = 1 / sqrt(multiply_add(tangent, tangent, 1))
                rotate_rows([(a, length)], i, total - i, tangent * cosine, cosine)
                changed.set(changed.get() | turns)
    return ~changed.get()
