"""Dots, convolutions, transforms and factorisations."""

from collections.abc import Sequence
from typing import NamedTuple

from thunkwright.ir import dtypes
from thunkwright.ir.ops.base import Dims, Op, op
from thunkwright.ir.ops.windows import Window, window_positions
from thunkwright.ir.shapes import Shape


class _SumOfProducts(Op):
    def typed_result(self, lhs: Shape, rhs: Shape, declared: Shape | None) -> Shape:
        result = declared or lhs
        self.require_arrays([lhs, rhs, result])
        if (lhs.dtype.is_complex or rhs.dtype.is_complex) and not result.dtype.is_complex:
            self.require(False, f"of {lhs} and {rhs} is complex, not {result.dtype}")
        return result


@op("dot", 2)
class Dot(_SumOfProducts):
    """Result dimensions are batch, then free on the left, then free on the right. The type may be declared wider."""

    lhs_contracting_dims: Dims = ()
    rhs_contracting_dims: Dims = ()
    lhs_batch_dims: Dims = ()
    rhs_batch_dims: Dims = ()

    @property
    def swapped(self) -> "Dot":
        """The dot that takes the operands in the other order."""
        return Dot(self.rhs_contracting_dims, self.lhs_contracting_dims, self.rhs_batch_dims, self.lhs_batch_dims)

    def lhs_free(self, rank: int) -> Dims:
        return tuple(d for d in range(rank) if d not in self.lhs_batch_dims + self.lhs_contracting_dims)

    def rhs_free(self, rank: int) -> Dims:
        return tuple(d for d in range(rank) if d not in self.rhs_batch_dims + self.rhs_contracting_dims)

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        lhs, rhs = operands
        result = self.typed_result(lhs, rhs, declared)
        self.require_dims(self.lhs_batch_dims + self.lhs_contracting_dims, lhs.rank, "lhs_contracting_dims")
        self.require_dims(self.rhs_batch_dims + self.rhs_contracting_dims, rhs.rank, "rhs_contracting_dims")
        for role in ("batch", "contracting"):
            left = [lhs.dims[d] for d in getattr(self, f"lhs_{role}_dims")]
            right = [rhs.dims[d] for d in getattr(self, f"rhs_{role}_dims")]
            self.require(left == right, f"has {role} sizes {left} and {right}, which differ", f"rhs_{role}_dims")
        dims = [lhs.dims[d] for d in self.lhs_batch_dims + self.lhs_free(lhs.rank)]
        return result.with_dims(dims + [rhs.dims[d] for d in self.rhs_free(rhs.rank)])


class ConvLabels(NamedTuple):
    """Where each role lies. The spatial dimensions follow the two that are named."""

    input: Dims  # batch, feature, ...
    kernel: Dims  # output feature, input feature, ...
    output: Dims  # batch, feature, ...


