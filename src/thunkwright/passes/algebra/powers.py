"""A power with a constant exponent becomes products, with at most one square root and one division."""

import math

from thunkwright.ir import Builder, Instr, dtypes, ops
from thunkwright.passes.algebra.table import IEEE_FLOATS, simplify, uniform

_EXPONENTS = (-3, -2, -1.5, -1, -0.5, 0.5, 1.5, 2, 2.5, 3, 4)  # beyond these the roundings pass 4 ulp


@simplify.rule(ops.Power)
def expand_power(b: Builder, instr: Instr) -> Instr | None:
    x, dtype, value = instr.operands[0], instr.shape.dtype, uniform(instr.operands[1])
    if value is None or not (dtype.is_integer or dtype in IEEE_FLOATS):
        return None
    exponent = float(value)
    if exponent in (0, 1):
        return x if exponent else b.full(instr.shape, 1)
    if exponent not in _EXPONENTS:
        return None
    if dtype.is_integer:
        return _product(b, x, int(exponent)) if exponent > 0 else None
    return b.convert(_float_power(b, b.convert(x, dtypes.F32) if dtype.bits < 32 else x, exponent), dtype)


def _float_power(b: Builder, x: Instr, exponent: float) -> Instr:
    whole, half = divmod(abs(exponent), 1)
    if half:  # unlike a square root, such a power takes -0 as 0 and -inf as inf
        is_lowest = b.add(ops.Compare("EQ"), x, b.full(x.shape, -math.inf))
        x = b.add(ops.Select(), is_lowest, b.full(x.shape, math.inf), b.add(ops.Add(), x, b.full(x.shape, 0)))
    if not whole:
        return b.add(ops.Sqrt() if exponent > 0 else ops.Rsqrt(), x)
    if exponent < 0:  # dividing first, no step overflows or underflows unless the result does
        x = b.add(ops.Divide(), b.full(x.shape, 1), x)
    product = _product(b, x, int(whole))
    return b.add(ops.Multiply(), product, b.add(ops.Sqrt(), x)) if half else product


def _product(b: Builder, x: Instr, count: int) -> Instr:
    if count == 1:
        return x
    root = _product(b, x, count // 2)
    square = b.add(ops.Multiply(), root, root)
    return b.add(ops.Multiply(), square, x) if count % 2 else square
