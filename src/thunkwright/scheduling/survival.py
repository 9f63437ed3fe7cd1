"""Carrying groups, and the room for overlap, through inlining and fusion."""

import collections
from collections.abc import Hashable, Mapping, Sequence

from thunkwright.analysis import instr_cost
from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.fusion.stages import is_fusible
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.passes import Context
from thunkwright.scheduling.annotations import annotate, annotation_of, groups_of
from thunkwright.scheduling.costs import estimate, trip_through_memory
from thunkwright.scheduling.gaps import fills, predecessors, spread
from thunkwright.scheduling.units import contiguous, group_ids, with_chain

_FENCE = {"backend_config": '"fence"'}
_VIEWS = (ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse)
_GLUE = (ops.Call, ops.GetTupleElement, ops.Convert, *_VIEWS)
_INLINED = (ops.Call, ops.Fusion, ops.Async)
_HEAVY_FLOPS = 1 << 17  # less work than this hides nothing


def annotate_glue_in_gaps(module: Module) -> bool:
    """JAX leaves an op's annotation off the calls and broadcasts that it lowers it to. Such a gap is not the user's."""
    changed = False
    for computation in module.computations():
        order = computation.instructions
        for annotation, fill in fills(order, groups_of(order)).items():
            for instr in fill:
                if isinstance(instr.op, _GLUE) and annotation_of(instr) is None:
                    annotate(instr, annotation)
                    changed = True
    return changed


def hand_down_annotations(module: Module) -> bool:
    """The annotation of a call or a fusion goes to all that it runs, which is about to be inlined."""
    pending = [instr for computation in module.computations() for instr in computation.callers]
    changed = False
    while pending:
        caller = pending.pop()
        inlined = isinstance(caller.op.wrapped if isinstance(caller.op, ops.Start) else caller.op, _INLINED)
        if inlined and (annotation := annotation_of(caller)):
            caller.parent.update(caller, op=caller.op.map_called(Computation.clone))
            [body] = caller.op.called
            for instr in body.instructions:
                if instr.operands:
                    annotate(instr, annotation)
            pending += body.callers
            changed = True
    return changed


def fence_groups(module: Module) -> bool:
    """Keep fusion from joining a member with an outsider, or what precedes a group with what follows it."""
    changed = False
    for computation in control_flow_computations(module):
        if ids := group_ids(order := computation.instructions):
            upstream: dict[Instr, int] = {}
            count = 0
            for unit in contiguous(with_chain(order, ()), ids):
                count += unit[0] in ids
                mask = (unit[0] in ids) << count
                for before in (before for instr in unit for before in predecessors(instr)):
                    mask |= upstream.get(before, 0)
                upstream |= dict.fromkeys(unit, mask)
            regions = _with_views(order, {instr: (ids.get(instr), upstream[instr]) for instr in order})
            for instr in order:
                changed |= _fence(instr, regions)
    return changed


def fence_collectives(module: Module, context: Context) -> bool:
    """Keep fusion from making heavy work wait for a collective that it does not need, or a collective wait for it.

    A fence sends a value through memory, so there is none where that takes longer than a collective.
    """
    changed, latency = False, context.options.link_latency * 1e-6
    for computation in control_flow_computations(module):
        order = computation.instructions
        collectives = [instr for instr in order if isinstance(instr.op, ops.Collective)]
        if not collectives:
            continue
        marks = {instr: 1 << number for number, instr in enumerate(collectives)}
        awaited, fed = spread(order, marks, lambda x: x.operands), spread(reversed(order), marks, lambda x: x.users)
        regions = _with_views(order, {instr: (awaited[instr], fed[instr]) for instr in order})
        sent = {_source(operand) for instr in collectives for operand in instr.operands}
        gain = max(estimate(instr, latency) for instr in collectives)
        flops: dict[Instr, int] = {}  # along the heaviest path to each value, within its region
        for instr in filter(is_fusible, order):
            before = [flops.get(operand, 0) for operand in instr.operands if regions[operand] == regions[instr]]
            flops[instr] = instr_cost(instr).flops + max(before, default=0)
        for instr in order:
            in_memory = instr in sent or instr not in flops
            if in_memory or (flops[instr] >= _HEAVY_FLOPS and trip_through_memory(instr) <= gain):
                changed |= _fence(instr, regions, also_within=instr in sent)
    return changed


def _source(instr: Instr) -> Instr:
    while isinstance(instr.op, _VIEWS):
        instr = instr.operands[0]
    return instr


def _with_views(order: Sequence[Instr], given: Mapping[Instr, Hashable]) -> dict[Instr, Hashable]:
    """A view goes with its users, for whom it costs nothing."""
    regions = dict(given)
    for instr in reversed(order):
        if isinstance(instr.op, _VIEWS) and len(theirs := {regions[user] for user in instr.users}) == 1:
            regions[instr] = theirs.pop()
    return regions


def _fence(instr: Instr, regions: Mapping[Instr, Hashable], also_within: bool = False) -> bool:
    """The users in each other region read `instr` through a barrier of their own."""
    if not instr.shape.is_array or isinstance(instr.op, ops.Constant | ops.Iota | ops.Broadcast):
        return False
    users = collections.defaultdict(list)
    for user in instr.users:
        if user in regions and is_fusible(user) and (also_within or regions[user] != regions[instr]):
            users[regions[user]].append(user)
    for readers in users.values():
        fence = instr.parent.add(ops.OptBarrier(), [instr], instr.shape, instr.name)
        fence.attributes = _FENCE
        instr.parent.replace_uses(instr, fence, readers)
    return bool(users)


def remove_fences(module: Module) -> bool:
    fences = [x for c in control_flow_computations(module) for x in c.instructions if x.attributes == _FENCE]
    for fence in fences:
        fence.parent.replace(fence, fence.operands[0])
    return bool(fences)


def annotate_fusions(module: Module) -> bool:
    """A fusion is in the group of what it computes."""
    changed = False
    for fusion in (x for c in control_flow_computations(module) for x in c.callers if isinstance(x.op, ops.Fusion)):
        result = fusion.op.called[0].root
        while isinstance(result.op, ops.Tuple | ops.GetTupleElement):
            result = result.operands[0]
        while isinstance(result.op, _VIEWS) and annotation_of(result) is None:
            result = result.operands[0]
        if (annotation := annotation_of(result)) != annotation_of(fusion):
            annotate(fusion, annotation)
            changed = True
    return changed
