"""A scatter with small windows. Updates are applied one by one, but a run of them can be computed in vectors."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from thunkwright.fusion.loops.index import ZERO, Affine, Lookup, Var, flatten
from thunkwright.fusion.loops.nodes import (
    Apply,
    BlockStage,
    Const,
    Expr,
    Fold,
    KernelBuffer,
    Load,
    Nest,
    Position,
    Repeat,
    Store,
    in_order,
    lookups,
)
from thunkwright.fusion.loops.reader import Span
from thunkwright.ir import dtypes, ops

_RUN = 512  # updates, whose places and values stay in the nearest cache
_FEWEST_UPDATES = 32
_STREAMS = 4
_WORTH_STREAMS = 256  # updates
WIDE_WINDOW = 16  # elements, which fill vectors by themselves


def is_worth_runs(nest: Nest, updates: Sequence[Expr]) -> bool:
    if math.prod(var.extent for var in nest.ordered) < _FEWEST_UPDATES:
        return False
    return _is_place_computed(nest.stores[0].offset) or any(map(_is_computed, updates))


def stream_count(nest: Nest) -> int:
    """From how many parts of the list to take updates in turn, if their order is free.

    Neighbours often go to one place, as in a sorted segment sum, and each would wait for the store of the one before.
    """
    is_long = bool(nest.ordered) and nest.loops[len(nest.ordered) - 1].extent >= _WORTH_STREAMS
    return _STREAMS if is_long else 1


def interleaved(nest: Nest) -> Nest:
    """The last two ordered loops, which count the streams and the steps along one, change places."""
    *outer, stream, step = nest.loops[: len(nest.ordered)]
    return dataclasses.replace(nest, loops=(*outer, step, stream, *nest.loops[len(nest.ordered) :]))


def _is_computed(value: Expr) -> bool:
    return any(isinstance(node, Apply | Fold) and node.variables for node in in_order([value]))


def _is_place_computed(offset: Affine) -> bool:
    starts = lookups([offset])
    return len(starts) > 1 or any(map(_is_computed, starts))


def in_runs(
    spans: Sequence[Span], ordered: Sequence[int], stages: Callable[[list[Span]], list[BlockStage]]
) -> list[BlockStage]:
    """The `stages` of each run in turn. Only the `ordered` dimensions are cut, so updates keep their order."""
    if math.prod(spans[d][1] for d in ordered) <= _RUN:
        return stages(list(spans))
    d, *inner = ordered
    (origin, size), step = spans[d], max(1, _RUN // math.prod(spans[k][1] for k in inner))
    number, rest = Var(f"run{d}", size // step), size % step

    def piece(start: Affine, count: int) -> list[BlockStage]:
        return in_runs([*spans[:d], (origin + start, count), *spans[d + 1 :]], inner, stages) if count else []

    return [Repeat(number, tuple(piece(number.index * step, step))), *piece(ZERO + size - rest, rest)]


class Run:
    """Moves expressions out of one run's loops, into `stages` that come before them."""

    def __init__(self, root: int, loops: Sequence[Var]) -> None:
        self._loops = loops
        self._name = f"run{root}_{math.prod(var.extent for var in loops)}"  # equal names would be one piece of memory
        self.stages: list[Nest] = []

    def value(self, value: Expr) -> Expr:
        if not _is_computed(value):
            return value
        loops = tuple(var for var in self._loops if var in value.variables)
        extents = [var.extent for var in loops]
        buffer = KernelBuffer(f"{self._name}_{len(self.stages)}", value.dtype, math.prod(extents), "local")
        offset = flatten([var.index for var in loops], extents)
        self.stages.append(Nest(loops, (Store(buffer, offset, value),)))
        return Load(buffer, offset)

    def place(self, offset: Affine, fits: Expr | None) -> tuple[Affine, Expr | None]:
        """The offset and the condition, from one number for each update. It is -1 where the window does not fit."""
        if fits is None or not _is_place_computed(offset):
            return offset, fits
        moved = Affine({atom: c for atom, c in offset.terms.items() if type(atom) is Lookup}, 0)
        dtype = dtypes.S32 if moved.high < 1 << 31 else dtypes.S64
        place = self.value(Apply(ops.Select(), dtype, fits, Position(dtype, moved), Const(np.array(-1, dtype.numpy))))
        fits = Apply(ops.Compare("GE"), dtypes.PRED, place, Const(np.array(0, dtype.numpy)))
        return offset - moved + Lookup(place, moved.high).index, fits
