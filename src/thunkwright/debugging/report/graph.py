"""The final module as the nodes that the page draws. What only names or picks a value becomes part of an edge."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.debugging.report.boundaries import Boundaries
from thunkwright.debugging.report.history import History
from thunkwright.debugging.report.names import Names
from thunkwright.debugging.wording import op_label, shape_text
from thunkwright.fusion import costs
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.fusion.loops.stage import main_instr
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.scheduling.buffers.values import only_forwards
from thunkwright.text.sources import SourceLine, SourceLines, op_name
from thunkwright.thunks.tree import Copy, Launch, Program, Thunk

_LONGEST_TEXT = 2000
_CONTROL = ops.While, ops.Conditional
_NO_WORK = ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.Bitcast, ops.AfterAll, ops.OptBarrier
_KINDS = {  # which decide the colour; a fusion has the first that any of its ops has
    "matmul": (ops.Dot, ops.Convolution),
    "reduce": (ops.Reduce, ops.ReduceWindow),
    "map": (ops.Elementwise,),
    "move": (*costs.VIEWS, ops.Copy, ops.Gather, ops.Scatter, ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Pad,
             ops.Concatenate, ops.Iota),
    "communication": (ops.DeviceOp,),
    "control": _CONTROL,
    "input": _NO_WORK,
}  # fmt: skip


class Graph:
    """Other parts of the page refer to nodes and to source lines by the numbers that this gives."""

    def __init__(self, module: Module, program: Program, history: History, names: Names) -> None:
        self.names, self._history, self._lines = names, history, SourceLines(module)
        self.roles = _roles(module)
        bodies = [x.op.calls for each in self.roles for x in each.callers if isinstance(x.op, ops.Fusion)]
        self._scopes = {computation: n for n, computation in enumerate(dict.fromkeys([*self.roles, *bodies]))}
        drawn = (x for each in self._scopes for x in each.instructions if not _is_folded(x, each not in self.roles))
        self._numbers = {instr: number for number, instr in enumerate(drawn)}
        self._sources: dict[SourceLine, int] = {}
        self._boundaries = Boundaries(history, names, self._numbers.__contains__)
        self._stages = dict(pair for each in self.roles for x in each.callers if has_plan(x) for pair in _stages(x))
        self.phases = dict(_phases(program))  # of the instructions with several kernels: which one, and of how many

    def number(self, instr: Instr | None) -> int | None:
        """Of the node that shows it."""
        while instr and instr not in self._numbers and instr.operands:
            instr = instr.operands[0]
        return self._numbers.get(instr) if instr else None

    def source_number(self, line: SourceLine | None) -> int | None:
        return self._sources.setdefault(line, len(self._sources)) if line else None

    def title(self, thunk: Thunk) -> str:
        name = self.names[thunk.instr] if thunk.instr else thunk.annotation or type(thunk).__name__
        if thunk in self.phases:
            return f"{name}, phase {self.phases[thunk][0] + 1} of {self.phases[thunk][1]}"
        return f"copy for {name}" if isinstance(thunk, Copy) else name

    def describe(self) -> dict[str, Any]:
        scopes = [
            {
                "name": self.names[computation],
                "nodes": [self._numbers[x] for x in computation.instructions if x in self._numbers],
                **({"role": self.roles[computation]} if computation in self.roles else {"fused": True}),
            }
            for computation in self._scopes
        ]
        nodes = [{key: value for key, value in self._node(x).items() if value or value == 0} for x in self._numbers]
        sources = [
            {"file": str(line), "place": str(line).rpartition("/")[2], "code": line.code[:_LONGEST_TEXT]}
            for line in self._sources
        ]
        return {"scopes": scopes, "nodes": nodes, "sources": sources}

    def _node(self, instr: Instr) -> dict[str, Any]:
        return {
            "name": self.names[instr],
            "label": _label(instr),
            "kind": _kind(instr),
            "shape": shape_text(instr.shape),
            "text": self.names.filled_in(self._history.text_of(instr))[:_LONGEST_TEXT],
            "origin": op_name(instr)[:_LONGEST_TEXT],
            "source": self.source_number(self._lines.of(instr)),
            "calls": [self._scopes[callee] for callee in instr.op.called if callee in self._scopes],
            "inputs": list(self._edges(instr)),
            "stage": self._stages.get(instr),
            "stages": [stage.kind for stage in plan_of(instr).stages] if has_plan(instr) else None,
            "plan": _plan(instr) if has_plan(instr) else None,
        }

    def _edges(self, reader: Instr) -> Iterator[dict[str, Any]]:
        inlets = reader.op.calls.parameters if isinstance(reader.op, ops.Fusion) else []
        seen = set()
        for place, operand in enumerate(reader.operands):
            is_opened = isinstance(operand.op, ops.Tuple) and operand not in self._numbers
            for value in operand.operands if is_opened else [operand]:
                if value not in seen and (number := self.number(value)) is not None:
                    seen.add(value)
                    edge = {"from": number, "shape": shape_text(value.shape), "bytes": value.shape.bytes}
                    if inlets:
                        edge["parameter"] = self._numbers.get(inlets[place])
                    if reader.parent in self.roles and (why := self._why_apart(value, reader)):
                        edge["why"] = why
                    yield edge

    def _why_apart(self, value: Instr, reader: Instr) -> list[str]:
        writer = value
        while writer not in self._numbers:
            writer = writer.operands[0]
        if any(isinstance(x.op, _NO_WORK) or only_forwards(x) for x in (writer, reader)):
            return []
        return self._boundaries.why_apart(writer, value, reader)


def _stages(fusion: Instr) -> Iterator[tuple[Instr, int]]:
    """The number of the stage that computes each op of a fusion."""
    members = fusion.op.called[0].instructions
    seen = set(fusion.op.called[0].parameters)
    for number, stage in enumerate(plan_of(fusion).stages):  # producers come first
        pending = [members[root] for root in stage.roots]
        while pending:
            if (instr := pending.pop()) not in seen:
                seen.add(instr)
                pending += instr.operands
                yield instr, number


def _phases(program: Program) -> Iterator[tuple[Thunk, tuple[int, int]]]:
    launches = (thunk for thunk in program.root.walk() if isinstance(thunk, Launch) and thunk.instr)
    for _, grouped in itertools.groupby(launches, lambda launch: launch.instr):
        if len(group := list(grouped)) > 1:
            yield from ((launch, (number, len(group))) for number, launch in enumerate(group))


def _roles(module: Module) -> dict[Computation, str]:
    roles = {module.entry: "entry"}
    for instr in (x for each in control_flow_computations(module) for x in each.callers):
        if isinstance(instr.op, ops.While):
            roles |= {instr.op.body: "loop body", instr.op.condition: "loop condition"}
        elif isinstance(instr.op, ops.Conditional):
            roles |= {branch: f"branch {number}" for number, branch in enumerate(instr.op.called)}
    return roles


def _is_folded(instr: Instr, is_fused: bool) -> bool:
    op, is_root = instr.op, instr is instr.parent.root
    if isinstance(op, ops.Tuple):
        return is_fused if is_root else all(isinstance(user.op, _CONTROL) for user in instr.users)
    if is_root:
        return False
    if isinstance(op, ops.Parameter):  # the elements of a loop's state stand for it
        return bool(instr.users) and all(isinstance(user.op, ops.GetTupleElement) for user in instr.users)
    if isinstance(op, ops.GetTupleElement):
        return not isinstance(instr.operands[0].op, ops.Parameter)
    return isinstance(op, ops.Bitcast) or _scalar(instr) is not None


def _scalar(instr: Instr) -> str | None:
    """The value of a scalar constant, or of its broadcast."""
    source = instr.operands[0] if isinstance(instr.op, ops.Broadcast) else instr
    if not isinstance(source.op, ops.Constant) or source.shape.rank or not source.shape.is_array:
        return None
    value = source.op.literal.array.item()
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value).lower()


def _kind(instr: Instr) -> str:
    if isinstance(instr.op, _NO_WORK):
        return "input"
    members = instr.op.called[0].instructions if has_plan(instr) else [instr]
    return next((kind for kind, types in _KINDS.items() if any(isinstance(x.op, types) for x in members)), "library")


def _label(instr: Instr) -> str:
    if not has_plan(instr):
        constants = map(_scalar, instr.operands) if isinstance(instr.op, ops.Elementwise) else []
        return " ".join([op_label(instr), *filter(None, constants)])
    members = instr.op.called[0].instructions
    main = Counter(main_instr(members[stage.roots[0]]).op.opcode for stage in plan_of(instr).stages)
    count = sum(_kind(x) != "input" and _scalar(x) is None for x in members)
    return next(iter(main)) if count <= 1 else f"{count} ops"


def _plan(fusion: Instr) -> list[tuple[str, str]]:
    plan = plan_of(fusion)
    kinds = Counter(stage.kind for stage in plan.stages)
    blocks = f", in blocks of {' × '.join(map(str, plan.tiles))}" if plan.tiles else ""
    return [
        ("Stages", ", ".join(f"{count} {kind}" for kind, count in kinds.items())),
        ("Tasks", f"{plan.tasks}{blocks}"),
        ("Estimate", f"{plan.cycles:,} cycles"),
    ]
