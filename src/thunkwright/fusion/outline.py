"""Turning groups of stages into fusion instructions."""

from collections.abc import Iterator

from thunkwright.fusion.groups import Group, StageSummary
from thunkwright.fusion.loops import storage
from thunkwright.fusion.loops.plan import FusionPlan, StagePlan
from thunkwright.ir import Builder, Computation, Instr, Shape, ops

_WORTH_REUSING = 256  # bytes


def outline(computation: Computation, groups: list[Group]) -> list[Instr]:
    """Returns each group's fusion."""
    position = {instr: number for number, instr in enumerate(computation.instructions)}
    replacements: dict[Instr, Instr] = {}
    inputs: dict[Instr, list[Instr]] = {}
    for group in groups:
        facts = _producers_first(group)
        # In the order of first use, so that equal layers get equal fusions.
        members = [(fact, sorted(fact.stage.members, key=position.__getitem__)) for fact in facts]
        used = (x for fact, instrs in members for instr in instrs for x in instr.operands if x in fact.ties)
        sources = [x for x in dict.fromkeys(used) if x not in group.producers]
        body, plan = _body(group, facts, sources, position)
        named = max(group.stages, key=lambda stage: stage.cycles).main
        body.name = f"fused_{named.name}"
        fusion = computation.add(ops.Fusion(body, "kLoop"), (), body.root.shape, like=named)
        fusion.attributes = {key: value for key, value in named.attributes.items() if key == "metadata"}
        fusion.attributes = {**fusion.attributes, "backend_config": plan.encode()}
        inputs[fusion] = sources
        for number, result in enumerate(group.results):
            alone = len(group.results) == 1
            element = fusion if alone else computation.add(ops.GetTupleElement(number), [fusion], result.shape)
            replacements[result] = element
    for fusion, sources in inputs.items():
        computation.update(fusion, operands=sources)
    for old, new in replacements.items():
        computation.replace_uses(old, new)
    for instr in reversed(position):
        computation.prune(instr)
    return list(inputs)


def _producers_first(group: Group) -> list[StageSummary]:
    done: dict[StageSummary, None] = {}
    facts = {fact.stage: fact for fact in group.facts}

    def visit(fact: StageSummary) -> None:
        if fact not in done:
            for source in fact.ties:
                if source in group.producers:
                    visit(facts[group.producers[source]])
            done[fact] = None

    for fact in group.facts:
        visit(fact)
    return list(done)


def _body(
    group: Group, facts: list[StageSummary], sources: list[Instr], position: dict[Instr, int]
) -> tuple[Computation, FusionPlan]:
    """Each stage gets its own copy of what it computes in passing, so the only links between stages are their roots."""
    body = Computation("")
    stored = {x: body.add(ops.Parameter(number), (), x.shape, x.name) for number, x in enumerate(sources)}
    for fact in facts:
        stage, copies = fact.stage, dict[Instr, Instr]()
        for instr in sorted(stage.members, key=position.__getitem__):
            operands = [copies.get(x) or stored.get(x) or _unread(body, x) for x in instr.operands]
            if instr is stage.main:
                operands[: len(stage.updated)] = [stored[x] for x in stage.updated]
            copies[instr] = body.add(instr.op, operands, instr.shape, like=instr)
        stored |= {root: copies[root] for root in stage.roots}
    results = [stored[result] for result in group.results]
    shape = Shape.tuple_of(result.shape for result in results)
    body.root = results[0] if len(results) == 1 else body.add(ops.Tuple(), results, shape)

    numbers = {instr: number for number, instr in enumerate(body.instructions)}
    cuts = group.used_cuts
    stages = tuple(
        StagePlan(
            fact.stage.kind,
            tuple(numbers[stored[root]] for root in fact.stage.roots),
            tuple(cut[fact.stage] for cut, _ in cuts),
            group.is_partial(fact),
            tuple(cut.halo(fact.stage) for cut, _ in cuts) if any(fact.stage in cut.halos for cut, _ in cuts) else (),
        )
        for fact in facts
    )
    updates = tuple(
        (group.results.index(root), sources.index(operand))
        for fact in facts
        if not group.is_partial(fact)
        for root, operand in zip(fact.stage.roots, fact.stage.updated, strict=False)
    )
    reuses = tuple(_reuses(group, facts, sources))
    tiling = group.tiling
    return body, FusionPlan(tuple(tile for _, tile in cuts), tiling.tasks, int(tiling.cycles), stages, updates, reuses)


def _unread(body: Computation, operand: Instr) -> Instr:
    """A stand-in for an operand of which the stage reads no element, such as the start of a full-size window."""
    return Builder(body).full(Shape(operand.shape.dtype, operand.shape.dims), 0)


def _reuses(group: Group, facts: list[StageSummary], sources: list[Instr]) -> Iterator[tuple[int, int]]:
    """A result may overwrite an operand if each element is read only by the same block, and before it is written."""
    for number, fact in enumerate(facts):
        stage = fact.stage
        if stage.updated:
            for root, old in zip(stage.roots, stage.updated, strict=True):
                if sum(other.stage.updated.count(old) + (old in other.stage.reads) for other in facts) == 1:
                    yield group.results.index(root), sources.index(old)
        results = [root for root in stage.roots if root in group.results and not storage.panel_width(root.shape.layout)]
        if stage.kind != "map" or not results or (len(results) > 4 and results[0].shape.bytes < _WORTH_REUSING):
            continue
        for operand, source in enumerate(sources):
            if source.shape.dims != stage.dims:
                continue
            in_step = all(index == stage.index for index in stage.reads.get(source, ()))
            later = any(source in other.ties for other in facts[number + 1 :])
            same_block = all(
                other.ties[source].get(cut[other.stage]) == cut[stage] and other.stage not in cut.halos
                for other in facts[:number]
                if source in other.ties
                for cut, _ in group.used_cuts
            )
            if in_step and same_block and not later:
                lying = source.shape.dtype.size, source.shape.layout
                alike = (root for root in results if (root.shape.dtype.size, root.shape.layout) == lying)
                yield from ((group.results.index(root), operand) for root in alike)
