"""Symmetric eigenproblems: reflections make the matrix tridiagonal, and QL steps with implicit shifts diagonalise it.

Problems that share vectors step together. One that has nothing to do in a step is rotated by the identity.

The sign of an eigenvector follows from the path taken, and people compare it with LAPACK's. So the direction, the
shifts and the signs of the rotations are those that LAPACK chooses for a small matrix.
"""

import math
from dataclasses import dataclass

from thunkwright.backends.cpu.algorithms.support import ceil_div, smaller
from thunkwright.backends.cpu.linalg.matrices import Form, Matrix
from thunkwright.backends.cpu.linalg.methods import Method, Step
from thunkwright.backends.cpu.linalg.reflectors import (
    Bundle,
    Tail,
    bundle_size,
    expand_reflectors,
    few_rows,
    make_reflector,
)
from thunkwright.backends.cpu.linalg.rows import (
    Matrices,
    diagonalising_tangent,
    mix_rows,
    rotate_rows,
    sort_rows,
    swap_where,
)
from thunkwright.backends.cpu.linalg.scaling import epsilon, power_of_range, rescale
from thunkwright.backends.cpu.linalg.tiles import Group, Scratch
from thunkwright.codegen.maths.floats import is_finite, sqrt, with_sign
from thunkwright.codegen.values import Value, any_lane, multiply_add, select
from thunkwright.custom_calls import LapackPlan
from thunkwright.ir.dtypes import PRED, S32
from thunkwright.target import Target

LARGEST_WITH_VECTORS = 25  # order; above it LAPACK divides and conquers, which gives other signs

# Steps for one eigenvalue, which takes about two. After the first count, it need only be accurate beside the largest.
_PATIENT_STEPS, _MOST_STEPS = 20, 60

# As shares of the type's largest exponent. The matrix is scaled so that squares neither overflow nor underflow.
_LARGEST_ENTRY = 0.375
_LEAST_COUPLING = -0.625  # the square of an entry beside the diagonal that always counts as zero
_LEAST_ROTATED = -0.86  # a sum of squares that is too small to give a rotation


def eigenproblem(plan: LapackPlan, form: Form, target: Target) -> Method:
    (order, _), wants_vectors = plan.dims(0), plan.letter("mode", "NV") == "V"
    size, scratch = bundle_size(order), Scratch(form)
    tile, info = scratch.tile(order, order, turned=True), scratch.tile(1, 1, dtype=S32)
    diagonal, beside, taus = scratch.tile(order, 1), scratch.tile(order, 1), scratch.tile(1, order)
    vectors, bundle_taus = scratch.tile(max(size, 2), order), scratch.tile(1, size)

    def solve(group: Group, _: Value) -> None:
        fn, a, d = group.frame.fn, tile.read(group, 0), diagonal.matrix(group)
        bundle = Bundle(size, vectors.matrix(group), bundle_taus.matrix(group), order)
        problem = _Tridiagonal(d, beside.matrix(group), [(a, order)] if wants_vectors else [], order)
        given = a.transposed() if plan.letter("uplo", "LU") == "L" else a  # in its lower triangle
        with fn.loop(0, order) as i, fn.loop(0, i) as j:
            given[j, i] = given[i, j]
        scale, largest = rescale(a, order, order, _LARGEST_ENTRY)
        _make_tridiagonal(a, problem, taus.matrix(group), bundle)
        if wants_vectors:
            expand_reflectors(a, order, taus.matrix(group), max(order - 2, 0), bundle, shift=1)
        converged, finite = problem.diagonalise(largest * scale), is_finite(largest)
        with fn.loop(0, order) as k:
            d[k, 0] = select(finite, d[k, 0] / scale, math.nan)
        info.matrix(group)[0, 0] = (~(finite & converged)).to(S32)
        for number, result in enumerate((tile, diagonal, info), 1):
            result.write(group, number)

    row = ceil_div(order, form.columns)
    cycles = order * order * ((120 if form.problems > 1 else 70) + (10 if wants_vectors else 2) * row) + 300
    return Method(scratch, [Step(solve)], cycles)


