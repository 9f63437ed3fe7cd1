"""A sequential loop with carried values, within one kernel. Its body is other kernels, loops and branches.

What it carries is the buffers of its state, which a target keeps as near as it can: a CPU in registers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic
from thunkwright.ir.dtypes import PRED, U32

Part = TypeVar("Part")  # a loop, a branch, or something to run
Place = TypeVar("Place")  # of a scalar that decides


class Turns(NamedTuple, Generic[Part, Place]):
    """Runs `body` `trip_count` times or, with none, for as long as `condition` leaves `predicate` true."""

    trip_count: int | None
    condition: Sequence[Part]
    predicate: Place | None
    body: Sequence[Part]


class Choice(NamedTuple, Generic[Part, Place]):
    """The selector is a pred (true is branch 0) or an s32 (out of range is the last branch)."""

    selector: Place
    branches: Sequence[Sequence[Part]]


class SequentialEmitter(ABC, Generic[Part, Place]):
    """A target says what its parts are, how to run one, and how to read a scalar."""

    fn: Function

    @abstractmethod
    def control_flow(self, part: Part) -> Turns[Part, Place] | Choice[Part, Place] | None: ...

    @abstractmethod
    def run_plain(self, part: Part) -> None: ...

    @abstractmethod
    def decide(self, place: Place) -> Value: ...

    @contextmanager
    def looping(self, part: Part) -> Iterator[None]:
        """Round a whole loop."""
        yield

    def end_turn(self, part: Part) -> None:
        return None

    def run(self, parts: Sequence[Part]) -> None:
        for part in parts:
            flow = self.control_flow(part)
            if isinstance(flow, Turns):
                with self.looping(part):
                    self._turns(part, flow)
            elif flow:
                self._choice(flow)
            else:
                self.run_plain(part)

    def _turns(self, part: Part, loop: Turns[Part, Place]) -> None:
        if loop.trip_count is not None:
            with self.fn.loop(0, loop.trip_count):
                self.run(loop.body)
                self.end_turn(part)
            return
        assert loop.predicate is not None
        with self.fn.repeat() as stop_if:
            self.run(loop.condition)
            stop_if(~self.decide(loop.predicate))
            self.run(loop.body)
            self.end_turn(part)

    def _choice(self, choice: Choice[Part, Place]) -> None:
        selector = self.decide(choice.selector)
        taken = intrinsic("umin", (~selector if selector.dtype is PRED else selector).to(U32), len(choice.branches) - 1)
        for number, branch in enumerate(choice.branches):
            with self.fn.when(taken.eq(number)):
                self.run(branch)
