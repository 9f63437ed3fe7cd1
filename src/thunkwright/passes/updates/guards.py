"""A choice between versions of an array becomes a choice within each update."""

import dataclasses

from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array, where
from thunkwright.ir.dtypes import S64
from thunkwright.passes.algebra.table import as_broadcast, uniform
from thunkwright.passes.updates.forwarding import after_update
from thunkwright.passes.updates.regions import access_of
from thunkwright.passes.updates.table import LEAST_ELEMENTS, is_update, narrow_updates, update_of, versions


@narrow_updates.rule(ops.Select)
def guard_updates(b: Builder, instr: Instr) -> Instr | None:
    """Each element takes the updates of one side only, so those of both can be made to the one array."""
    which, if_true, if_false = instr.operands
    if instr.shape.size < LEAST_ELEMENTS or not (is_update(if_true) or is_update(if_false)):
        return None
    sides = versions(if_true), versions(if_false)
    base = next((version for version in sides[0] if version in sides[1]), None)
    if base is None:
        return None
    chosen, otherwise = (side[: side.index(base)][::-1] for side in sides)
    if 2 * sum(update_of(update).shape.size for update in chosen + otherwise) > instr.shape.size:
        return None
    if not all(_is_only_read_in_part(update, [instr, *chosen, *otherwise]) for update in chosen + otherwise):
        return None
    source, placed = as_broadcast(which) or (which, tuple(range(which.shape.rank)))
    result: Array | None = Array(b, base)
    for updates, guard in ((chosen, Array(b, source)), (otherwise, ~Array(b, source))):
        for update in updates:
            result = result and _guarded(update, result, guard, placed)
    return result.instr if result else None


def _guarded(update: Instr, x: Array, guard: Array, placed: ops.Dims) -> Array | None:
    """`update`, made to `x` where `guard` holds. The guard varies along the dimensions `placed`."""
    op, (_, second, *rest) = update.op, [Array(x.b, operand) for operand in update.operands]
    if isinstance(op, ops.DynamicUpdateSlice):
        starts = dict(enumerate(rest))
        holds = guard.broadcast(x.dims, placed).window(starts, second.dims)
        return x.updated(where(holds, second, x.window(starts, second.dims)), starts)
    assert isinstance(op, ops.Scatter)
    batching = dict(zip(op.input_batching_dims, op.scatter_indices_batching_dims, strict=True))
    if not batching.keys() >= set(placed):
        return None
    indices = second if second.dtype.kind == "signed" else second.to(S64)
    indices = where(guard.broadcast(indices.dims, [batching[d] for d in placed]), indices, -1)  # which is skipped
    return x.build(dataclasses.replace(op, indices_are_sorted=False), indices, *rest)


@narrow_updates.rule(ops.DynamicSlice, ops.Gather)
def read_through_update(b: Builder, instr: Instr) -> Instr | None:
    """An update that is only read in part need not be made, and the array that it would copy can change in place."""
    update = instr.operands[0]
    if not is_update(update) or update.shape.size < LEAST_ELEMENTS or not _is_only_read_in_part(update, []):
        return None
    access = access_of(b, instr)
    before = access.region.read(Array(b, update.operands[0]))
    after = after_update(b, update, access_of(b, update), access.region, before)
    return access.from_contents(after, instr.shape.dims).instr if after else None


@narrow_updates.rule(ops.DynamicSlice, ops.Gather)
def read_through_mask(b: Builder, instr: Instr) -> Instr | None:
    """So that the read is seen to be of the array itself, and is done before that changes."""
    masked, *places = instr.operands
    if not isinstance(masked.op, ops.Select) or masked.shape.size < LEAST_ELEMENTS:
        return None
    which, *sides = masked.operands
    is_mask = which.shape.dims and as_broadcast(which) and any(uniform(x) is not None for x in sides)
    if not is_mask or not _is_only_read_in_part(masked, []):
        return None
    return b.add(masked.op, *(b.add(instr.op, x, *places) for x in masked.operands))


def _is_only_read_in_part(update: Instr, but_by: list[Instr]) -> bool:
    readers = [user for user in update.users if user not in but_by]
    if update is update.parent.root or not all(_reads_part(user, update) for user in readers):
        return False
    return 4 * sum(user.shape.size for user in readers) <= update.shape.size


def _reads_part(user: Instr, x: Instr) -> bool:
    return isinstance(user.op, ops.DynamicSlice | ops.Gather) and user.shape.size > 0 and x not in user.operands[1:]
