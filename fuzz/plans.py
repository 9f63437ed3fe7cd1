"""Replaces the cost model with chance, so that small modules get the tiles, tasks and unrolling of large ones."""

import contextlib
import random
from collections.abc import Iterator
from unittest import mock

from thunkwright.cpu.loops import schedule
from thunkwright.cpu.matmul import convolutions, operands, tiles
from thunkwright.fusion import groups
from thunkwright.fusion.tiling import Tiling, Workload
from thunkwright.loops import lower


@contextlib.contextmanager
def arbitrary_plans(seed: int) -> Iterator[None]:
    draw = random.Random(seed)

    def any_tiling(work: Workload, threads: int, cache_bytes: int) -> Tiling:
        sizes, blocks = [], 1
        for axis in work.axes:
            size = -(-axis.extent // (draw.choice([1, 2, 3, 5]) * axis.granule)) * axis.granule
            sizes.append(min(size, axis.extent) if blocks < 6 else axis.extent)
            blocks *= -(-axis.extent // sizes[-1])
        return Tiling(1, tuple(sizes), draw.choice([1, min(blocks, 3), blocks]))  # so every merge looks faster

    changes = [
        (groups, "best_tiling", any_tiling),
        (lower, "_WORTH_SHARING", 0),
        (schedule, "_WORTH_UNROLLING", draw.choice([0, 0, 1 << 60])),
        (schedule, "_LONG_RUN", draw.choice([0, 1 << 60])),
        (operands, "_FEWEST_PRODUCTS", 0),
        (operands, "_FEW_ROWS", draw.choice([0, 1 << 60])),
        (tiles, "_SCATTERED_ROWS", draw.choice([3, 256])),
        (tiles, "_ROWS_WORTH_GATHERING", 0),
        (convolutions, "_PRODUCTS_WORTH_SPLITTING", 0),
    ]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield
