"""Loops as they are emitted, and about what their bodies cost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from thunkwright.fusion.loops.index import Affine, Var
from thunkwright.fusion.loops.nodes import Apply, Expr, Fold, Where
from thunkwright.ir import Computation, ops


@dataclass(eq=False)
class Level:
    """One loop. Each turn covers `unroll` vectors of `width` lanes. It also stands for the loops in `absorbed`."""

    var: Var
    extent: int
    absorbed: tuple[Var, ...] = ()
    width: int = 1
    unroll: int = 1
    masked: bool = False  # a short last vector has the full width and a mask, not fewer lanes
    one_body: bool = False  # every turn computes a mask, which spares the code for the last

    @property
    def steps(self) -> int:
        return -(-self.extent // self.width)

    @property
    def is_unrolled(self) -> bool:
        return self.unroll >= self.steps


def weight(node: Expr) -> int:
    """About how many instructions it takes."""
    if isinstance(node, Apply):
        size = 25 if isinstance(node.op, ops.Elementary | ops.Power | ops.Atan2) else 1
        return size * (4 if node.dtype.is_complex else 3 if node.dtype.is_float and node.dtype.bits < 32 else 1)
    if isinstance(node, Fold):
        return len(node.combine) if isinstance(node.combine, Computation) else 1
    return 3 if isinstance(node, Where) else len(node.indices)


def _continues(index: Affine, outer: Var, inner: Level) -> bool:
    step, stride = index.stride(outer), index.stride(inner.var)
    return step is not None and stride is not None and step == stride * inner.extent


def merged_levels(loops: Sequence[Var], indices: Sequence[Affine], ordered: Collection[Var] = ()) -> list[Level]:
    """Neighbouring loops become one where every index treats them as one, and both or neither are `ordered`."""
    levels: list[Level] = []
    for var in reversed(loops):
        inner = levels[0] if levels else None
        if inner and (var in ordered) == (inner.var in ordered) and all(_continues(x, var, inner) for x in indices):
            levels[0] = Level(inner.var, inner.extent * var.extent, (*inner.absorbed, var))
        else:
            levels.insert(0, Level(var, var.extent))
    return levels
