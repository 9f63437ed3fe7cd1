"""A scheduled module as steps over buffers that have no addresses yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from thunkwright.ir import Instr, Shape


@dataclass(eq=False)
class Buffer:
    size: int
    kind: Literal["parameter", "result", "temp", "constant", "state"] = "temp"
    contents: NDArray[Any] | None = None
    _moved_to: "Buffer | None" = None

    @property
    def home(self) -> "Buffer":
        """The buffer whose memory this one uses."""
        buffer = self
        while buffer._moved_to:
            buffer = buffer._moved_to
        return buffer

    def move_into(self, other: "Buffer") -> None:
        self._moved_to = other.home


class View(NamedTuple):
    buffer: Buffer
    shape: Shape


@dataclass
class Compute:
    instr: Instr
    inputs: list[View]
    outputs: list[View]


@dataclass
class Move:
    name: str
    instr: Instr  # that needs the copy, or whose value it is
    source: View
    destination: View


@dataclass
class Loop:
    instr: Instr
    condition: list["Step"]
    body: list["Step"]
    predicate: View | None
    trip_count: int | None
    state: list[Buffer]  # of all that the loop writes, only these outlive a turn


@dataclass
class Branch:
    instr: Instr
    selector: View
    branches: list[list["Step"]]


Step = Compute | Move | Loop | Branch


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.condition + step.body)
        elif isinstance(step, Branch):
            for branch in step.branches:
                yield from walk(branch)


def accesses(step: Step) -> tuple[Sequence[View], Sequence[View]]:
    """What a step itself reads and writes, apart from the steps within it."""
    if isinstance(step, Compute):
        return step.inputs, step.outputs
    if isinstance(step, Move):
        return [step.source], [step.destination]
    view = step.predicate if isinstance(step, Loop) else step.selector
    return [view] if view else [], []
