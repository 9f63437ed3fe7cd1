"""Edits that change what a program computes: inside loops and branches, to sizes, and to attributes."""

import dataclasses
import json
from collections.abc import Collection, Iterator
from typing import Any

from thunkwright.analysis.loops import state_index
from thunkwright.ir import Builder, Computation, Instr, Module, Shape, ops
from thunkwright.passes import Rules, loop_state, loops
from thunkwright.text.sources import SourceLines, op_name
from thunkwright.tools.reduce.case import PLUMBING, Draft, forward_elements

Place = tuple[str, str]  # the names of a computation and of an instruction in it

_CONTROL_FLOW = (ops.Call, ops.Fusion, ops.Conditional, ops.While)
_shrink_state = Rules("shrink_state")
_shrink_state.rule(ops.While)(loop_state.make_plain)
_shrink_state.rule(ops.While)(loops.shrink_state)


def _editable(module: Module) -> Iterator[Instr]:
    """Reducers and comparators have laws to obey, and a loop has to end, so what those rest on is left alone."""
    pending: list[tuple[Computation, set[Instr]]] = [(module.entry, set())]
    seen = {module.entry}
    while pending:
        computation, spared = pending.pop()
        for instr in computation.instructions:
            if instr not in spared:
                yield instr
                op = instr.op
                callees = (op.body,) if isinstance(op, ops.While) else op.called * isinstance(op, _CONTROL_FLOW)
                pending += [(callee, _deciding(op)) for callee in callees if callee not in seen]
                seen.update(callees)


def _deciding(op: ops.Op) -> set[Instr]:
    """The instructions of a loop's body that its condition depends on."""
    if not isinstance(op, ops.While):
        return set()
    slots = [state_index(read) for read in op.condition.parameters[0].users]
    if None in slots or not isinstance(op.body.root.op, ops.Tuple):
        return set(op.body.instructions)
    following, found = op.body.root.operands, set[Instr]()
    pending = [following[slot] for slot in slots if slot is not None]
    while pending:
        if (instr := pending.pop()) not in found:
            found.add(instr)
            pending += instr.operands if (slot := state_index(instr)) is None else [following[slot]]
    return found


def _at(module: Module, places: Collection[Place]) -> list[Instr]:
    return [x for x in module.instructions() if (x.parent.name, x.name) in places]


def callers(module: Module) -> list[Place]:
    return [(x.parent.name, x.name) for x in _editable(module) if isinstance(x.op, _CONTROL_FLOW)]


def most_branches(module: Module) -> int:
    return max((len(x.op.called) for x in module.instructions() if isinstance(x.op, ops.Conditional)), default=1)


def inline(draft: Draft[Any], places: Collection[Place], branch: int) -> None:
    """Put a call's body, one branch of a conditional or one iteration of a loop in its place."""
    for instr in _at(draft.module, places):
        callee, arguments = instr.op.called[-1], instr.operands
        if isinstance(instr.op, ops.Conditional):
            chosen = min(branch, len(instr.op.called) - 1)
            callee, arguments = instr.op.called[chosen], (instr.operands[1 + chosen],)
        instr.parent.replace(instr, instr.parent.inline(callee, arguments)[callee.root])
    for computation in draft.module.computations():
        forward_elements(computation)


def _like_operand(instr: Instr) -> Instr | None:
    return next((operand for operand in instr.operands if operand.shape.compatible(instr.shape)), None)


def skippable(module: Module) -> list[Place]:
    return [(x.parent.name, x.name) for x in _editable(module) if _like_operand(x)]


def skip(draft: Draft[Any], places: Collection[Place]) -> None:
    """Let an operand of the same shape stand for each instruction."""
    for instr in _at(draft.module, places):
        if operand := _like_operand(instr):
            instr.parent.replace_uses(instr, operand)


def inner_arrays(module: Module) -> list[Place]:
    inner = (x for x in _editable(module) if x.parent is not module.entry and x.shape.is_array)
    return [(x.parent.name, x.name) for x in inner if not isinstance(x.op, (*PLUMBING, ops.Broadcast))]


