"""Convolutions over an input with holes, such as transposed ones, without the products that meet a hole.

Outputs that lie a period apart form a phase. They use the same taps, so a phase is a plain convolution. Neighbouring
phases that read the same inputs can be one convolution, with a set of output features each, which fills more lanes.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thunkwright.fusion.loops import definitions
from thunkwright.ir import Builder, Instr, Shape, dtypes, ops
from thunkwright.ir.arrays import Array, arrays, concatenate, full, where
from thunkwright.passes import Rules

_PRODUCTS_WORTH_SPLITTING = 1 << 20
_FEW_CONVOLUTIONS = 16  # each is compiled apart
_MOST_CONVOLUTIONS = 81
_FEATURES_THAT_FILL_A_TILE = 32
_OUTPUTS_THAT_HIDE_ONE_MORE = 12

split_dilated_inputs = Rules("split_dilated_inputs")


class _Run(NamedTuple):
    """Neighbouring phases that one convolution computes."""

    window: ops.WindowDim
    taps: list[range]  # per phase


class _Split(NamedTuple):
    """The phases along one spatial dimension."""

    runs: list[_Run]
    outputs: int  # in each phase
    early: int  # outputs that are computed before the first that is wanted

    @property
    def taps(self) -> list[range]:
        return [taps for run in self.runs for taps in run.taps]


def _split(w: ops.WindowDim, extent: int, merges: bool, early: int = 0) -> _Split:
    gap = w.base_dilation
    period, tap_step = gap // math.gcd(gap, w.stride), gap // math.gcd(gap, w.window_dilation)
    stride, dilation = w.stride * period // gap, w.window_dilation * tap_step // gap
    count, runs = -(-(w.positions(extent) + early) // period), list[_Run]()
    for phase in range(period):
        start = (phase - early) * w.stride - w.low
        first = next((tap for tap in range(tap_step) if (start + tap * w.window_dilation) % gap == 0), w.size)
        taps, window = range(first, w.size, tap_step), ops.WindowDim(0)
        if taps:
            low = -(start + first * w.window_dilation) // gap
            high = (count - 1) * stride + (len(taps) - 1) * dilation + 1 - low - extent
            window = ops.WindowDim(len(taps), stride, low, high, window_dilation=dilation)
        if runs and runs[-1].window == window and (merges or not taps):
            runs[-1].taps.append(taps)
        else:
            runs.append(_Run(window, [taps]))
    return _Split(runs, count, early)


def _started_early(w: ops.WindowDim, extent: int, on_time: _Split) -> _Split:
    """Starting early joins the last run to the first, and may cost one more output in each phase."""
    early = _split(w, extent, merges=True, early=len(on_time.runs[-1].taps))
    affordable = early.outputs == on_time.outputs or on_time.outputs >= _OUTPUTS_THAT_HIDE_ONE_MORE
    return early if affordable and len(early.runs) < len(on_time.runs) else on_time


def _convolutions(splits: Sequence[_Split]) -> int:
    return math.prod(sum(bool(run.window.size) for run in split.runs) for split in splits)


def _splits(op: ops.Convolution, x: Array, kernel: Array) -> list[_Split]:
    """Merges no more than it takes to fill the lanes, since the kernel and the result must be rearranged for it."""
    windows = [(w, x.dims[d]) for w, d in zip(op.window, op.dim_labels.input[2:], strict=True)]
    groups = op.feature_group_count * op.batch_group_count
    features = kernel.dims[op.dim_labels.kernel[0]] // groups
    runs_along_groups = groups > 1 and features == 1
    for merges in (False, True):
        splits = [_split(w, extent, merges) for w, extent in windows]
        fewest = features * math.prod(min(len(run.taps) for run in split.runs) for split in splits)
        if (runs_along_groups or fewest >= _FEATURES_THAT_FILL_A_TILE) and _convolutions(splits) <= _FEW_CONVOLUTIONS:
            return splits
    return [_started_early(w, extent, split) for (w, extent), split in zip(windows, splits, strict=True)]


@split_dilated_inputs.rule(ops.Convolution)
def by_phase(b: Builder, instr: Instr) -> Instr | None:
    op, (x, kernel) = instr.op, arrays(b, instr.operands)
    assert isinstance(op, ops.Convolution)
    small = instr.shape.size * definitions.reduction_size(instr) < _PRODUCTS_WORTH_SPLITTING
    if small or not x.shape.size or all(w.base_dilation == 1 for w in op.window):
        return None
    labels, total, splits = op.dim_labels, definitions.product_type(instr), _splits(op, x, kernel)
    if _convolutions(splits) > _MOST_CONVOLUTIONS:
        return None
    if flipped := tuple(d for d, w in zip(labels.kernel[2:], op.window, strict=True) if w.reversed):
        kernel = kernel.build(ops.Reverse(tuple(sorted(flipped))))
    # In the result, each spatial dimension is followed by one of phases.
    places = [d + sum(spatial < d for spatial in labels.output[2:]) for d in labels.output]

    def joined(runs: list[_Run]) -> Array:
        if len(runs) < len(splits):
            return concatenate([joined([*runs, run]) for run in splits[len(runs)].runs], places[2 + len(runs)] + 1)
        dims = list(instr.shape.dims)
        for d, split in zip(labels.output[2:], splits, strict=True):
            dims[d] = split.outputs
        return _convolved(op, x, kernel, runs, Shape(total, tuple(dims)))

    result = joined([])
    if total.is_float or total.is_complex:
        for place, holes in zip(places[2:], _times_holes(kernel.to(total), labels.kernel, splits), strict=True):
            result += holes.broadcast(result.dims, [place + 1, places[1]])
    dims, wanted = list(instr.shape.dims), [slice(None)] * instr.shape.rank
    for d, split in zip(labels.output[2:], splits, strict=True):
        dims[d], wanted[d] = split.outputs * len(split.taps), slice(split.early, split.early + dims[d])
    result = result.to(instr.shape.dtype)
    if any(split.early for split in splits):  # no loop could be split at the phases of a shifted index
        result = result.build(ops.Copy())
    return result.reshape(dims)[tuple(wanted)].instr


def _convolved(op: ops.Convolution, x: Array, kernel: Array, runs: Sequence[_Run], shape: Shape) -> Array:
    """One run of each spatial dimension. `shape` is that of one phase."""
    labels, groups = op.dim_labels, op.feature_group_count * op.batch_group_count
    phases, feature_dim = [len(run.taps) for run in runs], labels.output[1]
    counts = dict(zip(labels.output[2:], phases, strict=True))
    dims = [size for d, n in enumerate(shape.dims) for size in ([n, counts[d]] if d in counts else [n])]
    if not all(run.window.size for run in runs):
        return full(x.b, shape.with_dims(dims), 0)
    plain = dataclasses.replace(op, window=tuple(run.window for run in runs))
    wide = x.build(plain, _phases_as_features(kernel, labels.kernel, runs, groups), shape=shape)
    if math.prod(phases) == 1:
        return wide.reshape(dims)
    others = [d for d in range(shape.rank) if d != feature_dim]
    wide = wide.transpose([*others, feature_dim])
    wide = wide.reshape([*wide.dims[:-1], groups, *phases, shape.dims[feature_dim] // groups])
    sources = {d: [position] for position, d in enumerate(others)} | {feature_dim: [len(others), wide.rank - 1]}
    for spatial, d in enumerate(labels.output[2:]):
        sources[d].append(shape.rank + spatial)
    return wide.transpose(itertools.chain(*(sources[d] for d in range(shape.rank)))).reshape(dims)


def _phases_as_features(kernel: Array, labels: ops.Dims, runs: Sequence[_Run], groups: int) -> Array:
    """The taps of the runs. Output features are in the order of group, phase, and feature within the group."""
    phases = math.prod(len(run.taps) for run in runs)
    if phases == 1:
        wanted = [slice(None)] * kernel.rank
        for d, (_, [taps]) in zip(labels[2:], runs, strict=True):
            wanted[d] = slice(taps.start, None, taps.step)
        return kernel[tuple(wanted)]
    features, inputs = (kernel.dims[d] for d in labels[:2])
    points = [list(itertools.product(*taps)) for taps in itertools.product(*(run.taps for run in runs))]
    starts = Array(kernel.b, kernel.b.constant(np.swapaxes(points, 0, 1), dtypes.S32))  # tap, phase, spatial dimension
    spatial = tuple(range(len(runs)))
    gather = ops.Gather((1, 2, 4), spatial, spatial, 2, (*[1] * len(runs), inputs, groups, features // groups))
    order = [*labels[2:], labels[1], labels[0]]
    kernel = kernel.transpose(order)
    picked = kernel.reshape([*kernel.dims[:-1], groups, features // groups]).build(gather, starts)
    picked = picked.reshape([*(run.window.size for run in runs), inputs, phases * features])
    return picked.transpose(map(order.index, range(len(order))))


def _times_holes(kernel: Array, labels: ops.Dims, splits: Sequence[_Split]) -> list[Array]:
    """Per spatial dimension, phase and feature: what the taps left out would add. That is zero, or NaN."""
    zeros = (kernel * 0).sum([labels[1]])
    feature_dim, *tap_dims = (d - (d > labels[1]) for d in (labels[0], *labels[2:]))
    found = []
    for tap_dim, split in zip(tap_dims, splits, strict=True):
        per_tap = zeros.sum(d for d in tap_dims if d != tap_dim)
        is_taken = np.zeros((len(split.taps), zeros.dims[tap_dim]), bool)
        for phase, taps in enumerate(split.taps):
            is_taken[phase, taps] = True
        dims = [*is_taken.shape, zeros.dims[feature_dim]]
        products = per_tap.broadcast(dims, [1, 2] if tap_dim < feature_dim else [2, 1])
        taken = Array(kernel.b, kernel.b.constant(is_taken)).broadcast(dims, [0, 1])
        found.append(where(taken, 0, products).sum([1]))
    return found
