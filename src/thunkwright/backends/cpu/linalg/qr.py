"""QR factorisation, and the Q of its reflectors. Tiles are turned, so that a column is a row of vectors."""

from thunkwright.backends.cpu.algorithms.support import ceil_div
from thunkwright.backends.cpu.linalg.matrices import Form
from thunkwright.backends.cpu.linalg.methods import Method, Step
from thunkwright.backends.cpu.linalg.reflectors import Bundle, bundle_size, expand_reflectors, factor_rows
from thunkwright.backends.cpu.linalg.tiles import Group, Scratch
from thunkwright.codegen.values import Value
from thunkwright.custom_calls import LapackPlan
from thunkwright.target import Target


def qr(plan: LapackPlan, form: Form, target: Target) -> Method:
    """Either routine. One takes the matrix and gives it and the taus, and the other takes both."""
    length, rows = plan.dims(0)
    count = min(length, rows) if plan.kind == "geqrf" else plan.dims(1, rank=1)[0]
    size, scratch = bundle_size(count), Scratch(form)
    tile, tau_tile = scratch.tile(rows, length, turned=True), scratch.tile(1, count)
    bundle_tiles = scratch.tile(size, length), scratch.tile(1, size)

    def bundle_of(group: Group) -> Bundle:
        return Bundle(size, bundle_tiles[0].matrix(group), bundle_tiles[1].matrix(group), length)

    def factor(group: Group, _: Value) -> None:
        factor_rows(tile.read(group, 0), rows, tau_tile.matrix(group), count, bundle_of(group))
        tile.write(group, 1)
        tau_tile.write(group, 2)

    def expand(group: Group, _: Value) -> None:
        expand_reflectors(tile.read(group, 0), rows, tau_tile.read(group, 1), count, bundle_of(group))
        tile.write(group, 2)

    vectors, summing = ceil_div(length, form.columns), 8 if form.columns > 1 else 2
    cycles = count * (rows * (2 * vectors + summing) + 10 * vectors + 100) + 10 * rows * vectors
    return Method(scratch, [Step(factor if plan.kind == "geqrf" else expand)], cycles)
