"""Which kernels of a sequence run side by side, so that they share one barrier and fill each other's idle threads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from thunkwright.fusion import costs
from thunkwright.scheduling.buffers.steps import Buffer

_TINY = 300  # cycles, which are not worth handing to another thread
_BRIEF = 10  # launches. A kernel that takes longer, on all threads, gains nothing from company
_FURTHEST = 4  # waves that a kernel may move ahead, which makes its results live longer
_MOST_MEMBERS = 32
_EARLY_BYTES_PER_THREAD = 256 << 10  # of results that are made sooner than they would have been, in one wave


class Work(NamedTuple):
    reads: Sequence[Buffer] = ()
    writes: Sequence[Buffer] = ()
    tasks: int = 1
    cycles: float | None = None  # None if nothing may run beside it, or move past it


@dataclass
class _Wave:
    members: list[int] = field(default_factory=list)
    early_bytes: int = 0
    has_long_member: bool = False


def arrange(works: Sequence[Work], threads: int) -> Iterator[list[int]]:
    """Their numbers, in groups that run in turn. No member of a group touches what another writes."""
    for wave in _waves(works, threads):
        others = [number for number in wave.members if (works[number].cycles or 0) > _TINY]
        together = others if _is_faster_together([works[number] for number in others], threads) else []
        yield from ([number] for number in wave.members if number not in together)
        if together:
            yield together


def _waves(works: Sequence[Work], threads: int) -> list[_Wave]:
    """Each goes into the earliest wave within reach that follows all that it depends on."""
    waves: list[_Wave] = []
    after_writers: dict[Buffer, int] = {}  # the first wave that may read a buffer
    after_users: dict[Buffer, int] = {}  # and the first that may write it
    after_fence, room = 0, threads * _EARLY_BYTES_PER_THREAD
    for number, work in enumerate(works):
        if work.cycles is None:
            waves.append(_Wave([number]))
            after_fence = len(waves)
            continue
        is_long = work.tasks >= threads and work.cycles > _BRIEF * costs.launch(threads)
        new_bytes = 0 if is_long else sum(x.size for x in work.writes if x.kind == "temp" and x not in after_users)
        earliest = max(
            after_fence,
            len(waves) - (1 if is_long else _FURTHEST),
            *(after_writers.get(x, 0) for x in work.reads),
            *(after_users.get(x, 0) for x in work.writes),
        )
        with_room = (
            place
            for place, wave in enumerate(waves[earliest:], earliest)
            if len(wave.members) < _MOST_MEMBERS
            and wave.early_bytes + new_bytes <= room
            and not (is_long and wave.has_long_member)
        )
        place = next(with_room, len(waves))
        if place == len(waves):
            waves.append(_Wave())
        else:
            waves[place].early_bytes += new_bytes
        waves[place].members.append(number)
        waves[place].has_long_member |= is_long
        after_writers |= dict.fromkeys(work.writes, place + 1)
        after_users |= {x: max(after_users.get(x, 0), place + 1) for x in (*work.reads, *work.writes)}
    return waves


def _is_faster_together(works: Sequence[Work], threads: int) -> bool:
    if len(works) < 2 or any(work.tasks > 1 for work in works):
        return len(works) > 1
    cycles = [work.cycles or 0 for work in works]
    return sum(cycles) - max(cycles) > 2 * costs.launch(min(threads, len(works)))  # their data changes cores too


def deal(task_counts: Sequence[int], threads: int) -> list[tuple[int, int] | None]:
    """The member and the task for each task of a joint launch, in equal ranges for the threads. None fills a range up.

    A member with a task for every thread gives each the ones that it would get alone, so that data stays where it is.
    The other members' tasks may be long, so they come first.
    """
    ranges: list[list[tuple[int, int] | None]] = [[] for _ in range(min(threads, sum(task_counts)))]
    few = [(member, task) for member, count in enumerate(task_counts) if count < threads for task in range(count)]
    for thread, own in enumerate(ranges):
        own += few[thread :: len(ranges)]
        for member, count in enumerate(task_counts):
            if count >= threads:
                own += [(member, task) for task in range(count * thread // threads, count * (thread + 1) // threads)]
    longest = max(map(len, ranges))
    return [entry for own in ranges for entry in own + [None] * (longest - len(own))]
