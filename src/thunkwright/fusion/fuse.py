"""The fusion pass."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.analysis.parts import computations_within_parts
from thunkwright.errors import PassError
from thunkwright.fusion import reasons
from thunkwright.fusion.dag import Node
from thunkwright.fusion.groups import Group
from thunkwright.fusion.layouts import assign_layouts
from thunkwright.fusion.loops.stage import main_instr
from thunkwright.fusion.outline import outline
from thunkwright.fusion.reasons import Boundary, Refusal
from thunkwright.fusion.stages import MOST_ARRAYS, MOST_MEMBERS, Stage, StageFinder, is_fusible
from thunkwright.ir import Builder, Computation, Instr, Module, ops
from thunkwright.passes import Context
from thunkwright.target import Target

_FEW_READS = 32  # a part in this many of an array
_MOST_STAGES = 24


@dataclass
class Fuse:
    """Leaves every op that is computed by loops inside a fusion, with the plan by which that runs."""

    target: Target
    is_matmul: Callable[[Instr], bool]
    group: type[Group] = Group  # which brings the cost model
    assigns_layouts: bool = False
    name = "fuse"

    def __call__(self, module: Module, context: Context | None = None) -> bool:
        remarks = context.record.remarks if context and context.record and context.options.after_pass else None
        computations = control_flow_computations(module)
        calls = Counter(called for each in computations for instr in each.callers for called in instr.op.called)
        loops = [instr for each in computations for instr in each.callers if isinstance(instr.op, ops.While)]
        own_loops = {loop.op.called[1]: loop for loop in loops if all(calls[each] == 1 for each in loop.op.called)}
        within_parts, changed = computations_within_parts(module), False
        on_one_thread = replace(self, target=replace(self.target, threads=1))
        # A loop's body comes before its caller, which has to deliver the state in the layout that the body chose.
        for each in reversed(computations):
            changed |= (on_one_thread if each in within_parts else self)._fuse(each, own_loops.get(each), remarks)
        return changed

    def _fuse(self, computation: Computation, loop: Instr | None, remarks: list[object] | None) -> bool:
        _normalise(computation)
        found = StageFinder(computation, self.target.vector_bytes // 4, self.is_matmul)
        if self.assigns_layouts:
            assign_layouts(computation, found, loop, self.target.vector_bytes)
        grouping = _Grouping(computation, found, self.target)
        groups = grouping.groups(self.group)
        crossings = [] if remarks is None else list(grouping.crossings(groups))
        fusions = outline(computation, groups)
        if remarks is not None:
            remarks += [Boundary(fusions[writer], fusions[reader], *why) for writer, reader, why in crossings]
        for reshape in found.aliases:
            if reshape in computation:
                computation.update(reshape, op=ops.Bitcast())
        return bool(found.stages or found.aliases)


def _normalise(computation: Computation) -> None:
    """Order only effects by control edges, give each variadic result one name, and make empty arrays constants."""
    b, order = Builder(computation), computation.instructions
    for instr in order:
        for before in instr.control_predecessors:
            computation.remove_control_edge(before, instr)
    for before, after in itertools.pairwise([instr for instr in order if instr.has_side_effect]):
        computation.add_control_edge(before, after)
    for instr in reversed(order):
        if instr not in computation or not is_fusible(instr):
            continue
        if computation.is_dead(instr):
            computation.prune(instr)
        elif instr.shape.is_tuple:
            _name_each_result(b, instr)
        elif not instr.shape.size:
            computation.replace(instr, b.constant(np.zeros(instr.shape.dims, instr.shape.dtype.numpy)))
    for instr in computation.instructions:
        empty = any(x.shape.is_array and not x.shape.size for x in instr.operands)
        if empty and is_fusible(instr) and not isinstance(instr.op, ops.Pad | ops.Concatenate):
            raise PassError(f"{instr.name} reads an empty array, which fusion cannot take", remedy="enable simplify")


def _name_each_result(b: Builder, instr: Instr) -> None:
    computation = b.computation
    elements = [b.add(ops.GetTupleElement(number), instr) for number in range(len(instr.shape.elements))]
    for user in [user for user in instr.users if user not in elements]:
        if isinstance(user.op, ops.GetTupleElement):
            computation.replace(user, elements[user.op.index])
    if computation.root is instr or len(instr.users) > len(elements):
        others = [user for user in instr.users if user not in elements]
        computation.replace_uses(instr, whole := b.pack(elements), others)
        computation.root = whole if computation.root is instr else computation.root
    if not isinstance(instr.op, ops.Scatter):
        for element in elements:
            computation.prune(element)


class _Grouping:
    def __init__(self, computation: Computation, found: StageFinder, target: Target) -> None:
        self._target, self._found = target, found
        self._nodes: dict[Instr, Node[Stage | None]] = {}
        self._refusals: dict[tuple[Instr, Stage | None], Refusal] = {}  # by the value, and the stage that reads it
        mains = {stage.main: stage for stage in found.stages}
        for rank, instr in enumerate(computation.instructions):
            stage = mains.get(instr)
            if stage or not is_fusible(instr) or isinstance(instr.op, ops.Constant) or instr in found.aliases:
                sources = [*stage.reads, *stage.updated] if stage else instr.operands + instr.control_predecessors
                node = Node(stage, 4 * rank, (self._nodes[source] for source in sources))
                self._nodes |= dict.fromkeys(stage.roots if stage else [instr], node)
        self._read_before_updating()
        self._join_maps()
        self._stages = [stage for stage in found.stages if self._node(stage).content is stage]
        self._readers: dict[Instr, list[Stage]] = {}
        for stage in self._stages:
            for source in stage.reads:
                self._readers.setdefault(source, []).append(stage)
        for stage in self._stages:
            if stage.kind == "map":
                stage.roots = [root for root in stage.roots if self._escapes(root, [])]

    def _node(self, stage: Stage) -> Node[Stage | None]:
        return self._nodes[stage.roots[0]].current

    def _escapes(self, root: Instr, stages: list[Stage]) -> bool:
        return root in self._found.in_memory or any(reader not in stages for reader in self._readers.get(root, ()))

    def _read_before_updating(self) -> None:
        """A read of a small part must not join a kernel that comes after the update, or the whole is copied."""
        for stage in self._found.stages:
            for source, indices in stage.reads.items():
                writer = self._found.overwriters.get(source)
                if writer in self._nodes and _FEW_READS * sum(indices.values()) <= source.shape.size:
                    self._nodes[writer].wait_for(self._node(stage))

    def _join_maps(self) -> None:
        """Maps over the same dimensions that read each other element by element become one loop."""
        for stage in self._found.stages:
            for source in list(stage.reads) if stage.kind == "map" else ():
                node, other = self._node(stage), self._nodes[source].current
                user, producer = node.content, other.content
                assert user is not None
                if producer is None or producer is user or producer.kind != "map" or producer.dims != user.dims:
                    continue
                fits = _fit_together([producer, user])
                if fits and self._in_step(user, other) and not node.obstacle(other):
                    if len(producer.members) < len(user.members):
                        node, other, user, producer = other, node, producer, user
                    producer.absorb(user)
                    other.merge(node)

    def _in_step(self, user: Stage, producer: Node[Stage | None]) -> bool:
        assert producer.content is not None
        taken = [indices for source, indices in user.reads.items() if source in producer.content.members]
        if not all(len(indices) == 1 and user.index in indices for indices in taken):
            return False
        # A view that one of them stores and the other reads through must be read in step too.
        pairs = (user, producer.content), (producer.content, user)
        return not any(root in b.members for a, b in pairs for root in a.roots)

    def groups(self, kind: type[Group]) -> list[Group]:
        """Join stages across the largest arrays first, wherever the cost model finds that faster."""
        groups = {self._node(stage): kind.of(stage, self._target, self._escapes) for stage in self._stages}
        refused: dict[tuple[Group, Group], Refusal] = {}
        sources = sorted(self._readers, key=lambda source: -source.shape.bytes)
        large = dict.fromkeys(source for source in sources if 4 * source.shape.bytes > self._target.cache_bytes)
        # The readers of a large array get a second try, since the small stages between them may have joined one.
        for source in [*sources, *(source for source in large if len(self._readers[source]) > 1)]:
            readers = [self._node(stage) for stage in self._readers[source]]
            pairs = [(self._nodes[source], reader) for reader in readers]
            if source in large:
                pairs += itertools.pairwise(readers)
            for (first, second), reader in itertools.zip_longest(pairs, self._readers[source]):
                first, second = first.current, second.current
                if first is second or first not in groups:
                    continue
                both = groups[first], groups[second]
                outcome = refused.get(both) or first.obstacle(second) or _joined_if_faster(*both, source)
                if isinstance(outcome, Group):
                    first.merge(second)
                    groups[first] = outcome
                    del groups[second]
                else:
                    refused[both] = self._refusals[source, reader] = outcome
        return list(groups.values())

    def crossings(self, groups: list[Group]) -> Iterator[tuple[int, int, tuple[Instr, str, Refusal]]]:
        """For each value that one group takes from another: their numbers, the value, and why."""
        writers = {root: number for number, group in enumerate(groups) for root in group.producers}
        for reader, group in enumerate(groups):
            for stage in group.stages:
                for source in [*stage.reads, *stage.updated]:
                    refusal = self._refusal(source, stage)
                    while isinstance(source.op, ops.OptBarrier) or source in self._found.aliases:
                        refusal = reasons.FENCED if isinstance(source.op, ops.OptBarrier) else reasons.THROUGH_ALIAS
                        source = source.operands[0]
                    if writers.get(source, reader) != reader:
                        yield writers[source], reader, (source, self._found.stored_because[main_instr(source)], refusal)

    def _refusal(self, source: Instr, reader: Stage) -> Refusal:
        refusal = self._refusals.get((source, reader), reasons.UPDATE_IN_PLACE)
        if refusal == reasons.PATH_BETWEEN:
            return self._nodes[source].current.obstacle(self._node(reader)) or reasons.PATH_CLOSED
        return refusal


def _fit_together(stages: list[Stage]) -> bool:
    return sum(stage.size for stage in stages) <= MOST_MEMBERS and sum(stage.arrays for stage in stages) <= MOST_ARRAYS


def _joined_if_faster(first: Group, second: Group, source: Instr) -> Group | Refusal:
    stages = first.stages + second.stages
    if len(stages) > _MOST_STAGES:
        return reasons.TOO_MANY_STAGES
    if not _fit_together(stages):
        return reasons.TOO_LARGE
    if not (joined := first.joined(second, source)):
        return reasons.UPDATE_IN_PLACE
    together, apart = joined.tiling.cycles, first.tiling.cycles + second.tiling.cycles
    return joined if together < apart else reasons.Slower(together, apart, bool(joined.cuts))
