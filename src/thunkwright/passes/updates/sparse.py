"""In a loop, an op that leaves an array as it is in all but a few places is done in those places alone."""

import functools
import math

from thunkwright.analysis.loops import state_index
from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array
from thunkwright.passes.loop_state import Loop
from thunkwright.passes.updates.backgrounds import NEUTRAL, Change, Place, as_change, as_one_hot
from thunkwright.passes.updates.forwarding import after_update
from thunkwright.passes.updates.regions import Region, access_of, one_box
from thunkwright.passes.updates.table import LEAST_ELEMENTS, is_update, narrow_updates


@narrow_updates.rule(ops.While)
def work_on_changes(b: Builder, instr: Instr) -> Instr | None:
    if not (loop := Loop.of(instr)):
        return None
    inner, changed = Builder(loop.body), False
    for step in _carried_steps(loop):
        inner.origin, inner.added = step, []
        if step in loop.body and (change := as_change(step)) and (new := _narrowed(inner, step, change)):
            loop.body.replace(step, new.instr)
            changed = True
        for added in reversed(inner.added):
            loop.body.prune(added)
    return instr if changed else None


def _carried_steps(loop: Loop) -> list[Instr]:
    """The elementwise ops that may make the next version of a large array of the state."""
    versions, steps = set[Instr](), []
    for x in loop.body.instructions:
        if not x.shape.is_array or x.shape.size < LEAST_ELEMENTS:
            continue
        if (index := state_index(x)) is not None:
            if not loop.is_invariant(index):
                versions.add(x)
        elif is_update(x) and x.operands[0] in versions:
            versions.add(x)
        elif isinstance(x.op, (ops.Select, *NEUTRAL)) and not versions.isdisjoint(x.operands):
            versions.add(x)
            steps.append(x)
    return steps


def _narrowed(b: Builder, step: Instr, change: Change) -> Array | None:
    reader = _Reader(b, change.between | {step})
    regions = [reader.region(place, step.shape.dims) for place in change.places]
    if 4 * sum(math.prod(region.contents) for region in regions) > step.shape.size:
        return None
    result = Array(b, change.whole)
    if change.neutral is not None:  # simplify drops this, but for + 0, which `signed_zeros` takes out
        result = result.apply(step.op, Array(b, b.constant(change.neutral)))
    for region in regions:
        if not (contents := reader.read(step, region)):
            return None
        result = region.write(result, contents)
    return result


class _Reader:
    """Reads parts of sparse arrays, and of what is computed from them, so that they are never made."""

    def __init__(self, b: Builder, between: frozenset[Instr]) -> None:
        self._b, self._between = b, between
        self._access = functools.cache(lambda update: access_of(b, update))
        self._parts: dict[tuple[Instr, Region], Array | None] = {}

    def region(self, place: Place, dims: ops.Dims) -> Region:
        x, along = place
        if not (one_hot := as_one_hot(x)):
            return self._access(x).region
        sizes = tuple(1 if d == along else size for d, size in enumerate(dims))
        return one_box(dims, sizes, {along: Array(self._b, one_hot[1])})

    def read(self, x: Instr, region: Region) -> Array | None:
        if (x, region) not in self._parts:
            self._parts[x, region] = self._read(x, region)
        return self._parts[x, region]

    def _read(self, x: Instr, region: Region) -> Array | None:
        if x in self._between:
            if is_update(x):
                before = self.read(x.operands[0], region)
                return before and after_update(self._b, x, self._access(x), region, before)
            if isinstance(x.op, ops.Elementwise):
                return _apply(x, [self.read(operand, region) for operand in x.operands])
        return region.read(Array(self._b, x))


def _apply(x: Instr, parts: list[Array | None]) -> Array | None:
    """The op of `x` on parts of its operands, if they could all be read."""
    found = [part for part in parts if part]
    if len(found) < len(parts):
        return None
    return found[0].build(x.op, *found[1:], shape=x.shape.with_dims(found[0].dims))
