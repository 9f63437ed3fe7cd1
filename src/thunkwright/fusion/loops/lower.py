"""From a fusion and its plan to the loop IR."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from thunkwright.fusion import costs
from thunkwright.fusion.halos import Halo
from thunkwright.fusion.loops import definitions, idioms, storage, sums
from thunkwright.fusion.loops.definitions import converted
from thunkwright.fusion.loops.index import ZERO, Affine, Var, flatten
from thunkwright.fusion.loops.nodes import (
    Apply,
    BlockStage,
    Const,
    Expr,
    Fold,
    Grid,
    KernelBuffer,
    Nest,
    Pick,
    Position,
    Region,
)
from thunkwright.fusion.loops.plan import StagePlan, plan_of
from thunkwright.fusion.loops.reader import Array, ArrayReader, Span, local_array, loops_over
from thunkwright.fusion.loops.sharing import share_locals
from thunkwright.fusion.loops.stage import StageLowering, is_product, loop_dims, main_instr, monoid_of
from thunkwright.ir import Instr, dtypes, ops

_WORTH_SHARING = 1024  # bytes: smaller buffers may end up in registers


def _widened(span: Span, halo: Halo, origins: dict[tuple[Affine, int], Var]) -> Span:
    """A span with its halo. One that would stick out of its array is moved inside, so all blocks have one size."""
    start, size = span
    for reach in halo:
        start, size = start * reach.stride + reach.low, reach.covering(size)
        last = reach.extent - size
        if not start.terms or not last:
            start = ZERO + min(max(start.constant, 0), last)
        elif start.low < 0 or start.high > last:
            start = origins.setdefault((start, last), Var(f"origin{len(origins)}", last + 1)).index
    return start, size


def _tiles_and_rest(name: str, extent: int, tile: int) -> list[tuple[Var, Span]]:
    count, rest = divmod(extent, tile)
    block = Var(name, count)
    return [(block, (block.index * tile, tile))] + [(Var("last", 1), (ZERO + count * tile, rest))] * bool(rest)


def _even_or_long_cut(dims: Sequence[int], tasks: int) -> tuple[int, int]:
    """A dimension and a tile along it, for up to that many blocks. An even cut spares the code for a short last one."""
    for d, size in enumerate(dims):
        count = max(n for n in range(1, tasks + 1) if size % n == 0)
        if 2 * count > tasks:
            return d, size // count
    longest = dims.index(max(dims))
    return longest, -(-dims[longest] // tasks)


class Lowering:
    """`grids` are the kernels of a fusion, to be run in turn. They take its operands, its results and a workspace."""

    stage_lowering = StageLowering

    def __init__(self, fusion: Instr) -> None:
        assert isinstance(fusion.op, ops.Fusion)
        self.plan, body = plan_of(fusion), fusion.op.calls
        self.instrs = body.instructions
        self.task = Var("task", self.plan.tasks)
        self.workspace_bytes = 0
        results = body.root.operands if isinstance(body.root.op, ops.Tuple) else (body.root,)
        self.arguments: dict[Instr, Array] = {}
        for number, instr in enumerate((*body.parameters, *results)):
            shape = instr.shape
            size = storage.stored_size(shape.dims, shape.layout)
            buffer = KernelBuffer(f"arg{number}", shape.dtype, size, "argument", number)
            self.arguments[instr] = Array(buffer, shape.dims, shape.layout)
        self.partials = {s: self._partial(self.instrs[s.roots[0]]) for s in self.plan.stages if s.partial}
        # A task that adds many blocks to a partial sum carries it into a total now and then.
        self.totals = {s: self._partial(self.instrs[s.roots[0]]) for s in self.partials if self._is_carried(s)}

        regions = tuple(self._region(pieces) for pieces in itertools.product(*self._pieces()))
        self.grids = [Grid(self.task, regions, tuple(map(self._clear_partial, self.partials)))]
        if self.partials:
            self.grids += map(self._join_partials, self.partials)

    def _partial(self, root: Instr) -> Array:
        dtype = definitions.product_type(root) if is_product(root) else idioms.accumulator_type(root.shape.dtype)
        stride = -(-root.shape.size * dtype.size // 64) * 64 // dtype.size  # tasks share no cache line
        size, start = stride * self.plan.tasks, self.workspace_bytes
        self.workspace_bytes += size * dtype.size
        buffer = KernelBuffer(f"partial{start}", dtype, size, "argument", len(self.arguments), start)
        return Array(buffer, root.shape.dims, root.shape.layout, start=self.task.index * stride)

    def _summed_axes(self, stage: StagePlan) -> list[int]:
        rank = len(loop_dims(stage.kind, self.instrs[stage.roots[0]]))
        return [axis for axis, position in enumerate(stage.axes) if position >= rank]

    def _blocks_per_carry(self, stage: StagePlan) -> int:
        """A matmul adds each of its runs to the partial result, and any other stage one sum for the block."""
        root, extents = self.instrs[stage.roots[0]], self._extents(stage)
        for position, tile in zip(stage.axes, self.plan.tiles, strict=True):
            extents[position] = tile
        runs = -(-math.prod(extents[root.shape.rank :]) // sums.RUN) if stage.kind == "matmul" else 1
        return max(1, sums.MOST_RUNS_IN_A_TASK // runs)

    def _is_carried(self, stage: StagePlan) -> bool:
        extents = self._extents(stage)
        counts = [-(-extents[position] // tile) for position, tile in zip(stage.axes, self.plan.tiles, strict=True)]
        blocks = min(math.prod(counts[axis] for axis in self._summed_axes(stage)), math.prod(counts) / self.plan.tasks)
        combine = monoid_of(self.instrs[stage.roots[0]])
        return blocks > self._blocks_per_carry(stage) and sums.rounds(combine, self.partials[stage].buffer.dtype)

    def _carry(self, stage: StagePlan, spans: Sequence[Span], blocks: Sequence[Var]) -> Nest:
        summed, period = [blocks[axis] for axis in self._summed_axes(stage)], self._blocks_per_carry(stage)
        number = flatten([var.index for var in summed], [var.extent for var in summed])
        is_due = Apply(
            ops.Compare("EQ"), dtypes.PRED, Position(dtypes.S64, number % period), Const(np.zeros((), np.int64))
        )
        loops, index = loops_over(spans, "i")
        return Nest(tuple(loops), sums.carried(self.totals[stage], self.partials[stage], index), condition=is_due)

    def _extents(self, stage: StagePlan) -> list[int]:
        root = self.instrs[stage.roots[0]]
        reduced = definitions.reduction_extents(main_instr(root)) if stage.kind in ("reduce", "matmul") else []
        return [*loop_dims(stage.kind, root), *reduced]

    def _pieces(self) -> Iterator[list[tuple[Var, Span]]]:
        """Per axis: its whole tiles, then what they leave."""
        for axis, tile in enumerate(self.plan.tiles):
            first = next(stage for stage in self.plan.stages if not (stage.halos and stage.halos[axis]))
            yield _tiles_and_rest(f"b{axis}", self._extents(first)[first.axes[axis]], tile)

    def _region(self, pieces: Sequence[tuple[Var, Span]]) -> Region:
        arrays = {instr: array for instr, array in self.arguments.items() if isinstance(instr.op, ops.Parameter)}
        stages: list[BlockStage] = []
        origins: dict[tuple[Affine, int], Var] = {}
        for stage in self.plan.stages:
            spans = [(ZERO, extent) for extent in self._extents(stage)]
            for axis, (position, (_, span)) in enumerate(zip(stage.axes, pieces, strict=True)):
                spans[position] = _widened(span, stage.halos[axis], origins) if stage.halos else span
            roots = [self.instrs[position] for position in stage.roots]
            rank = len(loop_dims(stage.kind, roots[0]))
            targets = [
                self.partials.get(stage) or self.arguments.get(root) or self._local(root, position, spans[:rank])
                for root, position in zip(roots, stage.roots, strict=True)
            ]
            stages += self.stage_lowering(stage, roots, targets, arrays, spans[:rank], spans[rank:]).stages()
            if stage in self.totals:
                stages.append(self._carry(stage, spans[:rank], [var for var, _ in pieces]))
            arrays.update(zip(roots, targets, strict=True))
        self._share(stages)
        grid = tuple(var for var, _ in pieces if var.extent > 1)
        return Region(grid, tuple(stages), tuple((var, start) for (start, _), var in origins.items()))

    def _local(self, root: Instr, position: int, spans: Sequence[Span]) -> Array:
        return local_array(f"local{position}", root.shape.dtype, spans, root.shape.layout)

    def _share(self, stages: Sequence[BlockStage]) -> None:
        share_locals(stages, _WORTH_SHARING)

    def _clear_partial(self, stage: StagePlan) -> BlockStage:
        array = self.partials[stage]
        loops, index = loops_over([(ZERO, size) for size in array.dims], "i")
        neutral = idioms.identity(monoid_of(self.instrs[stage.roots[0]]), array.buffer.dtype)
        cleared = filter(None, [array, self.totals.get(stage)])
        return Nest(tuple(loops), tuple(each.store(index, Const(neutral)) for each in cleared))

    def _join_partials(self, stage: StagePlan) -> Grid:
        array = self.partials[stage]
        whole = [(ZERO, size) for size in array.dims]
        if array.buffer.bytes <= costs.WORTH_JOINING_IN_PARALLEL or not array.dims:
            return Grid(Var("task", 1), (Region((), (self._join(stage, whole),)),))
        cut, tile = _even_or_long_cut(array.dims, self.plan.tasks)
        regions = [
            Region((block,) * (block.extent > 1), (self._join(stage, [*whole[:cut], span, *whole[cut + 1 :]]),))
            for block, span in _tiles_and_rest("b0", array.dims[cut], tile)
        ]
        return Grid(Var("task", sum(region.blocks for region in regions)), tuple(regions))

    def _join(self, stage: StagePlan, spans: Sequence[Span]) -> Nest:
        root, array = self.instrs[stage.roots[0]], self.partials[stage]
        dtype = array.buffer.dtype
        loops, index = loops_over(spans, "i")
        reader = ArrayReader({instr: array for instr, array in self.arguments.items() if instr is not root})
        if is_product(root):
            initial: Expr = definitions.zero(dtype)
        else:
            initial = reader.read(*((root.operands[0], index) if stage.kind == "scatter" else (root.operands[1], ())))
        part: Expr = array.load(index)
        if stage in self.totals:
            part = Apply(ops.Add(), dtype, self.totals[stage].load(index), part)
        total = Fold(
            [self.task], monoid_of(root), [converted(initial, dtype)], [part], sums.MOST_RUNS - sums.MOST_RUNS_IN_A_TASK
        )
        return Nest(tuple(loops), (self.arguments[root].store(index, converted(Pick(total, 0), root.shape.dtype)),))
