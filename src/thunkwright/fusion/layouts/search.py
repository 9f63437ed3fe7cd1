"""Chooses layouts. From a stage that would gain, one axis is followed through the arrays and stages that share it."""

from collections.abc import Iterable

from thunkwright.analysis.loops import state_index
from thunkwright.fusion import costs
from thunkwright.fusion.layouts.lanes import CACHED_BYTES, StageCost
from thunkwright.fusion.layouts.places import Place, Places
from thunkwright.fusion.loops.index import Affine, Index, Var
from thunkwright.fusion.stages import StageFinder
from thunkwright.ir import Computation, Instr, Shape, ops

_SHORTEST_AXIS = 8
_PROMISING = 0.7  # of its present cycles, that a stage could come down to
_WORTH_CHANGING = 0.85  # of the cycles of all the stages that a change touches, since estimates are rough
_UNAVOIDABLE = 0.8  # of a stage's arithmetic, which is left out of that
_TRANSPOSING_STATE = 1.0  # cycles per element, into a loop and out again


def assign_layouts(computation: Computation, found: StageFinder, loop: Instr | None, vector_bytes: int) -> None:
    """`loop` is the `while` whose body this is, if any. Its caller must not have been fused yet."""
    places = Places(computation, found, loop)
    if places.of:
        _Search(places, found, vector_bytes).run()
        places.write()
        _drop_idle_copies(computation, found)


def _drop_idle_copies(computation: Computation, found: StageFinder) -> None:
    """Those that laid out state for an inner loop, where the loop round it now holds it in that layout anyway."""
    for stage in list(found.stages):
        copy, *others = stage.roots
        if others or not isinstance(copy.op, ops.Copy) or (source := copy.operands[0]).shape != copy.shape:
            continue
        if state_index(source) is not None and all(isinstance(user.op, ops.Tuple) for user in copy.users):
            computation.replace(copy, source)
            found.stages.remove(stage)
            found.in_memory.add(source)


class _Search:
    def __init__(self, places: Places, found: StageFinder, vector_bytes: int) -> None:
        self._places, self._turns = places.of, places.turns
        touching = (x for x in found.stages if not places.of.keys().isdisjoint([*x.roots, *x.reads]))
        self._stages = [StageCost(stage, places.of, vector_bytes) for stage in touching]
        self._users: dict[Place, dict[StageCost, None]] = {place: {} for place in places.of.values()}
        for stage in self._stages:
            for access in stage.accesses:
                if place := places.of.get(access.array):
                    self._users[place][stage] = None
        self._followed: set[tuple[StageCost, Var]] = set()

    def run(self) -> None:
        for stage in sorted(self._stages, key=lambda stage: -stage.cycles()):
            for var in sorted(stage.loops, key=lambda var: -var.extent):
                is_new = var.extent >= _SHORTEST_AXIS and (stage, var) not in self._followed
                if is_new and stage.least_cycles(var) < _PROMISING * stage.cycles():
                    self._try(self._follow(stage, var))

    def _follow(self, first: StageCost, var: Var) -> dict[Place, int]:
        """The dimension that this loop walks in each array, and so on through the other loops that walk those."""
        dimensions: dict[Place, int] = {}
        pending = [(first, var)]
        self._followed.add((first, var))
        while pending:
            stage, var = pending.pop()
            for array, index, _, _ in stage.accesses:
                place, d = self._places.get(array), _dimension_walked(index, var)
                if place is None or d is None or place in dimensions:
                    continue
                dimensions[place] = d
                for user in self._users[place]:
                    indices = (x.at[d] for x in user.accesses if self._places.get(x.array) is place)
                    for walker in filter(None, (_loop_that_walks(i, user.loops) for i in indices)):
                        if (user, walker) not in self._followed:
                            self._followed.add((user, walker))
                            pending.append((user, walker))
        return dimensions

    def _try(self, dimensions: dict[Place, int]) -> None:
        old, before = {place: place.last for place in dimensions}, self._cycles(dimensions)
        for place, d in dimensions.items():
            place.move_last(d)
        # Where the axis runs into arrays that cannot change, some are better left as they were.
        for place in [*dimensions, *reversed(dimensions)]:
            if (new := place.last) != old[place]:
                changed = self._cycles([place])
                place.last = old[place]
                if self._cycles([place]) > changed:
                    place.last = new
        moved = {place: place.last for place in dimensions if place.last != old[place]}
        after, touched = self._cycles(dimensions), self._cycles(moved)
        if touched >= _WORTH_CHANGING * (touched + before - after):
            for place in moved:
                place.last = old[place]

    def _cycles(self, places: Iterable[Place]) -> float:
        stages, total = dict[StageCost, None](), 0.0
        for place in places:
            stages |= self._users[place]
            if place.last is not None:
                total += len(place.state_numbers) * _transposing(place.shape) / self._turns
        return total + sum(stage.cycles() - _UNAVOIDABLE * stage.stage.cycles for stage in stages)


def _transposing(shape: Shape) -> float:
    return shape.size * _TRANSPOSING_STATE + (shape.bytes > CACHED_BYTES) * 4 * shape.bytes * costs.SHARED_LEVEL


def _dimension_walked(index: Index, var: Var) -> int | None:
    moved = [d for d, i in enumerate(index) if var in i.variables]
    return moved[0] if len(moved) == 1 and index[moved[0]].unguarded().stride(var) == 1 else None


def _loop_that_walks(index: Affine, loops: list[Var]) -> Var | None:
    plain = index.unguarded()
    return next((var for var in loops if var.extent >= _SHORTEST_AXIS and plain.stride(var) == 1), None)
