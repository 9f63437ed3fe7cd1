"""Choosing the order of collectives, combining small ones, and splitting them into starts and dones.

All devices have to start their collectives in one order, though their processors and profiles may differ. So the
order and the combining go by shapes alone, and are settled before fusion.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.ir import Builder, Computation, Instr, Module, Shape, ops
from thunkwright.ir.groups import DeviceGrid
from thunkwright.ir.ops.collectives import NO_CHANNEL, make_asynchronous
from thunkwright.passes import Context, register
from thunkwright.scheduling.costs import estimate
from thunkwright.scheduling.units import Needs, Unit, contiguous, group_ids, in_order, with_chain

_IN_PIECES = (ops.AllGather, ops.ReduceScatter, ops.AllToAll)
_MOST_COMBINED = 32
_COMMUTE = (ops.Collective, ops.ReplicaId, ops.PartitionId)  # side effects that may pass each other


def _communicating(module: Module) -> list[Computation]:
    computations = control_flow_computations(module)
    return [c for c in computations if any(isinstance(instr.op, ops.Collective) for instr in c.instructions)]


def _units(computation: Computation) -> tuple[Needs, list[Unit]]:
    """Collectives may pass each other, but no other side effect."""
    order = computation.instructions
    needs, barrier, segment = with_chain(order, ()), list[Instr](), list[Instr]()
    for instr in (x for x in order if x.has_side_effect):
        if isinstance(instr.op, _COMMUTE):
            needs[instr] = (*needs[instr], *barrier)
            segment.append(instr)
        else:
            needs[instr] = (*needs[instr], *barrier, *segment)
            barrier, segment = [instr], []
    return needs, contiguous(needs, group_ids(order))


def _timed_units(computation: Computation, latency: float) -> list[tuple[float, Unit]]:
    """When each unit could begin, were everything independent to run at once. Earliest first."""
    needs, units = _units(computation)
    ends: dict[Instr, float] = {}
    timed = []
    for unit in units:
        begin = max([ends.get(before, 0) for instr in unit for before in needs[instr]], default=0)
        ends |= dict.fromkeys(unit, begin + sum(estimate(instr, latency) for instr in unit))
        timed.append((begin, unit))
    return sorted(timed, key=lambda pair: pair[0])


@register
def order_collectives(module: Module, context: Context) -> bool:
    """Put collectives in the order in which their operands can be ready."""
    changed, latency = False, context.options.link_latency * 1e-6
    for computation in _communicating(module):
        given, units = computation.instructions, [unit for _, unit in _timed_units(computation, latency)]
        needs = with_chain(given, [instr for unit in units for instr in unit if instr.has_side_effect])
        computation.reorder([instr for unit in in_order(needs, units) for instr in unit])
        changed |= computation.instructions != given
    return changed


@register
def keep_groups_together(module: Module) -> bool:
    """Order collectives so that none has to run in the middle of a group that it is not in."""
    changed = False
    for computation in _communicating(module):
        if group_ids(given := computation.instructions):
            computation.reorder([instr for unit in _units(computation)[1] for instr in unit])
            changed |= computation.instructions != given
    return changed


@register
def combine_collectives(module: Module, context: Context) -> bool:
    """Send small arrays that are ready at about the same time as one. Annotated collectives stay as they are.

    A collective that depends on another begins at least a latency later, so no bucket ever waits for itself.
    """
    buckets: list[list[Instr]] = []
    latency = context.options.link_latency * 1e-6
    for computation in _communicating(module):
        filling: dict[Hashable, tuple[float, int, list[Instr]]] = {}
        annotated = group_ids(computation.instructions)
        for begin, [instr, *_] in _timed_units(computation, latency):
            if instr not in annotated and (key := _combining_key(instr)):
                size = max(instr.shape.bytes, instr.operands[0].shape.bytes)
                opened, total, bucket = filling.get(key, (-math.inf, 0, []))
                fits = total + size <= context.options.combine_bytes and len(bucket) < _MOST_COMBINED
                if not fits or begin - opened > latency / 2:
                    opened, total, bucket = begin, 0, []
                    buckets.append(bucket)
                bucket.append(instr)
                filling[key] = opened, total + size, bucket
    for bucket in (buckets := [bucket for bucket in buckets if len(bucket) > 1]):
        _combine(bucket, DeviceGrid.of(module.attributes))
    return bool(buckets)


def _combining_key(instr: Instr) -> Hashable:
    op = instr.op
    if not isinstance(op, ops.Collective) or instr.control_predecessors or instr.control_successors:
        return None
    if len(instr.operands) != 1 or not instr.shape.is_array or not instr.shape.size:
        return None
    return dataclasses.replace(_flat(op), channel_id=op.channel_id != NO_CHANNEL), instr.shape.dtype


def _flat(op: ops.Collective) -> ops.Collective:
    return dataclasses.replace(op, dimensions=(0,)) if isinstance(op, _IN_PIECES) else op


def _combine(bucket: Sequence[Instr], grid: DeviceGrid) -> None:
    """Each array becomes some columns of a table that has a row for each device's piece."""
    host = bucket[0]  # it stays, and with it the place among other side effects
    computation, b, op = host.parent, Builder(host.parent, host), host.op
    assert isinstance(op, ops.Collective)
    members = len(op.device_groups(grid)[0]) if isinstance(op, _IN_PIECES) else 1
    rows_in, rows_out = (1 if isinstance(op, kind) else members for kind in (ops.AllGather, ops.ReduceScatter))
    columns = [_as_rows(b, x.operands[0], _split_dimension(x), rows_in) for x in bucket]
    table = b.add(ops.Concatenate((1,)), *columns)
    results = [(x, x.shape, _split_dimension(x), list(x.users)) for x in bucket]
    computation.update(
        host, op=_flat(op), operands=[table], shape=table.shape.with_dims((rows_out, table.shape.dims[1]))
    )
    first = 0
    for (old, shape, dimension, users), column in zip(results, columns, strict=True):
        width = column.shape.dims[1]
        piece = b.add(ops.Slice(((0, rows_out, 1), (first, first + width, 1))), host)
        new = _from_rows(b, piece, dimension, shape)
        computation.replace_uses(old, new, users)
        computation.root = new if computation.root is old else computation.root
        first += width
    for old in bucket[1:]:
        computation.remove(old)


def _split_dimension(instr: Instr) -> int:
    return instr.op.dimensions[0] if isinstance(instr.op, _IN_PIECES) else 0


def _as_rows(b: Builder, x: Instr, dimension: int, rows: int) -> Instr:
    outer = math.prod(x.shape.dims[:dimension])
    pieces = b.transpose(b.reshape(x, (outer, rows, x.shape.size // (outer * rows))), (1, 0, 2))
    return b.reshape(pieces, (rows, x.shape.size // rows))


def _from_rows(b: Builder, table: Instr, dimension: int, shape: Shape) -> Instr:
    (rows, width), outer = table.shape.dims, math.prod(shape.dims[:dimension])
    return b.reshape(b.transpose(b.reshape(table, (rows, outer, width // outer)), (1, 0, 2)), shape.dims)


@register
def make_collectives_asynchronous(module: Module) -> bool:
    """Split each collective into a start and, right after it, a done. Later side effects wait only for the start."""
    computations = _communicating(module)
    for computation in computations:
        for instr in computation.instructions:
            if isinstance(instr.op, ops.Collective):
                start, done = make_asynchronous(instr)
                for after in done.control_successors:
                    if after.has_side_effect:
                        computation.remove_control_edge(done, after)
                        computation.add_control_edge(start, after)
    return bool(computations)