def make_constant(draft: Draft[Any], places: Collection[Place]) -> None:
    for instr in _at(draft.module, places):
        instr.parent.replace_uses(instr, Builder(instr.parent).full(instr.shape, 1))


def drop_loop_state(draft: Draft[Any]) -> None:
    _shrink_state.run(draft.module)
    for computation in draft.module.computations():
        forward_elements(computation)


def sizes(module: Module) -> list[int]:
    found = {size for x in module.instructions() for _, leaf in x.shape.leaves() for size in leaf.dims}
    return sorted(found - {0, 1}, reverse=True)


def resize(draft: Draft[Any], old: int, new: int) -> None:
    """Cut every dimension of size `old` down to `new`."""

    def smaller(dims: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new if size == old else size for size in dims)

    def cropped(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(cropped, value))
        return value[(*map(slice, smaller(value.shape)), ...)].copy()

    draft.arguments = {parameter: cropped(value) for parameter, value in draft.arguments.items()}
    for instr in draft.module.instructions():
        match op := instr.op:
            case ops.Constant(literal):
                op = ops.Constant(ops.Literal(cropped(literal.array)))
            case ops.Slice(bounds):
                limits = zip(bounds, instr.operands[0].shape.dims, smaller(instr.shape.dims), strict=True)
                op = ops.Slice(tuple(_fitted(*each) for each in limits))
            case ops.DynamicSlice(window):
                op = ops.DynamicSlice(smaller(window))
            case ops.Gather():
                op = dataclasses.replace(op, slice_sizes=smaller(op.slice_sizes))
        declared = instr.shape.map_leaves(lambda leaf: leaf._replace(dims=smaller(leaf.dims)))
        inferred = op.infer([operand.shape for operand in instr.operands], declared)
        instr.parent.update(instr, op=op, shape=declared if declared.compatible(inferred) else inferred)


def _fitted(bounds: tuple[int, int, int], size: int, count: int) -> tuple[int, int, int]:
    """A slice of `count` elements, or as many as fit in `size`."""
    start, _, stride = bounds
    span = min(size, max(0, (count - 1) * stride + 1))
    return min(start, size - span), min(start + span, size), stride


def write_out_sources(draft: Draft[Any]) -> None:
    """Give each instruction its line of the user's program, so that the module's tables of stack frames can go."""
    for instr in draft.module.instructions():
        instr.location = None  # or a line of the draft's own text would stand in for a missing one
    lines = SourceLines(draft.module)
    for instr, line in [(x, lines.of(x)) for x in draft.module.instructions() if "metadata" in x.attributes]:
        fields = {"op_name": op_name(instr), "source_file": line and line.file, "source_line": line and line.line}
        written = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items() if value)
        instr.attributes = {**instr.attributes, "metadata": f"{{{written}}}"}
    draft.module.preamble = ""


def attributes(module: Module) -> list[str]:
    """Metadata says where an op came from, and a custom call's attributes are part of what it means."""
    instrs = (x for x in module.instructions() if not isinstance(x.op, ops.CustomCall))
    return list(dict.fromkeys(key for x in instrs for key in x.attributes if key != "metadata"))


def drop_attributes(draft: Draft[Any], keys: Collection[str]) -> None:
    for instr in draft.module.instructions():
        if not isinstance(instr.op, ops.CustomCall):
            instr.attributes = {key: value for key, value in instr.attributes.items() if key not in keys}


def drop_layouts_and_schedule(draft: Draft[Any]) -> None:
    def plain(leaf: Shape) -> Shape:
        return leaf._replace(layout=None)

    draft.module.is_scheduled = False
    for instr in draft.module.instructions():
        instr.parent.update(instr, shape=instr.shape.map_leaves(plain))
        for before in instr.control_predecessors:
            instr.parent.remove_control_edge(before, instr)


def unwrap_result(draft: Draft[Any]) -> None:
    root = draft.entry.root
    if isinstance(root.op, ops.Tuple) and len(root.operands) == 1:
        draft.entry.root = root.operands[0]
