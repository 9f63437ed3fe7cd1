"""The table that the rules of `narrow_updates` enter, and chains of updates."""

from thunkwright.ir import Instr, ops
from thunkwright.passes.algebra.table import is_elementwise
from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules, is_replaceable

LEAST_ELEMENTS = 256  # a smaller array is passed over in less time than it takes to address a part
_LONGEST_CHAIN = 32

narrow_updates = register(Rules("narrow_updates", may_replace=is_replaceable))


def is_update(instr: Instr) -> bool:
    """Whether `instr` is its first operand with a part changed."""
    if isinstance(instr.op, ops.Scatter):
        is_plain = len(instr.operands) == 3 and instr.operands[1].shape.size and is_elementwise(instr.op.to_apply)
    else:
        is_plain = isinstance(instr.op, ops.DynamicUpdateSlice)
    return bool(is_plain) and is_replaceable(instr) and update_of(instr).shape.size > 0


def update_of(instr: Instr) -> Instr:
    return instr.operands[2 if isinstance(instr.op, ops.Scatter) else 1]


def versions(instr: Instr) -> list[Instr]:
    """`instr`, the array that it updates, the array that that updates, and so on."""
    chain = [instr]
    while is_update(chain[-1]) and len(chain) < _LONGEST_CHAIN:
        chain.append(chain[-1].operands[0])
    return chain
