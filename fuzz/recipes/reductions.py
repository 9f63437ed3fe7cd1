"""Reductions, windows and sorting."""

import math
from collections.abc import Sequence

import numpy as np

from fuzz import values
from fuzz.cases import Tolerance
from fuzz.scope import FLOATS, INEXACT, REAL, Scope, Unfit
from thunkwright.interpreter.numbers import convert, integer_range
from thunkwright.ir import Computation, Shape, dtypes, ops
from thunkwright.ir.arrays import Array, function, positions, where


def summands(s: Scope, x: Array, terms: int, nan: bool = True) -> Array:
    """`x`, made so that `terms` of its elements have the same sum in any order."""
    if x.dtype.kind in INEXACT and 3 * terms > values.exact_limit(x.dtype):
        x = s.cast(x, dtypes.F32)
    return s.small(x, nan=nan and s.chance(0.5))


def combiner(s: Scope, arrays: Sequence[Array], terms: int) -> tuple[Computation, Array, list[Array]]:
    """A reducer, an initial value, and `arrays` made so that no order of reducing `terms` elements differs."""
    dtype = arrays[0].dtype
    choices = [ops.Add] * 3 + [ops.Multiply, ops.Maximum, ops.Maximum, ops.Minimum] * (not dtype.is_complex)
    cls = s.choose(choices + [ops.And, ops.Or, ops.Xor] * (dtype.kind not in INEXACT))
    if cls is ops.Add:
        arrays = [summands(s, x, terms + 1) for x in arrays]
    elif cls is ops.Multiply and dtype.is_float:
        arrays = [s.small(x, 1) for x in arrays]
    dtype = arrays[0].dtype
    lowest, highest = integer_range(dtype) if dtype.is_integer else (-math.inf, math.inf) if dtype.is_float else (0, 1)
    identity = {ops.Multiply: 1, ops.And: -1, ops.Maximum: lowest, ops.Minimum: highest}.get(cls, 0)
    if s.chance(0.15) and not s.draft.portable:  # XLA may apply the initial value more than once
        identity = s.choose([1, -1])
    with np.errstate(all="ignore"):
        initial = convert(np.array(identity), dtype)
    swapped, disguised = s.chance(0.2), s.chance(0.15) and dtype.kind in ("signed", "float")
    disguised &= dtype.bits >= 16 and cls in (ops.Maximum, ops.Minimum)

    def combine(a: Array, b: Array) -> list[Array]:
        if disguised:
            return [where(a.equals(b), a.apply(cls(), b), b.apply(cls(), a))]
        return [b.apply(cls(), a) if swapped else a.apply(cls(), b)]

    start = s.given(initial) if s.chance(0.1) else Array(s, s.constant(initial))
    return function(cls.opcode, [Shape(dtype)] * 2, combine), start, list(arrays)


def _axes(s: Scope, x: Array) -> tuple[int, ...]:
    return tuple(s.choose([[x.rank - 1], [x.rank - 1], [0], range(x.rank), s.shuffled(s.some(range(x.rank)))]))


def _spread(reduced: Array, x: Array, axes: Sequence[int]) -> Array:
    return reduced.broadcast(x.dims, [d for d in range(x.rank) if d not in axes])


def reduce(s: Scope, x: Array | None = None, axes: tuple[int, ...] | None = None) -> Array:
    x = x or s.pick(least_rank=1)
    axes = _axes(s, x) if axes is None else axes
    body, initial, [x] = combiner(s, [x], math.prod(x.dims[d] for d in axes))
    return x.build(ops.Reduce(axes, body), initial)


def reduce_and_spread(s: Scope) -> list[Array]:
    """The outline of softmax and of normalisation, in exact arithmetic."""
    x, kept = s.pick(REAL[1:], least_rank=2), []
    axes = _axes(s, x)
    for _ in range(s.between(1, 3)):
        reduced = reduce(s, x, axes)
        x = x.apply(s.choose([ops.Subtract, ops.Add, ops.Maximum])(), _spread(s.cast(reduced, x.dtype), x, axes))
        kept += [reduced] * s.chance(0.3)
        axes = axes if s.chance(0.8) else _axes(s, x)
    return [*kept, x]


def softmax(x: Array, axes: Sequence[int]) -> Array:
    weights = (x - _spread(x.reduce(ops.Maximum(), -math.inf, axes), x, axes)).apply(ops.Exp())
    return weights / _spread(weights.sum(axes), x, axes)


def normalise(s: Scope) -> None:
    x = s.small(s.cast(s.pick(FLOATS, least_rank=2), s.choose([dtypes.F32, dtypes.F32, dtypes.F64])))
    axes, since = _axes(s, x), len(s.added)
    terms = math.prod(x.dims[d] for d in axes)
    if s.chance(0.5):
        result = softmax(x, axes)
    else:
        centred = x - _spread(x.sum(axes) / terms, x, axes)
        result = centred * _spread(((centred * centred).sum(axes) / terms + 1).apply(ops.Rsqrt()), x, axes)
    s.leaf(result, Tolerance(spread=32 + terms), since)


