"""Triangular solves. Each becomes a solve from the left by a lower triangle, through the steps of its views."""

from thunkwright.backends.cpu.algorithms.support import ceil_div, smaller
from thunkwright.backends.cpu.linalg.matrices import Form, Matrix
from thunkwright.backends.cpu.linalg.methods import Method, Step
from thunkwright.backends.cpu.linalg.sweeps import Sweep
from thunkwright.backends.cpu.linalg.tiles import Group, Scratch, copy
from thunkwright.codegen.values import Value
from thunkwright.custom_calls import LapackPlan
from thunkwright.target import Target

_TRIANGLE, _GIVEN, _SOLUTION = range(3)  # the kernel's arguments


def triangular_solve(plan: LapackPlan, form: Form, target: Target) -> Method:
    from_right = plan.letter("side", "LR") == "R"
    order, count = plan.dims(_GIVEN)[:: -1 if from_right else 1]
    transposes = (plan.letter("trans_x", "NTC") != "N") != from_right
    is_lower = (plan.letter("uplo", "LU") == "L") != transposes
    unit_diagonal = plan.letter("diag", "NU") == "U"
    wide = Sweep.widest(form, order, target).at_most(count).evened(order)
    whole, left_over = divmod(count, wide.columns)
    scratch = Scratch(form)

    def solve_panel(triangle: Matrix, x: Matrix, panel: Value) -> None:
        triangle = triangle.transposed() if transposes else triangle
        if not is_lower:
            triangle, x = triangle.upside_down(order).transposed().upside_down(order).transposed(), x.upside_down(order)
        for sweep, columns, chosen in (
            (wide, whole, panel < whole),
            (wide.at_most(left_over), left_over, panel >= whole),
        ):
            if columns:
                with panel.fn.when(chosen):
                    sweep(triangle, x, order, 0, order, unit_diagonal)

    def across(group: Group, _: Value) -> None:
        triangle, x = triangles.read(group, _TRIANGLE), tile.read(group, _GIVEN)
        with group.frame.fn.loop(0, panels) as panel:
            solve_panel(triangle, x.part(0, panel * wide.columns), panel)
        tile.write(group, _SOLUTION)

    def one_panel(group: Group, panel: Value) -> None:
        """The triangle is read where it is."""
        x, first = tile.matrix(group), panel * wide.columns
        columns = smaller(count - first, wide.columns) if whole and left_over else min(count, wide.columns)
        copy(x, tile.argument(group, _GIVEN, count).part(0, first), order, columns, pads=True)
        solve_panel(group.argument(_TRIANGLE, order, order), x, panel)
        copy(tile.argument(group, _SOLUTION, count).part(0, first), x, order, columns, pads=False)

    panels = ceil_div(count, wide.columns)
    cycles = _cycles(form, order, count)
    if form.problems > 1:
        triangles, tile = scratch.tile(order, order), scratch.tile(order, count, from_right)
        return Method(scratch, [Step(across)], cycles)
    tile = scratch.tile(order, wide.columns, from_right)
    return Method(scratch, [Step(one_panel, panels)], cycles)


def _cycles(form: Form, order: int, count: int) -> float:
    product, division, move = (0.6, 8, 2) if form.lanes == 1 else (1, 12, 5)
    vectors = ceil_div(count, form.columns) * order
    moved = 2 * vectors + (order * order if form.problems > 1 else 0)
    return vectors * (product * order / 2 + division) + move * moved + 10 * order + 100
