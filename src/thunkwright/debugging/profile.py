"""What the profiler found."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from thunkwright.debugging.callers import Path
from thunkwright.ir import Instr, Module
from thunkwright.text.sources import SourceLine
from thunkwright.thunks.tree import Thunk

Key = TypeVar("Key", bound=Hashable)


class Ceilings(NamedTuple):
    """What this machine was measured to do each second, with the program's threads."""

    flops: float  # in f32 multiply-adds, which count as two
    bytes: float  # to and from main memory


class Work(NamedTuple):
    """Totals for one call of the program. Flops and bytes are 0 where they are not known."""

    seconds: float = 0
    flops: float = 0
    bytes: float = 0
    f32_flops: float = 0  # the flops, with those on wider types counted as often as they are wider
    uncounted_seconds: float = 0  # spent within a kernel, in loops and branches that ran an unknown number of times

    @staticmethod
    def total(parts: Iterable["Work"]) -> "Work":
        return Work(*map(sum, zip(*parts, strict=True)))

    def times(self, count: float) -> "Work":
        return Work(*(amount * count for amount in self))

    @property
    def is_counted(self) -> bool:
        """Whether the flops and bytes of most of its time are known."""
        return 2 * self.uncounted_seconds <= self.seconds

    def per_second(self, amount: float) -> float:
        """An amount of its work, over the time whose work is known."""
        seconds = self.seconds - self.uncounted_seconds
        return amount / seconds if seconds > 0 else 0

    def of_ceilings(self, ceilings: Ceilings) -> tuple[float, float]:
        """The fractions of the machine's arithmetic and memory speed that it reached."""
        return self.per_second(self.f32_flops) / ceilings.flops, self.per_second(self.bytes) / ceilings.bytes


class Share(NamedTuple):
    """One op's part of a thunk. The thunk's time is measured, and divided among its ops by their estimated costs."""

    op: str
    instr: Instr | None
    source: SourceLine | None  # in the Python program, or else in the text that was compiled
    work: Work
    step: Instr | None = None  # its fusion, or itself if it is in none. A loop that is one kernel has several
    stack: Path = ()
    scope: Path = ()


def grouped(shares: Iterable[Share], key: Callable[[Share], Key]) -> dict[Key, Work]:
    """Totals, the slowest first."""
    groups: dict[Key, list[Work]] = {}
    for share in shares:
        groups.setdefault(key(share), []).append(share.work)
    return dict(sorted(((name, Work.total(parts)) for name, parts in groups.items()), key=lambda x: -x[1].seconds))


@dataclass(frozen=True)
class ThunkTime:
    thunk: Thunk  # a Launch, a Copy or a HostCall
    runs: float  # in one call
    work: Work
    shares: tuple[Share, ...]  # the largest first


class Event(NamedTuple):
    """A stretch of a timeline, in nanoseconds of the monotonic clock."""

    thunk: Thunk | None  # None: a whole call, or the part of one between two calls to Python
    lane: str
    start: int
    end: int
    is_task: bool  # one of the tasks into which a launch is divided


@dataclass(frozen=True)
class Profile:
    """Means over `calls` calls, and over devices. Its text is a table."""

    module: Module = field(repr=False)
    calls: int
    seconds: float  # of one call, without the checks of its arguments
    thunks: list[ThunkTime] = field(repr=False)  # those that ran, the slowest first
    events: list[Event] = field(repr=False)
    ceilings: Ceilings

    @property
    def total_seconds(self) -> float:
        return self.calls * self.seconds

    @property
    def _shares(self) -> list[Share]:
        return [share for thunk in self.thunks for share in thunk.shares]

    @property
    def by_line(self) -> dict[SourceLine | None, Work]:
        """The slowest first."""
        return grouped(self._shares, lambda share: share.source)

    @property
    def by_op(self) -> dict[str, Work]:
        """The slowest first."""
        return grouped(self._shares, lambda share: share.op)

    @property
    def by_stack(self) -> dict[Path, Work]:
        """By the Python functions that made an op, the outermost first, and its primitive. The slowest first."""
        return grouped(self._shares, lambda share: share.stack)

    @property
    def by_scope(self) -> dict[Path, Work]:
        """By the parts of an op's name: jitted functions, named scopes and its primitive. The slowest first."""
        return grouped(self._shares, lambda share: share.scope)

    def table(self, rows: int = 12) -> str:
        """By line, call stack, named scope, op and kernel, with the `rows` slowest of each."""
        from thunkwright.debugging.tables import profile_table  # it imports this module

        return profile_table(self, rows)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON that Perfetto opens."""
        from thunkwright.debugging.traces import trace_text

        with open(path, "w", encoding="utf-8") as file:
            file.write(trace_text([self]))

    def __str__(self) -> str:
        return self.table()