def _make_tridiagonal(a: Matrix, problem: "_Tridiagonal", taus: Matrix, bundle: Bundle) -> None:
    """Each reflection from both sides is an update by `v w' + w v'`."""
    fn, form, order = a.start.fn, a.form, problem.order
    v, w, zero = bundle.vectors, bundle.vectors.part(1, 0), fn.constant(form.dtype, 0, form.lanes)
    with fn.loop(0, order - 2) as k:
        tail = Tail(form, k + 1, order)
        tau = taus[0, k] = make_reflector(a.part(k, 0), tail)
        bundle.put(fn.index(0), a.part(k, 0), k + 1, tau, k + 1)
        with tail.columns() as j:
            w.at(0, j).store(zero)
        with few_rows(fn, k + 1, order) as numbers:
            for number, (dot,) in zip(numbers, tail.dots([a.part(i, 0) for i in numbers], [v]), strict=True):
                w[0, number] = dot * tau
        tail.subtract([w], [[tail.dots([w], [v])[0][0] * tau * 0.5]], [v])
        with few_rows(fn, k + 1, order) as numbers:
            tail.subtract([a.part(i, 0) for i in numbers], [[w[0, i], v[0, i]] for i in numbers], [v, w])
    with fn.loop(0, order) as k:
        problem.diagonal[k, 0] = a[k, k]
        problem.beside[k, 0] = select(k < order - 1, a[k, smaller(k + 1, order - 1)], 0)


