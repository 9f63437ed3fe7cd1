"""Checks collectives against the module's devices, and removes those in which no data moves."""

from thunkwright.errors import ShapeError
from thunkwright.expand.arrays import zeros
from thunkwright.ir import Builder, Instr, Module, ops
from thunkwright.ir.dtypes import U32
from thunkwright.ir.groups import DeviceGrid


def expand_collectives(module: Module) -> bool:
    grid, changed = DeviceGrid.of(module.attributes), False
    for instr in [x for c in module.computations() if c.has_side_effect for x in c.instructions]:
        if isinstance(instr.op, ops.DeviceOp):
            try:
                replacement = _expand(Builder(instr.parent, instr), instr, grid)
            except ShapeError as error:
                error.location = instr.location and instr.location.narrowed(error.at)
                error.message += f" (in {instr.name})"
                raise
            if replacement:
                instr.parent.replace(instr, replacement)
                changed = True
    return changed


def _expand(b: Builder, instr: Instr, grid: DeviceGrid) -> Instr | None:
    op = instr.op
    if isinstance(op, ops.ReplicaId | ops.PartitionId):
        alone = (grid.replicas if isinstance(op, ops.ReplicaId) else grid.partitions) == 1
        return b.constant(0, U32) if alone else None
    if not isinstance(op, ops.Collective):
        return None
    groups = op.device_groups(grid)
    if not groups:
        return zeros(b, instr.shape)
    for size in dict.fromkeys(map(len, groups)):
        _check_group_size(instr, size)
    each_alone = len(groups) == grid.devices and all(len(set(group)) == 1 for group in groups)
    if each_alone and not isinstance(op, ops.RaggedAllToAll):
        return b.pack(instr.operands) if instr.shape.is_tuple else instr.operands[0]
    return None


def _check_group_size(instr: Instr, size: int) -> None:
    op, problem = instr.op, f"does not fit groups of {size}"
    for x, (_, y) in zip(instr.operands, instr.shape.leaves(), strict=False):
        match op:
            case ops.AllGather() | ops.ReduceScatter() if not y.rank:
                op.require(size == 1, f"of a scalar {problem}")
            case ops.AllGather((d,)):
                op.require(y.dims[d] == x.shape.dims[d] * size, f"from {x.shape} to {y} {problem}")
            case ops.ReduceScatter((d,)):
                op.require(y.dims[d] * size == x.shape.dims[d], f"from {x.shape} to {y} {problem}")
            case ops.AllToAll((d,)):
                op.require(y.dims[d] % size == 0, f"of {y} {problem}")
            case ops.AllToAll():
                op.require(len(instr.operands) == size, f"of {len(instr.operands)} operands {problem}")
            case ops.RaggedAllToAll():
                op.require(
                    instr.operands[2].shape.size % size == 0, f"with offsets {instr.operands[2].shape} {problem}"
                )
