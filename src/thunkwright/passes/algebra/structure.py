"""Tuples, copies and conditionals."""

from thunkwright.ir import Builder, Instr, dtypes, ops
from thunkwright.passes.algebra.table import simplify, uniform
from thunkwright.passes.rewrite import is_replaceable
from thunkwright.text.sources import inherit_line


@simplify.rule(ops.GetTupleElement)
def element_of_tuple(b: Builder, instr: Instr) -> Instr | None:
    source = instr.operands[0]
    if type(source.op) is ops.Tuple and isinstance(instr.op, ops.GetTupleElement):
        return source.operands[instr.op.index]
    return None


@simplify.rule(ops.Tuple)
def tuple_of_elements(b: Builder, instr: Instr) -> Instr | None:
    """Not round a loop, whose passes want to see each element of the state."""
    match instr.operands:
        case [Instr(ops.GetTupleElement(0), [source]), *_] if source.shape == instr.shape:
            if instr is b.computation.root or isinstance(source.op, ops.While | ops.Parameter):
                return None
            if any(isinstance(user.op, ops.While) for user in instr.users):
                return None
            if all(x.op == ops.GetTupleElement(i) and x.operands[0] is source for i, x in enumerate(instr.operands)):
                return source
    return None


@simplify.rule(ops.Copy)
def copy_to_same_layout(b: Builder, instr: Instr) -> Instr | None:
    return instr.operands[0] if instr.shape == instr.operands[0].shape else None


@simplify.rule(ops.Conditional)
def take_known_branch(b: Builder, instr: Instr) -> Instr | None:
    selector, branches = uniform(instr.operands[0]), instr.op.called
    if selector is None or not is_replaceable(instr):  # a veto would come too late to undo copied side effects
        return None
    taken = int(not selector) if instr.operands[0].shape.dtype is dtypes.PRED else int(selector)
    taken = taken if 0 <= taken < len(branches) else len(branches) - 1
    branch = branches[taken]
    result = b.inline(branch, {branch.parameters[0]: instr.operands[taken + 1]})[branch.root]
    inherit_line(b.added, instr)
    return result