def arg_extremum(s: Scope) -> Array:
    """As JAX writes argmax: the first of equal elements wins, and so does the first NaN."""
    x = s.pick(REAL, least_rank=1)
    axis, direction, index_type = s.between(0, x.rank - 1), s.choose(["GT", "LT"]), s.choose([dtypes.S32, dtypes.S64])
    lowest, highest = integer_range(x.dtype) if x.dtype.is_integer else (-math.inf, math.inf)
    if x.dtype.bits <= 8 and not x.dtype.is_integer:
        x = s.cast(x, dtypes.F32)

    def combine(a: Array, i: Array, b: Array, j: Array) -> list[Array]:
        wins = a.apply(ops.Compare(direction), b) | a.apply(ops.Compare("NE"), a)
        return [where(wins, a, b), where(wins | (a.equals(b) & (i < j)), i, j)]

    body = function("extremum", [Shape(x.dtype), Shape(index_type)] * 2, combine)
    initials = x.scalar(lowest if direction == "GT" else highest), x.scalar(0, index_type)
    return s.loose(x.build(ops.Reduce((axis,), body), x.iota(axis, index_type), *initials))


def _window(s: Scope, dims: Sequence[int], dilate: bool) -> ops.Window:
    window = []
    for extent in dims:
        size, dilations = s.choose([1, 2, 2, 3]), [s.choose([1, 1, 1, 1, 2]) if dilate else 1 for _ in range(2)]
        low, high = (s.choose([0, 0, size - 1, 1, -1 if dilate and extent > 2 else 0]) for _ in range(2))
        moving = ops.WindowDim(size, s.choose([1, 1, 2, 3]), low, high, *dilations)
        window.append(moving if s.chance(0.6) else ops.WindowDim(1))
    return tuple(window)


def _cumulative(s: Scope, dims: Sequence[int]) -> ops.Window:
    axis, side = s.between(0, len(dims) - 1), s.choose(["low", "low", "high"])
    return tuple(ops.WindowDim(n, **{side: n - 1}) if d == axis and n else ops.WindowDim(1) for d, n in enumerate(dims))


def reduce_window(s: Scope) -> Array:
    x = s.pick(least_rank=1)
    window = _cumulative(s, x.dims) if s.chance(0.4) else _window(s, x.dims, dilate=True)
    terms = math.prod(w.size for w in window)
    body, initial, [x] = combiner(s, [x], terms)
    if terms > 300 and len(body) > 3:  # quadratic on the interpreter
        raise Unfit
    return x.build(ops.ReduceWindow(body, window), initial)


def reduce_pair(s: Scope) -> Array:
    """Two reductions in one op."""
    x = s.pick(REAL, least_rank=1)
    if x.shape.size > 5000:
        raise Unfit
    x, y = summands(s, x, x.shape.size + 1), s.array(dtypes.S32, x.dims)
    body = function("pair", [Shape(x.dtype), Shape(y.dtype)] * 2, lambda a, i, b, j: [a + b, i ^ j])
    op = ops.Reduce(_axes(s, x), body) if s.chance(0.6) else ops.ReduceWindow(body, _window(s, x.dims, dilate=True))
    return x.build(op, y, x.scalar(0), y.scalar(0))


def select_and_scatter(s: Scope) -> Array:
    x = s.small(s.cast(s.pick(least_rank=1), s.choose([dtypes.F32, dtypes.F32, dtypes.F64, dtypes.S32])))
    if s.draft.portable:  # XLA does not break ties in index order
        x = x * x.shape.size + positions(s, x.dims, x.dtype)
    window, direction = _window(s, x.dims, dilate=False), s.choose(["GE", "GE", "GT", "LE"])
    source = s.small(s.array(x.dtype, [w.positions(n) for w, n in zip(window, x.dims, strict=True)], small=True))
    select = function("select", [Shape(x.dtype)] * 2, lambda a, b: [a.apply(ops.Compare(direction), b)])
    add = function("add", [Shape(x.dtype)] * 2, lambda a, b: [a + b])
    return x.build(ops.SelectAndScatter(select, add, window), source, x.scalar(0))


def sort(s: Scope) -> Array:
    x = s.settled(s.pick(REAL, least_rank=1), nans=True)
    style, direction = s.choose(["plain", "plain", "canonical", "coarse", "two keys"]), s.choose(["LT", "LT", "GT"])
    others = [s.array(s.dtype(), x.dims) for _ in range(s.choose([0, 0, 1, 2]))]
    if style == "two keys":
        others.insert(0, s.array(dtypes.S32, x.dims) & 3)
    if x.shape.size > 50_000 and style in ("coarse", "two keys"):
        raise Unfit

    def key(y: Array) -> Array:
        if style == "canonical" and y.dtype.is_float and y.dtype.bits >= 16:
            return where(y.apply(ops.Compare("NE"), y), math.nan, where(y.equals(0), 0, y))
        return y & 1 if style == "coarse" and y.dtype.is_integer else y

    def before(a: Array, b: Array, *rest: Array) -> list[Array]:
        first = key(a).apply(ops.Compare(direction, a.dtype.is_float), key(b))
        if style == "two keys":
            first |= a.apply(ops.Compare("EQ", a.dtype.is_float), b) & (rest[0] < rest[1])
        return [first]

    body = function("before", [Shape(y.dtype) for y in (x, *others) for _ in range(2)], before)
    stable = bool(others) or style != "plain" or s.chance(0.5)
    return x.build(ops.Sort((s.between(0, x.rank - 1),), body, stable), *others)


def top_k(s: Scope) -> Array:
    x = s.settled(s.pick(REAL[1:], least_rank=1), nans=True)
    length = x.dims[-1]
    return x.build(ops.TopK(s.choose([min(length, 1), min(length, 5), s.between(0, length)]), s.chance(0.8)))


WEIGHTS = {
    reduce: 14, reduce_and_spread: 8, normalise: 3, arg_extremum: 3, reduce_window: 6, reduce_pair: 2,
    select_and_scatter: 2, sort: 4, top_k: 2,
}  # fmt: skip
