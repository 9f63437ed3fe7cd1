"""Rules for ops that move elements without computing new ones."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thunkwright.interpreter.machine import Step, rule
from thunkwright.interpreter.numbers import Array, widen
from thunkwright.ir import ops


def pad(x: Array, fill: Array, padding: Sequence[tuple[int, int, int]]) -> Array:
    if not any(map(any, padding)):
        return x
    dims, source, target = [], [], []
    for (low, high, gap), size in zip(padding, x.shape, strict=True):
        extent = low + high + size + max(size - 1, 0) * gap
        places = range(low, low + size * (gap + 1), gap + 1)
        first, last = (min(size, len(range(low, edge, gap + 1))) for edge in (0, extent))
        kept = places[first:last]
        dims.append(extent)
        source.append(slice(first, last))
        target.append(slice(kept.start, kept.stop, kept.step) if kept else slice(0))
    result = np.full(dims, fill, x.dtype)
    result[tuple(target)] = x[tuple(source)]
    return result


def windows(x: Array, sizes: Sequence[int]) -> Array:
    """A view that is indexed by a window's start, and then by the place within it."""
    return sliding_window_view(x.view(f"V{x.itemsize}"), tuple(sizes)).view(x.dtype)


def _clamped_window(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    wanted = [number for start in starts for number in widen(start).reshape(-1).tolist()]
    firsts = [min(max(start, 0), n - size) for start, size, n in zip(wanted, sizes, x.shape, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


@rule(ops.Broadcast)
def _broadcast(op: ops.Broadcast, step: Step, x: Array) -> Array:
    if not step.shape.dims:
        return x
    sizes = dict(zip(op.dimensions, x.shape, strict=True))
    ordered = x.transpose(sorted(range(x.ndim), key=op.dimensions.__getitem__))
    return np.broadcast_to(ordered.reshape([sizes.get(d, 1) for d in range(step.shape.rank)]), step.shape.dims)


@rule(ops.Reshape)
def _reshape(op: ops.Op, step: Step, x: Array) -> Array:
    return x if step.shape.dims == step.instr.operands[0].shape.dims else x.reshape(step.shape.dims)


@rule(ops.Transpose)
def _transpose(op: ops.Transpose, step: Step, x: Array) -> Array:
    return x.transpose(op.dimensions)


@rule(ops.Reverse)
def _reverse(op: ops.Reverse, step: Step, x: Array) -> Array:
    return np.flip(x, op.dimensions) if x.ndim else x


@rule(ops.Slice)
def _slice(op: ops.Slice, step: Step, x: Array) -> Array:
    return np.asarray(x[tuple(slice(*bounds) for bounds in op.slice)])


@rule(ops.Pad)
def _pad(op: ops.Pad, step: Step, x: Array, fill: Array) -> Array:
    return pad(x, fill, op.padding)


@rule(ops.Concatenate)
def _concatenate(op: ops.Concatenate, step: Step, *parts: Array) -> Array:
    return np.concatenate(parts, op.dimensions[0])


@rule(ops.DynamicSlice)
def _dynamic_slice(op: ops.DynamicSlice, step: Step, x: Array, *starts: Array) -> Array:
    return np.asarray(x[_clamped_window(x, starts, op.dynamic_slice_sizes)])


@rule(ops.DynamicUpdateSlice)
def _dynamic_update_slice(op: ops.Op, step: Step, x: Array, update: Array, *starts: Array) -> Array:
    result = x if step.machine.writable.get(step.instr) is x else x.copy()
    result[_clamped_window(x, starts, update.shape)] = update
    return result


@rule(ops.Shuffle)
def _shuffle(op: ops.Shuffle, step: Step, x: Array) -> Array:
    return np.roll(x, [-shift for shift in op.shifts], op.dimensions)
