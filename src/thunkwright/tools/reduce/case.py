"""A program with its arguments, and a draft of a smaller one."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from thunkwright import text
from thunkwright.ir import Builder, Computation, Instr, Module, Shape, dtypes, ops, verify

PLUMBING = (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement)
_LASTING_ATTRIBUTES = ("replica_count", "num_partitions")  # the module's others describe parameters that may go


@dataclass
class Case:
    text: str
    arguments: list[Any]  # one for each parameter
    donate: tuple[int, ...] = field(default=(), kw_only=True)


SomeCase = TypeVar("SomeCase", bound=Case)


def size(case: Case) -> tuple[int, ...]:
    """What every step has to lower. A computation counts once for each caller, so that inlining it is a gain."""
    module = text.parse(case.text)
    work: dict[Computation, int] = {}
    for computation in module.computations():
        instrs = [x for x in computation.instructions if not isinstance(x.op, PLUMBING)]
        work[computation] = len(instrs) + sum(work[callee] for x in instrs for callee in x.op.called)
    shapes = [x.shape for x in module.instructions()]
    return work[module.entry], len(shapes), sum(shape.bytes for shape in shapes), len(case.donate), len(case.text)


class Draft(Generic[SomeCase]):
    """A module to edit freely. `finish` clears away what is then unused, parameters included."""

    def __init__(self, case: SomeCase) -> None:
        self.case = case
        self.module = text.parse(case.text)
        self.entry = self.module.entry
        self.builder = Builder(self.entry)
        self.arguments = dict(zip(self.entry.parameters, case.arguments, strict=True))
        self._donated = [self.entry.parameters[number] for number in case.donate]

    def leaves(self, value: Instr) -> list[Instr]:
        parts = self.builder.unpack(value)
        return [leaf for part in parts for leaf in self.leaves(part)] if value.shape.is_tuple else parts

    def give(self, results: Iterable[Instr]) -> None:
        self.entry.root = self.builder.pack(results)

    def supply(self, shape: Shape, value: Any, name: str) -> Instr:
        """New parameters that hold `value`."""
        if shape.is_tuple:
            parts = enumerate(zip(shape.elements, value, strict=True))
            return self.builder.pack([self.supply(element, part, f"{name}_{i}") for i, (element, part) in parts])
        if shape.dtype is dtypes.TOKEN:
            return self.builder.add(ops.AfterAll())
        parameter = self.builder.parameter(shape, name)
        self.arguments[parameter] = value
        return parameter

    def finish(self) -> SomeCase:
        """Raises an `Error` if the edits have left the module invalid."""
        module, entry = self.module, self.entry
        module.uncalled = []
        for computation in module.computations():
            for instr in reversed(computation.instructions):
                is_spare = computation is entry or not isinstance(instr.op, ops.Parameter)
                if is_spare and not instr.users and instr is not computation.root and not instr.has_side_effect:
                    computation.remove(instr)
        kept = entry.parameters
        for number, parameter in enumerate(kept):
            entry.update(parameter, op=ops.Parameter(number))
        if not module.is_scheduled:
            first = [x for x in kept if not x.control_predecessors]
            entry.reorder(list(dict.fromkeys([*first, *entry.instructions])))
        module.attributes = {key: value for key, value in module.attributes.items() if key in _LASTING_ATTRIBUTES}
        verify(module)
        donate = tuple(number for number, parameter in enumerate(kept) if parameter in self._donated)
        arguments = [self.arguments[parameter] for parameter in kept]
        return dataclasses.replace(self.case, text=str(module), arguments=arguments, donate=donate)


def forward_elements(computation: Computation) -> None:
    """Let what reads an element of a `tuple` read its operand."""
    for instr in computation.instructions:
        match instr:
            case Instr(ops.GetTupleElement(index), [Instr(ops.Tuple(), elements)]):
                computation.replace_uses(instr, elements[index])


def instruction_count(module: Module) -> int:
    return sum(map(len, module.computations()))
