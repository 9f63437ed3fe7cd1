"""Rules for dots, convolutions, transforms, factorisations and batch norm. All work in double precision."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from thunkwright.interpreter import sums
from thunkwright.interpreter.machine import Step, Value, rule
from thunkwright.interpreter.movement import pad, windows
from thunkwright.interpreter.numbers import Array, convert, type_of, widen, widest
from thunkwright.ir import DType, dtypes, ops

_PATCH_ELEMENTS = 2**23  # how much of a convolution's unfolded input may exist at once
_DEPTH_PER_PRODUCT = 128  # a BLAS may add this many terms one after another


def accumulators(result: DType, *operands: Array) -> list[Array]:
    """The operands of a sum of products, in the type that it is computed in."""
    kinds = [result.kind, *[type_of(x).kind for x in operands]]
    wide = np.complex128 if "complex" in kinds else np.float64 if "float" in kinds else np.int64
    return [widen(x).astype(wide, copy=False) for x in operands]


def _matmul(a: Array, b: Array) -> Any:
    if a.dtype == np.int64 and a.size and b.size:
        a_float, b_float = a.astype(np.float64), b.astype(np.float64)
        if abs(a_float).max() * abs(b_float).max() * a.shape[-1] < 2**52:  # exact, and BLAS is far quicker
            return (a_float @ b_float).astype(np.int64)
    if a.dtype == np.int64:
        return a @ b
    return sums.by_halves(lambda i, j: a[..., i:j] @ b[..., i:j, :], 0, a.shape[-1], _DEPTH_PER_PRODUCT)


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    """One dimension per group of dimensions."""
    sizes = [math.prod(x.shape[d] for d in group) for group in groups]
    return x.transpose([d for group in groups for d in group]).reshape(sizes)


def contract(op: ops.Dot, lhs: Array, rhs: Array) -> Array:
    """A dot of accumulators."""
    lhs_free, rhs_free = op.lhs_free(lhs.ndim), op.rhs_free(rhs.ndim)
    product = _matmul(
        _grouped(lhs, op.lhs_batch_dims, lhs_free, op.lhs_contracting_dims),
        _grouped(rhs, op.rhs_batch_dims, op.rhs_contracting_dims, rhs_free),
    )
    return np.reshape(product, [lhs.shape[d] for d in op.lhs_batch_dims + lhs_free] + [rhs.shape[d] for d in rhs_free])


@rule(ops.Dot)
def _dot(op: ops.Dot, step: Step, lhs: Array, rhs: Array) -> Array:
    return convert(contract(op, *accumulators(step.dtype, lhs, rhs)), step.dtype)


@rule(ops.Convolution)
def _convolution(op: ops.Convolution, step: Step, x: Array, kernel: Array) -> Array:
    if not step.shape.size or not kernel.size:
        return convert(np.zeros(step.shape.dims), step.dtype)
    labels, window, rank = op.dim_labels, op.window, len(op.window)
    x, kernel = accumulators(step.dtype, x.transpose(labels.input), kernel.transpose(labels.kernel))
    batch, outputs, *places = (step.shape.dims[d] for d in labels.output)
    groups, inputs = op.feature_group_count * op.batch_group_count, kernel.shape[1]

    x = pad(x, np.zeros(()), [(0, 0, 0)] * 2 + [(w.low, w.high, w.base_dilation - 1) for w in window])
    x = x.reshape(op.batch_group_count, batch, op.feature_group_count, inputs, *x.shape[2:])
    x = np.moveaxis(x, (2, 3), (1, -1)).reshape(groups, batch, *x.shape[4:], inputs)
    spans = [(w.size - 1) * w.window_dilation + 1 for w in window]
    every = slice(None)
    starts: list[Any] = [every, every, *[slice(None, None, w.stride) for w in window], 0]
    taps: list[Any] = [0, 0, *[slice(None, None, w.window_dilation) for w in window], every]
    patches = windows(x, [1, 1, *spans, inputs])[(*starts, *taps)]  # [group, batch, *places, *taps, input]

    kernel = np.flip(kernel, tuple(2 + d for d, w in enumerate(window) if w.reversed))
    kernel = np.moveaxis(kernel.reshape(groups, outputs // groups, *kernel.shape[1:]), (2, 1), (-2, -1))
    sizes = [w.size for w in window]
    looped = next((d for d in range(rank) if patches.size // math.prod(sizes[:d]) <= _PATCH_ELEMENTS), rank)

    def product(number: int, _: int) -> Any:
        tap: tuple[Any, ...] = np.unravel_index(number, sizes[:looped])
        rows = patches[(every,) * (2 + rank) + tap].reshape(groups, batch * math.prod(places), -1)
        return _matmul(rows, kernel[(every, *tap)].reshape(groups, -1, outputs // groups))

    total = sums.by_halves(product, 0, math.prod(sizes[:looped]), 1)
    result = np.moveaxis(total.transpose(1, 0, 2).reshape(batch, *places, outputs), -1, 1)
    return convert(result.transpose(np.argsort(labels.output)), step.dtype)


@rule(ops.Fft)
def _fft(op: ops.Fft, step: Step, x: Array) -> Array:
    if not x.size or not step.shape.size:
        return np.zeros(step.shape.dims, step.dtype.numpy)
    transform = getattr(np.fft, f"{op.fft_type.lower()}n")
    return convert(transform(widest(x), op.fft_length, range(-len(op.fft_length), 0)), step.dtype)


@rule(ops.Cholesky)
def _cholesky(op: ops.Cholesky, step: Step, a: Array) -> Array:
    """The other triangle is zero. A matrix that is not positive definite gives NaN throughout."""
    a = widest(a) if op.lower else widest(a).mT
    factor, failed = np.zeros(a.shape, a.dtype), np.zeros((*a.shape[:-2], 1, 1), bool)
    for j in range(a.shape[-1]):
        column = a[..., j:, j : j + 1] - factor[..., j:, :j] @ factor[..., j : j + 1, :j].mT.conj()
        pivot = np.sqrt(column[..., :1, :].real)
        failed |= ~(pivot > 0)
        factor[..., j:, j : j + 1] = column / pivot
        factor[..., j : j + 1, j : j + 1] = pivot
    nan = complex(np.nan, np.nan) if step.dtype.is_complex else np.nan
    return convert(np.where(failed, nan, factor if op.lower else factor.mT), step.dtype)


@rule(ops.TriangularSolve)
def _triangular_solve(op: ops.TriangularSolve, step: Step, a: Array, b: Array) -> Array:
    a, lower = widest(a).conj() if op.transpose_a == "ADJOINT" else widest(a), op.lower
    if (op.transpose_a != "NO_TRANSPOSE") == op.left_side:
        a, lower = a.mT, not lower
    solution = widest(b).copy()
    x = solution if op.left_side else solution.mT
    if not lower:
        a, x = a[..., ::-1, ::-1], x[..., ::-1, :]
    for i in range(a.shape[-1]):
        x[..., i : i + 1, :] -= a[..., i : i + 1, :i] @ x[..., :i, :]
        if not op.unit_diagonal:
            x[..., i, :] /= a[..., i, i : i + 1]
    return convert(solution, step.dtype)


def _features_last(feature_index: int, x: Array) -> Array:
    return np.moveaxis(widest(x), feature_index, -1)


def _sum_per_feature(x: Array) -> Any:
    return sums.total(x, range(x.ndim - 1))


def _mean_per_feature(x: Array) -> Any:
    return _sum_per_feature(x) / math.prod(x.shape[:-1])


def _with_figures(step: Step, feature_index: int, x: Array, *figures: Array) -> Value:
    results = np.moveaxis(x, -1, feature_index), *figures
    return tuple(convert(result, shape.dtype) for result, shape in zip(results, step.shape.elements, strict=True))


@rule(ops.BatchNormInference)
def _batch_norm_inference(op: ops.BatchNormInference, step: Step, x: Array, *figures: Array) -> Array:
    scale, offset, mean, variance = map(widest, figures)
    y = (_features_last(op.feature_index, x) - mean) / np.sqrt(variance + op.epsilon) * scale + offset
    return convert(np.moveaxis(y, -1, op.feature_index), step.dtype)


@rule(ops.BatchNormTraining)
def _batch_norm_training(op: ops.BatchNormTraining, step: Step, x: Array, scale: Array, offset: Array) -> Value:
    x = _features_last(op.feature_index, x)
    mean = _mean_per_feature(x)
    variance = _mean_per_feature((x - mean) ** 2)
    y = (x - mean) / np.sqrt(variance + op.epsilon) * widest(scale) + widest(offset)
    return _with_figures(step, op.feature_index, y, mean, variance)


@rule(ops.BatchNormGrad)
def _batch_norm_grad(op: ops.BatchNormGrad, step: Step, x: Array, *rest: Array) -> Value:
    scale, mean, variance = map(widest, rest[:3])
    dy, deviation = _features_last(op.feature_index, rest[3]), np.sqrt(variance + op.epsilon)
    normal = (_features_last(op.feature_index, x) - mean) / deviation
    dx = scale / deviation * (dy - _mean_per_feature(dy) - normal * _mean_per_feature(dy * normal))
    return _with_figures(step, op.feature_index, dx, _sum_per_feature(dy * normal), _sum_per_feature(dy))


@rule(ops.ScaledDot)
def _scaled_dot(op: ops.ScaledDot, step: Step, *operands: Array) -> Array:
    lhs, rhs, lhs_scale, rhs_scale = accumulators(dtypes.F64, *operands)
    return convert(contract(op.dot, _scaled(lhs, lhs_scale), _scaled(rhs, rhs_scale)), step.dtype)


def _scaled(x: Array, scale: Array) -> Array:
    for d, blocks in enumerate(scale.shape):
        scale = np.repeat(scale, x.shape[d] // max(blocks, 1), d)
    return np.asarray(x * scale)


@rule(ops.RaggedDot)
def _ragged_dot(op: ops.RaggedDot, step: Step, lhs: Array, rhs: Array, sizes: Array) -> Array:
    lhs, rhs = accumulators(step.dtype, lhs, rhs)
    ragged, dot = op.lhs_ragged_dims[0], op.dot
    if ragged in op.lhs_batch_dims:
        return convert(contract(dot, lhs, rhs), step.dtype)
    sizes = widen(sizes).astype(np.int64)
    ends, places = np.cumsum(sizes, -1), np.arange(lhs.shape[ragged])
    dims = (*op.leading_dims(lhs.ndim)[: sizes.ndim - 1], ragged)
    result = np.zeros(step.shape.dims, lhs.dtype)
    for group in range(sizes.shape[-1]):
        member = ((ends - sizes)[..., group, None] <= places) & (places < ends[..., group, None])
        if op.rhs_group_dims:
            order = op.lhs_batch_dims + dot.lhs_free(lhs.ndim)
            product = contract(dot, lhs, np.asarray(rhs.take(group, op.rhs_group_dims[0])))
            result = np.where(_placed(member, [order.index(d) for d in dims], result.ndim), product, result)
        else:
            shared = op.lhs_batch_dims + op.lhs_contracting_dims
            partner = dict(zip(shared, op.rhs_batch_dims + op.rhs_contracting_dims, strict=True))
            left = np.where(_placed(member, list(dims), lhs.ndim), lhs, 0)
            right = np.where(_placed(member, [partner[d] for d in dims], rhs.ndim), rhs, 0)
            result[group] = contract(dot, left, right)
    return convert(result, step.dtype)


def _placed(x: Array, dimensions: list[int], rank: int) -> Array:
    return np.moveaxis(x.reshape(x.shape + (1,) * (rank - x.ndim)), range(x.ndim), dimensions)