@op("convolution", 2)
class Convolution(_SumOfProducts):
    dim_labels: ConvLabels
    window: Window = ()
    feature_group_count: int = 1
    batch_group_count: int = 1

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        x, kernel = operands
        result = self.typed_result(x, kernel, declared)
        permutes = all(sorted(labels) == list(range(x.rank)) for labels in self.dim_labels)
        self.require(permutes and x.rank == kernel.rank >= 2, f"does not label {x} and {kernel}", "dim_labels")
        batch, features, *extents = (x.dims[d] for d in self.dim_labels.input)
        outputs, inputs, *taps = (kernel.dims[d] for d in self.dim_labels.kernel)
        groups, batch_groups = self.feature_group_count, self.batch_group_count
        self.require(min(groups, batch_groups) == 1, "needs positive group counts, of which one is 1")
        self.require(features == inputs * groups, f"has {features} input features for {groups} groups of {inputs}")
        self.require(outputs % (groups * batch_groups) == batch % batch_groups == 0, "cannot form equal groups")
        self.require([w.size for w in self.window] == taps, f"has a window that is not the size of {kernel}", "window")
        sizes = [batch // batch_groups, outputs, *window_positions(self, self.window, extents)]
        return result.with_dims(sizes[self.dim_labels.output.index(d)] for d in range(x.rank))


@op("fft", 1)
class Fft(Op):
    """Transforms the last `len(fft_length)` dimensions. The type is FFT, IFFT, RFFT or IRFFT."""

    fft_type: str
    fft_length: Dims

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        x, length = operands[0], self.fft_length
        self.require(self.fft_type in ("FFT", "IFFT", "RFFT", "IRFFT"), f"has no type {self.fft_type}", "fft_type")
        self.require(1 <= len(length) <= min(3, x.rank), f"cannot transform {len(length)} dimensions of {x}")
        self.require(min(length) >= 0, "has a negative length", "fft_length")
        typed = x.dtype in (dtypes.F32, dtypes.F64) if self.fft_type == "RFFT" else x.dtype.is_complex
        self.require(typed, f"of type {self.fft_type} does not take {x}")
        if not x.size and self.fft_type in ("FFT", "IFFT"):  # XLA takes any length for an array with no elements
            return Shape(x.dtype, x.dims)
        halved = (*length[:-1], length[-1] and length[-1] // 2 + 1)
        takes = halved if self.fft_type == "IRFFT" else length
        self.require(x.dims[-len(length) :] == takes, f"needs last dimensions {list(takes)}, not {x}", "fft_length")
        batch = x.dims[: -len(length)]
        if self.fft_type == "RFFT":
            return Shape(dtypes.BY_NAME[f"c{2 * x.dtype.bits}"], batch + halved)
        return Shape(x.dtype.real if self.fft_type == "IRFFT" else x.dtype, batch + length)


class _OnSquareMatrices(Op):
    def require_square(self, a: Shape) -> None:
        square = a.rank >= 2 and a.dims[-1] == a.dims[-2] and a.dtype.kind in ("float", "complex")
        self.require(square, f"needs square float or complex matrices, not {a}")


@op("cholesky", 1)
class Cholesky(_OnSquareMatrices):
    lower: bool = False

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_square(operands[0])
        return operands[0]


@op("triangular-solve", 2)
class TriangularSolve(_OnSquareMatrices):
    left_side: bool = False
    lower: bool = False
    unit_diagonal: bool = False
    transpose_a: str = "NO_TRANSPOSE"

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        a, b = operands
        self.require_square(a)
        known = self.transpose_a in ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")
        self.require(known, f"cannot apply {self.transpose_a}", "transpose_a")
        alike = (a.dtype, a.rank, a.dims[:-2]) == (b.dtype, b.rank, b.dims[:-2])
        self.require(alike and a.dims[-1] == b.dims[-2 if self.left_side else -1], f"cannot solve {a} for {b}")
        return b


class _BatchNorm(Op):
    def statistics(self, x: Shape, per_feature: Sequence[Shape], feature_index: int) -> Shape:
        self.require(x.dtype.is_float, f"takes floats, not {x}")
        self.require_dims([feature_index], x.rank, "feature_index")
        dims = (x.dims[feature_index],)
        self.require(all(s.dims == dims and s.dtype.is_float for s in per_feature), f"needs {dims[0]} of each figure")
        return per_feature[0].with_dims(dims)


@op("batch-norm-inference", 5)
class BatchNormInference(_BatchNorm):
    """Operands are x, scale, offset, mean and variance."""

    epsilon: float
    feature_index: int

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.statistics(operands[0], operands[1:], self.feature_index)
        return operands[0]


@op("batch-norm-training", 3)
class BatchNormTraining(_BatchNorm):
    """From x, scale and offset to (y, mean, variance)."""

    epsilon: float
    feature_index: int

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        figure = self.statistics(operands[0], operands[1:], self.feature_index)
        return Shape.tuple_of([operands[0], figure, figure])


@op("batch-norm-grad", 5)
class BatchNormGrad(_BatchNorm):
    """From x, scale, mean, variance and dy to (dx, dscale, doffset)."""

    epsilon: float
    feature_index: int

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        figure = self.statistics(operands[0], operands[1:4], self.feature_index)
        self.require(operands[4].compatible(operands[0]), f"needs a gradient of {operands[0]}, not {operands[4]}")
        return Shape.tuple_of([operands[0], figure, figure])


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
