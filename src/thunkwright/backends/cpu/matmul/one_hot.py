"""A dot with a one-hot is a gather, or a scatter if it sums over the labels, as is a plain sum over them.

The products that this skips are zero, unless they meet an infinity or a NaN. A pass over the other operand finds those.
"""

import math
from typing import NamedTuple

from thunkwright.backends.cpu.matmul.operands import is_loop_invariant
from thunkwright.fusion.loops import definitions, idioms, sums
from thunkwright.ir import Builder, Instr, ops, reducer
from thunkwright.ir.arrays import Array, full, where
from thunkwright.ir.dtypes import F32, F64, PRED, S32
from thunkwright.passes import Rules
from thunkwright.passes.algebra.table import IEEE_FLOATS, as_rearranged, integer_range, iota_dimension, uniform

_FEWEST_CLASSES = 32
_FEWEST_LABELS = 8  # to pay for the pass over a table
_TERMS_WORTH_A_SCATTER = 128  # for each label, in the sum that it replaces
_FEWEST_PRODUCTS = 1 << 12

index_by_labels = Rules("index_by_labels")


class _OneHot(NamedTuple):
    """`labels` and `weights` have the dimensions of the one-hot, and are the same all along `classes`."""

    labels: Instr
    classes: int
    weights: Instr | None = None  # what stands in place of the ones
    weighs_zeros: bool = False  # the zeros are multiplied by the weights too


def _condition(x: Instr) -> Instr:
    """What is true where `x` is 1 and false where it is 0, as far as that can be followed."""
    while x.shape.dtype in IEEE_FLOATS or (x.shape.dtype.is_integer and x.shape.dtype.bits >= 8):
        is_choice = isinstance(x.op, ops.Select) and [uniform(side) for side in x.operands[1:]] == [1, 0]
        if not (isinstance(x.op, ops.Convert) or (is_choice and x.operands[0].shape.dims)):
            break
        x = x.operands[0]
    return x


def _comparing_last(b: Builder, test: Instr) -> Instr:
    """The broadcast of a comparison as a comparison of broadcasts."""
    if not (isinstance(test.op, ops.Broadcast) and isinstance(test.operands[0].op, ops.Compare)):
        return test
    [inner], placed = test.operands, test.op.dimensions
    return b.add(inner.op, *(b.broadcast(x, test.shape.dims, placed) for x in inner.operands))


def _counting_from_zero(b: Builder, test: Instr) -> Instr:
    """`labels == iota + first` as `labels - first == iota`, which is the same even where integers wrap."""
    if isinstance(test.op, ops.Compare) and test.op.direction == "EQ" and test.operands[0].shape.dtype.is_integer:
        for counter, labels in (test.operands, test.operands[::-1]):
            source, places = as_rearranged(counter)
            terms = source.operands if isinstance(source.op, ops.Add) else ()
            for steps, start in (terms, terms[::-1]) if terms else ():
                if (along := iota_dimension(steps)) in places and (first := uniform(start)) is not None:
                    moved = b.add(ops.Subtract(), labels, b.full(labels.shape, first))
                    return b.add(test.op, b.iota(counter.shape, places[along]), moved)
    return test


def _comparing(test: Instr) -> list[_OneHot]:
    """The one-hots that a condition is. An identity matrix is one in two ways."""
    if not (isinstance(test.op, ops.Compare) and test.op.direction == "EQ" and test.operands[0].shape.dtype.is_integer):
        return []
    found = []
    for counter, labels in (test.operands, test.operands[::-1]):
        classes = iota_dimension(counter)
        if classes is not None and not _varies(labels, classes):
            most = min(integer_range(counter.shape.dtype)[1] + 1, integer_range(S32)[1] - 1)
            found += [_OneHot(labels, classes)] * (_FEWEST_CLASSES <= test.shape.dims[classes] <= most)
    return found


def _varies(x: Instr, dimension: int) -> bool:
    if isinstance(x.op, ops.Subtract) and uniform(x.operands[1]) is not None:
        return _varies(x.operands[0], dimension)
    along = iota_dimension(x)
    return dimension in as_rearranged(x)[1].values() if along is None else dimension == along


