"""A dot with a fixed matrix that is zero outside a band, as in resampling, multiplies only the band.

The interpreter finds the band. The program may round differently, and zero times an infinity is NaN, so the program
checks that all it would skip is zero, and falls back on the whole dot if not.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thunkwright import interpreter
from thunkwright.fusion.loops import definitions, idioms
from thunkwright.ir import Builder, Instr, Shape, ops
from thunkwright.ir.arrays import Array, arrays, function, pack, where
from thunkwright.ir.dtypes import S32
from thunkwright.passes import Rules
from thunkwright.passes.algebra.table import IEEE_FLOATS
from thunkwright.passes.folding import FOLDABLE

_FEWEST_PRODUCTS = 1 << 20
_FEWEST_USES = 32  # of each element of the matrix
_LEAST_SAVING = 3  # the factor by which a window is shorter than the whole depth
_MOST_INSTRS, _MOST_EVALUATED = 200, 1 << 26  # instructions and elements that the interpreter may take on
_TILES = (32, 16, *range(17, 32), *range(15, 7, -1))  # outputs that share a window, best first

multiply_bands = Rules("multiply_bands")


class _Band(NamedTuple):
    """Each `tile` of outputs needs only `depth` steps, from its own start."""

    tile: int
    depth: int
    starts: NDArray[np.int64]


def _may_make_zeros(instr: Instr, matrix: Instr) -> bool:
    if isinstance(instr.op, ops.Constant):
        return instr.shape.size == matrix.shape.size
    return isinstance(instr.op, ops.Select | ops.Compare | ops.Maximum | ops.Clamp | ops.Pad)


def _value(x: Instr) -> NDArray[Any] | None:
    """The value of `x`, if it is fixed, cheap to find, and made in a way that leaves zeros."""
    order: dict[Instr, None] = {}
    pending = [x]
    while pending:
        instr = pending[-1]
        is_fixed = isinstance(instr.op, (*FOLDABLE, ops.Constant, ops.Iota, ops.Broadcast)) and instr.shape.is_array
        if not is_fixed or len(order) + len(pending) > _MOST_INSTRS:
            return None
        if missing := [operand for operand in instr.operands if operand not in order]:
            pending.append(missing[0])
        else:
            order[pending.pop()] = None
    if not any(_may_make_zeros(instr, x) for instr in order):
        return None
    is_plain = all(idioms.monoid(called) for instr in order for called in instr.op.called)
    if not is_plain or sum(i.shape.size * definitions.reduction_size(i) for i in order) > _MOST_EVALUATED:
        return None
    values: dict[Instr, Any] = {}
    for instr in order:
        values[instr] = interpreter.evaluate_instr(instr, [values[operand] for operand in instr.operands])
    return np.asarray(values[x])


def _band(is_used: NDArray[np.bool_]) -> _Band | None:
    """`is_used` has a row for each output."""
    outputs, depth = is_used.shape
    whole = [tile for tile in _TILES if outputs % tile == 0]
    bands = []
    for tile in whole[:2] or _TILES[:2]:
        tiles = np.logical_or.reduceat(is_used, np.arange(0, outputs, tile))
        starts, ends = tiles.argmax(1), np.where(tiles.any(1), depth - tiles[:, ::-1].argmax(1), 1)
        longest = int((ends - starts).max())
        bands.append(_Band(tile, longest, np.minimum(starts, depth - longest)))
    best = min(bands, key=lambda band: band.depth * (1 + _TILES[1] / band.tile))  # each window is also copied
    return best if best.depth * _LEAST_SAVING <= depth else None


@multiply_bands.rule(ops.Dot)
def dot_with_banded_matrix(b: Builder, instr: Instr) -> Instr | None:
    is_transposed = [type(user.op) for user in instr.users] == [ops.Transpose]
    return None if is_transposed else _rewritten(b, instr, tuple(range(instr.shape.rank)))


@multiply_bands.rule(ops.Transpose)
def transposed_dot_with_banded_matrix(b: Builder, instr: Instr) -> Instr | None:
    """The transpose goes into the branches too, where it can be fused."""
    [dot] = instr.operands
    assert isinstance(instr.op, ops.Transpose)
    return _rewritten(b, dot, instr.op.dimensions) if isinstance(dot.op, ops.Dot) and len(dot.users) == 1 else None


def _rewritten(b: Builder, instr: Instr, order: ops.Dims) -> Instr | None:
    op = instr.op
    assert isinstance(op, ops.Dot)
    if op.lhs_batch_dims or len(op.lhs_contracting_dims) != 1:
        return None
    if instr.shape.size * definitions.reduction_size(instr) < _FEWEST_PRODUCTS:
        return None
    if not all(x.shape.dtype in IEEE_FLOATS for x in (instr, *instr.operands)):
        return None
    for side, [summed] in enumerate((op.lhs_contracting_dims, op.rhs_contracting_dims)):
        matrix = instr.operands[side]
        if matrix.shape.rank != 2 or instr.shape.size < _FEWEST_USES * matrix.shape.dims[1 - summed]:
            continue
        value = _value(matrix)
        if value is not None and (band := _band(np.moveaxis(value != 0, summed, 1))):
            return _checked(b, instr, order, side, band)
    return None


def _checked(b: Builder, instr: Instr, order: ops.Dims, side: int, band: _Band) -> Instr:
    """`side` says which operand is the matrix."""
    assert isinstance(instr.op, ops.Dot)
    op = instr.op.swapped if side else instr.op
    [summed], [other_summed] = op.lhs_contracting_dims, op.rhs_contracting_dims
    matrix, other = arrays(b, (instr.operands[side], instr.operands[1 - side]))

    def banded(operands: Array) -> list[Array]:
        matrix, other = operands.unpack()
        wanted = [(d + side) % len(order) for d in order]
        return [_product(matrix.transpose([1 - summed, summed]), other, other_summed, band, instr.shape, wanted)]

    def whole(operands: Array) -> list[Array]:
        lhs, rhs = operands.unpack()[:: -1 if side else 1]
        return [lhs.build(instr.op, rhs, shape=instr.shape).transpose(order)]

    starts = np.repeat(band.starts, band.tile)[: matrix.dims[1 - summed]]
    step = matrix.iota(summed) - Array(b, b.constant(starts, S32)).broadcast(matrix.dims, [1 - summed])
    outside = where((step >= 0) & (step < band.depth), 0, matrix.build(ops.Abs()))
    total = definitions.product_type(instr)
    skipped = outside.to(total).sum([0, 1]) + (other.to(total) * 0).sum(range(other.rank))
    operands = pack(b, [matrix, other])
    branches = tuple(function(body.__name__, [operands.shape], body) for body in (banded, whole))
    return b.add(ops.Conditional(branches), skipped.equals(0).instr, operands, operands)


def _product(matrix: Array, other: Array, summed: int, band: _Band, like: Shape, order: list[int]) -> Array:
    """`order` transposes the rows of `matrix` and the free dimensions of `other`."""
    (outputs, depth), count = matrix.dims, len(band.starts)
    starts = Array(matrix.b, matrix.b.constant(band.starts, S32))
    tiles = matrix.pad_to([count * band.tile, depth]).reshape([count, band.tile, depth])
    tiles = tiles.build(ops.Gather((1, 2), (), (2,), 1, (1, band.tile, band.depth), (0,), (0,)), starts)
    before, after = other.dims[:summed], other.dims[summed + 1 :]
    other = other.reshape([math.prod(before), depth, math.prod(after)])
    windows = other.build(ops.Gather((1, 2, 3), (), (1,), 1, (other.dims[0], band.depth, other.dims[2])), starts)
    if other.dims[2] == 1:
        result = windows.build(ops.Dot((2,), (2,), (0,), (0,)), tiles, shape=like).transpose([0, 3, 1, 2])
    else:
        result = tiles.build(ops.Dot((2,), (2,), (0,), (0,)), windows, shape=like)
    result = result.reshape([count, band.tile, *before, *after])
    result = result.transpose(split for d in order for split in ([d + 1] if d else [0, 1]))
    dims = [count * band.tile, *before, *after]
    return result.reshape(dims[d] for d in order).crop([outputs, *before, *after][d] for d in order)
