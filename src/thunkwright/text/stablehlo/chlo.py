"""Rules for the CHLO functions that HLO has no opcode for."""

import numpy as np

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Instr, dtypes, ops
from thunkwright.text.stablehlo.lowering import RULES, Site, rule
from thunkwright.text.stablehlo.plain import stretched

_BROADCASTING = (
    "add", "and", "atan2", "compare", "complex", "divide", "maximum", "minimum", "multiply", "next_after", "or",
    "polygamma", "power", "remainder", "select", "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "subtract", "xor", "zeta",
)  # fmt: skip


def _require_floats(s: Site) -> None:
    first = s.operands[0].shape
    alike = all(x.shape.compatible(first) for x in s.operands)
    s.require(first.dtype.is_float and alike, f"needs floats of one shape, not {[x.shape for x in s.operands]}")


@rule("bessel_i1e", "digamma", "erf_inv", "erfc", "lgamma", operands=1)
@rule("polygamma", "zeta", operands=2)
def special_function(s: Site) -> Instr:
    """These are long, so they stay calls until `expand_special_functions`."""
    _require_floats(s)
    target = "chlo." + s.op.kind.removeprefix("broadcast_")
    return s.add(ops.CustomCall(target), *s.operands, shape=s.operands[0].shape)


@rule(*(f"broadcast_{kind}" for kind in _BROADCASTING), operands=None)
def broadcasting(s: Site) -> Instr | list[Instr]:
    """Operands of a lower rank align at the right, as in NumPy, unless the op says where."""
    rank = s.shape.rank
    for number, x in enumerate(s.operands):
        placed = tuple(range(rank - x.shape.rank, rank))
        if 0 < x.shape.rank < rank:
            placed = s.attributes.integers("broadcast_dimensions", placed)
        s.operands[number] = stretched(s, x, placed, s.shape.dims)
    return RULES[s.op.kind.removeprefix("broadcast_")].apply(s)


@rule("constant_like", operands=1)
def constant_like(s: Site) -> Instr:
    value, shape = s.attributes.get("value"), s.operands[0].shape
    fits = {bool: ("pred",), int: ("signed", "unsigned"), float: ("float",), complex: ("complex",)}
    if shape.dtype.kind not in fits.get(type(value), ()):
        raise s.attributes.wrong("value", f"a number of type {shape.dtype}")
    return s.full(shape, np.uint64(value % 2**64) if type(value) is int else value)


def _parts(s: Site, z: Instr) -> tuple[Instr, Instr]:
    return s.add(ops.Real(), z), s.add(ops.Imag(), z)


@rule("atan", operands=1)
def atan(s: Site) -> Instr:
    z = s.operands[0]
    if not z.shape.dtype.is_complex:
        return s.emit(ops.Atan2(), [z, s.full(z.shape, 1)])
    x, y = _parts(s, z)  # atan z = -i atanh(iz)
    u, v = _parts(s, s.add(ops.Atanh(), s.add(ops.Complex(), s.add(ops.Negate(), y), x)))
    return s.emit(ops.Complex(), [v, s.add(ops.Negate(), u)])


@rule("square", operands=1)
def square(s: Site) -> Instr:
    z = s.operands[0]
    if not z.shape.dtype.is_complex:
        return s.emit(ops.Multiply(), [z, z])
    x, y = _parts(s, z)
    real = s.add(ops.Multiply(), s.add(ops.Subtract(), x, y), s.add(ops.Add(), x, y))  # x*x - y*y would cancel
    half = s.add(ops.Multiply(), x, y)
    return s.emit(ops.Complex(), [real, s.add(ops.Add(), half, half)])


@rule("conj", operands=1)
def conj(s: Site) -> Instr:
    if not s.operands[0].shape.dtype.is_complex:
        return s.operands[0]
    x, y = _parts(s, s.operands[0])
    return s.emit(ops.Complex(), [x, s.add(ops.Negate(), y)])


@rule("is_inf", "is_pos_inf", "is_neg_inf", operands=1)
def is_inf(s: Site) -> Instr:
    _require_floats(s)
    x = s.operands[0]
    x = s.convert(x, dtypes.F32) if x.shape.dtype.bits < 16 else x  # some narrow types have no infinity
    x = s.add(ops.Abs(), x) if s.op.kind == "is_inf" else x
    return s.emit(ops.Compare("EQ"), [x, s.full(x.shape, -np.inf if s.op.kind == "is_neg_inf" else np.inf)])


@rule("next_after", operands=2)
def next_after(s: Site) -> Instr:
    """Neighbouring floats of one sign have neighbouring bit patterns."""
    _require_floats(s)
    x, target = s.operands
    dtype, unsigned = x.shape.dtype, dtypes.BY_NAME.get(f"u{x.shape.dtype.bits}")
    if unsigned is None or dtype is dtypes.F8E8M0FNU:
        raise UnsupportedError(f"{s.op.name} is not supported on {dtype}")
    bits, zero, sign = x.shape.with_dtype(unsigned), s.full(x.shape, 0), 1 << (dtype.bits - 1)

    def holds(direction: str, a: Instr, b: Instr) -> Instr:
        return s.add(ops.Compare(direction), a, b)

    def pick(condition: Instr, a: Instr | int, b: Instr | int) -> Instr:
        return s.add(ops.Select(), condition, *(s.full(bits, v) if isinstance(v, int) else v for v in (a, b)))

    rising = holds("LT", x, target)
    step = pick(holds("EQ", rising, holds("GT", x, zero)), 1, 2 * sign - 1)
    moved = s.add(ops.Add(), s.add(ops.BitcastConvert(), x, shape=bits), step)
    moved = pick(holds("EQ", x, zero), pick(rising, 1, sign + 1), moved)
    if dtype.name.endswith("fnuz"):  # the pattern of -0 is their NaN
        moved = pick(holds("EQ", moved, s.full(bits, sign)), 0, moved)
    differ = s.add(ops.Or(), rising, holds("GT", x, target))
    unmoved = s.add(ops.Select(), holds("NE", x, x), x, target)
    return s.emit(ops.Select(), [differ, s.add(ops.BitcastConvert(), moved, shape=x.shape), unmoved])
