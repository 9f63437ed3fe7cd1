"""Checks collectives against the module's devices, and removes those in which no data moves."""

import re

from thunkwright.errors import ShapeError
from thunkwright.ir import Builder, Instr, Module, Shape, ops
from thunkwright.ir.arrays import zeros
from thunkwright.ir.dtypes import U32, U64
from thunkwright.ir.groups import DeviceGrid, IdGroups
from thunkwright.ir.ops.collectives import transfer_pairs


def expand_collectives(module: Module) -> bool:
    grid, changed = DeviceGrid.of(module.attributes), False
    for instr in [x for c in module.computations() for x in (c.instructions if c.has_side_effect else c.callers)]:
        if isinstance(instr.op, ops.DeviceOp) or is_metadata_call(instr.op):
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
    if is_metadata_call(op):
        return _metadata(b, instr, grid)
    if isinstance(op, ops.Transfer) and not op.is_host_transfer:
        transfer_pairs(instr, grid)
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


def is_metadata_call(op: ops.Op) -> bool:
    return isinstance(op, ops.CustomCall) and op.custom_call_target == "CollectiveMetadata"


def _metadata(b: Builder, call: Instr, grid: DeviceGrid) -> Instr:
    listed = re.findall(r'replica_ids"?\s*:\s*\[([^]]*)', call.attributes.get("backend_config", ""))
    op = ops.CollectiveMetadata(replica_groups=IdGroups.of(re.findall(r"\d+", ids) for ids in listed))
    sizes = dict.fromkeys(len(group) for group in op.device_groups(grid))
    op.require(len(sizes) == 1, "needs groups of one size")
    table = Shape(U64, (3 + len(call.operands) * next(iter(sizes)),))
    result = b.pack([*call.operands, b.add(op, *call.operands, shape=table, name=call.name)])
    op.require(result.shape.compatible(call.shape), f"gives {result.shape}, but is declared as {call.shape}")
    return result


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
