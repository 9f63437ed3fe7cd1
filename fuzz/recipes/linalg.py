"""Dots, convolutions, transforms and factorisations."""

import math
from collections.abc import Sequence

import numpy as np

from fuzz import values
from fuzz.cases import Tolerance
from fuzz.recipes.reductions import softmax
from fuzz.scope import ANY, FLOATS, INEXACT, Scope, Unfit
from thunkwright.ir import DType, Shape, dtypes, ops
from thunkwright.ir.arrays import Array, where
from thunkwright.ir.dtypes import C64, C128, F32, F64


def _factor(s: Scope, dtype: DType, dims: Sequence[int]) -> Array:
    return s.cast(s.small(s.array(dtype, dims, small=True)), dtype)


def _product(s: Scope, op: ops.Op, lhs: Array, rhs: Array, terms: int, *rest: Array) -> Array:
    """A sum of `terms` products of small numbers, in a type that holds it exactly."""
    dtype = lhs.dtype
    if dtype.is_float and (9 * terms > values.exact_limit(dtype) or dtype.bits < 32 and s.chance(0.5)):
        dtype = F64 if dtype is F64 else F32
    elif dtype.is_integer and dtype.bits < 32 and s.chance(0.6):
        dtype = dtypes.S32
    return s.loose(lhs.build(op, rhs, *rest, shape=Shape(dtype)))


def _epilogue(s: Scope, x: Array) -> Array:
    if x.rank and x.dtype.kind in ("signed", "float") and s.chance(0.5):
        d = s.choose([x.rank - 1, s.between(0, x.rank - 1)])
        x += s.array(x.dtype, [x.dims[d]]).broadcast(x.dims, [d])
        return x.maximum(0) if s.chance(0.5) else x
    return x


