"""Replaces the cost model with chance, so that small modules get the tiles, tasks and unrolling of large ones."""

import contextlib
import random
from collections.abc import Iterator
from unittest import mock

from thunkwright.backends.cpu import effort
from thunkwright.backends.cpu.algorithms import concatenate, scatter
from thunkwright.backends.cpu.cores import estimates, narrowing, serial_ops
from thunkwright.backends.cpu.loops import schedule
from thunkwright.backends.cpu.matmul import dots, operands, phases, tiles, weights
from thunkwright.backends.gpu import fusion
from thunkwright.backends.gpu.kernels import products, rows, scatters, sorts, teams, top_k, transposes
from thunkwright.backends.gpu.rewrites import scatters as ordering
from thunkwright.backends.gpu.rewrites import sorts as sorting
from thunkwright.backends.gpu.rewrites import splits
from thunkwright.fusion import costs, groups, stages
from thunkwright.fusion.layouts import lanes, places, search
from thunkwright.fusion.loops import lower, scatter_runs, stage, sums
from thunkwright.fusion.prepare import scatters as scatter_lists
from thunkwright.fusion.tiling import Tiling, Workload
from thunkwright.passes import overwritten
from thunkwright.thunks import waves

_Change = tuple[object, str, object]
_SHORT_LISTS: list[_Change] = [  # of a concatenation's pieces, a stack's rows and a scatter's updates
    *((concatenate, name, 2) for name in ("_MOST_FUSED", "_MOST_FUSED_SMALL", "_SMALL_PIECES_PER_FUSION")),
    (stage, "_FEWEST_WOVEN_ROWS", 1),
    (scatter_runs, "_FEWEST_UPDATES", 2),
    (scatter_runs, "_RUN", 9),
    (scatter_runs, "_WORTH_STREAMS", 2),
]
_SHORT_RUNS: list[_Change] = [
    (sums, "RUN", 4),  # the most steps that a matmul takes at once
    (sums, "MOST_RUNS", 2),
    (sums, "MOST_RUNS_IN_A_TASK", 1),
    (scatter_lists, "_LISTING_COST", -(1 << 60)),
]


def _any_sharing(draw: random.Random) -> list[_Change]:
    """Kernels run side by side, loops in parts, scatters by destination and prefixes in pieces, wherever they may."""
    return [
        (waves, "_TINY", draw.choice([-1, -1, 300])),
        (waves, "_is_faster_together", lambda works, threads: len(works) > 1),
        (estimates.Estimates, "with_barriers", lambda self: 1e30 * len(self._runs) + 1e20),
        (estimates.Estimates, "in_parts", lambda self, axis, rows: draw.random()),
        (narrowing, "_SHORTEST_SHARED_ROW", draw.choice([0, 0, 1 << 60])),
        (scatter, "_is_worthwhile", lambda *_: draw.random() < 0.7),
        (scatter, "_BLOCK_BYTES", 8),
        (scatter, "_RUN", draw.choice([5, 64])),
        *((serial_ops, name, 0) for name in ("_PIECE", "_FEWEST_PIECES", "_WORTH_TWO_PASSES")),
        (costs, "WORTH_JOINING_IN_PARALLEL", draw.choice([0, 1 << 60])),
    ]


def _any_layouts(draw: random.Random) -> list[_Change]:
    return [
        (places, "_SMALL", 1),
        (search, "_SHORTEST_AXIS", 2),
        (lanes.StageCost, "least_cycles", lambda self, var: 0),
        (lanes.StageCost, "cycles", lambda self: draw.random()),
    ]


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
        *draw.choice([[], _any_layouts(draw)]),
        (weights, "_FEWEST_BYTES", 0),
        (overwritten, "_FEWEST_BYTES", 0),
        (effort, "_ALWAYS_COLD", draw.choice([0, 0, 0, 1 << 60])),
        *_any_sharing(draw),
        *draw.choice([[], _SHORT_RUNS]),
        (schedule, "_WORTH_UNROLLING", draw.choice([0, 0, 1 << 60])),
        (schedule, "_LONG_RUN", draw.choice([0, 1 << 60])),
        *draw.choice([[], _SHORT_LISTS]),
        (operands, "_FEWEST_PRODUCTS", 0),
        (operands, "_FEW_ROWS", draw.choice([0, 1 << 60])),
        (tiles, "_SCATTERED_ROWS", draw.choice([3, 256])),
        (tiles, "_ROWS_WORTH_GATHERING", 0),
        (phases, "_PRODUCTS_WORTH_SPLITTING", 0),
        (dots, "_WORTH_PADDING", draw.choice([0, 1 << 60])),
        (dots, "_USES_OF_A_COPY", 0),
        (dots, "_DEEP_ENOUGH_TO_COPY", 0),
    ]
    with _patched(changes):
        yield


@contextlib.contextmanager
def arbitrary_gpu_plans(seed: int) -> Iterator[None]:
    """Small modules get the skeletons, vectors, loops and split sums of large ones."""
    draw = random.Random(seed)
    tile, unrolled = draw.choice([4, 16, 2048]), draw.choice([1, 16])
    changes = [
        (fusion, "_LAUNCH", draw.choice([0, 1 << 40, 1 << 40])),
        (stages, "_UNROLLED_REDUCTION", unrolled),
        (teams, "BUSY", draw.choice([1, 1 << 20])),
        (teams, "MOST_THREADS", draw.choice([2, 8, 1024])),
        (rows, "UNROLLED_FOLD", unrolled),
        (rows, "CODE_BUDGET", draw.choice([1, 2000, 2000])),
        (rows, "_WORTH_VECTORS", draw.choice([0, 0, 1 << 60])),
        (transposes, "_SHORTEST", 2),
        (products, "SHORTEST_SIDE", 2),
        (scatters, "FEW_UPDATES", few := draw.choice([0, 0, 16])),
        (ordering, "_WORTH_SORTING", few),
        (sorts, "LARGEST_TILE", tile),
        (top_k, "LARGEST_TILE", tile),
        (sorting, "LARGEST_K", tile // 8),
        (sorting, "_SHORT_ROW", 0),
        *draw.choice([[], [*_SHORT_RUNS, (rows, "_RUN", 1)]]),
    ]
    if draw.random() < 0.5:
        changes += [(splits, name, 4) for name in ("_LONG_ROW", "_ROW_PIECE", "_LARGE", "_DOT_PIECE")]
    with _patched(changes):
        yield


@contextlib.contextmanager
def _patched(changes: list[_Change]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield
