"""From a fusion to its kernel: its loop IR, and the skeleton that suits that."""

import dataclasses
import itertools
from collections.abc import Sequence

from thunkwright.backends.gpu.kernels.device import SHARED_BYTES, DeviceFrame, DeviceKernel, pinned
from thunkwright.backends.gpu.kernels.products import Product
from thunkwright.backends.gpu.kernels.rows import SLOT, Rows
from thunkwright.backends.gpu.kernels.scatters import Scatter, method_of
from thunkwright.backends.gpu.kernels.transposes import Transpose
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.lower import Lowering
from thunkwright.fusion.loops.nodes import BlockStage, Nest, Prefix
from thunkwright.fusion.loops.reader import Array, Span
from thunkwright.fusion.loops.stage import StageLowering, main_instr, monoid_of
from thunkwright.ir import Instr, ops
from thunkwright.ir.dtypes import U32

Skeleton = Rows | Transpose | Product | Scatter


class _DeviceStage(StageLowering):
    def _prefix(self) -> list[BlockStage]:
        """The running sum is the last loop, whatever its stride."""
        axis, (x, initial) = idioms.cumulative_dimension(self.main), self.main.operands
        assert axis is not None
        loops = sorted(self.loops, key=self.index[axis].variables.__contains__)
        store = self.targets[0].store(self.index, self.reader.read(x, self.index))
        return [Prefix(tuple(loops), store, monoid_of(self.main), self.reader.read(initial, ()))]

    def _woven(self, parts: list[StageLowering]) -> list[BlockStage]:
        """Threads have no vectors to weave."""
        return []

    def _scatter_stages(self) -> list[BlockStage]:
        """Only the loops along which updates may meet are ordered, and those over the indices come first."""
        nest, op = self._scatter(), self.main.op
        assert isinstance(op, ops.Scatter)
        disjoint = {var for d in idioms.disjoint_update_dims(self.main) for var in self.index[d].variables}
        return [dataclasses.replace(nest, ordered=frozenset(nest.loops) - disjoint)]


class DeviceLowering(Lowering):
    """A block of the loop IR is a row, of which a block of threads may take several."""

    stage_lowering = _DeviceStage

    def _local(self, root: Instr, position: int, spans: Sequence[Span]) -> Array:
        array = super()._local(root, position, spans)
        return dataclasses.replace(array, start=SLOT.index * array.buffer.size)

    def _share(self, stages: Sequence[BlockStage]) -> None:
        """Most local buffers stay in registers, and sharing the rest would need more barriers."""


def fusion_kernel(fusion: Instr, deterministic: bool) -> DeviceKernel:
    lowering = DeviceLowering(fusion)
    plan, [region] = lowering.plan, lowering.grids[0].regions
    stages = [stage for stage in region.stages if isinstance(stage, Nest | Prefix)]
    nests = [stage for stage in stages if isinstance(stage, Nest)]
    name = "_".join(dict.fromkeys(stage.kind for stage in plan.stages))
    if name == "scatter":
        scatter = Scatter(nests[0], method_of(main_instr(lowering.instrs[plan.stages[0].roots[0]]), deterministic))
        return dataclasses.replace(_kernel(name, [scatter]), repeatable=scatter.repeatable)
    if name in ("map", "update") and len(plan.stages) == 1:  # a concatenation may have been cut into several nests
        room = SHARED_BYTES // len(nests)
        parts = [Transpose.of(x, room) or Rows(x.loops, [Nest((), x.stores)], is_part=len(nests) > 1) for x in nests]
        return _kernel("transpose" if isinstance(parts[0], Transpose) else name, parts)
    if product := Product.of(region.grid, stages):
        return dataclasses.replace(_kernel("product", [product]), resident=product.resident)
    results = [array.buffer for array in lowering.arguments.values()][len(fusion.operands) :]
    return _kernel(name, [Rows(region.grid, stages, [results[number] for number, _ in plan.reuses])])


def _kernel(name: str, parts: Sequence[Skeleton]) -> DeviceKernel:
    """Each part gets blocks of its own. They must all want the same number of threads."""

    def body(frame: DeviceFrame) -> None:
        for part, first in zip(parts, itertools.accumulate((part.blocks for part in parts), initial=0), strict=False):
            block = frame.block - first
            with frame.fn.when(block.to(U32) < part.blocks) if len(parts) > 1 else frame.fn.scope():
                part.emit(frame, pinned(block))

    return DeviceKernel(name, body, sum(part.blocks for part in parts), parts[0].threads)
