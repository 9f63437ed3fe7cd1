"""Typed values with a lane count. Each operation on one appends LLVM IR to its function.

Arithmetic is defined on pred, the 8- to 64-bit integers, f32 and f64, with LLVM's meaning: dividing by zero or
shifting by the width is undefined. `elements` builds HLO's ops from these. Every other type can be moved, selected
and bitcast: a narrow one is held as its bits, and a complex one as a pair. A one-lane value stands for any lane count.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import F32, F64, PRED, S64, DType

if TYPE_CHECKING:
    from thunkwright.codegen.function import Function

ADDRESS = DType("address", "opaque", 64, np.dtype(np.uint64))
_SCALARS = {dtype: f"i{8 * dtype.size}" for dtype in dtypes.BY_NAME.values()}
_SCALARS |= {PRED: "i1", F32: "float", F64: "double", ADDRESS: "ptr"}


def llvm_type(dtype: DType, lanes: int = 1) -> str:
    return _SCALARS[dtype] if lanes == 1 else f"<{lanes} x {_SCALARS[dtype]}>"


def type_suffix(dtype: DType, lanes: int = 1) -> str:
    """How a type is spelt in the name of an intrinsic."""
    scalar = dtype.name if dtype is F32 or dtype is F64 else _SCALARS[dtype]
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(dtype: DType, number: float) -> str:
    """A scalar in LLVM's spelling. For a type that is held as bits, `number` is those bits."""
    if dtype is S64 and type(number) is int and abs(number) < 1 << 63:  # offsets, which are most constants
        return str(number)
    if dtype is F32 or dtype is F64:
        if dtype is F32 and math.isfinite(number):
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        return "0x" + struct.pack(">d", number).hex()
    if dtype is PRED:
        return "true" if number else "false"
    if dtype is ADDRESS:
        return "null"
    half = 1 << (8 * dtype.size - 1)
    return str((int(number) + half) % (2 * half) - half)


class Value:
    __slots__ = ("depth", "dtype", "fn", "lanes", "parts", "ref", "uniform")

    def __init__(self, fn: Function, dtype: DType, lanes: int, ref: str, depth: int = 0) -> None:
        self.fn = fn
        self.dtype = dtype
        self.lanes = lanes
        self.ref = ref
        self.depth = depth  # of the scope that defines it
        self.parts: tuple[Value, ...] = ()  # (real, imaginary) for a complex value
        self.uniform: float | None = None  # the number in every lane, where that is a known constant

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is only known at run time: use select or Function.when")

    def like(self, number: Operand) -> Value:
        """A Python number as a constant of this type. A value passes through."""
        return number if isinstance(number, Value) else self.fn.constant(self.dtype, number)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot use {self.lanes} lanes as {lanes}"
        if self.parts:
            return pair(*(part.splat(lanes) for part in self.parts))
        if self.uniform is not None:
            return self.fn.constant(self.dtype, self.uniform, lanes)
        wide = llvm_type(self.dtype, lanes)
        first = self.fn.pure(self.dtype, lanes, f"insertelement {wide} poison, {self}, i32 0", self)
        text = f"shufflevector {first}, {wide} poison, <{lanes} x i32> zeroinitializer"
        return self.fn.pure(self.dtype, lanes, text, first)

    def lane(self, number: int | Value) -> Value:
        if self.parts:
            return pair(*(part.lane(number) for part in self.parts))
        if self.lanes == 1:
            return self
        which = self.fn.index(number)
        return self.fn.pure(self.dtype, 1, f"extractelement {self}, {which}", self, which)

    def with_lane(self, number: int, scalar: Value) -> Value:
        if self.parts:
            return pair(*(a.with_lane(number, b) for a, b in zip(self.parts, scalar.parts, strict=True)))
        if self.lanes == 1:
            return scalar
        return self.fn.pure(self.dtype, self.lanes, f"insertelement {self}, {scalar}, i32 {number}", self, scalar)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lane i is lane `picks[i]` of this value followed by `other`. A negative pick is any value."""
        other = self if other is None else other
        if self.parts:
            return pair(*(a.shuffle(picks, b) for a, b in zip(self.parts, other.parts, strict=True)))
        if len(picks) == 1:
            return self.lane(max(picks[0], 0)) if picks[0] < self.lanes else other.lane(picks[0] - self.lanes)
        if self.lanes == 1:
            return self.splat(2).shuffle([2 * pick for pick in picks], other.splat(2))
        listed = ", ".join(f"i32 {pick}" if pick >= 0 else "i32 poison" for pick in picks)
        text = f"shufflevector {self}, {other}, <{len(picks)} x i32> <{listed}>"
        return self.fn.pure(self.dtype, len(picks), text, self, other)

    def to(self, dtype: DType) -> Value:
        """The same number in another arithmetic type. A float must be in the integer's range."""
        source = self.dtype
        if source is dtype:
            return self
        if dtype is PRED:
            return self.ne(0)
        if source is ADDRESS or dtype is ADDRESS:
            code = "ptrtoint" if source is ADDRESS else "inttoptr"
        elif source.is_float and dtype.is_float:
            code = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            code = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float:
            code = "sitofp" if source.kind == "signed" else "uitofp"
        elif source is PRED or dtype.size > source.size:
            code = "sext" if source.kind == "signed" else "zext"
        elif dtype.size == source.size:
            return self.bitcast(dtype)
        else:
            code = "trunc"
        return self.fn.pure(dtype, self.lanes, f"{code} {self} to {llvm_type(dtype, self.lanes)}", self)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type. The lane count changes with the size."""
        lanes = self.lanes * self.dtype.size // dtype.size
        if _SCALARS[dtype] == _SCALARS[self.dtype]:
            same = Value(self.fn, dtype, lanes, self.ref, self.depth)
            same.uniform = self.uniform if self.uniform is not None and 0 <= self.uniform < 128 else None
            return same
        return self.fn.pure(dtype, lanes, f"bitcast {self} to {llvm_type(dtype, lanes)}", self)

    def _binary(self, other: Operand, codes: tuple[str, str, str], result: DType | None = None) -> Value:
        """`codes` are the instructions for floats, signed integers and the rest."""
        a, b = self, self.like(other)
        assert a.dtype is b.dtype, f"{codes[1]} of {a.dtype} and {b.dtype}"
        if a.lanes != b.lanes:
            a, b = aligned(a, b)
        kind = a.dtype.kind
        code = codes[0] if kind == "float" else codes[1] if kind == "signed" else codes[2]
        if code in ("sdiv", "udiv", "srem", "urem") and b.uniform is None:
            return self.fn.effect(a.dtype, a.lanes, f"{code} {a}, {b.ref}")  # may trap, so it must not be hoisted
        return self.fn.pure(result or a.dtype, a.lanes, f"{code} {a}, {b.ref}", a, b)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, ("fadd", "add", "add"))

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, ("fsub", "sub", "sub"))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, ("fmul", "mul", "mul"))

    def __truediv__(self, other: Operand) -> Value:
        """Integers round towards zero."""
        return self._binary(other, ("fdiv", "sdiv", "udiv"))

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Value:
        """The sign is the dividend's."""
        return self._binary(other, ("frem", "srem", "urem"))

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, ("", "and", "and"))

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, ("", "or", "or"))

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, ("", "xor", "xor"))

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, ("", "shl", "shl"))

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, ("", "ashr", "lshr"))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self.fn.pure(self.dtype, self.lanes, f"fneg {self}", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.dtype.is_float else select(self < 0, -self, self)

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, ("fcmp olt", "icmp slt", "icmp ult"), PRED)

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, ("fcmp ole", "icmp sle", "icmp ule"), PRED)

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, ("fcmp ogt", "icmp sgt", "icmp ugt"), PRED)

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, ("fcmp oge", "icmp sge", "icmp uge"), PRED)

    def eq(self, other: Operand) -> Value:
        return self._binary(other, ("fcmp oeq", "icmp eq", "icmp eq"), PRED)

    def ne(self, other: Operand) -> Value:
        """True for NaN."""
        return self._binary(other, ("fcmp une", "icmp ne", "icmp ne"), PRED)


