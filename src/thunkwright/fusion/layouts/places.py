"""The arrays whose layout may be chosen, and how a choice is written into the module."""

from dataclasses import dataclass, field

from thunkwright.analysis.loops import known_trip_count, state_index
from thunkwright.analysis.parts import is_shared_access
from thunkwright.fusion.stages import Stage, StageFinder, is_fusible
from thunkwright.ir import Builder, Computation, Instr, Layout, Shape, ops
from thunkwright.ir.ops.control import UNDEFINED

_SMALL = 64  # elements, which may well stay in registers
_USUAL_TURNS = 16  # of a loop that does not say


@dataclass(eq=False)
class Place:
    """Values that must lie alike: one array, with its updates in place and its next value in a loop's state."""

    values: list[Instr]
    last: int | None = None  # the dimension that moves to the end, if any
    state_numbers: list[int] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.values[0].shape

    @property
    def layout(self) -> Layout | None:
        others = (d for d in reversed(range(self.shape.rank)) if d != self.last)
        return None if self.last is None else Layout((self.last, *others))

    def move_last(self, dimension: int) -> None:
        is_last_already = all(size == 1 for size in self.shape.dims[dimension + 1 :])
        self.last = None if is_last_already else dimension


class Places:
    """Those of one computation, which is the body of `loop` if there is one."""

    def __init__(self, computation: Computation, found: StageFinder, loop: Instr | None) -> None:
        self._computation, self._found = computation, found
        self._loop = loop if loop and _has_plain_state(loop) else None
        self.turns = (loop and known_trip_count(loop)) or _USUAL_TURNS
        made = [root for stage in found.stages if _may_write_any_way(stage) for root in stage.roots]
        state = self._state()
        places = {x: Place([x]) for x in (*made, *state) if self._may_lie_any_way(x)}
        ties = [pair for stage in found.stages for pair in zip(stage.roots, stage.updated, strict=False)]
        ties += [(read, computation.root.operands[number]) for read, number in state.items()]
        fixed = {x for stage in found.stages if stage.kind == "matmul" for x in _fixed_operands(stage)}
        for first, second in ties:
            if first not in places or second not in places:
                fixed.update((first, second))
            elif (kept := places[first]) is not (dropped := places[second]):
                kept.values += dropped.values
                places |= dict.fromkeys(dropped.values, kept)
        free_numbers = set(state.values())
        for number, value in enumerate(computation.root.operands if self._loop else ()):
            if value in places and number in free_numbers:
                places[value].state_numbers.append(number)
            else:
                fixed.add(value)
        self.of = {x: place for x, place in places.items() if fixed.isdisjoint(place.values)}

    def _state(self) -> dict[Instr, int]:
        """The reads of the elements that the condition leaves alone."""
        if not self._loop:
            return {}
        condition, body = self._loop.op.called
        tested = set(map(state_index, condition.parameters[0].users))
        numbers = {read: state_index(read) for read in body.parameters[0].users}
        return {read: number for read, number in numbers.items() if number is not None and number not in tested}

    def _may_lie_any_way(self, x: Instr) -> bool:
        shape, root = x.shape, self._computation.root
        if not shape.is_array or shape.layout or shape.size <= _SMALL or max(shape.dims) == shape.size or x is root:
            return False
        if any(is_shared_access(user) and user.operands[0] is x for user in x.users):
            return False
        return all(
            (is_fusible(user) and user not in self._found.aliases) or (user is root and self._loop) for user in x.users
        )

    def write(self) -> None:
        changed = {x: place for x, place in self.of.items() if place.layout}
        for x, place in changed.items():
            self._computation.update(x, shape=x.shape._replace(layout=place.layout))
        for variadic in {x.operands[0] for x in changed if is_fusible(x) and isinstance(x.op, ops.GetTupleElement)}:
            shapes = list(variadic.shape.elements)
            for element in variadic.users:
                assert isinstance(element.op, ops.GetTupleElement)
                shapes[element.op.index] = element.shape
            self._computation.update(variadic, shape=Shape.tuple_of(shapes))
        if numbers := sorted({number for place in changed.values() for number in place.state_numbers}):
            assert self._loop is not None
            _lay_out_state(self._loop, numbers)


def _may_write_any_way(stage: Stage) -> bool:
    """A copy is there to give its operand one certain layout."""
    return stage.kind not in ("matmul", "prefix") and not any(isinstance(x.op, ops.Copy) for x in stage.roots)


def _fixed_operands(matmul: Stage) -> list[Instr]:
    """All but a left operand that the micro-kernels read one element at a time, through any strides."""
    column = matmul.variables[len(matmul.dims) - 1]
    return [
        source
        for source, indices in matmul.reads.items()
        if source.shape.dtype is not matmul.main.shape.dtype
        or any(column in i.variables or not i.is_linear for index in indices for i in index)
    ]


def _has_plain_state(loop: Instr) -> bool:
    condition, body = loop.op.called
    wholes = loop, *body.parameters, *condition.parameters
    is_built = isinstance(loop.operands[0].op, ops.Tuple) and isinstance(body.root.op, ops.Tuple)
    is_read_in_parts = all(isinstance(user.op, ops.GetTupleElement) for whole in wholes for user in whole.users)
    return is_built and is_read_in_parts and loop is not loop.parent.root


def _lay_out_state(loop: Instr, numbers: list[int]) -> None:
    """The loop's caller, which is fused after its body, copies these elements on their way in and out."""
    (condition, body), outer = loop.op.called, loop.parent
    b, initial = Builder(outer, loop), list(loop.operands[0].operands)
    shape = Shape.tuple_of(x.shape for x in body.root.operands)
    for whole in loop, body.root, *body.parameters, *condition.parameters:
        whole.parent.update(whole, shape=shape)
    for number in numbers:
        way_in = (UNDEFINED,) if initial[number].op == UNDEFINED else (ops.Copy(), initial[number])
        initial[number] = b.add(*way_in, shape=shape.elements[number])
    old_start = loop.operands[0]
    outer.update(loop, operands=[b.pack(initial)])
    outer.prune(old_start)
    for result in list(loop.users):
        if isinstance(result.op, ops.GetTupleElement) and result.op.index in numbers:
            outer.replace_uses(result, b.add(ops.Copy(), result, shape=result.shape))
            outer.update(result, shape=shape.elements[result.op.index])
