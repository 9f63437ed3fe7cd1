"""Rules for MLIR's `arith` dialect. A scalar is an array of rank 0, and `index` is `s64`.

Its integers have no sign: each op says how it reads them. An `i1` is an integer too, and as a signed one it is 0 or -1.
"""

from collections.abc import Callable

import numpy as np

from thunkwright.ir import DType, Instr, dtypes, ops
from thunkwright.text.stablehlo.lowering import Site, rule
from thunkwright.text.stablehlo.plain import same_op

_ON_SIGNED: dict[str, type[ops.Op]] = {
    "addi": ops.Add, "subi": ops.Subtract, "muli": ops.Multiply, "divsi": ops.Divide, "remsi": ops.Remainder,
    "maxsi": ops.Maximum, "minsi": ops.Minimum, "andi": ops.And, "ori": ops.Or, "xori": ops.Xor,
    "shli": ops.ShiftLeft, "shrsi": ops.ShiftRightArithmetic,
}  # fmt: skip
_ON_UNSIGNED: dict[str, type[ops.Op]] = {
    "divui": ops.Divide, "remui": ops.Remainder, "maxui": ops.Maximum, "minui": ops.Minimum,
    "shrui": ops.ShiftRightLogical,
}  # fmt: skip
_SAME_AS_HLO: dict[str, type[ops.Op]] = {
    "addf": ops.Add, "subf": ops.Subtract, "mulf": ops.Multiply, "divf": ops.Divide, "remf": ops.Remainder,
    "negf": ops.Negate, "maximumf": ops.Maximum, "minimumf": ops.Minimum, "select": ops.Select, "extf": ops.Convert,
    "bitcast": ops.BitcastConvert,
}  # fmt: skip
# In the order of their numbers, which the generic form writes.
_INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_FLOAT_PREDICATES = (
    "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord", "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
)  # fmt: skip
# Each unordered predicate is the negation of an ordered one.
_NEGATION_OF = {
    "true": "false", "ueq": "one", "ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt", "une": "oeq", "uno": "ord",
}  # fmt: skip


def _integer_type(bits: int, is_signed: bool) -> DType:
    return dtypes.BY_NAME[f"{'s' if is_signed else 'u'}{8 if bits == 1 else bits}"]


def _read(s: Site, x: Instr, is_signed: bool) -> Instr:
    """`x` in a type that has the sign which the op gives it."""
    if x.shape.dtype is dtypes.PRED:
        wide = s.convert(x, _integer_type(1, is_signed))
        return s.add(ops.Negate(), wide) if is_signed else wide
    s.require(x.shape.dtype.is_integer, f"works on integers, not on {x.shape}")
    return s.convert(x, _integer_type(x.shape.dtype.bits, is_signed))


def _result(s: Site, x: Instr) -> list[Instr]:
    """`x` in the declared type, to which an integer wraps."""
    if s.shape.dtype is dtypes.PRED:
        x = s.add(ops.And(), x, s.full(x.shape, 1))
    return [s.convert(x, s.shape.dtype)]


def _integer_rule(name: str, is_signed: bool, operands: int, compute: Callable[..., Instr]) -> None:
    @rule(f"arith.{name}", operands=operands)
    def lower(s: Site) -> list[Instr]:
        return _result(s, compute(s, *(_read(s, x, is_signed) for x in s.operands)))


def _applying(op: ops.Op) -> Callable[..., Instr]:
    return lambda s, *operands: s.add(op, *operands)


def _rounded_quotient(s: Site, x: Instr, y: Instr) -> Instr:
    """HLO's division rounds towards zero, which is one off if it is inexact and on the other side of it."""
    is_ceiling, zero, remainder = "ceil" in s.op.kind, s.full(x.shape, 0), s.add(ops.Remainder(), x, y)
    signs = [s.add(ops.Compare("LT"), value, zero) for value in (remainder, y)]
    is_on_other_side = s.add(ops.Compare("EQ" if is_ceiling else "NE"), *signs)
    is_off = s.add(ops.And(), s.add(ops.Compare("NE"), remainder, zero), is_on_other_side)
    correction = ops.Add() if is_ceiling else ops.Subtract()
    return s.add(correction, s.add(ops.Divide(), x, y), s.convert(is_off, x.shape.dtype))


