"""Ops that move elements, by fixed or by computed places."""

import math

import numpy as np

from fuzz.recipes.reductions import combiner
from fuzz.scope import INTEGERS, REAL, Scope, Unfit
from thunkwright.interpreter.numbers import convert, integer_range
from thunkwright.ir import DType, Layout, Shape, dtypes, ops
from thunkwright.ir.arrays import Array, concatenate, function


def broadcast(s: Scope) -> Array:
    x = s.pick()
    extra = s.dims(s.between(1, 2), s.draft.room // max(x.shape.size, 1) + 2)
    rank = x.rank + len(extra)
    places = sorted(s.shuffled(range(rank))[: x.rank])
    old, new = iter(x.dims), iter(extra)
    return x.broadcast([next(old if d in places else new) for d in range(rank)], places)


def reshape(s: Scope) -> Array:
    x = s.pick()
    dims = list(x.dims) or [1]
    for _ in range(s.between(1, 3)):
        d = s.between(0, len(dims) - 1)
        if d and s.chance(0.6):
            dims[d - 1 : d + 1] = [dims[d - 1] * dims[d]]
        else:
            factor = s.choose([n for n in (1, 2, 3, 4, 5, 7, 8, 16) if dims[d] % n == 0])
            dims[d : d + 1] = s.shuffled([factor, dims[d] // factor])
    return x.reshape(s.shuffled(dims) if s.chance(0.15) else dims)


def transpose(s: Scope) -> Array:
    x = s.pick(least_rank=2)
    return x.build(ops.Transpose(tuple(s.shuffled(range(x.rank)))))


def reverse(s: Scope) -> Array:
    x = s.pick(least_rank=1)
    return x.build(ops.Reverse(tuple(s.some(range(x.rank)) or [x.rank - 1])))


def static_slice(s: Scope) -> Array:
    x = s.pick(least_rank=1)
    starts = [s.choose([0, min(n, 1), s.between(0, n // 2)]) for n in x.dims]
    limits = [s.choose([n, n, max(a, n - 1), s.between(min(a + 1, n), n)]) for a, n in zip(starts, x.dims, strict=True)]
    return x.build(ops.Slice(tuple((a, b, s.choose([1, 1, 1, 2, 3])) for a, b in zip(starts, limits, strict=True))))


def pad(s: Scope) -> Array:
    x = s.pick(least_rank=1)
    edges = [[s.choose([0, 0, 1, 2, 5, -min(n // 2, 2)]) for _ in range(2)] for n in x.dims]
    return x.build(ops.Pad(tuple((*edge, s.choose([0, 0, 0, 0, 1, 2])) for edge in edges)), s.array(x.dtype, ()))


def join(s: Scope) -> Array:
    x = s.pick(least_rank=1)
    d = s.between(0, x.rank - 1)
    lengths = [s.choose([x.dims[d], 1, s.between(0, 9)]) for _ in range(s.choose([1, 1, 2, 4]))]
    return concatenate(s.shuffled([x, *[s.array(x.dtype, (*x.dims[:d], n, *x.dims[d + 1 :])) for n in lengths]]), d)


def stencil(s: Scope) -> Array:
    """Neighbours of one value, the classic hazard for an update in place."""
    x = s.pick(REAL, least_rank=1)
    d = s.between(0, x.rank - 1)
    if x.dims[d] < 3:
        raise Unfit
    left, right = (Array(s, s.slice(x.instr, d, start, x.dims[d] - 2 + start)) for start in (0, 2))
    return x.updated(left + right, {d: x.scalar(1, dtypes.S32)})


def iota(s: Scope) -> Array:
    dims, dtype = s.pick(least_rank=1).dims, s.dtype(REAL[1:])
    return Array(s, s.iota(Shape(dtype, dims), s.between(0, len(dims) - 1)))


def _index_type(s: Scope) -> DType:
    return dtypes.S32 if s.chance(0.6) else s.dtype(INTEGERS)


def _indices(s: Scope, dtype: DType, dims: tuple[int, ...], extent: int) -> Array:
    """Mostly within `extent`, but sometimes just outside and sometimes as far as the type allows."""
    if s.chance(0.6 if s.depth else 0.25):
        return s.array(dtype, dims) % min(extent + 2, integer_range(dtype)[1])
    numbers = s.draft.numpy.integers(-1, extent + 2, dims)
    far = s.choose([2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)])
    return s.given(convert(np.where(s.draft.numpy.random(dims) < 0.05, far, numbers), dtype))


def _window(s: Scope, dims: tuple[int, ...]) -> list[int]:
    return [s.choose([n, n, min(n, 1), s.between(min(n, 1), n)]) for n in dims]


def dynamic_slice(s: Scope) -> Array:
    x, dtype = s.pick(least_rank=1), _index_type(s)
    return x.window({d: _indices(s, dtype, (), n) for d, n in enumerate(x.dims) if s.chance(0.7)}, _window(s, x.dims))


def dynamic_update_slice(s: Scope, x: Array | None = None) -> Array:
    x, dtype = x or s.pick(least_rank=1), _index_type(s)
    sizes = _window(s, x.dims)
    starts = {d: _indices(s, dtype, (), n) for d, n in enumerate(x.dims) if s.chance(0.7)}
    if s.chance(0.5):  # read, modify and write, at the same place or at another
        source = starts if s.chance(0.5) else {d: _indices(s, dtype, (), x.dims[d]) for d in starts}
        return x.updated(x.window(source, sizes) + s.array(x.dtype, sizes), starts)
    return x.updated(s.array(x.dtype, sizes), starts)


class _Indexing:
    """What gather and scatter share: windows of `x`, and index vectors that say where they start."""

    def __init__(self, s: Scope, x: Array) -> None:
        order = s.shuffled(range(x.rank))
        self.batching = tuple(sorted(order[1:2])) if s.chance(0.25) else ()
        free = [d for d in order if d not in self.batching]
        self.index_map = tuple(free[: s.choose([1, 1, 2, 3])])
        self.sizes = [
            min(n, 1) if d in self.batching or (d in self.index_map and s.chance(0.6)) else size
            for d, (n, size) in enumerate(zip(x.dims, _window(s, x.dims), strict=True))
        ]
        self.dropped = tuple(d for d in sorted(free) if self.sizes[d] == 1 and s.chance(0.7))
        self.window = [n for d, n in enumerate(self.sizes) if d not in self.dropped + self.batching]
        self.batch = list(s.dims(s.choose([0, 1, 1, 1, 2]), s.draft.room // max(math.prod(self.window), 1) // 2))
        places = [s.between(0, len(self.batch)) for _ in self.batching]
        for place, d in zip(places, self.batching, strict=True):
            self.batch.insert(place, x.dims[d])
        self.vector_dim = s.choose([len(self.batch), s.between(0, len(self.batch))])
        self.index_batching = tuple(place + (place >= self.vector_dim) for place in places)
        self.index_dims = (*self.batch[: self.vector_dim], len(self.index_map), *self.batch[self.vector_dim :])
        if self.index_dims[self.vector_dim :] == (1,) and s.chance(0.5):
            self.index_dims = self.index_dims[:-1]
        rank = len(self.batch) + len(self.window)
        spots = s.shuffled(range(rank)) if s.chance(0.4) else range(rank)
        self.window_dims = tuple(sorted(spots[len(self.batch) :]))
        window, batch = iter(self.window), iter(self.batch)
        self.result_dims = [next(window if d in self.window_dims else batch) for d in range(rank)]


def gather(s: Scope) -> Array:
    x = s.pick(least_rank=1)
    at = _Indexing(s, x)
    op = ops.Gather(
        at.window_dims, at.dropped, at.index_map, at.vector_dim, tuple(at.sizes), at.batching, at.index_batching
    )
    return x.build(op, _indices(s, _index_type(s), at.index_dims, x.dims[at.index_map[0]]))


def scatter(s: Scope, x: Array | None = None) -> Array:
    x = x or s.pick(least_rank=1)
    at = _Indexing(s, x)
    first, count, scalar = at.index_map[0], math.prod(at.batch), Shape(x.dtype)
    overwrites = s.chance(0.35)
    if overwrites:  # which of two writes to one place wins is left open, so the windows lie apart
        vectors = s.draft.numpy.integers(0, 2, (count, len(at.index_map)), np.int32)
        vectors[:, 0] = (s.draft.numpy.permutation(count + 1)[:count] - 1) * max(at.sizes[first], 1)
        vectors = np.moveaxis(vectors.reshape(*at.batch, len(at.index_map)), -1, at.vector_dim)
        indices = s.given(vectors.reshape(at.index_dims).copy())
        arrays, updates = [x], [s.array(x.dtype, at.result_dims)]
        other = s.dtype()
        if s.chance(0.2) and not (s.draft.portable and other is x.dtype):  # XLA mixes up one array given twice
            arrays.append(s.array(other, x.dims))
            updates.append(s.array(arrays[1].dtype, at.result_dims))
        body = function("overwrite", [Shape(y.dtype) for y in arrays] * 2, lambda *both: both[len(arrays) :])
    else:
        indices = _indices(s, _index_type(s), at.index_dims, x.dims[first])
        body, _, (x, update) = combiner(s, [x, s.array(scalar.dtype, at.result_dims, small=True)], count + 1)
        arrays, updates = [x], [update]
    numbers = at.window_dims, at.dropped, at.index_map, at.vector_dim
    op = ops.Scatter(*numbers, body, at.batching, at.index_batching, unique_indices=overwrites and s.chance(0.5))
    return x.build(op, *arrays[1:], indices, *updates)


def shuffle(s: Scope) -> Array:
    x = s.pick(least_rank=1)
    dims = tuple(s.some(range(x.rank)) or [0])
    if s.draft.portable:
        raise Unfit
    return x.build(ops.Shuffle(dims, "rotate", tuple(s.between(-9, 9) for _ in dims)))


def bitcast(s: Scope) -> Array:
    """A transpose, the way that optimised dumps write it."""
    x = s.pick(least_rank=2)
    if s.draft.portable:
        raise Unfit
    order = s.shuffled(range(x.rank))
    laid_out = s.add(ops.Copy(), x.instr, shape=x.shape._replace(layout=Layout(tuple(order[::-1]))))
    return Array(s, s.add(ops.Bitcast(), laid_out, shape=x.shape.with_dims(x.dims[d] for d in order)))


def bounded_sum(s: Scope) -> list[Array]:
    """Only the elements within a dynamic size count."""
    if s.draft.portable:
        raise Unfit
    rows, columns = s.between(1, 9), s.between(1, 5)
    size = s.given(np.array(s.between(0, rows), np.int32))
    x = s.array(dtypes.S32, (rows, columns)).build(ops.SetDimensionSize((0,)), size)
    if s.chance(0.5):
        x = x.build(ops.DynamicReshape(), size * columns, shape=Shape(dtypes.S32, (rows * columns,), dynamic=(0,)))
    return [x.sum(range(x.rank)), x.build(ops.GetDimensionSize((0,)))]


WEIGHTS = {
    broadcast: 8, reshape: 9, transpose: 9, reverse: 3, static_slice: 8, pad: 5, join: 5, stencil: 2, iota: 2,
    dynamic_slice: 4, dynamic_update_slice: 5, gather: 6, scatter: 6, shuffle: 1, bitcast: 1, bounded_sum: 1,
}  # fmt: skip