Operand = Value | float


def pair(real: Value, imaginary: Value) -> Value:
    """A complex value."""
    parts = aligned(real, imaginary)
    dtype = dtypes.BY_NAME[f"c{2 * real.dtype.bits}"]
    value = Value(real.fn, dtype, parts[0].lanes, "", max(part.depth for part in parts))
    value.parts = parts
    return value


def aligned(*values: Value) -> tuple[Value, ...]:
    """The values, all with the same lane count."""
    lanes = max(value.lanes for value in values)
    return tuple(value.splat(lanes) for value in values)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """At least one of the two choices must be a value, to give the type."""
    model = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(model, Value)
    a, b = model.like(if_true), model.like(if_false)
    if a.parts:
        return pair(*(select(condition, x, y) for x, y in zip(a.parts, b.parts, strict=True)))
    if condition.uniform is not None:
        return aligned(a if condition.uniform else b, a, b, condition)[0]
    a, b, condition = aligned(a, b, condition)
    return a.fn.pure(a.dtype, a.lanes, f"select {condition}, {a}, {b}", condition, a, b)


def intrinsic(name: str, first: Value, *others: Operand) -> Value:
    """`llvm.NAME`, for those whose operands and result all have one type."""
    values = aligned(first, *map(first.like, others))
    lanes = values[0].lanes
    return first.fn.call(f"llvm.{name}.{type_suffix(first.dtype, lanes)}", first.dtype, *values, lanes=lanes, pure=True)


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, fused where the target has the instruction."""
    return intrinsic("fmuladd", a, b, c) if a.dtype.is_float else a * b + c


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """NaN passes through."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def any_lane(mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    return mask.fn.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", PRED, mask, pure=True)


def concatenate(values: Sequence[Value]) -> Value:
    """One value from the lanes of several, which all have the same lane count."""
    total = sum(value.lanes for value in values)
    while len(values) > 1:
        padded = [*values, values[-1]]
        values = [padded[i].shuffle(range(2 * values[0].lanes), padded[i + 1]) for i in range(0, len(values), 2)]
    return values[0] if values[0].lanes == total else values[0].shuffle(range(total))


def transposed(rows: Sequence[Value]) -> list[Value]:
    """For a power of two of rows: each square of as many lanes, transposed."""
    vectors, width, step = list(rows), rows[0].lanes, 1
    while step < len(vectors):
        low = [lane - step + width if lane & step else lane for lane in range(width)]
        high = [lane + width if lane & step else lane + step for lane in range(width)]
        for j in (j for j in range(len(vectors)) if not j & step):
            a, b = vectors[j], vectors[j + step]
            vectors[j], vectors[j + step] = a.shuffle(low, b), a.shuffle(high, b)
        step *= 2
    return vectors
