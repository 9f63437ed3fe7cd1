"""A profile, as the page's tables and its timeline."""

import bisect
import itertools
from collections import defaultdict
from typing import Any

from thunkwright.debugging.profile import Ceilings, Event, Profile, ThunkTime, Work
from thunkwright.debugging.report.graph import Graph
from thunkwright.text.sources import SourceLine
from thunkwright.thunks.tree import Copy, HostCall

_MOST_EVENTS = 20_000


def describe(profile: Profile, graph: Graph) -> dict[str, Any]:
    def row(work: Work, **about: Any) -> dict[str, Any]:
        return about | _figures(work, profile.ceilings)

    by_instr: dict[tuple[int | None, str, bool], list[ThunkTime]] = defaultdict(list)  # which may have several kernels
    slowest_node: dict[SourceLine | None, int | None] = {}
    for time in profile.thunks:
        by_instr[graph.number(time.thunk.instr), graph.title(time.thunk), isinstance(time.thunk, Copy)].append(time)
    shares = [(share, time.thunk) for time in profile.thunks for share in time.shares]
    for share, thunk in sorted(shares, key=lambda pair: pair[0].work.seconds):
        slowest_node[share.source] = graph.number(thunk.instr)
    thunks = [
        row(Work.total(time.work for time in parts), node=node, name=name, isCopy=is_copy, runs=parts[0].runs)
        for (node, name, is_copy), parts in by_instr.items()
    ]
    return {
        "calls": profile.calls,
        "seconds": profile.seconds,
        "runs": sum(time.runs for time in profile.thunks),
        "ceilings": profile.ceilings._asdict(),
        "total": row(Work.total(time.work for time in profile.thunks)),
        "thunks": sorted(thunks, key=lambda each: -each["seconds"]),
        "lines": [
            row(work, source=graph.source_number(x), node=slowest_node[x]) for x, work in profile.by_line.items()
        ],
        "ops": [row(work, name=op) for op, work in profile.by_op.items()],
        **_timeline(profile.events, graph),
    }


def _figures(work: Work, ceilings: Ceilings) -> dict[str, float]:
    of_flops, of_bytes = work.of_ceilings(ceilings)
    return {"seconds": work.seconds, "flops": work.flops, "bytes": work.bytes, "ofFlops": of_flops, "ofBytes": of_bytes}


def _timeline(events: list[Event], graph: Graph) -> dict[str, Any]:
    """One call: a lane for each device's thunks, and under those a lane for each thread's tasks."""
    calls = _calls(events)
    shown = [event for event in (_typical(calls) if calls else events) if event.thunk]
    lanes: dict[tuple[bool, str], list[Any]] = defaultdict(list)
    for thunk, lane, start, end, is_task in shown[:_MOST_EVENTS]:
        assert thunk
        times = (start - shown[0].start) * 1e-9, (end - shown[0].start) * 1e-9
        kind = "move" if isinstance(thunk, Copy) else None
        lanes[is_task, lane].append((*times, graph.number(thunk.instr), graph.title(thunk), kind))
    return {
        "lanes": [{"name": name + ", tasks" * tasks, "spans": lanes[tasks, name]} for tasks, name in sorted(lanes)],
        "isCut": len(shown) > _MOST_EVENTS or not calls,
    }


def _calls(events: list[Event]) -> list[list[Event]]:
    """The events of each call that was recorded to its end. A call is in parts, with Python between each two."""
    parts: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.thunk is None or isinstance(event.thunk, HostCall):
            parts[event.lane].append(event)
    ends = [
        [a.end for a, b in itertools.zip_longest(lane, lane[1:]) if b is None or not (a.thunk or b.thunk)]
        for lane in parts.values()
    ]
    cuts = [bisect.bisect_left(events, max(each), key=lambda event: event.start) for each in zip(*ends, strict=False)]
    return [events[first:last] for first, last in itertools.pairwise([0, *cuts]) if first < last]


def _typical(calls: list[list[Event]]) -> list[Event]:
    """Short thunks are timed only now and then, so this is the median of the calls in which most of them were."""
    counts = [sum(not event.is_task for event in call) for call in calls]
    least = 0.9 * max(counts)
    fullest = [call for call, count in zip(calls, counts, strict=True) if count >= least]
    return sorted(fullest, key=lambda call: call[0].end - call[0].start)[(len(fullest) - 1) // 2]
