"""The parts from which a back end turns a sort by keys into sorts of unsigned words."""

from typing import NamedTuple

from thunkwright.analysis.orders import Key
from thunkwright.ir import Builder, Instr, dtypes, ops
from thunkwright.ir.dtypes import F8E8M0FNU, F32, PRED, S32, S64, U32, U64


def with_number(b: Builder, op: ops.Op, x: Instr, number: complex) -> Instr:
    return b.add(op, x, b.full(x.shape, number))


def _bitcast(b: Builder, x: Instr, dtype: dtypes.DType) -> Instr:
    return x if x.shape.dtype is dtype else b.add(ops.BitcastConvert(), x, shape=x.shape.with_dtype(dtype))


def swap_with_last(b: Builder, x: Instr, dimension: int) -> Instr:
    order = list(range(x.shape.rank))
    order[dimension], order[-1] = order[-1], order[dimension]
    return b.transpose(x, order)


class Digit(NamedTuple):
    """Part of a key, as a u32 that rises with it."""

    value: Instr
    bits: int


def key_digits(b: Builder, key: Key) -> list[Digit]:
    """Most significant first."""
    x = key.value
    if x.shape.dtype.is_float and not key.total_order:
        x = b.convert(x, F32) if x.shape.dtype.bits < 16 else x
        is_nan, x = b.add(ops.Compare("NE"), x, x), _bitcast(b, x, dtypes.signed(x.shape.dtype.bits))
        highest = (1 << x.shape.dtype.bits - 1) - 1
        x = b.add(ops.Select(), with_number(b, ops.Compare("EQ"), x, ~highest), b.full(x.shape, 0), x)
        x = b.add(ops.Select(), is_nan, b.full(x.shape, highest), x)
    elif x.shape.dtype.is_float:
        x = b.convert(x, F32) if x.shape.dtype.bits == 6 else x  # no integer type is as wide
        x = _bitcast(b, x, (dtypes.unsigned if x.shape.dtype is F8E8M0FNU else dtypes.signed)(x.shape.dtype.bits))
    is_signed, bits = x.shape.dtype.kind == "signed", 1 if x.shape.dtype is PRED else x.shape.dtype.bits
    signed, unsigned = (S64, U64) if bits == 64 else (S32, U32)
    x = b.convert(x, signed if is_signed else unsigned)
    half = 1 << bits - 1
    if is_signed and key.value.shape.dtype.is_float:
        sign = with_number(b, ops.ShiftRightArithmetic(), x, signed.bits - 1)
        x = b.add(ops.Xor(), x, with_number(b, ops.And(), sign, half - 1))
    x = with_number(b, ops.Add(), _bitcast(b, x, unsigned), half) if is_signed else x
    x = with_number(b, ops.Xor(), x, 2 * half - 1) if key.descending else x
    if bits < 64:
        return [Digit(x, bits)]
    return [Digit(b.convert(part, U32), 32) for part in (with_number(b, ops.ShiftRightLogical(), x, 32), x)]


def counts_positions(x: Instr) -> bool:
    """Whether every row is 0, 1, 2 and so on."""
    dimension, length, dtype = x.shape.rank - 1, x.shape.dims[-1], x.shape.dtype
    while isinstance(x.op, ops.Broadcast | ops.Transpose):
        placed = x.op.dimensions
        if dimension not in placed:
            return False
        dimension = placed[dimension] if isinstance(x.op, ops.Transpose) else placed.index(dimension)
        x = x.operands[0]
    fits = dtype.is_integer and length <= 1 << dtype.bits - 1
    return fits and x.op == ops.Iota(dimension) and x.shape.dims[dimension] == length


def take(b: Builder, x: Instr, positions: Instr) -> Instr:
    """From each row of `x`, the elements at that row's `positions`."""
    if counts_positions(x):
        return b.convert(positions, x.shape.dtype)
    if counts_positions(positions):
        return x
    last = x.shape.rank - 1
    batch = tuple(range(last))
    return b.add(ops.Gather((), (last,), (last,), last + 1, (1,) * (last + 1), batch, batch), x, positions)
