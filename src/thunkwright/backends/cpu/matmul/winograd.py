"""Winograd's F(2x2, 3x3): four outputs of a 3x3 convolution from 16 products in place of 36.

It rounds differently, and an infinity becomes NaN, so it needs `fast_math`.
"""

import math
from collections.abc import Callable, Sequence

from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array, stack
from thunkwright.ir.dtypes import F32
from thunkwright.passes import Rules

_FEWEST_CHANNELS = 48  # in and out, for the products that are saved to pay for the transforms
_FEWEST_TILES = 96  # to pay for transforming the kernel

winograd = Rules("winograd")

_Transform = Callable[[Sequence[Array]], list[Array]]


def _of_input(d: Sequence[Array]) -> list[Array]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _of_kernel(g: Sequence[Array]) -> list[Array]:
    ends = g[0] + g[2]
    return [g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]]


def _of_products(m: Sequence[Array]) -> list[Array]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _both_ways(transform: _Transform, grid: Sequence[Sequence[Array]]) -> list[list[Array]]:
    columns = [transform(column) for column in zip(*map(transform, grid), strict=True)]
    return [list(row) for row in zip(*columns, strict=True)]


@winograd.rule(ops.Convolution)
def three_by_three(b: Builder, instr: Instr) -> Instr | None:
    op, (x, kernel) = instr.op, instr.operands
    assert isinstance(op, ops.Convolution)
    is_plain = all((w.size, w.stride, w.base_dilation, w.window_dilation) == (3, 1, 1, 1) for w in op.window)
    is_whole = op.feature_group_count == op.batch_group_count == 1
    if len(op.window) != 2 or not is_plain or not is_whole or any(y.shape.dtype is not F32 for y in (instr, x, kernel)):
        return None
    batch, features, *sizes = (instr.shape.dims[d] for d in op.dim_labels.output)
    tiles, channels = [-(-size // 2) for size in sizes], x.shape.dims[op.dim_labels.input[1]]
    if min(channels, features) < _FEWEST_CHANNELS or batch * math.prod(tiles) < _FEWEST_TILES:
        return None

    image = Array(b, x).transpose(op.dim_labels.input[role] for role in (0, 2, 3, 1))
    edges = ((w.low, w.high + size % 2, 0) for w, size in zip(op.window, sizes, strict=True))
    image = image.build(ops.Pad(((0, 0, 0), *edges, (0, 0, 0))), image.scalar(0))
    filters = Array(b, kernel).transpose(op.dim_labels.kernel[role] for role in (2, 3, 1, 0))
    rows, columns = (range(3)[:: -1 if w.reversed else 1] for w in op.window)
    pixels = [
        [image[:, i : i + 2 * tiles[0] - 1 : 2, j : j + 2 * tiles[1] - 1 : 2] for j in range(4)] for i in range(4)
    ]
    inputs, weights = (
        _both_ways(_of_input, pixels),
        _both_ways(_of_kernel, [[filters[i, j] for j in columns] for i in rows]),
    )
    products = stack([y for row in inputs for y in row], 0).build(
        ops.Dot((4,), (1,), (0,), (0,)), stack([y for row in weights for y in row], 0)
    )
    outputs = _both_ways(_of_products, [[products[4 * i + j] for j in range(4)] for i in range(4)])
    result = stack([stack(row, 3) for row in outputs], 2).reshape([batch, 2 * tiles[0], 2 * tiles[1], features])
    roles = [op.dim_labels.output[role] for role in (0, 2, 3, 1)]
    return result.crop([batch, *sizes, features]).transpose(map(roles.index, range(4))).instr
