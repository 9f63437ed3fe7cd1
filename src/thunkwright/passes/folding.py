"""Constant folding, by the interpreter, wherever that gives the bits that a run would."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from thunkwright import interpreter
from thunkwright.analysis import instr_cost
from thunkwright.ir import Builder, Computation, Instr, ops
from thunkwright.passes.registry import register
from thunkwright.passes.reproducible import depends_on_order, is_approximated
from thunkwright.passes.rewrite import Rules, is_replaceable

SMALL = 64  # elements: a literal of this size may stand for broadcasts and iotas
_ALWAYS_AFFORDABLE = 1 << 12  # work is counted in elements touched and flops
_WORK_PER_INSTR = 1 << 22
_WORK_PER_COMPUTATION = 1 << 25
_CALLBACK_WEIGHT = 256  # the interpreter may call a reducer once per element

FOLDABLE = (
    ops.Elementwise, ops.Reshape, ops.Transpose, ops.Reverse, ops.Slice, ops.Pad, ops.Concatenate, ops.DynamicSlice,
    ops.DynamicUpdateSlice, ops.Gather, ops.Scatter, ops.Reduce, ops.ReduceWindow, ops.Dot, ops.Sort, ops.TopK,
)  # fmt: skip

fold_constants = register(Rules("fold_constants", may_replace=is_replaceable))
_spent: WeakKeyDictionary[Computation, int] = WeakKeyDictionary()  # kept between runs, or a fixed point would renew it


@fold_constants.rule(*FOLDABLE)
def fold_within_budget(b: Builder, instr: Instr) -> Instr | None:
    if not all(map(is_known, instr.operands)) or is_approximated(instr):
        return None
    stored = sum(_stored_elements(operand) for operand in instr.operands)
    sizes = [leaf.size for _, leaf in instr.shape.leaves()]
    if sum(sizes) > max(stored, SMALL):
        return None
    work = sum(sizes) + sum(operand.shape.size for operand in instr.operands) + instr_cost(instr).flops
    work *= _CALLBACK_WEIGHT if instr.op.called else 1
    if work > _ALWAYS_AFFORDABLE:
        spent = _spent.get(b.computation, 0) + work
        if work > _WORK_PER_INSTR or spent > _WORK_PER_COMPUTATION:
            return None
        _spent[b.computation] = spent
    return fold(b, instr)


def is_known(instr: Instr) -> bool:
    """Whether `instr` is a constant or an iota, or a broadcast of one."""
    kind = type(instr.op)
    if kind is ops.Broadcast:
        kind = type(instr.operands[0].op)
    return kind is ops.Constant or kind is ops.Iota


def fold(b: Builder, instr: Instr) -> Instr | None:
    """The value of an instruction whose operands are known, unless a run might give another."""
    if instr.has_side_effect or not is_replaceable(instr) or is_approximated(instr):
        return None
    operands = [_value(operand) for operand in instr.operands]
    if depends_on_order(instr, operands):
        return None
    value = interpreter.evaluate_instr(instr, operands)
    parts = [b.constant(np.asarray(part)) for part in (value if instr.shape.is_tuple else [value])]
    return b.pack(parts) if instr.shape.is_tuple else parts[0]


def _value(instr: Instr) -> Any:
    if isinstance(instr.op, ops.Constant):
        return instr.op.literal.array
    return interpreter.evaluate_instr(instr, [_value(operand) for operand in instr.operands])


def _stored_elements(instr: Instr) -> int:
    source = instr.operands[0] if instr.operands else instr
    return source.shape.size if isinstance(source.op, ops.Constant) else 0
