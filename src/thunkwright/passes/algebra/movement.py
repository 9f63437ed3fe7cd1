"""Chains of data movement shrink, and broadcasts move towards their users, so that work is done at the small shape.

A broadcast ends up adding elements, with ascending dimensions, none of which it stretches.
"""

import math
from itertools import accumulate
from operator import mul

from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes.algebra.table import as_broadcast, simplify, uniform

_MAX_PIECES = 1024  # each slice of a concatenation walks its pieces


@simplify.rule(ops.Broadcast)
def normalise_broadcast(b: Builder, instr: Instr) -> Instr | None:
    assert isinstance(instr.op, ops.Broadcast)
    x, placed, dims = instr.operands[0], instr.op.dimensions, instr.shape.dims
    if not placed:
        return b.reshape(x, dims) if math.prod(dims) == 1 else None
    if (ascending := tuple(sorted(placed))) != placed:
        return b.broadcast(b.transpose(x, map(placed.index, ascending)), dims, ascending)
    if x.shape.size == math.prod(dims):
        return b.reshape(x, dims)
    if 1 in x.shape.dims:
        kept = [d for d, size in zip(placed, x.shape.dims, strict=True) if size == dims[d]]
        if len(kept) < len(placed):
            return b.broadcast(b.reshape(x, [dims[d] for d in kept]), dims, kept)
        if isinstance(x.op, ops.Constant) and x.shape.size == 1:
            return b.broadcast(b.reshape(x, ()), dims)
    if inner := as_broadcast(x):
        return b.broadcast(inner[0], dims, [placed[d] for d in inner[1]])
    return None


@simplify.rule(ops.Reshape)
def fold_reshape(b: Builder, instr: Instr) -> Instr | None:
    x, dims = instr.operands[0], instr.shape.dims
    if x.shape.dims == dims:
        return x
    if type(x.op) is ops.Reshape:
        return b.reshape(x.operands[0], dims)
    if type(x.op) is ops.Broadcast:
        # A dimension survives a reshape if it keeps its size and the number of elements in front of it.
        places = {span: d for d, span in enumerate(_spans(dims))}
        spans, source = _spans(x.shape.dims), x.operands[0]
        needed = [spans[d] for d, size in zip(x.op.dimensions, source.shape.dims, strict=True) if size != 1]
        if all(span in places for span in needed):
            return b.broadcast(b.reshape(source, [size for _, size in needed]), dims, map(places.__getitem__, needed))
    return None


def _spans(dims: ops.Dims) -> list[tuple[int, int]]:
    return list(zip(accumulate(dims, mul, initial=1), dims, strict=False))


@simplify.rule(ops.Transpose)
def fold_transpose(b: Builder, instr: Instr) -> Instr | None:
    assert isinstance(instr.op, ops.Transpose)
    x, order = instr.operands[0], instr.op.dimensions
    moved = [d for d in order if x.shape.dims[d] != 1]
    if moved == sorted(moved):
        return b.reshape(x, instr.shape.dims)
    match x:
        case Instr(ops.Transpose(inner), [source]):
            return b.transpose(source, [inner[d] for d in order])
        case Instr(ops.Broadcast(placed), [source]):
            return b.broadcast(source, instr.shape.dims, map(order.index, placed))
    return None


@simplify.rule(ops.Reverse)
def fold_reverse(b: Builder, instr: Instr) -> Instr | None:
    assert isinstance(instr.op, ops.Reverse)
    x = instr.operands[0]
    flipped = tuple(d for d in instr.op.dimensions if x.shape.dims[d] != 1)
    if not flipped:
        return x
    match x:
        case Instr(ops.Reverse(inner), [source]):
            return b.add(ops.Reverse(tuple(sorted(set(inner) ^ set(flipped)))), source)
        case Instr(ops.Broadcast(placed), [source]):
            inside = ops.Reverse(tuple(i for i, d in enumerate(placed) if d in flipped))
            return b.broadcast(b.add(inside, source), x.shape.dims, placed)
    return None


