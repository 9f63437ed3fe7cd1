"""What the profiler found."""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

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

    @staticmethod
    def total(parts: Iterable["Work"]) -> "Work":
        return Work(*map(sum, zip(*parts, strict=True)))

    def times(self, count: float) -> "Work":
        return Work(*(amount * count for amount in self))

    def of_ceilings(self, ceilings: Ceilings) -> tuple[float, float]:
        """The fractions of the machine's arithmetic and memory speed that it reached."""
        seconds = self.seconds or float("inf")
        return self.f32_flops / seconds / ceilings.flops, self.bytes / seconds / ceilings.bytes


class Share(NamedTuple):
    """One op's part of a thunk. The thunk's time is measured, and divided among its ops by their estimated costs."""

    op: str
    instr: Instr | None
    source: SourceLine | None  # in the Python program, or else in the text that was compiled
    work: Work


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

    def table(self, rows: int = 12) -> str:
        """By line, by op and by kernel, with at most `rows` rows for each."""
        from thunkwright.debugging.tables import profile_table  # it imports this module

        return profile_table(self, rows)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON that Perfetto opens."""
        from thunkwright.debugging.traces import trace_text

        with open(path, "w", encoding="utf-8") as file:
            file.write(trace_text([self]))

    def __str__(self) -> str:
        return self.table()
