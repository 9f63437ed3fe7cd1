"""Which scratch buffers are live at each thunk, read off the thunk tree."""

import itertools
from dataclasses import dataclass, field
from typing import Any, get_args, get_type_hints

from thunkwright.debugging.report.graph import Graph
from thunkwright.debugging.wording import shape_text
from thunkwright.ir.dtypes import U8
from thunkwright.thunks.tree import (
    Allocation,
    AsyncDone,
    AsyncStart,
    Copy,
    Launch,
    Program,
    Sequential,
    Slice,
    Thunk,
    While,
)


@dataclass
class _Buffer:
    offset: int
    size: int
    first: int
    last: int
    values: list[tuple[int, str]] = field(default_factory=list)  # the step that writes each, and its shape


class _Walk:
    def __init__(self, program: Program) -> None:
        temps = [allocation for allocation in program.allocations if allocation.kind == "temp"]
        self._starts = dict(zip(temps, itertools.accumulate((each.size for each in temps), initial=0), strict=False))
        self.steps: list[Thunk] = []
        self.buffers: dict[tuple[Allocation, int], _Buffer] = {}
        self._touched: list[_Buffer] = []
        self._in_flight: dict[Thunk, list[_Buffer]] = {}
        self._visit(program.root)

    def _visit(self, thunk: Thunk) -> None:
        if isinstance(thunk, Launch) and thunk.parts:  # whose buffers may take turns at one address
            thunk = Sequential(list(thunk.parts))
        start, first_touch = len(self.steps), len(self._touched)
        if isinstance(thunk, While):
            self._visit(thunk.condition)
            self._step(thunk)
            self._visit(thunk.body)
            for buffer in self._touched[first_touch:]:
                if buffer.first < start:  # the next turn needs it again
                    buffer.last = len(self.steps) - 1
            return
        self._step(thunk)
        for inner in thunk.thunks if isinstance(thunk, Sequential) else thunk.children:
            self._visit(inner)
        if isinstance(thunk, AsyncStart):
            self._in_flight[thunk] = self._touched[first_touch:]
        elif isinstance(thunk, AsyncDone):
            for buffer in self._in_flight.pop(thunk.start, []):
                buffer.last = len(self.steps) - 1

    def _step(self, thunk: Thunk) -> None:
        if not (thunk.reads or thunk.writes):
            return
        now = len(self.steps)
        self.steps.append(thunk)
        for where in (*thunk.writes, *thunk.reads):
            if where.allocation.kind == "temp" and where.size:
                new = _Buffer(self._starts[where.allocation] + where.offset, where.size, now, now)
                buffer = self.buffers.setdefault((where.allocation, where.buffer), new)
                if buffer is new or (
                    where in thunk.writes and not _is_one_job(self.steps[buffer.values[-1][0]], thunk)
                ):
                    buffer.values.append((now, _contents(where, thunk)))
                buffer.last, buffer.size = now, max(buffer.size, where.size)
                self._touched.append(buffer)


def _is_one_job(first: Thunk, second: Thunk) -> bool:
    return first.instr is second.instr and type(first) is type(second)


def _contents(where: Slice, writer: Thunk) -> str:
    results = [leaf.dtype for _, leaf in writer.instr.shape.leaves()] if writer.instr else []
    is_workspace = where.shape.dtype is U8 and U8 not in results and not isinstance(writer, Copy)
    return "workspace" if is_workspace else shape_text(where.shape)


def describe(program: Program, graph: Graph) -> dict[str, Any]:
    walk = _Walk(program)
    changes = [0] * (len(walk.steps) + 1)
    for buffer in walk.buffers.values():
        changes[buffer.first] += buffer.size
        changes[buffer.last + 1] -= buffer.size
    live = list(itertools.accumulate(changes))
    kinds = get_args(get_type_hints(Allocation)["kind"])
    return {
        "steps": [
            {"name": graph.title(thunk), "node": graph.number(thunk.instr), "live": size}
            for thunk, size in zip(walk.steps, live, strict=False)
        ],
        "peak": live.index(max(live)),
        "buffers": [vars(buffer) for buffer in walk.buffers.values()],
        "totals": {kind: sum(each.size for each in program.allocations if each.kind == kind) for kind in kinds},
    }
