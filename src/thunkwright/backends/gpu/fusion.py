"""The GPU's cost model, by which fusion decides whether stages share a kernel. Times are in cycles of an H100."""

import math
from collections import Counter
from collections.abc import Callable

from thunkwright.backends.gpu.kernels import teams
from thunkwright.backends.gpu.kernels.points import UNROLLED_FOLD
from thunkwright.backends.gpu.kernels.rows import LONG_FOLD
from thunkwright.fusion.groups import Cut, Group, StageSummary
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.stage import is_product
from thunkwright.fusion.stages import Stage
from thunkwright.fusion.tiling import Tiling
from thunkwright.ir import Instr
from thunkwright.target import Target

_LAUNCH = 4000
_STAGE = 300  # a barrier and a trip to the cache
_STEP = 20  # between one thread's turns of a loop
_BYTES_PER_CYCLE = 1500
_POINTS_PER_CYCLE = 2000  # of a stage that finds its operands in cache
_TILED_SPEEDUP = 6
_SCATTERED = 8  # what a byte costs if neighbouring threads do not read neighbours
_SECTOR = 32  # bytes


class DeviceGroup(Group):
    """Every axis is cut to single rows, and none cuts a reduction. A lone loop is not cut at all."""

    has_halos = False

    def __init__(
        self, facts: list[StageSummary], cuts: list[Cut], target: Target, escapes: Callable[[Instr, list[Stage]], bool]
    ) -> None:
        whole = [cut for cut in cuts if not any(cut[fact.stage] in fact.partial for fact in facts)]
        super().__init__(facts, whole, target, escapes)

    def _tiling(self) -> Tiling:
        first = self.stages[0]
        extents = tuple(cut.extent for cut in self.cuts)
        if len(self.stages) == 1 and first.kind in ("map", "update", "scatter"):
            points, moved = math.prod(first.dims), sum(size for size, _, _ in self._transfers())
            return Tiling(_LAUNCH + _STAGE + _busy_time(moved, points, points), extents, 1)
        return Tiling(_LAUNCH + self._time_by_rows(math.prod(extents)), (1,) * len(extents), 1)

    def _transfers(self) -> list[tuple[int, int | None, bool]]:
        """Per array in memory: its bytes, the axis along which it lies, and whether it lies along a row."""
        found: dict[Instr, tuple[int, int | None, bool]] = {}
        for fact in self.facts:
            axes = [cut[fact.stage] for cut in self.cuts]
            for array, size, steps in (*fact.reads, *fact.writes):
                if array not in self.producers or array in self.results:
                    near = [p for p, step in enumerate(steps) if 0 < step <= max(_SECTOR // 2, array.shape.dtype.size)]
                    nearest = min(near, key=steps.__getitem__, default=None)
                    axis = axes.index(nearest) if nearest in axes else None
                    found[array] = max(size, found.get(array, (0,))[0]), axis, nearest not in (*axes, None)
        return list(found.values())

    def _time_by_rows(self, rows: int) -> float:
        shapes = [(math.prod(stage.dims) // rows, math.prod(stage.reduced)) for stage in self.stages]
        length = max(inner if inner > 1 else fold for inner, fold in shapes)
        local_bytes = sum(root.shape.bytes for root in self.producers if root not in self.results) // rows
        if local_bytes > teams.LOCAL_BYTES:
            return math.inf
        transfers, lying = self._transfers(), Counter[int | None]()
        for size, axis, along_row in transfers:
            lying[axis] += size * (along_row or axis is not None)
        minor = max(lying, key=lying.__getitem__, default=None)
        has_scan = any(stage.kind == "prefix" for stage in self.stages)
        across = length <= teams.SHORT_ROW or minor is not None
        team = across and teams.team_across(rows, 1 if has_scan else length, 1, local_bytes)
        team = team or teams.team_along(rows, length, 1, local_bytes)
        folds = [stage for stage in self.stages if math.prod(stage.reduced) > UNROLLED_FOLD]
        tiled = all(inner == 1 for inner, _ in shapes) and len(folds) == 1 and is_product(folds[0].main)
        moved = 0
        for size, axis, along_row in transfers:
            if team.across:
                strays = axis not in (minor, None) or (along_row and length > teams.SHORT_ROW)
            else:
                strays = axis is not None and length > 1
            moved += size * (_SCATTERED if strays and len(self.stages) > 1 and not tiled else 1)
        points = sum(rows * inner * fold for inner, fold in shapes) / (_TILED_SPEEDUP if tiled else 1)
        turns = sum(_turns(stage, *shape, team.size) for stage, shape in zip(self.stages, shapes, strict=True))
        return _STAGE * len(self.stages) + _STEP * turns + _busy_time(moved, points, rows * team.size)


def _turns(stage: Stage, inner: int, fold: int, members: int) -> int:
    if inner > 1:
        return -(-inner // members) * fold
    reducers = stage.main.op.called if stage.reduced else ()
    regroups = fold >= LONG_FOLD or all(map(idioms.monoid, reducers))
    return -(-fold // members) if regroups else fold


def _busy_time(moved: float, points: float, threads: int) -> float:
    return max(moved / _BYTES_PER_CYCLE, points / _POINTS_PER_CYCLE) / min(1, 2 * threads / teams.BUSY)
