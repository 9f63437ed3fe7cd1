"""HLO's elementwise ops on kernel values, for every element type and lane count.

A narrow type is widened, computed on and rounded back, once per op. Every op gives a lane the same bits whatever the
lane count, so that a loop's tail agrees with its body.
"""

import operator
from collections.abc import Callable, Sequence

from thunkwright.codegen.maths import complexes, exponentials, floats, integers, logarithms, roots, trigonometry
from thunkwright.codegen.maths.conversions import arithmetic_type, convert, narrow, reduce_precision, reinterpret, widen
from thunkwright.codegen.values import Value, intrinsic, pair, select
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Computation, Instr, ops
from thunkwright.ir.dtypes import F8E8M0FNU, F32, F64, U8, U16, DType

__all__ = ["apply", "arithmetic_type", "evaluate", "narrow", "widen"]

Rules = dict[type[ops.Op], Callable[..., Value]]

_FLOAT: Rules = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Divide: operator.truediv,
    ops.Remainder: floats.remainder,
    ops.Fma: floats.fma,
    ops.Negate: operator.neg,
    ops.Abs: abs,
    ops.Sign: floats.sign,
    ops.Maximum: floats.maximum,
    ops.Minimum: floats.minimum,
    ops.Floor: lambda x: intrinsic("floor", x),
    ops.Ceil: lambda x: intrinsic("ceil", x),
    ops.RoundAway: lambda x: intrinsic("round", x),
    ops.RoundEven: lambda x: intrinsic("roundeven", x),
    ops.IsFinite: floats.is_finite,
    ops.Complex: pair,
    ops.Sqrt: floats.sqrt,
    ops.Rsqrt: roots.rsqrt,
    ops.Cbrt: roots.cbrt,
    ops.Power: roots.power,
    ops.Exp: exponentials.exp,
    ops.Exp2: exponentials.exp2,
    ops.Expm1: exponentials.expm1,
    ops.Logistic: exponentials.logistic,
    ops.Sinh: exponentials.sinh,
    ops.Cosh: exponentials.cosh,
    ops.Tanh: exponentials.tanh,
    ops.Erf: exponentials.erf,
    ops.Log: logarithms.log,
    ops.Log2: logarithms.log2,
    ops.Log1p: logarithms.log1p,
    ops.Asinh: logarithms.asinh,
    ops.Acosh: logarithms.acosh,
    ops.Atanh: logarithms.atanh,
    ops.Sin: trigonometry.sin,
    ops.Cos: trigonometry.cos,
    ops.Tan: trigonometry.tan,
    ops.Asin: trigonometry.asin,
    ops.Acos: trigonometry.acos,
    ops.Atan2: trigonometry.atan2,
}

_BITWISE: Rules = {ops.And: operator.and_, ops.Or: operator.or_, ops.Xor: operator.xor, ops.Not: operator.invert}

_PRED: Rules = _BITWISE | {
    ops.Add: operator.or_,
    ops.Maximum: operator.or_,
    ops.Multiply: operator.and_,
    ops.Minimum: operator.and_,
}

_INTEGER: Rules = _BITWISE | {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Divide: integers.divide,
    ops.Remainder: integers.remainder,
    ops.Power: integers.power,
    ops.Fma: lambda a, b, c: a * b + c,
    ops.Negate: operator.neg,
    ops.Abs: integers.absolute,
    ops.Sign: integers.sign,
    ops.Maximum: integers.maximum,
    ops.Minimum: integers.minimum,
}

# These depend on the width of the type before it was widened, which they take first.
_INTEGER_OF_WIDTH: Rules = {
    ops.ShiftLeft: integers.shift_left,
    ops.ShiftRightLogical: integers.shift_right_logical,
    ops.ShiftRightArithmetic: integers.shift_right_arithmetic,
    ops.Clz: integers.leading_zeros,
    ops.PopCount: integers.population,
    ops.MulHi: integers.multiply_high,
}

_COMPLEX: Rules = {
    ops.Add: complexes.add,
    ops.Subtract: complexes.subtract,
    ops.Multiply: complexes.multiply,
    ops.Divide: complexes.divide,
    ops.Fma: lambda a, b, c: complexes.add(complexes.multiply(a, b), c),
    ops.Negate: complexes.negate,
    ops.Abs: complexes.absolute,
    ops.Sign: complexes.sign,
    ops.Maximum: lambda a, b: _complex_extreme("GE", a, b),
    ops.Minimum: lambda a, b: _complex_extreme("LE", a, b),
    ops.Sqrt: complexes.sqrt,
    ops.Rsqrt: complexes.rsqrt,
    ops.Cbrt: complexes.cbrt,
    ops.Power: complexes.power,
    ops.Exp: complexes.exp,
    ops.Exp2: complexes.exp2,
    ops.Expm1: complexes.expm1,
    ops.Logistic: complexes.logistic,
    ops.Sinh: complexes.sinh,
    ops.Cosh: complexes.cosh,
    ops.Tanh: complexes.tanh,
    ops.Log: complexes.log,
    ops.Log2: complexes.log2,
    ops.Log1p: complexes.log1p,
    ops.Asinh: complexes.asinh,
    ops.Acosh: complexes.acosh,
    ops.Atanh: complexes.atanh,
    ops.Sin: complexes.sin,
    ops.Cos: complexes.cos,
    ops.Tan: complexes.tan,
    ops.Asin: complexes.asin,
    ops.Acos: complexes.acos,
    ops.Atan2: complexes.atan2,
}

