"""The axes of a loop. Each is a dimension of some of its arrays, which run along it in step through every turn."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from thunkwright.backends.cpu.cores.dimensions import batch_of_matrices, links
from thunkwright.ir import Instr, ops
from thunkwright.ir.graph import called_from
from thunkwright.passes.loop_state import Loop

Leaf = tuple[Instr, int]  # an array: the instruction, and which element if it gives a tuple
_Dimension = tuple[Instr, int, int]
_MOST_REPEATED_BYTES = 4096  # of an element of the state that every part would compute and keep
_DEEPEST = 5  # levels of calls, since each loop of a nest is examined with all that it holds
_PLUMBING = (ops.Parameter, ops.Tuple, ops.GetTupleElement, ops.While)


@dataclass
class Axis:
    """Its positions are called rows, whichever dimension of an array they lie along."""

    rows: int
    dimensions: dict[Leaf, int] = field(default_factory=dict)
    mixing: set[Instr] = field(default_factory=set)  # those that read across rows, and the inner loops that hold them
    made_whole: set[Instr] = field(default_factory=set)  # those that cannot make some rows without the others
    too_large_to_repeat: set[int] = field(default_factory=set)  # elements of the state that change, and have no rows
    is_usable: bool = True

    @property
    def is_free(self) -> bool:
        """Whether the loop can be divided along it as it stands."""
        return not self.mixing and not self.too_large_to_repeat


def instructions_within(loop: Loop) -> list[Instr]:
    """Those of its inner loops too."""
    found = [*loop.condition.instructions, *loop.body.instructions]
    for instr in found:
        if isinstance(instr.op, ops.While):
            found += [*instr.op.condition.instructions, *instr.op.body.instructions]
    return found


def may_be_divided(loop: Loop) -> bool:
    """Whether it is all pure ops on arrays, in a few levels of plain loops, with no annotation for the scheduler."""
    if loop.instr.has_side_effect or "frontend_attributes" in loop.instr.attributes:
        return False
    level = list(loop.instr.op.called)
    for _ in range(_DEEPEST):
        level = list(dict.fromkeys(callee for each in level for x in each.callers for callee in x.op.called))
    if level:
        return False
    for instr in (x for computation in called_from(loop.instr.op.called) for x in computation.instructions):
        arrays = instr.shape.elements if instr.shape.is_tuple else [instr.shape]
        is_foreign = isinstance(instr.op, ops.CustomCall | ops.Fusion | ops.DeviceOp) and not batch_of_matrices(instr)
        is_tangled = isinstance(instr.op, ops.While) and not Loop.of(instr)
        if is_foreign or is_tangled or not arrays or not all(x.is_array and x.size for x in arrays):
            return False
    return True


def axes_of(loop: Loop) -> list[Axis]:
    """Those that run through state which the loop changes."""
    instrs, sets = instructions_within(loop), _Sets()
    for first, second in _pairs(loop, instrs):
        sets.join(first, second)
    [state] = loop.body.parameters
    axes = {
        sets.find((state, element, d)): Axis(size)
        for element, shape in enumerate(state.shape.elements)
        for d, size in enumerate(shape.dims)
        if 1 < size < 1 << 31 and not loop.is_invariant(element)
    }
    callers = {callee: x for x in instrs if isinstance(x.op, ops.While) for callee in x.op.called}
    for instr in instrs:
        for dimension in _dimensions(instr):
            if axis := axes.get(sets.find(dimension)):
                axis.is_usable &= axis.dimensions.setdefault(dimension[:2], dimension[2]) == dimension[2]
        if isinstance(instr.op, _PLUMBING):
            continue
        linked = links(instr)
        for number, operand in enumerate(instr.operands):
            for dimension in _dimensions(operand):
                if (axis := axes.get(sets.find(dimension))) and (number, dimension[2]) not in [x[:2] for x in linked]:
                    holder: Instr | None = instr
                    while holder:
                        axis.mixing.add(holder)
                        holder = callers.get(holder.parent)
        for dimension in _dimensions(instr):
            if (axis := axes.get(sets.find(dimension))) and not _makes_rows_apart(instr, dimension[2], linked):
                axis.made_whole.add(instr)
                axis.is_usable &= instr.shape.is_array
    large = [n for n, x in enumerate(loop.initial) if x.shape.bytes > _MOST_REPEATED_BYTES and not loop.is_invariant(n)]
    for axis in axes.values():
        axis.too_large_to_repeat = {n for n in large if (state, n) not in axis.dimensions}
    return [axis for axis in axes.values() if axis.is_usable]


def _makes_rows_apart(instr: Instr, dimension: int, linked: list[tuple[int, int, int]]) -> bool:
    if isinstance(instr.op, ops.Iota):
        return instr.op.iota_dimension != dimension
    return isinstance(instr.op, ops.Broadcast) or any(dimension == d for _, _, d in linked)


def _dimensions(instr: Instr) -> Iterator[_Dimension]:
    for element, shape in enumerate(instr.shape.elements if instr.shape.is_tuple else [instr.shape]):
        yield from ((instr, element, d) for d in range(shape.rank))


def _pairs(loop: Loop, instrs: list[Instr]) -> Iterator[tuple[_Dimension, _Dimension]]:
    def same(*tuples: Instr) -> Iterator[tuple[_Dimension, _Dimension]]:
        return ((first, (other, *first[1:])) for first in _dimensions(tuples[0]) for other in tuples[1:])

    yield from same(loop.body.root, *loop.body.parameters, *loop.condition.parameters)
    for instr in instrs:
        op, operands = instr.op, instr.operands
        if isinstance(op, ops.Tuple):
            yield from (((instr, element, d), (operands[element], 0, d)) for _, element, d in _dimensions(instr))
        elif isinstance(op, ops.GetTupleElement):
            yield from (((instr, 0, d), (operands[0], op.index, d)) for d in range(instr.shape.rank))
        elif isinstance(op, ops.While):
            yield from same(instr, *operands, op.body.root, *op.body.parameters, *op.condition.parameters)
        elif not isinstance(op, ops.Parameter):
            for number, source, d in links(instr):
                results = range(len(instr.shape.elements) or 1)
                yield from (((instr, element, d), (operands[number], 0, source)) for element in results)


class _Sets:
    """Disjoint sets, each known by one of its members."""

    def __init__(self) -> None:
        self._parents: dict[_Dimension, _Dimension] = {}

    def find(self, member: _Dimension) -> _Dimension:
        path = []
        while member in self._parents:
            path.append(member)
            member = self._parents[member]
        self._parents |= dict.fromkeys(path, member)
        return member

    def join(self, first: _Dimension, second: _Dimension) -> None:
        if (first := self.find(first)) != (second := self.find(second)):
            self._parents[first] = second
