"""Reductions, sliding windows and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from thunkwright.ir.dtypes import PRED, S32
from thunkwright.ir.ops.base import FARTHEST, Dims, Op, one_or_tuple, op
from thunkwright.ir.shapes import Shape

if TYPE_CHECKING:
    from thunkwright.ir.graph import Computation


class WindowDim(NamedTuple):
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False

    def positions(self, extent: int) -> int:
        """How often the window fits along a dimension of `extent`."""
        padded = self.low + self.high + (extent and (extent - 1) * self.base_dilation + 1)
        span = (self.size - 1) * self.window_dilation + 1
        return (padded - span) // self.stride + 1 if padded >= span else 0


Window = tuple[WindowDim, ...]


def window_positions(which: Op, window: Window, dims: Sequence[int]) -> list[int]:
    which.require(len(window) == len(dims), f"needs a window of {len(dims)} dimensions", "window")
    positive = all(min(w.size, w.stride, w.base_dilation, w.window_dilation) > 0 for w in window)
    which.require(positive, "needs positive sizes, strides and dilations", "window")
    for w, extent in zip(window, dims, strict=True):
        reach = max(abs(w.low), abs(w.high), w.stride, w.size * w.window_dilation, max(extent, 1) * w.base_dilation)
        which.require(reach <= FARTHEST, f"reaches more than {FARTHEST} elements away", "window")
    return [w.positions(extent) for w, extent in zip(window, dims, strict=True)]


def _reduced(which: Op, reducer: Computation, operands: Sequence[Shape]) -> list[Shape]:
    """Check n arrays and n initial values. Returns the results' scalar shapes."""
    count = len(operands) // 2
    which.require(count and len(operands) == 2 * count, "needs n arrays and n initial values")
    which.require_arrays(operands)
    which.require(len({x.dims for x in operands[:count]}) == 1, "needs arrays with the same dimensions")
    scalars = [Shape(x.dtype) for x in operands[:count]]
    which.require(all(map(Shape.compatible, scalars, operands[count:])), "needs initial scalars of its arrays' types")
    which.require_signature("to_apply", reducer, scalars * 2, one_or_tuple(scalars))
    return scalars


@op("reduce")
class Reduce(Op):
    """Operands are n arrays and n initial values. The reducer takes n accumulators, then n elements."""

    dimensions: Dims
    to_apply: Computation

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        scalars = _reduced(self, self.to_apply, operands)
        self.require_dims(self.dimensions, operands[0].rank, "dimensions")
        kept = [size for d, size in enumerate(operands[0].dims) if d not in self.dimensions]
        return one_or_tuple([scalar.with_dims(kept) for scalar in scalars])


@op("reduce-window")
class ReduceWindow(Op):
    to_apply: Computation
    window: Window = ()

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        scalars = _reduced(self, self.to_apply, operands)
        dims = window_positions(self, self.window, operands[0].dims)
        return one_or_tuple([scalar.with_dims(dims) for scalar in scalars])


@op("select-and-scatter", 3)
class SelectAndScatter(Op):
    """Operands are the array, one source element per window, and the initial value."""

    select: Computation
    scatter: Computation
    window: Window = ()

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        x, source, initial = operands
        expected = source.with_dims(window_positions(self, self.window, x.dims))
        self.require(source.compatible(expected), f"needs a source of {expected}, not {source}")
        self.require(initial.compatible(scalar := Shape(source.dtype)), f"needs an initial {scalar}, not {initial}")
        self.require_signature("select", self.select, [Shape(x.dtype)] * 2, Shape(PRED))
        self.require_signature("scatter", self.scatter, [scalar] * 2, scalar)
        return x.with_dtype(source.dtype)


@op("sort")
class Sort(Op):
    """The comparator takes two elements of each operand in turn, and says whether the first goes first."""

    dimensions: Dims  # exactly one
    to_apply: Computation
    is_stable: bool = False

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        self.require(len({x.dims for x in operands}) == 1, "needs one or more operands with the same dimensions")
        self.require(len(self.dimensions) == 1, "needs one dimension", "dimensions")
        self.require_dims(self.dimensions, operands[0].rank, "dimensions")
        pairs = [Shape(x.dtype) for x in operands for _ in range(2)]
        self.require_signature("to_apply", self.to_apply, pairs, Shape(PRED))
        return one_or_tuple(operands)


@op("topk", 1)
class TopK(Op):
    """The first k of the last dimension in total order, with their indices. Ties go to the lower index."""

    k: int
    largest: bool = True

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        x = operands[0]
        self.require(x.rank and 0 <= self.k <= x.dims[-1], f"cannot take {self.k} from each row of {x}", "k")
        self.require(not x.dtype.is_complex, "cannot order complex numbers")
        dims = (*x.dims[:-1], self.k)
        return Shape.tuple_of([x.with_dims(dims), Shape(S32, dims)])
