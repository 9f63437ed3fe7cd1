"""When each value is needed, in the computation's present order."""

from itertools import accumulate
from typing import NamedTuple

from thunkwright.ir import Computation, Instr, ops

_VIEWS = (ops.Tuple, ops.GetTupleElement, ops.Bitcast, ops.OptBarrier, ops.AddDependency)  # they own no memory


class LiveRange(NamedTuple):
    """Places in `computation.instructions`, both included."""

    first: int
    last: int


def live_ranges(computation: Computation) -> dict[Instr, LiveRange]:
    """A value lives until it, or a view of it such as a tuple, is last read. Parameters and the root live on."""
    order = computation.instructions
    end = len(order) - 1
    last = {instr: place for place, instr in enumerate(order)} | dict.fromkeys(computation.parameters, end)
    last[computation.root] = end
    ranges = {}
    for place, instr in reversed(list(enumerate(order))):
        read_until = last[instr] if isinstance(instr.op, _VIEWS) else place
        for operand in instr.operands:
            last[operand] = max(last[operand], read_until)
        ranges[instr] = LiveRange(0 if isinstance(instr.op, ops.Parameter) else place, last[instr])
    return dict(reversed(ranges.items()))


def peak_bytes(computation: Computation) -> int:
    """The most bytes that are live at once, if nothing is fused or updated in place. Callees are not counted."""
    growth = [0] * (len(computation) + 1)
    for instr, (first, last) in live_ranges(computation).items():
        if not isinstance(instr.op, _VIEWS):
            growth[first] += instr.shape.bytes
            growth[last + 1] -= instr.shape.bytes
    return max(accumulate(growth))
