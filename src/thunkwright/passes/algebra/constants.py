"""Constants in the form that the other rules look for."""

import numpy as np

from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes.algebra.table import simplify, zeros
from thunkwright.passes.folding import FOLDABLE, SMALL, fold, is_known


@simplify.rule(*FOLDABLE)
def fold_small(b: Builder, instr: Instr) -> Instr | None:
    """Folding here too settles in one sweep a chain in which folding and simplifying take turns."""
    for operand in instr.operands:
        if not is_known(operand) or operand.shape.size > SMALL:
            return None
    return fold(b, instr) if instr.shape.size <= SMALL and not instr.op.called else None


@simplify.rule(ops.Constant)
def uniform_constant_to_broadcast(b: Builder, instr: Instr) -> Instr | None:
    if not isinstance(instr.op, ops.Constant) or instr.op.literal.array.size < 2:
        return None
    flat = instr.op.literal.array.reshape(-1)
    bits = flat.view(np.uint8).reshape(flat.size, -1)
    if (bits[:SMALL] == bits[-1]).all() and (bits == bits[0]).all():
        return b.broadcast(b.constant(flat[0]), instr.shape.dims)
    return None


@simplify.rule(ops.Iota)
def iota_of_one(b: Builder, instr: Instr) -> Instr | None:
    is_short = isinstance(instr.op, ops.Iota) and instr.shape.dims[instr.op.iota_dimension] == 1
    return zeros(b, instr) if is_short else None
