"""Rules for gather and scatter."""

from collections.abc import Sequence

import numpy as np

from thunkwright.interpreter import monoids
from thunkwright.interpreter.machine import Machine, Step, Value, one_or_tuple, rule
from thunkwright.interpreter.movement import windows
from thunkwright.interpreter.numbers import Array, widen
from thunkwright.ir import Computation, ops


def _starts(indices: Array, rank: int, vector_dim: int, index_map: ops.Dims, batching: dict[int, int]) -> Array:
    """Every window's start, as [operand dimension, *batch]. `batching` maps operand to index dimensions."""
    indices = widen(indices)
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, np.uint64(2**63 - 1))
    vectors = np.moveaxis(indices, vector_dim, 0) if vector_dim < indices.ndim else indices[None]
    starts = np.zeros((rank, *vectors.shape[1:]), np.int64)
    starts[list(index_map)] = vectors
    grid = np.indices(vectors.shape[1:], sparse=True)
    for operand_dim, index_dim in batching.items():
        starts[operand_dim] = grid[index_dim - (index_dim > vector_dim)]
    return starts


@rule(ops.Gather)
def _gather(op: ops.Gather, step: Step, x: Array, indices: Array) -> Array:
    if 0 in op.slice_sizes or not step.shape.size:
        return np.zeros(step.shape.dims, x.dtype)
    if not x.ndim:
        return np.broadcast_to(x, step.shape.dims)
    batching = dict(zip(op.operand_batching_dims, op.start_indices_batching_dims, strict=True))
    starts = _starts(indices, x.ndim, op.index_vector_dim, op.start_index_map, batching)
    clamped = [np.clip(start, 0, n - size) for start, n, size in zip(starts, x.shape, op.slice_sizes, strict=True)]
    dropped = [d - x.ndim for d in op.collapsed_slice_dims + op.operand_batching_dims]
    taken: Array = windows(x, op.slice_sizes)[tuple(clamped)].squeeze(tuple(dropped))
    return np.moveaxis(taken, range(-len(op.offset_dims), 0), op.offset_dims)


@rule(ops.Scatter)
def _scatter(op: ops.Scatter, step: Step, *operands: Array) -> Value:
    count = len(operands) // 2
    arrays, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    dims, window = arrays[0].shape, op.update_window_dims
    if not arrays[0].size or not updates[0].size:
        return one_or_tuple(arrays)
    spanned = [d for d in range(len(dims)) if d not in op.inserted_window_dims + op.input_batching_dims]
    sizes = {d: updates[0].shape[w] for d, w in zip(spanned, window, strict=True)}
    batching = dict(zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True))
    starts = _starts(indices, len(dims), op.index_vector_dim, op.scatter_dims_to_operand_dims, batching)
    fits, corners, offsets = np.ones(starts.shape[1:], bool), np.zeros(starts.shape[1:], np.int64), np.zeros(1, int)
    for d, n in enumerate(dims):
        fits &= (starts[d] >= 0) & (starts[d] <= n - sizes.get(d, 1))
        corners = corners * n + starts[d]
        offsets = np.add.outer(offsets * n, np.arange(sizes.get(d, 1))).reshape(-1)
    places = np.add.outer(np.asarray(corners)[fits], offsets).reshape(-1)
    values = [np.moveaxis(update, window, range(-len(window), 0))[fits].reshape(-1) for update in updates]
    return one_or_tuple(combine_at(step.machine, op.to_apply, arrays, places, values))


def combine_at(
    machine: Machine, reducer: Computation, arrays: Sequence[Array], places: Array, values: Sequence[Array]
) -> list[Array]:
    """Copies of `arrays` with each of `values` reduced, in turn, into the element at its flat place."""
    results = [x.flatten() for x in arrays]
    if monoid := monoids.recognise(reducer):
        touched, slots = np.unique(places, return_inverse=True)
        totals = monoid.enter(results[0][touched])
        monoid.ufunc.at(totals, slots, monoid.enter(values[0]))
        results[0][touched] = monoid.leave(totals)
    else:
        for chosen in _rounds(places):
            at = places[chosen]
            combined = machine.map(reducer, [x[at] for x in results] + [x[chosen] for x in values])
            for result, value in zip(results, combined, strict=True):
                result[at] = value
    return [result.reshape(arrays[0].shape) for result in results]


def _rounds(places: Array) -> list[Array]:
    """Positions in `places`, grouped so that group i holds each place's i-th occurrence."""
    order = np.argsort(places, kind="stable")
    occurrence = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(occurrence, kind="stable")], np.cumsum(np.bincount(occurrence))[:-1])
