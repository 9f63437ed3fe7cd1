"""XLA's recent composite ops. No native backend sees them: they expand into the core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from thunkwright.ir.ops.base import Dims, Op, op
from thunkwright.ir.ops.linalg import Dot
from thunkwright.ir.shapes import Shape

if TYPE_CHECKING:
    from thunkwright.ir.graph import Computation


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


@op("scan")
class Scan(Op):
    """Operands are inputs, then carries. `to_apply` takes a slice of each input and the carries, and gives a slice of
    each output and the next carries. The results are the outputs, then the last carries."""

    dimensions: Dims  # exactly one
    num_carries: int
    to_apply: Computation
    is_reverse: bool = False

    def length(self, operands: Sequence[Shape], declared: Shape | None) -> int:
        """The number of steps, which only the outputs tell if there is no input."""
        stacked = operands[0] if len(operands) > self.num_carries else next(self.needs(declared).leaves())[1]
        self.require_dims(self.dimensions, stacked.rank, "dimensions")
        return stacked.dims[self.dimensions[0]]

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(len(self.dimensions) == 1, "needs one dimension", "dimensions")
        root, carried, axis = self.to_apply.root.shape, self.num_carries, self.dimensions[0]
        gives = root.elements if root.is_tuple else (root,)
        counted = gives and 0 <= carried <= min(len(operands), len(gives))
        self.require(counted, f"cannot carry {carried} values", "num_carries")
        inputs, carries = operands[: len(operands) - carried], operands[len(operands) - carried :]
        outputs = gives[: len(gives) - carried]
        self.require(inputs or outputs and any(self.needs(declared).leaves()), "needs an input or an output")
        self.require_arrays([*inputs, *outputs])
        length = self.length(operands, declared)
        self.require(all(x.dims[axis : axis + 1] == (length,) for x in inputs), "has inputs of different lengths")
        self.require(all(axis <= x.rank for x in outputs), f"cannot stack its outputs along {axis}", "dimensions")
        slices = [x.with_dims(x.dims[:axis] + x.dims[axis + 1 :]) for x in inputs]
        expected = Shape.tuple_of([*outputs, *carries]) if root.is_tuple else [*outputs, *carries][0]
        self.require_signature("to_apply", self.to_apply, [*slices, *carries], expected)
        results = [x.with_dims((*x.dims[:axis], length, *x.dims[axis:])) for x in outputs] + list(carries)
        return Shape.tuple_of(results) if root.is_tuple else results[0]


@op("scaled-dot", 4)
class ScaledDot(Op):
    """A dot of lhs * lhs_scale and rhs * rhs_scale. A scale is a scalar, or has one element per block."""

    lhs_contracting_dims: Dims = ()
    rhs_contracting_dims: Dims = ()
    lhs_batch_dims: Dims = ()
    rhs_batch_dims: Dims = ()

    @property
    def dot(self) -> Dot:
        return Dot(self.lhs_contracting_dims, self.rhs_contracting_dims, self.lhs_batch_dims, self.rhs_batch_dims)

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        self.require(not any(x.dtype.is_complex for x in operands), "takes real numbers")
        for x, scale in zip(operands[:2], operands[2:], strict=True):
            blocks = scale.rank == x.rank and all(
                n == count or (count and n % count == 0) for n, count in zip(x.dims, scale.dims, strict=True)
            )
            self.require(blocks or not scale.rank, f"cannot scale blocks of {x} by {scale}")
        return self.dot.infer(operands[:2], declared)


@op("ragged-dot", 3)
class RaggedDot(Op):
    """A dot whose third operand cuts one dimension of the left side into consecutive groups.

    If that dimension is free, group g meets slice g of the right side. If it is contracted, each group has a result of
    its own, along a new first dimension. If it is a batch dimension, the groups change nothing.
    """

    lhs_ragged_dims: Dims  # exactly one
    rhs_group_dims: Dims = ()
    lhs_contracting_dims: Dims = ()
    rhs_contracting_dims: Dims = ()
    lhs_batch_dims: Dims = ()
    rhs_batch_dims: Dims = ()

    @property
    def dot(self) -> Dot:
        """The dot for one group, whose right side has no group dimension."""

        def shifted(dims: Dims) -> Dims:
            return tuple(d - sum(group < d for group in self.rhs_group_dims) for d in dims)

        contracting, batch = shifted(self.rhs_contracting_dims), shifted(self.rhs_batch_dims)
        return Dot(self.lhs_contracting_dims, contracting, self.lhs_batch_dims, batch)

    def leading_dims(self, lhs_rank: int) -> Dims:
        """The dimensions of the left side along which group sizes may vary."""
        ragged = self.lhs_ragged_dims[0]
        rest = self.lhs_contracting_dims if ragged in self.lhs_contracting_dims else self.dot.lhs_free(lhs_rank)
        ordered = self.lhs_batch_dims + rest
        return ordered[: ordered.index(ragged)]

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        lhs, rhs, sizes = operands
        self.require(len(self.lhs_ragged_dims) == 1, "needs one ragged dimension", "lhs_ragged_dims")
        self.require_dims(self.lhs_ragged_dims, lhs.rank, "lhs_ragged_dims")
        grouped = self.rhs_group_dims
        self.require_dims(grouped + self.rhs_batch_dims + self.rhs_contracting_dims, rhs.rank, "rhs_group_dims")
        is_free = self.lhs_ragged_dims[0] in self.dot.lhs_free(lhs.rank)
        self.require(len(grouped) == is_free, f"needs {int(is_free)} group dimensions on the right", "rhs_group_dims")
        result = self.dot.infer([lhs, rhs.with_dims(n for d, n in enumerate(rhs.dims) if d not in grouped)], declared)
        leading = tuple(lhs.dims[d] for d in self.leading_dims(lhs.rank))
        fits = sizes.dtype.is_integer and sizes.rank and sizes.dims[:-1] in ((), leading)
        self.require(fits, f"cannot cut {lhs} into groups by {sizes}")
        self.require(all(rhs.dims[d] == sizes.dims[-1] for d in grouped), f"needs a slice of {rhs} per group")
        stacks = self.lhs_ragged_dims[0] in self.lhs_contracting_dims
        return result.with_dims((sizes.dims[-1], *result.dims)) if stacks else result