def _as_one_hots(b: Builder, x: Instr) -> list[_OneHot]:
    test = _condition(x)
    if isinstance(test.op, ops.Reshape):
        inner = _comparing(_condition(test.operands[0]))
        return [moved for one_hot in inner for moved in _reshaped(b, one_hot, x.shape.dims)]
    match x:
        case Instr(ops.Select(), [chooses, weights, zero]) if test is x and uniform(zero) == 0:
            found = [one_hot._replace(weights=weights) for one_hot in _comparing(chooses)]
        case Instr(ops.Multiply(), factors):
            found = [
                one_hot._replace(weights=weights, weighs_zeros=True)
                for ones, weights in (factors, factors[::-1])
                for one_hot in _comparing(_condition(ones))
            ]
        case _:
            return _comparing(test)
    return [one_hot for one_hot in found if one_hot.weights and not _varies(one_hot.weights, one_hot.classes)]


def _reshaped(b: Builder, one_hot: _OneHot, dims: ops.Dims) -> list[_OneHot]:
    """Empty, unless the reshape keeps the dimension of the classes."""
    before, classes = one_hot.labels.shape.dims, one_hot.classes
    place = math.prod(before[:classes]), before[classes]
    kept = [d for d, size in enumerate(dims) if (math.prod(dims[:d]), size) == place]
    return [_OneHot(b.reshape(one_hot.labels, dims), d) for d in kept]


def _as_matrices(x: Array, *roles: ops.Dims) -> Array:
    ordered = x.transpose(d for role in roles for d in role)
    return ordered.reshape(math.prod(x.dims[d] for d in role) for role in roles)


@index_by_labels.rule(ops.Dot)
def dot_with_one_hot(b: Builder, instr: Instr) -> Instr | None:
    op, (lhs, rhs), total = instr.op, instr.operands, definitions.product_type(instr)
    assert isinstance(op, ops.Dot)
    if total is PRED or total.is_complex or instr.shape.size * definitions.reduction_size(instr) < _FEWEST_PRODUCTS:
        return None
    for one_hot in _as_one_hots(b, lhs):
        if result := _product(op, one_hot, Array(b, rhs), instr):
            return result.reshape(instr.shape.dims).instr
    for one_hot in _as_one_hots(b, rhs):
        if result := _product(op.swapped, one_hot, Array(b, lhs), instr):
            return result.transpose([0, 2, 1]).reshape(instr.shape.dims).instr
    return None


@index_by_labels.rule(ops.Reduce)
def sum_by_label(b: Builder, instr: Instr) -> Instr | None:
    """`where(labels == classes, x, 0).sum()` over the labels is a scatter of `x`."""
    op, (x, initial, *others), dtype = instr.op, instr.operands, instr.shape.dtype
    assert isinstance(op, ops.Reduce)
    if others or x.shape.size < _FEWEST_PRODUCTS or not isinstance(idioms.monoid(op.to_apply), ops.Add):
        return None
    count, start = definitions.reduction_size(instr), uniform(initial)
    is_summable = dtype is F32 or (dtype is F64 and count <= sums.RUN) or (dtype.is_integer and dtype.bits >= 8)
    if not is_summable or start is None or any(start.tobytes()):
        return None
    if isinstance(x.op, ops.Select):
        x = b.add(x.op, _counting_from_zero(b, _comparing_last(b, x.operands[0])), *x.operands[1:])
    for labels, classes, weights, weighs_zeros in _as_one_hots(b, x):
        if classes in op.dimensions or (weighs_zeros and dtype.is_float) or labels.shape.dims != x.shape.dims:
            continue
        kept = [d for d in range(x.shape.rank) if d not in (*op.dimensions, classes)]
        batch = tuple(d for d in kept if _varies(labels, d))
        columns = tuple(d for d in kept if d not in batch)
        if x.shape.dims[classes] * math.prod(x.shape.dims[d] for d in columns) < _TERMS_WORTH_A_SCATTER:
            continue
        places = Array(b, labels).crop(1 if d in (classes, *columns) else n for d, n in enumerate(x.shape.dims))
        places = _within(_as_matrices(places, batch, op.dimensions, (classes, *columns)), x.shape.dims[classes])
        terms = Array(b, b.slice(weights or b.full(x.shape, 1), classes, 0, 1))
        summed = _scattered(
            _as_matrices(terms, batch, op.dimensions, (classes, *columns)), places, x.shape.dims[classes]
        )
        order = (*batch, classes, *columns)
        return summed.reshape(x.shape.dims[d] for d in order).transpose(map(order.index, sorted(order))).instr
    return None


