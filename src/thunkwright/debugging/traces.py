"""Profiles in the JSON trace format that Perfetto and chrome://tracing open."""

import json
import os
from collections.abc import Sequence
from typing import Any

from thunkwright.debugging.profile import Profile, ThunkTime
from thunkwright.debugging.tables import main_ops
from thunkwright.runtime.image import label_of

VERSION = 1


def trace_text(profiles: Sequence[Profile]) -> str:
    """Times count from the machine's start, so the traces of several ranks line up."""
    process, lanes, events = os.getpid(), dict[str, int](), list[dict[str, Any]]()
    for profile in profiles:
        details = {time.thunk: _details(time) for time in profile.thunks}
        for event in profile.events:
            name = label_of(event.thunk) if event.thunk else profile.module.name
            events.append(
                {
                    "name": name,
                    "cat": "task" if event.is_task else "thunk" if event.thunk else "call",
                    "ph": "X",
                    "ts": event.start / 1e3,
                    "dur": (event.end - event.start) / 1e3,
                    "pid": process,
                    "tid": lanes.setdefault(event.lane, process + len(lanes)),
                    "args": details.get(event.thunk, {}) if event.thunk and not event.is_task else {},
                }
            )
    names = [("process_name", process, "thunkwright"), *(("thread_name", tid, lane) for lane, tid in lanes.items())]
    labels = [{"name": kind, "ph": "M", "pid": process, "tid": tid, "args": {"name": x}} for kind, tid, x in names]
    about = {"format": "thunkwright trace", "version": VERSION}
    return json.dumps({"traceEvents": labels + events, "displayTimeUnit": "ns", "otherData": about})


def _details(time: ThunkTime) -> dict[str, Any]:
    source = time.shares[0].source
    details = {"ops": main_ops(time.shares), "line": f"{source} {source.code}".strip() if source else ""}
    if time.work.uncounted_seconds:
        return details
    return details | {"flops": round(time.work.flops / time.runs), "bytes": round(time.work.bytes / time.runs)}
