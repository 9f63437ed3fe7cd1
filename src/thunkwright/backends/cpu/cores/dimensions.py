"""Which dimensions of an instruction's operands and result run side by side, each position apart from the others."""

import math
from collections.abc import Iterator

from thunkwright.custom_calls import LapackPlan, resolve
from thunkwright.ir import Instr, Shape, ops

Link = tuple[int, int, int]  # an operand, its dimension, and that of every array of the result


def links(instr: Instr) -> list[Link]:
    """A stretch of the result along a linked dimension needs the same stretch of the operand, and no more of it."""
    dims = first_array(instr.shape).dims
    return [link for link in _candidates(instr) if instr.operands[link[0]].shape.dims[link[1]] == dims[link[2]]]


def first_array(shape: Shape) -> Shape:
    return shape.elements[0] if shape.is_tuple else shape


def batch_of_matrices(instr: Instr) -> ops.Dims:
    """The leading dimensions of a factorisation or a solve that our own kernels run. Empty for any other op."""
    plan = resolve(instr) if isinstance(instr.op, ops.CustomCall) else None
    return tuple(plan.batch) if isinstance(plan, LapackPlan) and not plan.transposed else ()


def _candidates(instr: Instr) -> Iterator[Link]:
    op, operands = instr.op, instr.operands
    if (untouched := _untouched_dimensions(instr)) is not None:
        takes_part = (n for n, x in enumerate(operands) if x.shape.rank)  # the others are fill values and starts
        yield from ((n, d, d) for n in takes_part for d in untouched)
    elif isinstance(op, ops.Broadcast):
        yield from ((0, d, placed) for d, placed in enumerate(op.dimensions))
    elif isinstance(op, ops.Transpose):
        yield from ((0, source, d) for d, source in enumerate(op.dimensions))
    elif isinstance(op, ops.Reshape):
        old, new = operands[0].shape.dims, instr.shape.dims
        by_rows_before = {math.prod(new[:d]): d for d in range(len(new))}
        yield from ((0, d, by_rows_before[n]) for d in range(len(old)) if (n := math.prod(old[:d])) in by_rows_before)
    elif isinstance(op, ops.Reduce):
        kept = [d for d in range(operands[0].shape.rank) if d not in op.dimensions]
        yield from ((n, source, d) for n in range(len(operands) // 2) for d, source in enumerate(kept))
    elif isinstance(op, ops.Dot):
        left = [*op.lhs_batch_dims, *op.lhs_free(operands[0].shape.rank)]
        yield from ((0, source, d) for d, source in enumerate(left))
        yield from ((1, source, d) for d, source in enumerate(op.rhs_batch_dims))
        yield from ((1, source, d) for d, source in enumerate(op.rhs_free(operands[1].shape.rank), len(left)))
    elif isinstance(op, ops.Convolution) and op.batch_group_count == 1:
        yield 0, op.dim_labels.input[0], op.dim_labels.output[0]
    elif isinstance(op, ops.Gather):
        yield from _of_gather(op, instr)
    elif isinstance(op, ops.Scatter):
        yield from _of_scatter(op, instr)
    else:
        yield from ((n, d, d) for n in range(len(operands)) for d in range(len(batch_of_matrices(instr))))


def _untouched_dimensions(instr: Instr) -> list[int] | None:
    """For an op that keeps its dimensions in their places: those along which it moves and mixes nothing."""
    op, rank = instr.op, first_array(instr.shape).rank
    touched: list[int]
    match op:
        case ops.Elementwise() | ops.DynamicSlice() | ops.Slice():  # a part of a dimension has another size
            is_resized = isinstance(op, ops.BitcastConvert) and instr.operands[0].shape.rank < rank
            touched = [rank - 1] * is_resized
        case ops.DynamicUpdateSlice():
            touched = [d for d in range(rank) if instr.operands[1].shape.dims[d] != instr.shape.dims[d]]
        case ops.Concatenate(dimensions) | ops.Reverse(dimensions) | ops.Sort(dimensions):
            touched = list(dimensions)
        case ops.Pad(padding):
            touched = [d for d in range(rank) if any(padding[d])]
        case ops.ReduceWindow(window=window):
            touched = [d for d in range(rank) if window[d] != ops.WindowDim(1)]
        case ops.TopK():
            touched = [rank - 1]
        case ops.Fft(fft_length=length):
            touched = list(range(rank - len(length), rank))
        case _:
            return None
    return [d for d in range(rank) if d not in touched]


def _index_dimensions(indices: Instr, index_vector_dim: int) -> list[int]:
    return [d for d in range(indices.shape.rank) if d != index_vector_dim]


def _of_gather(op: ops.Gather, instr: Instr) -> Iterator[Link]:
    listed = [d for d in range(instr.shape.rank) if d not in op.offset_dims]
    placed = dict(zip(_index_dimensions(instr.operands[1], op.index_vector_dim), listed, strict=True))
    yield from ((1, source, d) for source, d in placed.items())
    for own, of_indices in zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True):
        yield 0, own, placed[of_indices]
    dropped = op.collapsed_slice_dims + op.operand_batching_dims
    window = zip((d for d in range(instr.operands[0].shape.rank) if d not in dropped), op.offset_dims, strict=True)
    yield from ((0, source, d) for source, d in window if source not in op.start_index_map)


def _of_scatter(op: ops.Scatter, instr: Instr) -> Iterator[Link]:
    count = len(instr.operands) // 2
    listed = [d for d in range(instr.operands[-1].shape.rank) if d not in op.update_window_dims]
    in_updates = dict(zip(_index_dimensions(instr.operands[count], op.index_vector_dim), listed, strict=True))
    for d, of_indices in zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True):
        yield count, of_indices, d
        for n in range(count):
            yield from [(n, d, d), (count + 1 + n, in_updates[of_indices], d)]
    dims, dropped = instr.operands[0].shape.dims, op.inserted_window_dims + op.input_batching_dims
    for d, of_updates in zip((d for d in range(len(dims)) if d not in dropped), op.update_window_dims, strict=True):
        if d not in op.scatter_dims_to_operand_dims and instr.operands[-1].shape.dims[of_updates] == dims[d]:
            yield from (link for n in range(count) for link in [(n, d, d), (count + 1 + n, of_updates, d)])
