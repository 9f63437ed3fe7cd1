"""A profile, as the page's tables and its timeline."""

import itertools
import math
from collections import defaultdict
from typing import Any

from thunkwright.debugging.profile import Ceilings, Event, Profile, ThunkTime, Work
from thunkwright.report.graph import Graph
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
    """The first call: a lane for each device's thunks, and under those a lane for each thread's tasks."""
    end = _end_of_first_call(events)
    within = [event for event in events if event.thunk and event.start < end]
    lanes: dict[tuple[bool, str], list[Any]] = defaultdict(list)
    for thunk, lane, start, stop, is_task in within[:_MOST_EVENTS]:
        assert thunk
        times = (start - events[0].start) * 1e-9, (stop - events[0].start) * 1e-9
        kind = "move" if isinstance(thunk, Copy) else None
        lanes[is_task, lane].append((*times, graph.number(thunk.instr), graph.title(thunk), kind))
    return {
        "lanes": [
            {"name": f"{name}, tasks" if is_task else name, "spans": lanes[is_task, name]}
            for is_task, name in sorted(lanes)
        ],
        "isCut": len(within) > _MOST_EVENTS or end == math.inf,
    }


def _end_of_first_call(events: list[Event]) -> float:
    """A call is recorded in parts, with a call to Python between each two. It is infinite if the record is full."""
    parts: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.thunk is None or isinstance(event.thunk, HostCall):
            parts[event.lane].append(event)
    ends = [
        next(a.end for a, b in itertools.zip_longest(lane, lane[1:]) if b is None or not (a.thunk or b.thunk))
        for lane in parts.values()
    ]
    return max(ends, default=math.inf)
