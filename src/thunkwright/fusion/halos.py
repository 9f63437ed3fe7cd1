"""How a block of a kernel reaches beyond itself: a stage that slides a window needs more rows than it makes.

Each block computes those rows for itself, so neighbouring blocks repeat a little work and share no memory.
"""

from collections.abc import Iterable
from typing import NamedTuple

from thunkwright.fusion.loops.index import Affine, Var


class Reach(NamedTuple):
    """Step i of a loop reads positions from `stride * i + low` to `stride * i + high`, of `extent` in all."""

    stride: int
    low: int
    high: int
    extent: int

    def covering(self, steps: int) -> int:
        """How many positions that many steps read."""
        return min(self.extent, self.stride * (steps - 1) + self.high - self.low + 1)


Halo = tuple[Reach, ...]  # from a block's own span to a stage's, through each window on the way. Empty if they are one


def reach_of(indices: Iterable[Affine], var: Var, loops: Iterable[Var], extent: int) -> Reach | None:
    """For indices that slide with `var`, and with no other of the `loops` over a stage's result."""
    plain, others = [i.unguarded() for i in indices], set(loops) - {var}
    stride = plain[0].stride(var)
    if not stride or stride < 0 or any(i.stride(var) != stride or not others.isdisjoint(i.variables) for i in plain):
        return None
    rests = [i - var.index * stride for i in plain]
    return Reach(stride, min(rest.low for rest in rests), max(rest.high for rest in rests), extent)


def stride_of(halo: Halo) -> int:
    stride = 1
    for reach in halo:
        stride *= reach.stride
    return stride


def overlap_of(halo: Halo) -> int:
    """The positions that two neighbouring blocks both compute."""
    size = 1
    for reach in halo:
        size = reach.covering(size)
    return max(0, size - stride_of(halo))
