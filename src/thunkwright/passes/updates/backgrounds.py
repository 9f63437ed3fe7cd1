"""What an array holds in all but a few places."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright import interpreter
from thunkwright.ir import Builder, Computation, Instr, ops
from thunkwright.passes.algebra.table import as_broadcast, integer_range, uniform
from thunkwright.passes.reproducible import is_approximated
from thunkwright.passes.updates.table import is_update

_MOST_PLACES = 8  # each is read through every other
_DEEPEST = 24
NEUTRAL: dict[type[ops.Op], int] = {ops.Add: 0, ops.Subtract: 0, ops.Or: 0, ops.Xor: 0, ops.Multiply: 1, ops.Divide: 1}

Place = tuple[Instr, int]  # an update, or a test of an iota with the array's dimension that it runs along


@dataclass(frozen=True)
class Sparse:
    """An array that holds `background` except at `places`."""

    background: NDArray[Any]
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Change:
    """An array that is `whole` except at `places`, but for an op with a `neutral` operand, if there is one.

    The ops `between` make it, and are not needed once it is made place by place.
    """

    whole: Instr
    neutral: NDArray[Any] | None
    places: tuple[Place, ...]
    between: frozenset[Instr]


def as_change(step: Instr) -> Change | None:
    known: dict[Instr, Sparse | None] = {}
    if isinstance(step.op, ops.Select):
        which = _as_sparse(step.operands[0], known)
        if which and which.places:
            return Change(step.operands[1 if which.background else 2], None, which.places, _found(known))
        return None
    (x, y), neutral = step.operands, NEUTRAL[type(step.op)]
    if step.shape.dtype.is_complex and neutral:  # inf * (1 + 0j) has a NaN
        return None
    for whole, part in [(x, y)] if isinstance(step.op, ops.Subtract | ops.Divide) else [(x, y), (y, x)]:
        if (sparse := _as_sparse(part, known)) and sparse.places and sparse.background == neutral:
            return Change(whole, sparse.background, sparse.places, _found(known) - {whole})
    return _as_rejoined(step) if isinstance(step.op, ops.Add) else None


def _found(known: dict[Instr, Sparse | None]) -> frozenset[Instr]:
    return frozenset(x for x, sparse in known.items() if sparse)


def _as_rejoined(step: Instr) -> Change | None:
    """The gradient of a guarded update: an array is split by a test, the parts are updated, and they are added."""
    between, terms, pending = set[Instr](), list[Instr](), [step]
    while pending and len(between) < _DEEPEST:
        if isinstance((x := pending.pop()).op, ops.Add) or is_update(x):
            between.add(x)
            pending += x.operands[: 1 if is_update(x) else 2]
        elif not _is_zero(x):
            terms.append(x)
    if pending or len(terms) != 2 or not all(isinstance(x.op, ops.Select) for x in terms):
        return None
    (test, kept, rest), (other_test, *others) = sorted((x.operands for x in terms), key=lambda xs: _is_zero(xs[1]))
    places = tuple((x, 0) for x in step.parent.instructions if x in between and is_update(x))
    is_split = test is other_test and _is_zero(rest) and _is_zero(others[0]) and others[1] is kept
    if not is_split or test.shape.dims != step.shape.dims or len(places) > _MOST_PLACES:
        return None
    return Change(kept, uniform(rest), places, frozenset([*between, *terms]))


def _is_zero(x: Instr) -> bool:
    """+0, and not -0."""
    return (value := uniform(x)) is not None and not any(value.tobytes())


def _as_sparse(x: Instr, known: dict[Instr, Sparse | None], depth: int = 0) -> Sparse | None:
    if x not in known:
        found = _find_sparse(x, known, depth + 1) if depth < _DEEPEST else None
        known[x] = found if found and len(found.places) <= _MOST_PLACES else None
    return known[x]


def _find_sparse(x: Instr, known: dict[Instr, Sparse | None], depth: int) -> Sparse | None:
    if (value := uniform(x)) is not None:
        return Sparse(value, ())
    if is_update(x):
        base = _as_sparse(x.operands[0], known, depth)
        return base and Sparse(base.background, (*base.places, (x, 0)))
    if broadcast := as_broadcast(x):
        source = _as_sparse(broadcast[0], known, depth)
        if not source or any(is_update(place) for place, _ in source.places):
            return None
        return Sparse(source.background, tuple((place, broadcast[1][d]) for place, d in source.places))
    if one_hot := as_one_hot(x):
        return Sparse(np.array(isinstance(x.op, ops.Compare) and x.op.direction == "NE"), ((x, one_hot[0]),))
    if not isinstance(x.op, ops.Elementwise) or is_approximated(x):
        return None
    operands = []
    for operand in x.operands:
        if operand.shape.dims != x.shape.dims or not (sparse := _as_sparse(operand, known, depth)):
            return None
        operands.append(sparse)
    places = dict.fromkeys(place for sparse in operands for place in sparse.places)
    return Sparse(_on_scalars(x, [sparse.background for sparse in operands]), tuple(places))


def _on_scalars(x: Instr, values: list[NDArray[Any]]) -> NDArray[Any]:
    b = Builder(Computation("background"))
    scalar = b.add(x.op, *map(b.constant, values), shape=x.shape.with_dims(()))
    return np.asarray(interpreter.evaluate_instr(scalar, values))


def as_one_hot(x: Instr) -> tuple[int, Instr] | None:
    """The dimension and the index, if `x` tests whether an element's index along a dimension is a certain one."""
    if not isinstance(x.op, ops.Compare) or x.op.direction not in ("EQ", "NE"):
        return None
    for counter, other in (x.operands, x.operands[::-1]):
        index = as_broadcast(other)
        if isinstance(counter.op, ops.Iota) and counter.shape.dtype.is_integer and index and not index[1]:
            along = counter.op.iota_dimension
            return (along, index[0]) if x.shape.dims[along] <= integer_range(counter.shape.dtype)[1] else None
    return None
