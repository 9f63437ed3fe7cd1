"""A profile, as the page's tables and its timeline."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from thunkwright.debugging.callers import Path
from thunkwright.debugging.profile import Ceilings, Event, Key, Profile, Share, ThunkTime, Work, grouped
from thunkwright.debugging.report.graph import Graph
from thunkwright.debugging.tables import main_ops
from thunkwright.debugging.trees import branches
from thunkwright.ir import Instr
from thunkwright.thunks.tree import Copy, HostCall, Launch

_MOST_EVENTS = 20_000


def describe(profile: Profile, graph: Graph) -> dict[str, Any]:
    def row(work: Work, **about: Any) -> dict[str, Any]:
        return about | _figures(work, profile.ceilings)

    def tree(by_path: dict[Path, Work], key: Callable[[Share], Path]) -> list[dict[str, Any]]:
        nodes = _slowest_nodes(shares, key, graph)
        by_rank = [nodes[path] for path in by_path]
        return [row(x.work, depth=x.depth, names=x.names, rank=x.rank, node=by_rank[x.rank]) for x in branches(by_path)]

    def kernel(parts: list[ThunkTime]) -> dict[str, Any]:
        thunk, work = parts[0].thunk, Work.total(time.work for time in parts)
        name = graph.names[thunk.instr] if thunk in graph.phases and thunk.instr else graph.title(thunk)
        ops = main_ops(share for time in parts for share in time.shares)
        is_copy = isinstance(thunk, Copy)
        return row(work, node=graph.number(thunk.instr), name=name, ops=ops, isCopy=is_copy, runs=parts[0].runs)

    by_instr: dict[tuple[Instr | str, bool], list[ThunkTime]] = defaultdict(list)  # which may have several kernels
    for time in profile.thunks:
        by_instr[time.thunk.instr or graph.title(time.thunk), isinstance(time.thunk, Copy)].append(time)
    shares = [share for time in profile.thunks for share in time.shares]
    line_nodes = _slowest_nodes(shares, lambda share: share.source, graph)
    return {
        "calls": profile.calls,
        "seconds": profile.seconds,
        "runs": sum(time.runs for time in profile.thunks),
        "ceilings": profile.ceilings._asdict(),
        "total": row(Work.total(time.work for time in profile.thunks)),
        "thunks": sorted(map(kernel, by_instr.values()), key=lambda each: -each["seconds"]),
        "estimates": [row(work, node=node) for node, work in _within_kernels(profile, graph).items()],
        "lines": [row(work, source=graph.source_number(x), node=line_nodes[x]) for x, work in profile.by_line.items()],
        "stacks": tree(profile.by_stack, lambda share: share.stack),
        "scopes": tree(profile.by_scope, lambda share: share.scope),
        "ops": [row(work, name=op) for op, work in profile.by_op.items()],
        **_timeline(profile.events, graph),
    }


def _figures(work: Work, ceilings: Ceilings) -> dict[str, Any]:
    """Rates are left out where they are not known."""
    figures = {"seconds": work.seconds, "uncounted": work.uncounted_seconds}
    if not work.is_counted:
        return figures
    of_flops, of_bytes = work.of_ceilings(ceilings)
    return figures | {
        "flops": (work.per_second(work.flops), of_flops),
        "bytes": (work.per_second(work.bytes), of_bytes),
    }


def _slowest_nodes(shares: list[Share], key: Callable[[Share], Key], graph: Graph) -> dict[Key, int | None]:
    return {key(share): graph.number(share.step) for share in sorted(shares, key=lambda share: share.work.seconds)}


def _within_kernels(profile: Profile, graph: Graph) -> dict[int | None, Work]:
    """The part of its kernel's time for each node of a loop that is one kernel."""
    launches = [time for time in profile.thunks if isinstance(time.thunk, Launch)]
    inner = [share for time in launches for share in time.shares if share.step is not time.thunk.instr]
    return grouped(inner, lambda share: graph.number(share.step))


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