@simplify.rule(ops.Slice)
def fold_slice(b: Builder, instr: Instr) -> Instr | None:
    assert isinstance(instr.op, ops.Slice)
    x = instr.operands[0]
    if x.shape.dims == instr.shape.dims:
        return x
    if not isinstance(x.op, ops.Slice | ops.Broadcast | ops.Concatenate | ops.Pad) or not instr.shape.size:
        return None
    taken = [range(*bounds) for bounds in instr.op.slice]
    match x:
        case Instr(ops.Slice(inner), [source]):
            return _take(b, source, [range(*i)[slice(*o)] for i, o in zip(inner, instr.op.slice, strict=True)])
        case Instr(ops.Broadcast(placed), [source]) if as_broadcast(x):
            return b.broadcast(_take(b, source, [taken[d] for d in placed]), instr.shape.dims, placed)
        case Instr(ops.Concatenate([axis]), pieces) if len(pieces) <= _MAX_PIECES:
            return _slice_pieces(b, x, axis, taken)
        case Instr(ops.Pad(padding), [source, fill]):
            return _slice_padded(b, source, fill, padding, taken)
    return None


def _take(b: Builder, x: Instr, taken: list[range]) -> Instr:
    return b.add(ops.Slice(tuple((r[0], r[-1] + 1, r.step if len(r) > 1 else 1) for r in taken)), x)


def _slice_pieces(b: Builder, joined: Instr, axis: int, taken: list[range]) -> Instr | None:
    along, offset = taken[axis], 0
    touched: list[tuple[Instr, range]] = []
    for piece in joined.operands:
        end = offset + piece.shape.dims[axis]
        if end > along.start:
            part = along[len(range(along.start, offset, along.step)) : len(range(along.start, end, along.step))]
            if part:
                touched.append((piece, range(part.start - offset, part.stop - offset, part.step)))
            if end > along[-1]:
                break
        offset = end
    if len(touched) > 1 and (len(touched) == len(joined.operands) or len(joined.users) > 1):
        return None
    return b.add(joined.op, *(_take(b, piece, [*taken[:axis], part, *taken[axis + 1 :]]) for piece, part in touched))


def _slice_padded(
    b: Builder, x: Instr, fill: Instr, padding: tuple[tuple[int, int, int], ...], taken: list[range]
) -> Instr | None:
    inside = []
    for (low, _, gap), size, wanted in zip(padding, x.shape.dims, taken, strict=True):
        held = range(low, low + size * (gap + 1), gap + 1)
        if not held or wanted[-1] < held[0] or wanted[0] > held[-1]:
            return b.broadcast(fill, map(len, taken))
        if wanted[0] in held and wanted[-1] in held and (len(wanted) == 1 or wanted.step % held.step == 0):
            inside.append(range(held.index(wanted[0]), held.index(wanted[-1]) + 1, max(wanted.step // held.step, 1)))
    return _take(b, x, inside) if len(inside) == len(taken) else None


@simplify.rule(ops.Pad)
def fold_pad(b: Builder, instr: Instr) -> Instr | None:
    assert isinstance(instr.op, ops.Pad)
    (x, fill), padding = instr.operands, instr.op.padding
    sized = list(zip(padding, x.shape.dims, strict=True))
    if all(low <= 0 and high <= 0 and (not gap or size == 1) for (low, high, gap), size in sized):
        return b.add(ops.Slice(tuple((-low, size + high, 1) for (low, high, _), size in sized)), x)
    return b.broadcast(fill, instr.shape.dims) if _are_one_value(x, fill) else None


@simplify.rule(ops.Concatenate)
def fold_concatenate(b: Builder, instr: Instr) -> Instr | None:
    first, *rest = instr.operands
    if not rest:
        return first
    if all(_are_one_value(first, piece) for piece in rest):
        return b.broadcast(b.constant(uniform(first)), instr.shape.dims)
    return None


def _are_one_value(x: Instr, y: Instr) -> bool:
    first, second = uniform(x), uniform(y)
    return first is not None and second is not None and first.tobytes() == second.tobytes()


@simplify.rule(ops.Elementwise)
def compute_before_broadcasting(b: Builder, instr: Instr) -> Instr | None:
    """This also takes the dimensions of size 1 out of the arithmetic that follows a reduction with `keepdims`."""
    dims = instr.shape.dims
    sources = []
    for operand in instr.operands:
        source = as_broadcast(operand) if operand.shape.dims else (operand, ())
        if source is None:
            return None
        sources.append(source)
    varying = sorted({d for _, placed in sources for d in placed})
    if len(varying) == len(dims) or (type(instr.op) is ops.BitcastConvert and instr.operands[0].shape.dims != dims):
        return None
    small = instr.shape.with_dims(dims[d] for d in varying)
    operands = [b.broadcast(x, small.dims, map(varying.index, placed)) for x, placed in sources]
    return b.broadcast(b.add(instr.op, *operands, shape=small), dims, varying)