for _is_signed, _table in (True, _ON_SIGNED), (False, _ON_UNSIGNED):
    for _name, _class in _table.items():
        _integer_rule(_name, _is_signed, 2, _applying(_class()))
for _name in "ceildivsi", "ceildivui", "floordivsi":
    _integer_rule(_name, _name.endswith("si"), 2, _rounded_quotient)
for _name in "extsi", "trunci", "index_cast", "sitofp":
    _integer_rule(_name, True, 1, lambda s, x: x)
for _name in "extui", "index_castui", "uitofp":
    _integer_rule(_name, False, 1, lambda s, x: x)
for _name, _class in _SAME_AS_HLO.items():
    same_op(f"arith.{_name}", _class())


@rule("arith.constant", operands=0)
def scalar_constant(s: Site) -> Instr:
    value, dtype = s.attributes.get("value"), s.shape.dtype
    if not isinstance(value, int | float) or (isinstance(value, float) and not dtype.is_float) or s.shape.dims:
        raise s.attributes.wrong("value", f"a value of {s.shape}")
    if dtype.is_integer:
        s.require(-(2 ** (dtype.bits - 1)) <= value < 2**dtype.bits, f"has the value {value}, which is no {dtype}")
        return s.constant(np.array(value % 2**dtype.bits, f"u{dtype.size}").view(dtype.numpy))
    with np.errstate(over="ignore"):
        return s.constant(float(value), dtype)


@rule("arith.truncf", operands=1)
def truncate_float(s: Site) -> Instr:
    s.require(s.attributes.get("roundingmode", 0) == 0, "can only round to the nearest even value")
    return s.emit(ops.Convert())


@rule("arith.fptosi", "arith.fptoui", operands=1)
def float_to_integer(s: Site) -> list[Instr]:
    s.require(s.shape.dtype.is_integer or s.shape.dtype is dtypes.PRED, f"gives an integer, not {s.shape}")
    bits = 1 if s.shape.dtype is dtypes.PRED else s.shape.dtype.bits
    return _result(s, s.convert(s.operands[0], _integer_type(bits, s.op.kind.endswith("si"))))


@rule("arith.maxnumf", "arith.minnumf", operands=2)
def extreme_number(s: Site) -> Instr:
    """A NaN gives way to the other operand."""
    x, y = s.operands
    numbers = [s.add(ops.Select(), s.add(ops.Compare("EQ"), a, a), a, b) for a, b in ((x, y), (y, x))]
    return s.emit(ops.Maximum() if "max" in s.op.kind else ops.Minimum(), numbers)


def _predicate(s: Site, names: tuple[str, ...]) -> str:
    return s.attributes.choice("predicate", {**{name: name for name in names}, **dict(enumerate(names))})


@rule("arith.cmpi", operands=2)
def compare_integers(s: Site) -> Instr:
    predicate = _predicate(s, _INTEGER_PREDICATES)
    return s.emit(ops.Compare(predicate[-2:].upper()), [_read(s, x, predicate[0] != "u") for x in s.operands])


@rule("arith.cmpf", operands=2)
def compare_floats(s: Site) -> Instr:
    predicate = _predicate(s, _FLOAT_PREDICATES)
    holds = _ordered(s, _NEGATION_OF.get(predicate, predicate))
    return s.add(ops.Not(), holds) if predicate in _NEGATION_OF else holds


def _ordered(s: Site, predicate: str) -> Instr:
    """A comparison that is false if either operand is NaN."""
    if predicate == "false":
        return s.full(s.shape, False)
    directions = {"one": ("LT", "GT"), "ord": ("LT", "GE")}.get(predicate)
    if directions:
        return s.add(ops.Or(), *(s.add(ops.Compare(direction), *s.operands) for direction in directions))
    return s.add(ops.Compare(predicate[1:].upper()), *s.operands)
