"""Identities that hold for every value, NaN and signed zeros included."""

import math

import ml_dtypes

from thunkwright.ir import Builder, DType, Instr, dtypes, ops
from thunkwright.passes.algebra.table import IEEE_FLOATS, holds_every_value, integer_range, simplify, uniform, zeros
from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules, is_replaceable

_COMMUTATIVE = (ops.Add, ops.Multiply, ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor)
_SHIFTS = (ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic)


def _with_constant(instr: Instr) -> tuple[Instr, Instr, float] | None:
    """A real binary op as (the other operand, the uniform one, its value). Only one that commutes has it first."""
    x, y = instr.operands
    if (value := uniform(y)) is None:
        if (value := uniform(x)) is None or not isinstance(instr.op, _COMMUTATIVE):
            return None
        x, y = y, x
    dtype = instr.shape.dtype
    return None if dtype.is_complex else (x, y, float(value) if dtype.is_float else int(value))


def _all_ones(dtype: DType) -> int:
    return -1 if dtype.kind == "signed" else integer_range(dtype)[1]


def _is_neutral(op: ops.Op, value: float, dtype: DType) -> bool:
    match op:
        case ops.Multiply() | ops.Divide():
            return value == 1
        case ops.Add():  # -0 + 0 is 0, so of the floats only -0 is neutral
            return value == 0 and (not dtype.is_float or math.copysign(1, value) < 0)
        case ops.Maximum():
            return value == (-math.inf if dtype.is_float else integer_range(dtype)[0])
        case ops.Minimum():
            return value == (math.inf if dtype.is_float else integer_range(dtype)[1])
        case ops.And():
            return value == _all_ones(dtype)
    return value == 0 and math.copysign(1, value) > 0


@simplify.rule(*_COMMUTATIVE, *_SHIFTS, ops.Subtract, ops.Divide)
def constant_operand(b: Builder, instr: Instr) -> Instr | None:
    if not (found := _with_constant(instr)):
        return None
    (x, constant, value), op, dtype = found, instr.op, instr.shape.dtype
    if _is_neutral(op, value, dtype):
        return x
    if dtype.is_float:
        exact = type(op) is ops.Divide and abs(math.frexp(value)[0]) == 0.5
        return _times_reciprocal(b, x, value) if exact else None
    if (isinstance(op, ops.Multiply | ops.And) and value == 0) or (type(op) is ops.Or and value == _all_ones(dtype)):
        return constant
    if type(op) is type(x.op) is ops.Add and (inner := _with_constant(x)):  # integers may be regrouped
        return b.add(op, inner[0], b.add(op, inner[1], constant))
    return None


def _times_reciprocal(b: Builder, x: Instr, divisor: float) -> Instr | None:
    if x.shape.dtype not in IEEE_FLOATS:
        return None
    least = float(ml_dtypes.finfo(x.shape.dtype.numpy).smallest_normal)
    return b.add(ops.Multiply(), x, b.full(x.shape, 1 / divisor)) if least <= abs(divisor) <= 1 / least else None


@simplify.rule(ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor, ops.Subtract, ops.Compare)
def same_operand_twice(b: Builder, instr: Instr) -> Instr | None:
    x, y = instr.operands
    if x is not y:
        return None
    if isinstance(instr.op, ops.Maximum | ops.Minimum | ops.And | ops.Or):
        return x
    if x.shape.dtype.is_float or x.shape.dtype.is_complex:
        return None
    if isinstance(instr.op, ops.Compare):
        return b.full(instr.shape, instr.op.direction in ("EQ", "LE", "GE"))
    return zeros(b, instr)


@simplify.rule(ops.Negate, ops.Not, ops.Real, ops.Imag)
def undo_operand(b: Builder, instr: Instr) -> Instr | None:
    match instr.op, instr.operands[0]:
        case (ops.Negate(), Instr(ops.Negate(), [x])) | (ops.Not(), Instr(ops.Not(), [x])):
            return x
        case (ops.Real(), Instr(ops.Complex(), [x, _])) | (ops.Imag(), Instr(ops.Complex(), [_, x])):
            return x
    return None


@simplify.rule(ops.Select)
def fold_select(b: Builder, instr: Instr) -> Instr | None:
    which, if_true, if_false = instr.operands
    if (known := uniform(which)) is not None:
        return if_true if known else if_false
    if if_true is if_false:
        return if_true
    if isinstance(which.op, ops.Not):
        return b.add(instr.op, which.operands[0], if_false, if_true)
    if which.shape.compatible(instr.shape) and uniform(if_true) == 1 and uniform(if_false) == 0:
        return which
    return None


@simplify.rule(ops.Convert)
def fold_convert(b: Builder, instr: Instr) -> Instr | None:
    x, dtype = instr.operands[0], instr.shape.dtype
    if x.shape.dtype is dtype:
        return x
    if isinstance(x.op, ops.Convert) and holds_every_value(x.shape.dtype, x.operands[0].shape.dtype):
        return b.convert(x.operands[0], dtype)
    return None


@simplify.rule(ops.BitcastConvert)
def fold_bitcast_convert(b: Builder, instr: Instr) -> Instr | None:
    x, dtype = instr.operands[0], instr.shape.dtype
    if x.shape.dtype is dtype:
        return x
    if isinstance(x.op, ops.BitcastConvert) and x.operands[0].shape.dtype is dtype and x.shape.dtype is not dtypes.PRED:
        return x.operands[0]
    return None


relax_arithmetic = register(Rules("relax_arithmetic", may_replace=is_replaceable))


@relax_arithmetic.rule(ops.Add, ops.Divide)
def nearly_equal(b: Builder, instr: Instr) -> Instr | None:
    """What `fast_math` allows: dropping + 0, and multiplying by the reciprocal of any constant."""
    if not instr.shape.dtype.is_float or not (found := _with_constant(instr)):
        return None
    x, _, value = found
    if isinstance(instr.op, ops.Divide):
        return _times_reciprocal(b, x, value)
    return x if value == 0 else None