def dot(s: Scope) -> Array:
    x = s.pick(ANY[s.draft.portable :], least_rank=s.choose([0, 1, 2, 2, 2, 2]))
    x = s.small(x if s.chance(0.6) else s.array(x.dtype, x.dims, small=True), nan=s.chance(0.3))
    order = s.shuffled(range(x.rank)) if s.chance(0.5) else list(range(x.rank))
    contracted = min(x.rank, s.choose([1, 1, 1, 1, 1, 2, 0]))
    contracting, batch = order[x.rank - contracted :], order[: x.rank - contracted][: s.choose([0, 0, 1, 2])]
    terms = math.prod(x.dims[d] for d in contracting)
    widest = max(x.shape.size // max(terms, 1), math.prod(x.dims[d] for d in batch + contracting), 1)
    sizes = [x.dims[d] for d in batch + contracting] + [*s.dims(s.choose([0, 1, 1, 1, 2]), 3 * s.draft.room // widest)]
    places = s.shuffled(range(len(sizes))) if s.chance(0.5) else list(range(len(sizes)))
    y = _factor(s, x.dtype, [sizes[places.index(d)] for d in range(len(sizes))])
    sides = [(x, contracting, batch), (y, places[len(batch) :][:contracted], places[: len(batch)])]
    (lhs, lhs_contracting, lhs_batch), (rhs, rhs_contracting, rhs_batch) = sides[:: s.choose([1, 1, -1])]
    op = ops.Dot(*map(tuple, (lhs_contracting, rhs_contracting, lhs_batch, rhs_batch)))
    return _epilogue(s, _product(s, op, lhs, rhs, terms))


def attention(s: Scope) -> None:
    side = max(math.isqrt(s.draft.room // 2), 4)
    heads = s.dims(s.between(0, 2), 4)
    queries, keys, width = (s.dims(1, side)[0] for _ in range(3))
    q, k, v = (_factor(s, F32, (*heads, n, width)) for n in (queries, keys, keys))
    batch, last, since = tuple(range(len(heads))), len(heads) + 1, len(s.added)
    scores = q.build(ops.Dot((last,), (last,), batch, batch), k) * 0.125
    if s.chance(0.5):
        scores = where(scores.iota(-1) <= scores.iota(-2), scores, s.choose([-math.inf, -1e30]))
    s.leaf(softmax(scores, [last]) @ v, Tolerance(spread=256 + 4 * keys), since)


def convolution(s: Scope) -> Array:
    dtype, rank = F32 if s.chance(0.6) else s.dtype(ANY[1:]), s.choose([0, 1, 1, 2, 2, 2, 3])
    dtype = F32 if dtype is dtypes.F8E8M0FNU else dtype
    feature_groups, batch_groups = s.choose([(1, 1)] * 4 + [(2, 1), (s.between(3, 9), 1), (1, 2), (1, 3)])
    channels = [1, 2, 3, 8, 17] + [32, 33, 64] * (s.draft.room > 1000)
    batch, inputs, outputs = s.between(1, 3), s.choose(channels), s.choose(channels)
    side = int((s.draft.room / batch / max(inputs, outputs) / feature_groups) ** (1 / max(rank, 1))) + 3
    extents, window = [s.between(side // 2, side) for _ in range(rank)], []
    for extent in extents:
        size = s.choose([1, 2, 3, 3, 3, min(extent, 5 if rank > 1 else 40)])
        low, high = (s.choose([0, size // 2, size // 2, size - 1, -1 if extent > 2 else 0]) for _ in range(2))
        stride, *dilations = (s.choose([1, 1, 1, 1, 2]) for _ in range(3))
        window.append(ops.WindowDim(size, stride, low, high, *dilations, s.chance(0.1)))
    spatial = list(range(rank))
    channels_last = (0, rank + 1, *[d + 1 for d in spatial]), (rank + 1, rank, *spatial)
    first = tuple(range(rank + 2))
    shuffled = [tuple(s.shuffled(first)) for _ in range(3)]
    labels = ops.ConvLabels(*s.choose([(*channels_last, channels_last[0])] * 2 + [(first,) * 3, shuffled]))
    taps = [w.size for w in window]
    x, kernel = (
        _factor(s, dtype, [sizes[places.index(d)] for d in first])
        for sizes, places in (
            ([batch * batch_groups, inputs * feature_groups, *extents], labels.input),
            ([outputs * feature_groups * batch_groups, inputs, *taps], labels.kernel),
        )
    )
    op = ops.Convolution(labels, tuple(window), feature_groups, batch_groups)
    return _epilogue(s, _product(s, op, x, kernel, inputs * math.prod(taps)))


def ragged_dot(s: Scope) -> Array:
    if s.draft.portable:
        raise Unfit
    dtype, groups, (m, k, n) = s.choose([F32, dtypes.BF16, dtypes.S32]), s.between(1, 3), s.dims(3, 500)
    batch = s.choose([(), (2,)])
    at, free = len(batch), s.chance(0.5)
    lengths = s.draft.numpy.integers(0, (m if free else k) // groups + 2, (*s.choose([(), batch]), groups), np.int32)
    lhs, rhs = _factor(s, dtype, (*batch, m, k)), _factor(s, dtype, (*[groups] * free, *batch, k, n))
    op = ops.RaggedDot((at + (not free),), (0,) * free, (at + 1,), (at + free,), (0,) * at, (int(free),) * at)
    return _product(s, op, lhs, rhs, k, s.given(lengths))


def scaled_dot(s: Scope) -> Array:
    if s.draft.portable:
        raise Unfit
    m, n, blocks = s.between(1, 9), s.between(1, 9), s.between(1, 3)
    lhs, rhs = (_factor(s, dtypes.F8E4M3FN, dims) for dims in ((m, 4 * blocks), (4 * blocks, n)))
    powers = [2.0 ** s.draft.numpy.integers(-2, 3, s.choose([dims, dims, ()])) for dims in ((m, blocks), (blocks, n))]
    scales = [s.given(np.asarray(x).astype(dtypes.F8E8M0FNU.numpy)) for x in powers]
    return s.loose(lhs.build(ops.ScaledDot((1,), (0,)), rhs, *scales, shape=Shape(F32)))


def fft(s: Scope) -> None:
    kind, dtype, dims = s.choose(["FFT", "IFFT", "RFFT", "IRFFT"]), s.choose([C64, C128]), s.pick(least_rank=1).dims
    length = dims[-s.between(1, 3) :]
    x = _factor(s, dtype.real if kind in ("RFFT", "IRFFT") else dtype, dims)
    since = len(s.added)
    if kind == "IRFFT":  # defined only on the spectrum of a real signal
        x = x.build(ops.Fft("RFFT", length))
    s.leaf(x.build(ops.Fft(kind, length)), Tolerance(spread=128), since)


def _dominant(s: Scope, dtype: DType) -> Array:
    """Matrices that are well conditioned in either triangle."""
    n = s.dims(1, min(math.isqrt(s.draft.room), 130))[0]
    a = _factor(s, dtype, (*s.dims(s.choose([0, 0, 1, 2]), 4), n, n))
    return where(a.iota(-1).equals(a.iota(-2)), 8 * n, a)


def cholesky(s: Scope) -> None:
    lower, a = s.chance(0.5), _dominant(s, s.choose([F32, F64, C64, C128]))
    since = len(s.added)
    factor = a.build(ops.Cholesky(lower))
    defined = a.iota(-1).apply(ops.Compare("LE" if lower else "GE"), a.iota(-2))
    s.leaf(where(defined, factor, 0), Tolerance(spread=128), since)


def triangular_solve(s: Scope) -> None:
    a, left = _dominant(s, s.choose([F32, F64, C64, C128])), s.chance(0.5)
    n, count, unit = a.dims[-1], s.between(1, 9), s.chance(0.3)
    b = _factor(s, a.dtype, (*a.dims[:-2], *((n, count) if left else (count, n))))
    op = ops.TriangularSolve(left, s.chance(0.5), unit, s.choose(["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]))
    s.leaf((a * 2.0 ** -(8 * n).bit_length() if unit else a).build(op, b), Tolerance(spread=256))


def batch_norm(s: Scope) -> None:
    x = s.small(s.cast(s.pick(INEXACT if s.chance(0.1) else FLOATS, least_rank=1), s.choose([F32, F64])))
    feature = s.between(0, x.rank - 1)
    if not x.shape.size:
        raise Unfit
    scale, offset, mean, variance = (_factor(s, x.dtype, [x.dims[feature]]) for _ in range(4))
    op, operands = s.choose(
        [
            (ops.BatchNormInference, [scale, offset, mean, variance + 4]),
            (ops.BatchNormTraining, [scale, offset]),
            (ops.BatchNormGrad, [scale, mean, variance + 4, _factor(s, x.dtype, x.dims)]),
        ]
    )
    s.leaf(x.build(op(0.5, feature), *operands), Tolerance(spread=256 + 16 * x.shape.size // x.dims[feature]))


WEIGHTS = {
    dot: 16, attention: 2, convolution: 7, ragged_dot: 1, scaled_dot: 1, fft: 2, cholesky: 1, triangular_solve: 1,
    batch_norm: 2,
}  # fmt: skip
