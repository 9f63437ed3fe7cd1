"""The table that the rules of `simplify` enter."""

from thunkwright.ir import Instr, Layout, ops
from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules


def is_replaceable(instr: Instr) -> bool:
    """Whether only the value of `instr` matters: not its place in the order, its layout or a dynamic size."""
    if instr.control_predecessors or instr.control_successors or instr.shape.dynamic:
        return False
    layout = instr.shape.layout
    if layout and layout != Layout.row_major(instr.shape.rank) and not isinstance(instr.op, ops.GetTupleElement):
        return False
    if any(operand.shape.dynamic for operand in instr.operands):
        return False
    return not any(type(user.op) is ops.Bitcast for user in instr.users)


simplify = register(Rules("simplify", may_replace=is_replaceable))
