"""Removing instructions that are unused or repeated."""

from collections.abc import Hashable

from thunkwright.ir import Computation, Instr, ops
from thunkwright.passes.base import ComputationPass
from thunkwright.passes.registry import register

_COMMUTATIVE = (ops.Add, ops.Multiply, ops.And, ops.Or, ops.Xor)


@register
@ComputationPass
def dce(computation: Computation) -> bool:
    """Remove instructions that no result and no side effect needs."""
    size = len(computation)
    for instr in computation.instructions:
        if not instr.users:
            computation.prune(instr)
    return len(computation) != size


@register
@ComputationPass
def cse(computation: Computation) -> bool:
    """Keep the first of the instructions that have the same op, operands, shape, layout and attributes."""
    size = len(computation)
    first: dict[Hashable, Instr] = {}
    for instr in computation.instructions:
        op, operands = instr.op, instr.operands
        if type(op) in _COMMUTATIVE and id(operands[0]) > id(operands[1]) and not instr.shape.dtype.is_complex:
            operands = operands[::-1]
        key = (op, instr.shape, operands, _meaningful_attributes(instr) if instr.attributes else ())
        if (twin := first.setdefault(key, instr)) is not instr and _may_merge(instr) and _may_merge(twin):
            computation.replace(instr, twin)
    return len(computation) != size


def _meaningful_attributes(instr: Instr) -> Hashable:
    return tuple(item for item in instr.attributes.items() if item[0] != "metadata")


def _may_merge(instr: Instr) -> bool:
    ordered = instr.control_predecessors or instr.control_successors
    return not (ordered or instr.has_side_effect or isinstance(instr.op, ops.AfterAll))
