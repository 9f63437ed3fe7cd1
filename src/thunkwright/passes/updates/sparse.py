"""In a loop, an op whose other operand is neutral in all but a few places is done in those places alone."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright import interpreter
from thunkwright.analysis.loops import state_index
from thunkwright.ir import Builder, Computation, Instr, ops
from thunkwright.passes.algebra.table import as_broadcast, integer_range, uniform
from thunkwright.passes.expand.arrays import Array
from thunkwright.passes.loop_state import Loop
from thunkwright.passes.reproducible import is_approximated
from thunkwright.passes.updates.forwarding import after_update
from thunkwright.passes.updates.regions import Region, access_of, one_box
from thunkwright.passes.updates.table import LEAST_ELEMENTS, is_update, narrow_updates

_MOST_PLACES = 8  # each is read through every other
_DEEPEST = 24
_NEUTRAL: dict[type[ops.Op], int] = {ops.Add: 0, ops.Subtract: 0, ops.Or: 0, ops.Xor: 0, ops.Multiply: 1, ops.Divide: 1}
_ONE_SIDED = (ops.Subtract, ops.Divide)


@dataclass(frozen=True)
class _Sparse:
    """An array that holds `background` except at `places`, which are updates and comparisons of an iota."""

    background: NDArray[Any]
    places: tuple[tuple[Instr, int], ...]  # with the array's dimension that the iota runs along


@narrow_updates.rule(ops.While)
def work_on_changes(b: Builder, instr: Instr) -> Instr | None:
    if not (loop := Loop.of(instr)):
        return None
    steps = [x for x in _carried_steps(loop) if _split(x)]
    inner, changed = Builder(loop.body), False
    for step in steps:
        inner.origin, inner.added = step, []
        if new := _narrowed(inner, step):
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
        elif isinstance(x.op, (ops.Select, *_NEUTRAL)) and not versions.isdisjoint(x.operands):
            versions.add(x)
            steps.append(x)
    return steps


def _split(step: Instr) -> tuple[Instr, _Sparse] | None:
    """The operand that `step` leaves as it is in most places, and the operand that tells where it does not."""
    if isinstance(step.op, ops.Select):
        which = _as_sparse(step.operands[0], {})
        return (step.operands[1 if which.background else 2], which) if which and which.places else None
    x, y = step.operands
    for whole, part in [(x, y)] if isinstance(step.op, _ONE_SIDED) else [(x, y), (y, x)]:
        sparse = _as_sparse(part, {})
        if sparse and sparse.places and sparse.background == _NEUTRAL[type(step.op)]:
            is_exact = not step.shape.dtype.is_complex or _NEUTRAL[type(step.op)] == 0  # inf * (1 + 0j) has a NaN
            return (whole, sparse) if is_exact else None
    return None


def _narrowed(b: Builder, step: Instr) -> Array | None:
    if not (found := _split(step)):
        return None
    whole, sparse = found
    reader = _Reader(b)
    regions = [reader.region(place, step.shape.dims) for place in sparse.places]
    if 4 * sum(math.prod(region.contents) for region in regions) > step.shape.size:
        return None
    result = Array(b, whole)
    if not isinstance(step.op, ops.Select):  # simplify drops this, but for + 0, which `signed_zeros` takes out
        result = result.apply(step.op, Array(b, b.constant(sparse.background)))
    for region in regions:
        parts = [region.read(Array(b, x)) if x is whole else reader.read(x, region) for x in step.operands]
        if not (contents := _apply(step, parts)):
            return None
        result = region.write(result, contents)
    return result


def _as_sparse(x: Instr, known: dict[Instr, _Sparse | None], depth: int = 0) -> _Sparse | None:
    if x not in known:
        found = _find_sparse(x, known, depth + 1) if depth < _DEEPEST else None
        known[x] = found if found and len(found.places) <= _MOST_PLACES else None
    return known[x]


def _find_sparse(x: Instr, known: dict[Instr, _Sparse | None], depth: int) -> _Sparse | None:
    if (value := uniform(x)) is not None:
        return _Sparse(value, ())
    if is_update(x):
        base = _as_sparse(x.operands[0], known, depth)
        return base and _Sparse(base.background, (*base.places, (x, 0)))
    if broadcast := as_broadcast(x):
        source = _as_sparse(broadcast[0], known, depth)
        if not source or any(is_update(place) for place, _ in source.places):
            return None
        return _Sparse(source.background, tuple((place, broadcast[1][d]) for place, d in source.places))
    if one_hot := _as_one_hot(x):
        return _Sparse(np.array(isinstance(x.op, ops.Compare) and x.op.direction == "NE"), ((x, one_hot[0]),))
    if not isinstance(x.op, ops.Elementwise) or is_approximated(x):
        return None
    operands = []
    for operand in x.operands:
        if operand.shape.dims != x.shape.dims or not (sparse := _as_sparse(operand, known, depth)):
            return None
        operands.append(sparse)
    places = dict.fromkeys(place for sparse in operands for place in sparse.places)
    return _Sparse(_on_scalars(x, [sparse.background for sparse in operands]), tuple(places))


def _on_scalars(x: Instr, values: list[NDArray[Any]]) -> NDArray[Any]:
    b = Builder(Computation("background"))
    scalar = b.add(x.op, *map(b.constant, values), shape=x.shape.with_dims(()))
    return np.asarray(interpreter.evaluate_instr(scalar, values))


def _as_one_hot(x: Instr) -> tuple[int, Instr] | None:
    """The dimension and the index, if `x` tests whether an element's index along a dimension is a certain one."""
    if not isinstance(x.op, ops.Compare) or x.op.direction not in ("EQ", "NE"):
        return None
    for counter, other in (x.operands, x.operands[::-1]):
        index = as_broadcast(other)
        if isinstance(counter.op, ops.Iota) and counter.shape.dtype.is_integer and index and not index[1]:
            along = counter.op.iota_dimension
            return (along, index[0]) if x.shape.dims[along] <= integer_range(counter.shape.dtype)[1] else None
    return None


class _Reader:
    """Reads parts of sparse arrays, and of what is computed from them, so that they are never made."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._access = functools.cache(lambda update: access_of(b, update))
        self._sparse: dict[Instr, _Sparse | None] = {}
        self._parts: dict[tuple[Instr, Region], Array | None] = {}

    def region(self, place: tuple[Instr, int], dims: ops.Dims) -> Region:
        x, along = place
        if not (one_hot := _as_one_hot(x)):
            return self._access(x).region
        sizes = tuple(1 if d == along else size for d, size in enumerate(dims))
        return one_box(dims, sizes, {along: Array(self._b, one_hot[1])})

    def read(self, x: Instr, region: Region) -> Array | None:
        if (x, region) not in self._parts:
            self._parts[x, region] = self._read(x, region)
        return self._parts[x, region]

    def _read(self, x: Instr, region: Region) -> Array | None:
        if _as_sparse(x, self._sparse):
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
