"""Ops that move elements without computing new ones."""

from collections.abc import Sequence

from thunkwright.ir.dtypes import S32
from thunkwright.ir.ops.base import FARTHEST, Dims, Op, op
from thunkwright.ir.shapes import Shape


@op("broadcast", 1)
class Broadcast(Op):
    """Operand dimension i is result dimension `dimensions[i]`, or has size 1."""

    dimensions: Dims

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        x, result = operands[0], self.needs(declared)
        self.require_arrays([x, result])
        self.require_dims(self.dimensions, result.rank, "dimensions")
        sizes = [result.dims[d] for d in self.dimensions]
        if len(sizes) != x.rank or any(size not in (1, wide) for size, wide in zip(x.dims, sizes, strict=True)):
            self.require(False, f"cannot place {x} in {result}", "dimensions", "name each operand dimension's place")
        return result.with_dtype(x.dtype)


@op("reshape", 1)
class Reshape(Op):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        x, result = operands[0], self.needs(declared)
        self.require_arrays([x, result])
        if x.size != result.size:
            self.require(False, f"changes the number of elements, from {x} to {result}")
        return result.with_dtype(x.dtype)


@op("bitcast", 1)
class Bitcast(Op):
    """The same memory under another shape: the one op whose value depends on layouts."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays([operands[0], self.needs(declared)])
        return self.needs(declared)


@op("transpose", 1)
class Transpose(Op):
    """Result dimension i is operand dimension `dimensions[i]`."""

    dimensions: Dims

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays([x := operands[0]])
        if sorted(self.dimensions) != list(range(x.rank)):
            remedy = f"list each of 0..{x.rank - 1} exactly once"
            self.require(False, f"does not permute the dimensions of {x}", "dimensions", remedy)
        return x.with_dims(x.dims[d] for d in self.dimensions)


@op("reverse", 1)
class Reverse(Op):
    dimensions: Dims

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        self.require_dims(self.dimensions, operands[0].rank, "dimensions")
        return operands[0]


@op("slice", 1)
class Slice(Op):
    """One (start, limit, stride) per dimension."""

    slice: tuple[tuple[int, int, int], ...]

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays([x := operands[0]])
        fits = len(self.slice) == x.rank and all(
            0 <= start <= limit <= size and stride > 0
            for (start, limit, stride), size in zip(self.slice, x.dims, strict=True)
        )
        if not fits:
            self.require(False, f"does not fit in {x}", "slice", "give 0 <= start <= limit <= size for each dimension")
        return x.with_dims(len(range(*bounds)) for bounds in self.slice)


@op("pad", 2)
class Pad(Op):
    """One (low, high, interior) per dimension. Low and high may be negative."""

    padding: tuple[tuple[int, int, int], ...]

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        x, fill = operands
        self.require(fill.compatible(Shape(x.dtype)), f"cannot fill {x} with {fill}")
        self.require(len(self.padding) == x.rank, f"needs one entry per dimension of {x}", "padding")
        self.require(all(gap >= 0 for _, _, gap in self.padding), "has negative interior padding", "padding")
        dims = [lo + hi + n + max(n - 1, 0) * gap for (lo, hi, gap), n in zip(self.padding, x.dims, strict=True)]
        reaches = [
            max(abs(lo), abs(hi), gap * max(n, 1)) for (lo, hi, gap), n in zip(self.padding, x.dims, strict=True)
        ]
        self.require(max(reaches, default=0) <= FARTHEST, f"reaches more than {FARTHEST} elements away", "padding")
        self.require(min(dims, default=0) >= 0, f"cuts more from {x} than it has", "padding")
        return x.with_dims(dims)


@op("concatenate")
class Concatenate(Op):
    dimensions: Dims  # exactly one

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(operands and len(self.dimensions) == 1, "needs operands and one dimension", "dimensions")
        self.require_arrays(operands)
        first, axis = operands[0], self.dimensions[0]
        self.require_dims(self.dimensions, first.rank, "dimensions")
        before, after = first.dims[:axis], first.dims[axis + 1 :]
        for x in operands:
            if (x.dtype, x.rank, x.dims[:axis], x.dims[axis + 1 :]) != (first.dtype, first.rank, before, after):
                self.require(False, f"cannot join {first} and {x} along dimension {axis}")
        return first.with_dims((*before, sum(x.dims[axis] for x in operands), *after))


class _Windowed(Op):
    """Old dumps give the starts as one vector, which is split before a native backend sees it."""

    def require_window(self, x: Shape, sizes: Dims, starts: Sequence[Shape], at: str = "") -> None:
        scalars = len(starts) == x.rank and all(s.dtype.is_integer and not s.dims for s in starts)
        if not scalars and not (len(starts) == 1 and starts[0].dtype.is_integer and starts[0].dims == (x.rank,)):
            self.require(False, f"needs one integer scalar per dimension of {x}")
        fits = len(sizes) == x.rank and all(0 <= size <= n for size, n in zip(sizes, x.dims, strict=True))
        if not fits:
            self.require(False, f"has a window {list(sizes)} that does not fit in {x}", at)


@op("dynamic-slice")
class DynamicSlice(_Windowed):
    """Operands are the array and one scalar start per dimension, clamped so that the window fits."""

    dynamic_slice_sizes: Dims

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(operands, "needs an array")
        self.require_arrays(operands)
        self.require_window(operands[0], self.dynamic_slice_sizes, operands[1:], "dynamic_slice_sizes")
        return operands[0].with_dims(self.dynamic_slice_sizes)


@op("dynamic-update-slice")
class DynamicUpdateSlice(_Windowed):
    """Operands are the array, the update and one scalar start per dimension, clamped so that the update fits."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(len(operands) >= 2, "needs an array and an update")
        self.require_arrays(operands)
        self.require(operands[0].dtype is operands[1].dtype, f"cannot put {operands[1]} in {operands[0]}")
        self.require_window(operands[0], operands[1].dims, operands[2:])
        return operands[0]


@op("get-dimension-size", 1)
class GetDimensionSize(Op):
    dimensions: Dims  # exactly one

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(len(self.dimensions) == 1, "needs one dimension", "dimensions")
        self.require_dims(self.dimensions, operands[0].rank, "dimensions")
        return Shape(S32)


@op("set-dimension-size", 2)
class SetDimensionSize(Op):
    dimensions: Dims  # exactly one

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(len(self.dimensions) == 1, "needs one dimension", "dimensions")
        self.require_dims(self.dimensions, operands[0].rank, "dimensions")
        self.require(operands[1].compatible(Shape(S32)), f"takes its size as s32[], not {operands[1]}")
        return operands[0]._replace(dynamic=tuple(sorted({*operands[0].dynamic, *self.dimensions})))


@op("dynamic-reshape")
class DynamicReshape(Op):
    """Operands are the array and one s32 size per result dimension."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        result = self.needs(declared)
        sizes = len(operands) == result.rank + 1 and all(size.compatible(Shape(S32)) for size in operands[1:])
        self.require(sizes, "needs an array and one s32[] size per result dimension")
        return Reshape().infer(operands[:1], result)


@op("shuffle", 1)
class Shuffle(Op):
    """Rotates towards index 0: along `dimensions[i]`, element `shifts[i]` comes first."""

    dimensions: Dims
    mode: str
    shifts: Dims

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        self.require(self.mode == "rotate", f"has no mode {self.mode}", "mode", "use rotate")
        self.require_dims(self.dimensions, operands[0].rank, "dimensions")
        self.require(0 < len(self.dimensions) == len(self.shifts), "needs dimensions, with one shift each", "shifts")
        return operands[0]
