"""Long sums with few results are done in two steps, so that the first fills the device. Their order stays fixed."""

import dataclasses
import itertools
import math

from thunkwright.backends.gpu.kernels.teams import BUSY
from thunkwright.fusion.loops import definitions, idioms
from thunkwright.ir import Builder, Instr, Shape, ops, reducer
from thunkwright.ir.arrays import Array, Operand, arrays
from thunkwright.passes import Rules

_BLOCKS = BUSY // 128
_LONG_ROW = 1 << 15  # one block sums fewer in the time of a launch
_ROW_PIECE = 1 << 12
_LARGE = 1 << 17  # elements
_COLUMNS = BUSY // 2
_COLUMN_PIECE = 64
_DOT_PIECE = 512

split_long_loops = Rules("split_long_loops")


def _cut(x: Array, dimension: int, pieces: int, fill: Operand, interleaved: bool = False) -> Array:
    """One dimension as two, of which the first, or if `interleaved` the second, has size `pieces`."""
    before, length, after = x.dims[:dimension], -(-x.dims[dimension] // pieces), x.dims[dimension + 1 :]
    padded = x.pad_to((*before, length * pieces, *after), fill)
    return padded.reshape((*before, *((length, pieces) if interleaved else (pieces, length)), *after))


def _near_divisor(size: int, wanted: int) -> int:
    """A number of pieces that needs no padding, and keeps vectors whole, if one is near."""
    near = sorted(range(max(2, wanted * 2 // 3), min(size, wanted * 3 // 2) + 1), key=lambda n: abs(n - wanted))
    return next((n for whole in (8, 1) for n in near if size % (n * whole) == 0), wanted)


@split_long_loops.rule(ops.Reduce)
def split_reduction(b: Builder, instr: Instr) -> Instr | None:
    op, x = instr.op, Array(b, instr.operands[0])
    assert isinstance(op, ops.Reduce)
    if not x.shape.size or not (combine := idioms.monoid(op.to_apply)):
        return None
    sizes = [(d in op.dimensions, size) for d, size in enumerate(x.dims) if size > 1]
    runs = [(summed, math.prod(n for _, n in run)) for summed, run in itertools.groupby(sizes, lambda pair: pair[0])]
    reduced = [d for d, (summed, _) in enumerate(runs) if summed]
    results, length = instr.shape.size, definitions.reduction_size(instr)
    in_columns = bool(runs) and not runs[-1][0]
    if in_columns:
        wanted = min(_COLUMNS // results, length // _COLUMN_PIECE) * (x.shape.size >= _LARGE and length >= 256)
    else:
        wanted = min(_BLOCKS // results, length // _ROW_PIECE) * (length >= _LONG_ROW)
    if wanted < 4:
        return None
    d = next((d for d in reduced if runs[d][1] >= wanted), max(reduced, key=lambda d: runs[d][1]))
    pieces = _near_divisor(runs[d][1], min(wanted, runs[d][1]))
    wide, interleaved = idioms.accumulator_type(x.dtype), in_columns and d == reduced[-1]
    neutral = idioms.identity(combine, wide)
    cut = _cut(x.to(wide).reshape(size for _, size in runs), d, pieces, Array(b, b.constant(neutral)), interleaved)
    partial = cut.reduce(combine, neutral, [r + (r > d or (r == d and not interleaved)) for r in reduced])
    last = ops.Reduce((d - reduced.index(d),), reducer(combine, wide))
    return partial.build(last, Array(b, instr.operands[1]).to(wide)).reshape(instr.shape.dims).to(x.dtype).instr


@split_long_loops.rule(ops.Dot)
def split_depth(b: Builder, instr: Instr) -> Instr | None:
    depths = definitions.reduction_extents(instr)
    wanted = min(BUSY // max(instr.shape.size, 1), max(depths, default=0) // _DOT_PIECE, _BLOCKS)
    return in_pieces(b, instr, wanted) if wanted >= 4 and all(x.shape.size for x in instr.operands) else None


def in_pieces(b: Builder, instr: Instr, wanted: int) -> Instr:
    """A dot with about so many pieces of its longest summed dimension as a batch, and then the sum of those."""
    op, depths = instr.op, definitions.reduction_extents(instr)
    assert isinstance(op, ops.Dot)
    longest, total = depths.index(max(depths)), definitions.product_type(instr)
    pieces = _near_divisor(depths[longest], wanted)
    sides, contracting, batch = [], [], []
    for x, summed, shared in zip(
        arrays(b, instr.operands),
        (op.lhs_contracting_dims, op.rhs_contracting_dims),
        (op.lhs_batch_dims, op.rhs_batch_dims),
        strict=True,
    ):
        cut = summed[longest]
        sides.append(_cut(x.to(total), cut, pieces, 0))
        contracting.append(tuple(d + (d >= cut) for d in summed))
        batch.append((cut, *(d + (d > cut) for d in shared)))
    partial = sides[0].build(ops.Dot(contracting[0], contracting[1], batch[0], batch[1]), sides[1], shape=Shape(total))
    partial.instr.attributes = instr.attributes  # its precision
    return partial.sum([0]).to(instr.shape.dtype).instr


@split_long_loops.rule(ops.ReduceWindow)
def split_running_sum(b: Builder, instr: Instr) -> Instr | None:
    """Each piece is summed on its own, and then starts from the total of those before it."""
    if (d := idioms.cumulative_dimension(instr)) is None or not instr.shape.size:
        return None
    assert isinstance(instr.op, ops.ReduceWindow)
    op, (x, initial), combine = instr.op, arrays(b, instr.operands), idioms.monoid(instr.op.to_apply)
    length, in_columns = x.dims[d], math.prod(x.dims[d + 1 :]) > 1
    rows = x.shape.size // length
    if in_columns:
        wanted = min(_COLUMNS // rows, length // _COLUMN_PIECE) * (length >= 512)
    else:
        wanted = min(_BLOCKS // rows, length // _ROW_PIECE) * (length >= _LONG_ROW)
    if wanted < 4 or combine is None:
        return None

    def running(y: Array, dimension: int, start: Array) -> Array:
        window = [ops.WindowDim(n, low=n - 1) if k == dimension else ops.WindowDim(1) for k, n in enumerate(y.dims)]
        return y.build(dataclasses.replace(op, window=tuple(window)), start)

    neutral = Array(b, b.constant(idioms.identity(combine, x.dtype)))
    cut = _cut(x, d, _near_divisor(length, wanted), neutral)
    totals = cut.build(ops.Reduce((d + 1,), op.to_apply), neutral)
    shifted = totals.build(ops.Pad(tuple((1, -1, 0) if k == d else (0, 0, 0) for k in range(x.rank))), neutral)
    starts = running(shifted, d, initial).broadcast(cut.dims, [k + (k > d) for k in range(x.rank)])
    whole = starts.apply(combine, running(cut, d + 1, neutral))
    return whole.reshape((*x.dims[:d], cut.dims[d] * cut.dims[d + 1], *x.dims[d + 1 :])).crop(x.dims).instr
