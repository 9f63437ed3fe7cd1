"""Passes over the call graph: inlining, and giving out or sharing computations."""

from collections.abc import Hashable, Iterator, Mapping

from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.passes.base import Context, ModulePass
from thunkwright.passes.cleanup import identity
from thunkwright.passes.registry import register
from thunkwright.text import sources

CONTROL_FLOW = (ops.While, ops.Conditional)
_SCALAR_CALLERS = (
    ops.Reduce, ops.ReduceWindow, ops.Scatter, ops.SelectAndScatter, ops.Sort, ops.Map, ops.AllReduce,
    ops.ReduceScatter,
)  # fmt: skip


@register
@ModulePass
def inline_calls(module: Module, context: Context) -> bool:
    """Replace each `call` by the body of its callee. A call to another execution thread stays."""
    changed = False
    pending = [*module.uncalled, module.entry]
    seen = set(pending)
    while pending:  # callers first, so that each instruction is copied once however deep the calls nest
        computation = pending.pop()
        if not context.threads or computation.execution_thread in context.threads:
            calls = [call for call in computation.callers if _is_inlined(call, computation)]
            if calls:
                order = computation.instructions  # each body takes its call's place, so side effects keep their order
                bodies = {call: _inline(call) for call in calls}
                computation.reorder([x for instr in order for x in bodies.get(instr, (instr,))])
                changed = True
        for caller in computation.callers:
            fresh = [callee for callee in caller.op.called if callee not in seen]
            seen.update(fresh)
            pending += fresh
    return changed


def _is_inlined(instr: Instr, into: Computation) -> bool:
    return type(instr.op) is ops.Call and instr.op.to_apply.execution_thread == into.execution_thread


class _Frame:
    """A call whose body is being copied."""

    def __init__(self, call: Instr, arguments: list[Instr], after: list[Instr], attributes: Mapping[str, str]) -> None:
        self.call = call
        self.callee = call.op.called[0]
        self.copies = dict(zip(self.callee.parameters, arguments, strict=True))
        self.todo: Iterator[Instr] = iter(self.callee.instructions)
        self.attributes = attributes  # of the call, with the source line that its own callers gave it
        self.after = after  # what control edges put before the whole call


def _inline(call: Instr) -> list[Instr]:
    """Returns the instructions that it adds."""
    computation = call.parent
    frames = [_Frame(call, list(call.operands), list(call.control_predecessors), call.attributes)]
    made: list[Instr] = []
    while True:
        frame = frames[-1]
        copies = frame.copies
        for instr in frame.todo:
            if instr in copies:
                continue
            operands = [copies[operand] for operand in instr.operands]
            after = frame.after + [copies[before] for before in instr.control_predecessors]
            attributes = sources.inlined(instr.attributes, frame.attributes)
            if _is_inlined(instr, computation):
                frames.append(_Frame(instr, operands, after, attributes))
                break
            made.append(copy := computation.add(instr.op, operands, instr.shape, like=instr))
            copies[instr], copy.attributes = copy, attributes
            for before in after:
                computation.add_control_edge(before, copy)
        else:
            result = copies[frame.callee.root]
            frames.pop()
            if not frames:
                break
            frames[-1].copies[frame.call] = result
    for successor in call.control_successors:
        for before in (*made, *call.control_predecessors):
            computation.add_control_edge(before, successor)
    computation.replace_uses(call, result)
    computation.remove(call)
    return made


@register
@ModulePass
def privatise_control_flow(module: Module, context: Context) -> bool:
    """Give each `while` and `conditional` computations that nothing else calls."""
    taken = {
        callee
        for computation in module.computations()
        for caller in computation.callers
        if not isinstance(caller.op, CONTROL_FLOW)
        for callee in caller.op.called
    }
    seen, pending = set[Computation](), [module.entry]
    changed = False

    def claim(callee: Computation) -> Computation:
        own = callee.clone() if callee in taken else callee
        taken.add(own)
        return own

    while pending:
        computation = pending.pop()
        selected = not context.threads or computation.execution_thread in context.threads
        for caller in computation.callers:
            if selected and isinstance(caller.op, CONTROL_FLOW) and (op := caller.op.map_called(claim)) != caller.op:
                computation.update(caller, op=op)
                changed = True
            fresh = [callee for callee in caller.op.called if callee not in seen]
            seen.update(fresh)
            pending += fresh
    return changed


def clone_control_flow(instrs: list[Instr]) -> None:
    """Give the loops and conditionals among `instrs`, and those inside them, copies of their computations."""
    pending = list(instrs)
    while pending:
        if isinstance((instr := pending.pop()).op, CONTROL_FLOW):
            instr.parent.update(instr, op=instr.op.map_called(Computation.clone))
            pending += [caller for callee in instr.op.called for caller in callee.callers]


@register
@ModulePass
def merge_reducers(module: Module, context: Context) -> bool:
    """Make reducers and comparators of the same structure one computation, so that `cse` sees through them."""
    by_structure: dict[Hashable, Computation] = {}
    merged: dict[Computation, Computation] = {}
    changed = False

    def representative(callee: Computation) -> Computation:
        if callee not in merged:
            merged[callee] = by_structure.setdefault(_structure(callee), callee)
        return merged[callee]

    for computation in module.computations(context.threads):
        for caller in computation.callers:
            if isinstance(caller.op, _SCALAR_CALLERS) and any(representative(c) is not c for c in caller.op.called):
                computation.update(caller, op=caller.op.map_called(representative))
                changed = True
    return changed


def _structure(computation: Computation) -> Hashable:
    places = {instr: place for place, instr in enumerate(computation.instructions)}
    lines = [identity(instr, tuple([places[x] for x in instr.operands])) for instr in places]
    return (computation.execution_thread, places[computation.root], *lines)
