"""Ops whose every result element depends on the same element of each operand."""

from collections.abc import Sequence
from typing import ClassVar

from thunkwright.errors import ShapeError
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import PRED, DType
from thunkwright.ir.ops.base import Op, op
from thunkwright.ir.shapes import Shape

INTEGERS = ("signed", "unsigned")
BITS = ("pred", *INTEGERS)
FLOATS: tuple[str, ...] = ("float",)
INEXACT: tuple[str, ...] = ("float", "complex")
NUMBERS = (*INTEGERS, *INEXACT)
ANY = ("pred", *NUMBERS)


class Elementwise(Op):
    kinds: ClassVar[tuple[str, ...]] = ANY

    def result_dtype(self, operand: DType, declared: Shape | None) -> DType:
        return operand

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        first = operands[0]
        if first.dtype.kind not in self.kinds:
            raise ShapeError(f"{self.opcode} is not defined on {first}", remedy=f"give it {' or '.join(self.kinds)}")
        for other in operands[1:]:
            if other.dims != first.dims or other.dtype is not first.dtype:
                raise ShapeError(
                    f"{self.opcode} has operands of different shapes, {first} and {other}",
                    remedy="broadcast or convert one of them",
                )
        return first.with_dtype(self.result_dtype(first.dtype, declared))


class Unary(Elementwise):
    arity = 1


class Binary(Elementwise):
    arity = 2


class Elementary(Unary):
    """A function that is computed to within a few ulp, not rounded exactly."""

    kinds = INEXACT


class _RealResult(Unary):
    def result_dtype(self, operand: DType, declared: Shape | None) -> DType:
        return operand.real


@op("exponential")
class Exp(Elementary): ...


@op("exp2")
class Exp2(Elementary): ...


@op("exponential-minus-one")
class Expm1(Elementary): ...


@op("log")
class Log(Elementary): ...


@op("log2")
class Log2(Elementary): ...


@op("log-plus-one")
class Log1p(Elementary): ...


@op("logistic")
class Logistic(Elementary): ...


@op("sqrt")
class Sqrt(Elementary): ...


@op("rsqrt")
class Rsqrt(Elementary): ...


@op("cbrt")
class Cbrt(Elementary): ...


@op("sine")
class Sin(Elementary): ...


@op("cosine")
class Cos(Elementary): ...


@op("tan")
class Tan(Elementary): ...


@op("asin")
class Asin(Elementary): ...


@op("acos")
class Acos(Elementary): ...


@op("sinh")
class Sinh(Elementary): ...


@op("cosh")
class Cosh(Elementary): ...


@op("tanh")
class Tanh(Elementary): ...


@op("asinh")
class Asinh(Elementary): ...


@op("acosh")
class Acosh(Elementary): ...


@op("atanh")
class Atanh(Elementary): ...


@op("erf")
class Erf(Elementary):
    kinds = FLOATS


@op("negate")
class Negate(Unary):
    kinds = NUMBERS


@op("sign")
class Sign(Unary):
    kinds = NUMBERS


@op("not")
class Not(Unary):
    kinds = BITS


@op("count-leading-zeros")
class Clz(Unary):
    kinds = INTEGERS


@op("popcnt")
class PopCount(Unary):
    kinds = INTEGERS


@op("floor")
class Floor(Unary):
    kinds = FLOATS


@op("ceil")
class Ceil(Unary):
    kinds = FLOATS


@op("round-nearest-afz")
class RoundAway(Unary):
    kinds = FLOATS


@op("round-nearest-even")
class RoundEven(Unary):
    kinds = FLOATS


@op("abs")
class Abs(_RealResult):
    kinds = NUMBERS


@op("real")
class Real(_RealResult):
    kinds = NUMBERS


@op("imag")
class Imag(_RealResult):
    kinds = NUMBERS


@op("add")
class Add(Binary): ...


@op("subtract")
class Subtract(Binary):
    kinds = NUMBERS


@op("multiply")
class Multiply(Binary): ...


@op("divide")
class Divide(Binary):
    kinds = NUMBERS


@op("remainder")
class Remainder(Binary):
    kinds = (*INTEGERS, *FLOATS)


@op("power")
class Power(Binary):
    kinds = NUMBERS


@op("maximum")
class Maximum(Binary): ...


@op("minimum")
class Minimum(Binary): ...


