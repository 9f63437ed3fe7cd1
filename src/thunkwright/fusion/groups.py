"""Groups of stages that run block by block in one kernel, so that what passes between them stays in cache."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from thunkwright.fusion.loops import idioms, storage
from thunkwright.fusion.stages import Stage, is_fusible
from thunkwright.fusion.tiling import Axis, Tiling, Traffic, Workload, best_tiling
from thunkwright.ir import Instr, ops
from thunkwright.target import Target

Cut = dict[Stage, int]  # an axis of the grid: which loop of each stage it cuts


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
        steps = [step_bytes(array, d) for d in range(len(stage.dims))] + [0] * len(stage.reduced)
        return min(array.shape.bytes, root.shape.bytes), steps

    def _is_minor(self, position: int) -> bool:
        dims = self.stage.dims
        written = position < len(dims) and math.prod(dims[position + 1 :]) == 1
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
    order = shape.layout.minor_to_major if shape.layout else tuple(reversed(range(shape.rank)))
    return math.prod(shape.dims[d] for d in order[: order.index(dimension)]) * shape.dtype.size


class Group:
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
        return cls([facts], [{stage: position} for position in facts.granules], target, escapes)

    def joined(self, other: "Group", shared: Instr | None = None) -> "Group | None":
        """Both groups as one, cut where they agree on what passes between them, and on the `shared` input."""
        links = [*self._links(other), *((mine, theirs) for theirs, mine in other._links(self))]
        if shared and not links:
            links = [(self._reading(shared), other._reading(shared))]
        cuts, free = [], list(other.cuts)
        for cut in self.cuts:
            for partner in free:
                if all(mine(cut) is not None and mine(cut) == theirs(partner) for mine, theirs in links):
                    cuts.append(cut | partner)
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

    def _links(self, user: "Group") -> Iterator[tuple[Callable[[Cut], int | None], Callable[[Cut], int | None]]]:
        """For each value that `user` takes from here: the dimension of it that a cut of either group divides."""
        for fact in user.facts:
            for source, ties in fact.ties.items():
                if stage := self.producers.get(source):
                    written = {d: d for d in range(len(stage.dims)) if not stage.updated}
                    yield _through(stage, written), _through(fact.stage, ties)

    def _reading(self, source: Instr) -> Callable[[Cut], int | None]:
        fact = next(fact for fact in self.facts if source in fact.ties)
        return _through(fact.stage, fact.ties[source])

    @property
    def used_cuts(self) -> list[tuple[Cut, int]]:
        """The axes that the tiling really divides, with their tile sizes."""
        first = self.stages[0]
        pairs = zip(self.cuts, self.tiling.tiles, strict=True)
        return [(cut, tile) for cut, tile in pairs if tile < first.variables[cut[first]].extent]

    def is_partial(self, fact: StageSummary) -> bool:
        return any(cut[fact.stage] in fact.partial for cut, _ in self.used_cuts)

    def _workload(self) -> Workload:
        passes: dict[tuple[Instr, tuple[int, ...]], list[int]] = {}
        readers = Counter(source for fact in self.facts for source in fact.ties)
        for fact in self.facts:
            positions = [cut[fact.stage] for cut in self.cuts]
            for source, size, steps in fact.reads:
                if source not in self.producers:
                    entry = passes.setdefault((source, tuple([steps[p] for p in positions])), [0, 1, -1])
                    entry[0], entry[2] = max(entry[0], size), entry[2] + 1
            for root, size, steps in fact.writes:
                outside = root in self.results
                passes[root, tuple([steps[p] for p in positions])] = [size, outside, readers[root] + (not outside)]
        traffic = sorted(
            Traffic(size, steps, outside, inside, not outside and self._replaces(array))
            for (array, steps), (size, outside, inside) in passes.items()
            if size > 64
        )
        cycles = int(sum(stage.cycles for stage in self.stages))
        crossing = {array: size for (array, _), (size, outside, _) in passes.items() if outside and is_fusible(array)}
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
            self.stages[0].variables[cut[self.stages[0]]].extent,
            math.lcm(*(fact.granules[cut[fact.stage]] for fact in self.facts)),
            any(cut[fact.stage] in fact.minor for fact in self.facts),
            sum(stage.roots[0].shape.bytes for stage in partial),
            len(self.stages) > 1 and any(stage.updated for stage in partial),
        )


def _through(stage: Stage, dimensions: dict[int, int]) -> Callable[[Cut], int | None]:
    return lambda cut: dimensions.get(cut[stage])
