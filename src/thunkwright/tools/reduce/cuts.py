"""Edits after which every value that stays is the same as before, so that a smaller case raises no false alarm."""

from collections.abc import Callable, Collection
from typing import Any

from thunkwright.ir import Instr, Module, ops
from thunkwright.tools.reduce.case import Case, Draft, forward_elements

Evaluate = Callable[[Case], Any]  # what the program gives


def _is_source(instr: Instr) -> bool:
    """Whether it depends on no other work. Many faults need an operand to be a constant."""
    source = instr.operands[0] if isinstance(instr.op, ops.Broadcast) and not instr.operands[0].shape.dims else instr
    return isinstance(source.op, ops.Constant | ops.Iota | ops.Parameter)


def work(module: Module) -> list[str]:
    plumbing = ops.Tuple | ops.GetTupleElement
    return [x.name for x in module.entry.instructions if not _is_source(x) and not isinstance(x.op, plumbing)]


def everything(module: Module) -> list[str]:
    """All that `cut` could make smaller."""
    instrs = module.entry.instructions
    return [x.name for x in instrs if not isinstance(x.op, ops.Tuple) and not _is_array_parameter(x)]


def _is_array_parameter(instr: Instr) -> bool:
    return isinstance(instr.op, ops.Parameter) and instr.shape.is_array


def results(module: Module) -> list[str]:
    root = module.entry.root
    return [x.name for x in root.operands] if isinstance(root.op, ops.Tuple) and len(root.operands) > 1 else []


def drop_results(draft: Draft[Any], names: Collection[str]) -> None:
    draft.give(x for x in dict.fromkeys(draft.entry.root.operands) if x.name not in names)


def cut(draft: Draft[Any], names: Collection[str], evaluate: Evaluate) -> None:
    """Take instructions out of the entry. What they gave becomes arguments, and what only they read becomes results."""
    entry = draft.entry
    instrs, given = entry.instructions, draft.leaves(entry.root)
    gone: set[Instr] = set()
    exposed = []
    for instr in reversed(instrs):
        is_orphan = bool(instr.users) and gone.issuperset(instr.users)
        if instr.name in names or (isinstance(instr.op, ops.Tuple) and (is_orphan or instr is entry.root)):
            gone.add(instr)
        elif is_orphan and not _is_source(instr):
            exposed += draft.leaves(instr)
    needed = [x for x in instrs if x.name in names and not gone.issuperset(x.users)]
    draft.give(x for x in [*given, *(x for x in reversed(exposed) if x not in given)] if x not in gone)
    earlier = set(entry.parameters)
    for instr, value in zip(needed, _values(draft.case, needed, evaluate), strict=True):
        entry.replace_uses(instr, draft.supply(instr.shape, value, instr.name))
    for instr in reversed(instrs):
        if instr in gone and not instr.users:  # even one with a side effect
            entry.remove(instr)
    forward_elements(entry)
    draft.give(x for x in entry.root.operands if x in earlier or x not in draft.arguments)


def _values(case: Case, wanted: list[Instr], evaluate: Evaluate) -> Any:
    if not wanted:
        return ()
    probe = Draft(case)
    by_name = {x.name: x for x in probe.entry.instructions}
    probe.give(by_name[x.name] for x in wanted)
    return evaluate(probe.finish())
