"""Scatters whose updates must be applied in order, in forms that many threads can share."""

from thunkwright.backends.gpu.kernels.scatters import FEW_UPDATES, method_of
from thunkwright.fusion.loops.idioms import updates_in_turn
from thunkwright.fusion.prepare.scatters import WindowList, take
from thunkwright.ir import Builder, Instr, ops, reducer
from thunkwright.ir.dtypes import S32
from thunkwright.passes import Rules

_WORTH_SORTING = 4 * FEW_UPDATES


def order_scatters(deterministic: bool) -> Rules:
    rules = Rules("order_scatters")

    @rules.rule(ops.Scatter)
    def order_updates(b: Builder, instr: Instr) -> Instr | None:
        if not WindowList.is_possible(instr) or method_of(instr, deterministic) != "serial":
            return None
        return _in_order(b, instr) if updates_in_turn(instr) > _WORTH_SORTING else None

    return rules


def _in_order(b: Builder, instr: Instr) -> Instr:
    """If an update replaces what is there, only the last at each place is kept. If not, they are sorted by place."""
    windows = WindowList(b, instr)
    combine, outputs = windows.op.to_apply, len(windows.targets)
    results = combine.root.operands if outputs > 1 else [combine.root]
    if list(results) == list(combine.parameters[outputs:]):
        number = windows.places.iota(0)
        nobody = number.scalar(-1).broadcast([windows.nowhere])
        last = nobody.build(ops.Scatter((), (0,), (0,), 1, reducer(ops.Maximum(), S32)), windows.places, number)
        windows.keep_unique(take(last, windows.places).equals(number))
    else:
        windows.sort()
    return windows.scattered()