def _within(labels: Array, classes: int) -> Array:
    """Those that are no class become the one after the last."""
    return where((labels >= 0) & (labels <= classes - 1), labels.to(S32), classes)


def _product(op: ops.Dot, one_hot: _OneHot, other: Array, instr: Instr) -> Array | None:
    """The dot with the one-hot on its left, as a batch of matrices."""
    dims, total = one_hot.labels.shape.dims, definitions.product_type(instr)
    free, classes = op.lhs_free(len(dims)), dims[one_hot.classes]
    gathers = op.lhs_contracting_dims == (one_hot.classes,)
    listed = free if gathers else op.lhs_contracting_dims
    count = math.prod(dims[d] for d in listed)
    if gathers:
        pays = count >= _FEWEST_LABELS or is_loop_invariant(other.instr)
    else:  # a scatter adds one term at a time, so a long one needs a wider type
        pays = free == (one_hot.classes,) and (count <= sums.RUN or total is not F64)
    if not pays:
        return None

    def per_label(x: Instr) -> Array:
        first = Array(other.b, other.b.slice(x, one_hot.classes, 0, 1))
        return _as_matrices(first, op.lhs_batch_dims, (*listed, one_hot.classes))

    labels = _within(per_label(one_hot.labels), classes)
    rows = _as_matrices(other, op.rhs_batch_dims, op.rhs_contracting_dims, op.rhs_free(other.rank)).to(total)
    terms = rows
    if gathers:
        terms = rows.build(ops.Gather((2,), (1,), (1,), 2, (1, 1, rows.dims[2]), (0,), (0,)), labels)
    zeros = terms.like(0)  # what the one-hot has beside each label
    if one_hot.weights:
        weights = per_label(one_hot.weights).to(total).broadcast(terms.dims, [0, 1])
        terms, zeros = terms * weights, zeros * weights if one_hot.weighs_zeros else zeros
    spread = labels.broadcast(terms.dims, [0, 1])
    if gathers:
        result = where(spread < classes, terms, 0) + (zeros + 0)  # a sum is never -0
        wanted, given = spread, rows.iota(1)
    else:
        result, rows = _scattered(terms, labels, classes), rows + zeros
        wanted, given = result.iota(1), spread
    if total.is_float:
        result = where(_skips_nan(rows, given, wanted), math.nan, result)
    return result.to(instr.shape.dtype)


def _scattered(rows: Array, labels: Array, classes: int) -> Array:
    (batch, count, columns), total = rows.dims, rows.dtype
    wide = F64 if total is F32 and count > sums.RUN else total
    scatter = ops.Scatter((2,), (1,), (1,), 2, reducer(ops.Add(), wide), (0,), (0,))
    # Labels that are no class get a spare row, since skipping them would be a branch that nothing predicts.
    zeros = full(rows.b, rows.shape.with_dims([batch, classes + 1, columns]).with_dtype(wide), 0)
    return zeros.build(scatter, labels, rows.to(wide)).crop([batch, classes, columns]).to(total)


def _skips_nan(rows: Array, given: Array, wanted: Array) -> Array:
    """Whether a column has an element that is not finite, whose class is `given` and is not the `wanted` one."""
    is_finite, (least, most) = rows.build(ops.IsFinite()), integer_range(S32)
    lowest = where(is_finite, most, given).reduce(ops.Minimum(), most, [1])
    highest = where(is_finite, least, given).reduce(ops.Maximum(), least, [1])
    return (lowest.broadcast(wanted.dims, [0, 2]) < wanted) | (highest.broadcast(wanted.dims, [0, 2]) > wanted)
