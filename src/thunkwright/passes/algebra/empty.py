"""Arrays with no elements vanish: each becomes a broadcast that nothing reads."""

import dataclasses

from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes.algebra.table import one_or_tuple, simplify, uniform, zeros


def _is_empty(instr: Instr) -> bool:
    return 0 in instr.shape.dims


@simplify.rule(ops.Op)
def empty_result(b: Builder, instr: Instr) -> Instr | None:
    if 0 not in instr.shape.dims or isinstance(instr.op, ops.Parameter) or instr.has_side_effect:
        return None
    is_done = uniform(instr) is not None and not instr.operands[0].shape.dims
    return None if is_done else zeros(b, instr)


@simplify.rule(ops.Reduce, ops.ReduceWindow, ops.Sort, ops.TopK, ops.Scatter)
def empty_results(b: Builder, instr: Instr) -> Instr | None:
    if instr.shape.is_tuple and 0 in instr.shape.elements[0].dims:
        return b.pack([b.full(shape, 0) for shape in instr.shape.elements])
    return None


@simplify.rule(ops.Reduce, ops.ReduceWindow)
def reduce_nothing(b: Builder, instr: Instr) -> Instr | None:
    if not _is_empty(instr.operands[0]):
        return None
    dims = next(instr.shape.leaves())[1].dims
    return one_or_tuple(b, [b.broadcast(initial, dims) for initial in instr.operands[len(instr.operands) // 2 :]])


@simplify.rule(ops.Dot, ops.Convolution, ops.Fft)
def sum_of_nothing(b: Builder, instr: Instr) -> Instr | None:
    return zeros(b, instr) if any(map(_is_empty, instr.operands)) else None


@simplify.rule(ops.Pad, ops.SelectAndScatter)
def only_the_fill(b: Builder, instr: Instr) -> Instr | None:
    *arrays, fill = instr.operands
    return b.broadcast(fill, instr.shape.dims) if any(map(_is_empty, arrays)) else None


@simplify.rule(ops.Concatenate)
def drop_empty_pieces(b: Builder, instr: Instr) -> Instr | None:
    pieces = [piece for piece in instr.operands if not _is_empty(piece)]
    return b.add(instr.op, *pieces) if 0 < len(pieces) < len(instr.operands) else None


@simplify.rule(ops.DynamicUpdateSlice, ops.Scatter)
def update_nothing(b: Builder, instr: Instr) -> Instr | None:
    if isinstance(instr.op, ops.DynamicUpdateSlice):
        return instr.operands[0] if _is_empty(instr.operands[1]) else None
    return one_or_tuple(b, instr.operands[: len(instr.operands) // 2]) if _is_empty(instr.operands[-1]) else None


@simplify.rule(ops.Gather)
def gather_with_empty_operand(b: Builder, instr: Instr) -> Instr | None:
    match instr:
        case Instr(_, [x, _]) if _is_empty(x):
            return zeros(b, instr)
        case Instr(ops.Gather(start_index_map=()) as op, [x, indices]):
            op = dataclasses.replace(
                op,
                start_index_map=(x.shape.rank,),
                collapsed_slice_dims=(*op.collapsed_slice_dims, x.shape.rank),
                slice_sizes=(*op.slice_sizes, 1),
            )
            return b.add(op, _with_unit_dimension(b, x), _zero_indices(b, indices, op.index_vector_dim))
    return None


@simplify.rule(ops.Scatter)
def scatter_with_empty_index_vectors(b: Builder, instr: Instr) -> Instr | None:
    if not isinstance(op := instr.op, ops.Scatter) or op.scatter_dims_to_operand_dims:
        return None
    count, shape = len(instr.operands) // 2, instr.operands[0].shape
    op = dataclasses.replace(
        op, scatter_dims_to_operand_dims=(shape.rank,), inserted_window_dims=(*op.inserted_window_dims, shape.rank)
    )
    arrays = [_with_unit_dimension(b, x) for x in instr.operands[:count]]
    indices = _zero_indices(b, instr.operands[count], op.index_vector_dim)
    scattered = b.add(op, *arrays, indices, *instr.operands[count + 1 :])
    return one_or_tuple(b, [b.reshape(result, shape.dims) for result in b.unpack(scattered)])


def _with_unit_dimension(b: Builder, x: Instr) -> Instr:
    """A new last dimension, which gives an empty index vector something to index."""
    return b.reshape(x, (*x.shape.dims, 1))


def _zero_indices(b: Builder, indices: Instr, vector_dim: int) -> Instr:
    return b.full(indices.shape.with_dims(1 if d == vector_dim else n for d, n in enumerate(indices.shape.dims)), 0)
