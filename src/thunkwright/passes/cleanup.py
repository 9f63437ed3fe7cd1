"""Removing instructions that are unused or repeated."""

from collections.abc import Hashable

from thunkwright.ir import Computation, Instr, ops
from thunkwright.passes.base import ComputationPass
from thunkwright.passes.registry import register

_COMMUTATIVE = frozenset((ops.Add, ops.Multiply, ops.And, ops.Or, ops.Xor))


@register
@ComputationPass
def dce(computation: Computation) -> bool:
    """Remove instructions that no result and no side effect needs."""
    return remove_dead(computation)


def remove_dead(computation: Computation) -> bool:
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
        operands = instr.operands
        if type(instr.op) in _COMMUTATIVE and id(operands[0]) > id(operands[1]) and not instr.shape.dtype.is_complex:
            operands = operands[::-1]
        twin = first.setdefault(identity(instr, operands), instr)
        if twin is not instr and may_merge(instr) and may_merge(twin):
            computation.replace(instr, twin)
    return len(computation) != size


def identity(instr: Instr, operands: Hashable) -> Hashable:
    """Equal for instructions that give the same value from equal `operands`."""
    attributes = instr.attributes
    if len(attributes) > ("metadata" in attributes):
        return instr.op, instr.shape, operands, *(item for item in attributes.items() if item[0] != "metadata")
    return instr.op, instr.shape, operands


def may_merge(instr: Instr) -> bool:
    """Whether nothing but its value matters about `instr`."""
    if instr.control_predecessors or instr.control_successors or type(instr.op) is ops.AfterAll:
        return False
    return not (instr.has_side_effect if instr.op.callee_fields else instr.op.has_side_effect)