_BY_KIND = {"float": _FLOAT, "pred": _PRED, "signed": _INTEGER, "unsigned": _INTEGER, "complex": _COMPLEX}

_DIRECTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQ": Value.eq,
    "NE": Value.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}


def apply(op: ops.Op, operands: Sequence[Value], result: DType) -> Value:
    """One elementwise op. The result has as many lanes as the widest operand."""
    return _apply(op, operands, result).splat(max(operand.lanes for operand in operands))


def evaluate(computation: Computation, args: Sequence[Value]) -> list[Value]:
    """The leaves of a scalar computation's result, such as a reducer's, with as many lanes as the widest argument."""
    leaves: dict[Instr, list[Value]] = {}
    for instr in computation.instructions:
        operands = [leaf for operand in instr.operands for leaf in leaves[operand]]
        match instr.op:
            case ops.Parameter(number):
                leaves[instr] = [args[number]]
            case ops.Constant(literal):
                leaves[instr] = [args[0].fn.element(literal.array)]
            case ops.Tuple():
                leaves[instr] = operands
            case ops.GetTupleElement(index):
                counts = [len(list(element.leaves())) for element in instr.operands[0].shape.elements]
                leaves[instr] = operands[sum(counts[:index]) : sum(counts[: index + 1])]
            case _:
                leaves[instr] = [apply(instr.op, operands, instr.shape.dtype)]
    lanes = max(arg.lanes for arg in args)
    return [leaf.splat(lanes) for leaf in leaves[computation.root]]


def _apply(op: ops.Op, operands: Sequence[Value], result: DType) -> Value:
    x = operands[0]
    dtype = x.dtype
    match op:
        case ops.Select():
            return select(*operands)
        case ops.Convert():
            return convert(x, result)
        case ops.BitcastConvert():
            return reinterpret(x, result)
        case ops.Compare(direction, total_order):
            key = _total_order_key if total_order and dtype.is_float else widen
            return _compare(direction, *map(key, operands))
        case ops.Clamp():
            return _apply(ops.Minimum(), [_apply(ops.Maximum(), operands[:2], result), operands[2]], result)
        case ops.ReducePrecision(exponent_bits, mantissa_bits):
            return reduce_precision(x, exponent_bits, mantissa_bits)
        case ops.Real():
            return x.parts[0] if x.parts else x
        case ops.Imag():
            return x.parts[1] if x.parts else convert(x.fn.constant(F32, 0), result)
        case ops.Negate() | ops.Abs() if dtype.is_float and dtype.bits == 16:
            return (x.bitcast(U16) ^ 0x8000 if type(op) is ops.Negate else x.bitcast(U16) & 0x7FFF).bitcast(dtype)
        case ops.Fma() if dtype.is_float and dtype.bits < 32:
            return narrow(floats.fma_to_odd(*(widen(operand).to(F64) for operand in operands)), result)
    if rule := _BY_KIND[dtype.kind].get(type(op)):
        return narrow(rule(*map(widen, operands)), result)
    if dtype.is_integer and (rule := _INTEGER_OF_WIDTH.get(type(op))):
        return narrow(rule(dtype.bits, *map(widen, operands)), result)
    raise UnsupportedError(f"{op.opcode} on {dtype} cannot be computed element by element")


def _compare(direction: str, a: Value, b: Value) -> Value:
    """Complex numbers order by their real parts, then by their imaginary parts."""
    test = _DIRECTIONS[direction]
    if not a.parts:
        return test(a, b)
    real, imaginary = map(test, a.parts, b.parts)
    if direction in ("EQ", "NE"):
        return real & imaginary if direction == "EQ" else real | imaginary
    return select(a.parts[0].eq(b.parts[0]), imaginary, real)


def _complex_extreme(direction: str, a: Value, b: Value) -> Value:
    """A NaN in either part wins, as it does among real numbers."""
    a_is_nan, b_is_nan = (floats.is_nan(z.parts[0]) | floats.is_nan(z.parts[1]) for z in (a, b))
    return select(a_is_nan | (~b_is_nan & _compare(direction, a, b)), a, b)


def _total_order_key(x: Value) -> Value:
    if x.dtype is F8E8M0FNU:  # it has no sign
        return x.bitcast(U8)
    x = widen(x) if x.dtype.bits == 6 else x  # no integer type is as wide, and there is no NaN to keep
    width = x.dtype.bits
    bits = widen(floats.bits_of(x))
    return bits ^ ((bits >> (width - 1)) & ((1 << (width - 1)) - 1))