@dataclass(frozen=True)
class _Tridiagonal:
    """`diagonal` and `beside` are columns, and the last of `beside` is zero. Each row of `basis` goes with an entry."""

    diagonal: Matrix
    beside: Matrix
    basis: Matrices
    order: int

    def diagonalise(self, largest: Value) -> Value:
        """Leaves the eigenvalues in rising order, and returns whether they converged."""
        fn, d = self.diagonal.start.fn, self.diagonal
        converged = fn.variable(fn.constant(PRED, True, d.form.problems))
        is_reversed = self._put_small_end_first()
        with fn.loop(0, self.order - 1) as top:
            steps = fn.variable(fn.index(0))
            with fn.repeat() as leave_if:
                floor = select(steps.get() < _PATIENT_STEPS, 0, largest * largest)
                leave_if(~any_lane(self._is_coupled(top, floor)) | (steps.get() >= _MOST_STEPS))
                self._step(top, floor, is_reversed)
                steps.set(steps.get() + 1)
            converged.set(converged.get() & ~self._is_coupled(top, largest * largest))
            self.beside[top, 0] = fn.constant(d.form.dtype, 0)
        sort_rows(self._by_entry, lambda i: -d[i, 0], self.order)
        return converged.get()

    @property
    def _by_entry(self) -> Matrices:
        return [(self.diagonal, 1), *self.basis]

    def _put_small_end_first(self) -> Value:
        """QL keeps the small eigenvalues of a graded matrix only that way round. Returns whether it reversed."""
        fn, last = self.diagonal.start.fn, self.order - 1
        reverses = abs(self.diagonal[last, 0]) < abs(self.diagonal[0, 0])
        with fn.loop(0, self.order // 2) as i:
            swap_where(self._by_entry, i, last - i, reverses)
            swap_where([(self.beside, 1)], i, last - 1 - i, reverses)
        return reverses

    def _is_coupled(self, i: Value, floor: Value) -> Value:
        """Whether the entry between rows i and i + 1 still matters beside their product plus `floor`. NaN does not."""
        form, entry = self.diagonal.form, self.beside[i, 0]
        rounding = (epsilon(form) / 2) ** 2
        product = abs(self.diagonal[i, 0] * self.diagonal[i + 1, 0]) + floor
        return entry * entry > multiply_add(product, rounding, power_of_range(form, _LEAST_COUPLING))

    def _block_end(self, top: Value, floor: Value) -> tuple[Value, Value]:
        """The last row that is coupled to `top` in each problem, and in any."""
        fn, problems = top.fn, self.diagonal.form.problems
        ends, furthest = fn.variable(top.to(S32).splat(problems)), fn.variable(top)
        with fn.repeat() as leave_if:
            i = furthest.get()
            leave_if(i >= self.order - 1)
            goes_on = ends.get().eq(i.to(S32)) & self._is_coupled(i, floor)
            leave_if(~any_lane(goes_on))
            ends.set(select(goes_on, (i + 1).to(S32), ends.get()))
            furthest.set(i + 1)
        return ends.get(), furthest.get()

    def _step(self, top: Value, floor: Value, is_reversed: Value) -> None:
        fn, (ends, furthest) = top.fn, self._block_end(top, floor)
        is_pair = ends.eq((top + 1).to(S32))
        with fn.when(any_lane(is_pair)):
            self._split_pair(top, is_pair, is_reversed)
        with fn.when(furthest > top + 1):
            self._chase(top, select(is_pair, top.to(S32), ends), furthest)

    def _split_pair(self, top: Value, wanted: Value, is_reversed: Value) -> None:
        """Diagonalises a block of two rows at once. LAPACK's signs go by their order before any reversal."""
        d, upper, lower, beside = self.diagonal, self.diagonal[top, 0], self.diagonal[top + 1, 0], self.beside[top, 0]
        first, second = select(is_reversed, lower, upper), select(is_reversed, upper, lower)
        tangent = -diagonalising_tangent(second, first, beside)
        change = select(wanted, select(is_reversed, -tangent, tangent) * beside, 0)
        d[top, 0], d[top + 1, 0], self.beside[top, 0] = upper - change, lower + change, select(wanted, 0, beside)
        cosine = 1 / sqrt(multiply_add(tangent, tangent, 1))
        cosine = select(tangent <= -1, -cosine, cosine)
        sine, negates = tangent * cosine, (first + second < 0).eq(first < second)
        weights = [-cosine, sine, select(negates, -sine, sine), select(negates, -cosine, cosine)]
        chosen = [
            select(wanted, select(is_reversed, mirrored, weight), identity)
            for weight, mirrored, identity in zip(weights, reversed(weights), (1, 0, 0, 1), strict=True)
        ]
        mix_rows(self.basis, top, top + 1, [(chosen[0], chosen[1]), (chosen[2], chosen[3])])

    def _chase(self, top: Value, ends: Value, furthest: Value) -> None:
        """Chases a bulge from the end of the block up to `top`, shifted by an eigenvalue of the first two rows."""
        fn, d, e = top.fn, self.diagonal, self.beside
        shift = d[top, 0] - e[top, 0] * diagonalising_tangent(d[top, 0], d[top + 1, 0], e[top, 0])
        # `lead` is the entry that the bulge is rotated into, and `owed` is still to be taken from the lower diagonal.
        sine, cosine, lead, owed = (fn.variable(shift.like(x).splat(shift.lanes)) for x in (0, 1, 0, 0))
        with fn.loop(0, furthest - top) as done:
            i = furthest - 1 - done
            starts, active = ends.eq((i + 1).to(S32)), ends > i.to(S32)
            coupling, lower = e[i, 0], d[i + 1, 0] - owed.get()
            bulge, kept = select(starts, coupling, sine.get() * coupling), cosine.get() * coupling
            s, c, length = _rotation(bulge, select(starts, lower - shift, lead.get()), active, d.form)
            e[i + 1, 0] = select(starts, 0, select(active, length, e[i + 1, 0]))
            change = multiply_add(d[i, 0] - lower, s, c * (kept + kept))
            moved = select(active, s * change, 0)
            d[i + 1, 0] = lower + moved
            for variable, value in ((sine, s), (cosine, c), (lead, multiply_add(c, change, -kept)), (owed, moved)):
                variable.set(value)
            rotate_rows(self.basis, i, i + 1, s, c)
        d[top, 0] = d[top, 0] - owed.get()
        e[top, 0] = select(ends > top.to(S32), lead.get(), 0)


def _rotation(bulge: Value, lead: Value, active: Value, form: Form) -> tuple[Value, Value, Value]:
    """The sine and cosine that clear `bulge`, and what `lead` becomes. The cosine is never negative."""
    square = multiply_add(lead, lead, bulge * bulge)
    length, turns = with_sign(sqrt(square), lead + 0), active & (square > power_of_range(form, _LEAST_ROTATED))
    return select(turns, bulge / length, 0), select(turns, lead / length, 1), select(turns, length, lead)