@op("atan2")
class Atan2(Binary):
    kinds = INEXACT


@op("and")
class And(Binary):
    kinds = BITS


@op("or")
class Or(Binary):
    kinds = BITS


@op("xor")
class Xor(Binary):
    kinds = BITS


@op("shift-left")
class ShiftLeft(Binary):
    kinds = INTEGERS


@op("shift-right-logical")
class ShiftRightLogical(Binary):
    kinds = INTEGERS


@op("shift-right-arithmetic")
class ShiftRightArithmetic(Binary):
    kinds = INTEGERS


@op("mulhi")
class MulHi(Binary):
    """The upper half of the double-width product."""

    kinds = INTEGERS


@op("fma", 3)
class Fma(Elementwise):
    """a * b + c, rounded once."""

    kinds = NUMBERS


@op("is-finite")
class IsFinite(Unary):
    kinds = FLOATS

    def result_dtype(self, operand: DType, declared: Shape | None) -> DType:
        return PRED


@op("complex")
class Complex(Binary):
    kinds = FLOATS

    def result_dtype(self, operand: DType, declared: Shape | None) -> DType:
        self.require(operand.bits >= 32, f"takes f32 or f64 parts, not {operand}")
        return dtypes.BY_NAME[f"c{2 * operand.bits}"]


@op("convert")
class Convert(Unary):
    def result_dtype(self, operand: DType, declared: Shape | None) -> DType:
        self.require_arrays([self.needs(declared)])
        return self.needs(declared).dtype


@op("bitcast-convert")
class BitcastConvert(Unary):
    """The same bits as another type. A narrower type adds a last dimension and a wider one takes it away."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        x, dtype = operands[0], self.needs(declared).dtype
        self.require_arrays([x, self.needs(declared)])
        if x.dtype.bits == dtype.bits:
            return x.with_dtype(dtype)
        if x.dtype.bits % dtype.bits and dtype.bits % x.dtype.bits:
            self.require(False, f"cannot regroup the bits of {x.dtype} as {dtype}")
        if x.dtype.bits > dtype.bits:
            return Shape(dtype, (*x.dims, x.dtype.bits // dtype.bits))
        ratio = dtype.bits // x.dtype.bits
        self.require(x.dims[-1:] == (ratio,), f"from {x} to {dtype} needs a last dimension of {ratio}")
        return Shape(dtype, x.dims[:-1])


@op("stochastic-convert", 2)
class StochasticConvert(Op):
    """Convert floats, rounding away from zero where the random second operand is below the fraction."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        x, random = operands
        self.require(x.dtype.is_float, f"takes floats, not {x}")
        self.require(random.compatible(x.with_dtype(dtypes.unsigned(x.dtype.bits))), f"cannot round {x} by {random}")
        self.require_arrays([result := self.needs(declared)])
        return x.with_dtype(result.dtype)


@op("reduce-precision")
class ReducePrecision(Unary):
    exponent_bits: int
    mantissa_bits: int

    kinds = FLOATS

    def result_dtype(self, operand: DType, declared: Shape | None) -> DType:
        self.require(self.exponent_bits >= 1, "needs at least one exponent bit", "exponent_bits")
        self.require(self.mantissa_bits >= 0, "has a negative number of bits", "mantissa_bits")
        return operand


@op("compare")
class Compare(Binary):
    """With `total_order`, floats order as -NaN < -inf < -0 < +0 < inf < NaN."""

    direction: str
    total_order: bool = False

    def result_dtype(self, operand: DType, declared: Shape | None) -> DType:
        known = self.direction in ("EQ", "NE", "LT", "LE", "GT", "GE")
        self.require(known, f"has no direction {self.direction}", "direction", "use EQ, NE, LT, LE, GT or GE")
        return PRED


@op("select", 3)
class Select(Elementwise):
    """The predicate may be a scalar."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        which, result = operands[0], super().infer(operands[1:], declared)
        if which.dtype is not PRED or which.dims not in ((), result.dims):
            raise ShapeError(f"select cannot choose elements of {result} by {which}")
        return result


@op("clamp", 3)
class Clamp(Elementwise):
    """Operands are (low, x, high). Either bound may be a scalar."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        low, x, high = operands
        bounds = [bound.with_dims(x.dims) if bound.is_array and not bound.dims else bound for bound in (low, high)]
        return super().infer([x, *bounds], declared)
