"""Groups of stages that run block by block in one kernel, so that what passes between them stays in cache."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from thunkwright.analysis.loops import state_index
from thunkwright.fusion import costs
from thunkwright.fusion.halos import Halo, Reach, overlap_of, reach_of, stride_of
from thunkwright.fusion.loops import idioms, storage
from thunkwright.fusion.stages import Stage
from thunkwright.fusion.tiling import Axis, Tiling, Traffic, Workload, best_tiling
from thunkwright.ir import Instr, ops
from thunkwright.target import Target


class Cut(dict[Stage, int]):
    """An axis of the grid: which loop of each stage it cuts. A stage that feeds a window also has a halo."""

    def __init__(self, loops: dict[Stage, int], halos: dict[Stage, Halo] | None = None) -> None:
        super().__init__(loops)
        self.halos = halos or {}

    @property
    def extent(self) -> int:
        return next(stage.variables[position].extent for stage, position in self.items() if stage not in self.halos)

    def halo(self, stage: Stage) -> Halo:
        return self.halos.get(stage, ())

    def seen_through(self, halo: Halo) -> "Cut":
        return Cut(self, {stage: halo + self.halo(stage) for stage in self}) if halo else self


class _Link(NamedTuple):
    """An array that one group makes and another reads."""

    source: Instr
    producer: Stage
    reader: "StageSummary"


class StageSummary:
    """What grouping needs to know of one stage."""

    def __init__(self, stage: Stage, target: Target) -> None:
        self.stage = stage
        self.ties = {source: self._ties(source) for source in stage.reads}
        self.ties.update((source, {}) for source in stage.updated)
        self.reads = [self._traffic(source) for source in stage.reads]
        self.granules = {p: self._granule(p, target) for p, var in enumerate(stage.variables) if var.extent > 1}
        self.minor = {position for position in self.granules if self._is_minor(position)}
        self.writes = [(root, *self._written(root)) for root in stage.roots]
        self.partial: set[int] = set()
        for position in list(self.granules):
            if self._is_ordered(position):
                if self._may_be_partial(position):
                    self.partial.add(position)
                else:
                    del self.granules[position]

    def _ties(self, source: Instr) -> dict[int, int]:
        """The loops that walk one whole dimension of `source` in step, with that dimension."""
        first, *others = self.stage.reads[source]
        ties = {}
        for d, i in enumerate(first):
            var = i.as_var
            if var in self.stage.variables and var.extent == source.shape.dims[d] and all(o[d] == i for o in others):
                ties[self.stage.variables.index(var)] = d
        return ties

    def reach(self, source: Instr, position: int, dimension: int) -> Reach | None:
        """How a loop slides over a dimension of `source`, if it does."""
        stage = self.stage
        if position >= len(stage.dims) or source not in stage.reads or source in stage.updated:
            return None
        indices = (index[dimension] for index in stage.reads[source])
        loops = stage.variables[: len(stage.dims)]
        return reach_of(indices, stage.variables[position], loops, source.shape.dims[dimension])

    def may_have_halo(self, position: int) -> bool:
        """Not along its vectors, which would lose their alignment and the fixed places of their edges."""
        is_plain = self.stage.kind in ("map", "reduce", "matmul") and position < len(self.stage.dims)
        return is_plain and self.granules[position] == 1 and position not in self.minor

    def _traffic(self, source: Instr) -> tuple[Instr, int, list[int]]:
        """The bytes read of `source`, and per loop the bytes between its steps."""
        indices, shape = self.stage.reads[source], source.shape
        steps = [0] * len(self.stage.variables)
        for d, i in enumerate(next(iter(indices))):
            for position, var in enumerate(self.stage.variables):
                if var in i.variables:
                    steps[position] = step_bytes(source, d) * abs(i.terms.get(var, 1))
        return source, int(min(shape.size, sum(indices.values()))) * shape.dtype.size, steps

    def _granule(self, position: int, target: Target) -> int:
        stage, rank = self.stage, len(self.stage.dims)
        packed = [stage.main.operands[1]] if stage.kind == "matmul" else stage.roots
        granule = 1
        if position == rank - 1:
            granule = math.lcm(*(storage.panel_width(x.shape.layout) or 1 for x in packed))
            if stage.kind == "matmul" and granule == 1:
                granule = target.panel_bytes // stage.main.shape.dtype.size
        elif position == (len(stage.variables) - 1 if stage.kind == "matmul" else rank - 2):
            granule = math.lcm(*(storage.group_size(x.shape.layout) for x in packed))
        return granule

    def _written(self, root: Instr) -> tuple[int, list[int]]:
        """The bytes written of `root`, and per loop the bytes between its steps."""
        stage = self.stage
        array = stage.main.operands[1 if stage.kind == "update" else -1] if stage.updated else root
        lies_as = root if stage.kind == "update" and root.shape.layout else array
        steps = [step_bytes(lies_as, d) for d in range(len(stage.dims))] + [0] * len(stage.reduced)
        return min(array.shape.bytes, root.shape.bytes), steps

    def _is_minor(self, position: int) -> bool:
        dims, root = self.stage.dims, self.stage.roots[0]
        order = storage.major_to_minor(root.shape) if self.stage.kind != "scatter" else range(len(dims))
        written = position == next((d for d in reversed(order) if dims[d] > 1), None)
        return written or any(steps[position] == source.shape.dtype.size for source, _, steps in self.reads)

    def _is_ordered(self, position: int) -> bool:
        """Whether blocks along this loop would write the same elements, or wait for each other."""
        stage, op = self.stage, self.stage.main.op
        if stage.kind == "prefix":
            return position == idioms.cumulative_dimension(stage.main)
        if isinstance(op, ops.Scatter):
            return position not in idioms.disjoint_update_dims(stage.main)
        if isinstance(op, ops.Convolution) and stage.kind == "matmul" and position == op.dim_labels.output[1]:
            return op.feature_group_count * op.batch_group_count > 1
        return position >= len(stage.dims)

    def _may_be_partial(self, position: int) -> bool:
        stage, op = self.stage, self.stage.main.op
        if isinstance(op, ops.Dot | ops.Convolution):
            return position >= len(stage.dims)
        return isinstance(op, ops.Reduce | ops.Scatter) and idioms.monoid(op.to_apply) is not None


def step_bytes(array: Instr, dimension: int) -> int:
    shape = array.shape
    if width := storage.panel_width(shape.layout):
        inner = math.prod(shape.dims[dimension + 1 : -1]) * width if dimension < shape.rank - 1 else shape.size
        return inner * shape.dtype.size
    order = storage.major_to_minor(shape)
    return math.prod(shape.dims[d] for d in order[order.index(dimension) + 1 :]) * shape.dtype.size


class Group:
    has_halos = True

    def __init__(
        self, facts: list[StageSummary], cuts: list[Cut], target: Target, escapes: Callable[[Instr, list[Stage]], bool]
    ) -> None:
        self.facts, self.cuts = facts, cuts
        self.stages = [fact.stage for fact in facts]
        self._target, self._escapes = target, escapes
        self.producers = {root: stage for stage in self.stages for root in stage.roots}
        self.results = [root for root, stage in self.producers.items() if stage.updated or escapes(root, self.stages)]
        self.tiling: Tiling = self._tiling()

    def _tiling(self) -> Tiling:
        return best_tiling(self._workload(), self._target.threads, self._target.cache_bytes)

    @classmethod
    def of(cls, stage: Stage, target: Target, escapes: Callable[[Instr, list[Stage]], bool]) -> "Group":
        facts = StageSummary(stage, target)
        return cls([facts], [Cut({stage: position}) for position in facts.granules], target, escapes)

    def joined(self, other: "Group", shared: Instr | None = None) -> "Group | None":
        """Both groups as one, cut where they agree on what passes between them, and on the `shared` input."""
        forward, backward = list(self._links(other)), list(other._links(self))
        cuts, free = [], list(other.cuts)
        for cut in self.cuts:
            for partner in free:
                if forward or backward:
                    both = self._lined_up(cut, forward, other, partner, backward)
                else:
                    in_step = not shared or self._reading(shared, cut) == other._reading(shared, partner) != -1
                    both = _union(cut, partner) if in_step else None
                if both:
                    cuts.append(both)
                    free.remove(partner)
                    break
        facts = self.facts + other.facts
        for fact in facts:
            # An update in place shares a kernel only as a partial result, which leaves its operand alone.
            if fact.stage.updated and (
                len(fact.stage.roots) > 1 or not any(c[fact.stage] in fact.partial for c in cuts)
            ):
                return None
        if sum(bool(fact.stage.updated) for fact in facts) > 1 and len(cuts) > 1:
            cuts = [c for c in cuts if all(c[f.stage] in f.partial for f in facts if f.stage.updated)]
        group = type(self)(facts, cuts, self._target, self._escapes)
        return group if all(group.is_partial(fact) for fact in facts if fact.stage.updated) else None

    def _links(self, user: "Group") -> Iterator[_Link]:
        for fact in user.facts:
            yield from (_Link(x, self.producers[x], fact) for x in fact.ties if x in self.producers)

    def _lined_up(
        self, cut: Cut, forward: list[_Link], other: "Group", partner: Cut, backward: list[_Link]
    ) -> Cut | None:
        """Two cuts as one, if each block of every reader finds what it needs in that block of the producer."""
        mine = {_halo_to_add(link, cut, partner) for link in forward}
        theirs = {_halo_to_add(link, partner, cut) for link in backward}
        if mine | theirs == {()}:
            return _union(cut, partner)
        if len(mine) + len(theirs) != 1 or not (halo := (mine | theirs).pop()):
            return None
        feeder, fed, feeding = (self, partner, cut) if mine else (other, cut, partner)
        stages = self.stages + other.stages
        is_inner = not any(self._escapes(root, stages) for root in feeder.results)
        may_overlap = self.has_halos and is_inner and all(x.may_have_halo(feeding[x.stage]) for x in feeder.facts)
        return _union(feeding.seen_through(halo), fed) if may_overlap else None

    def _reading(self, source: Instr, cut: Cut) -> int:
        """The dimension of an input that a cut divides, or -1."""
        fact = next(fact for fact in self.facts if source in fact.ties)
        return -1 if fact.stage in cut.halos else fact.ties[source].get(cut[fact.stage], -1)

    @property
    def used_cuts(self) -> list[tuple[Cut, int]]:
        """The axes that the tiling really divides, with their tile sizes."""
        return [(cut, tile) for cut, tile in zip(self.cuts, self.tiling.tiles, strict=True) if tile < cut.extent]

    def is_partial(self, fact: StageSummary) -> bool:
        return any(cut[fact.stage] in fact.partial for cut, _ in self.used_cuts)

    def _workload(self) -> Workload:
        passes: dict[tuple[Instr, tuple[int, ...]], list[int]] = {}
        readers = Counter(source for fact in self.facts for source in fact.ties)
        for fact in self.facts:
            positions = [(cut[fact.stage], stride_of(cut.halo(fact.stage))) for cut in self.cuts]
            for source, size, steps in fact.reads:
                if source not in self.producers:
                    entry = passes.setdefault((source, tuple([steps[p] * n for p, n in positions])), [0, 1, -1])
                    entry[0], entry[2] = max(entry[0], size), entry[2] + 1
            for root, size, steps in fact.writes:
                outside = root in self.results
                passes[root, tuple([steps[p] * n for p, n in positions])] = [
                    size,
                    outside,
                    readers[root] + (not outside),
                ]
        traffic = sorted(
            Traffic(size, steps, outside, inside, not outside and self._replaces(array))
            for (array, steps), (size, outside, inside) in passes.items()
            if size > 64
        )
        cycles = int(sum(stage.cycles for stage in self.stages))
        crossing = {array: size for (array, _), (size, outside, _) in passes.items() if outside and _is_fresh(array)}
        handed_over = sum(size for size in crossing.values() if 8 * size <= self._target.cache_bytes)
        return Workload(tuple(map(self._axis, self.cuts)), tuple(traffic), cycles, len(self.stages), handed_over)

    def _replaces(self, root: Instr) -> bool:
        """Whether a local array is likely to be written over the one that it is mapped from."""
        stage = self.producers[root]
        mapped = (x for x in stage.reads if x in self.producers and x not in self.results)
        return stage.kind == "map" and root is stage.roots[0] and any(x.shape == root.shape for x in mapped)

    def _axis(self, cut: Cut) -> Axis:
        partial = [fact.stage for fact in self.facts if cut[fact.stage] in fact.partial]
        return Axis(
            cut.extent,
            math.lcm(*(fact.granules[cut[fact.stage]] for fact in self.facts)),
            any(cut[fact.stage] in fact.minor for fact in self.facts),
            sum(stage.roots[0].shape.bytes for stage in partial),
            len(self.stages) > 1 and any(stage.updated for stage in partial),
            int(sum(_cycles(stage) * overlap_of(halo) / halo[-1].extent for stage, halo in cut.halos.items())),
        )


def _is_fresh(array: Instr) -> bool:
    """Whether some core has only just written it, as none has an argument or what a loop hands on unchanged."""
    if state_index(array) is not None:
        root = array.parent.root
        return isinstance(root.op, ops.Tuple) and array not in root.operands
    return not isinstance(array.op, ops.Parameter | ops.Constant)


def _cycles(stage: Stage) -> float:
    """With its stores, which are all that a pad costs."""
    return stage.cycles + sum(root.shape.bytes for root in stage.roots) * costs.SECOND_LEVEL


def _union(first: Cut, second: Cut) -> Cut:
    return Cut(first | second, first.halos | second.halos)


def _halo_to_add(link: _Link, making: Cut, reading: Cut) -> Halo | None:
    """What the blocks of the producer's group must add to their halos. None if nothing would line them up."""
    source, producer, reader = link
    dimension, position = making[producer], reading[reader.stage]
    if producer.updated or dimension >= len(producer.dims):
        return None
    needed = reading.halo(reader.stage)
    if reader.ties[source].get(position) != dimension:
        if not (reach := reader.reach(source, position, dimension)):
            return None
        needed += (reach,)
    return () if needed == making.halo(producer) else None if making.halo(producer) else needed
