"""AVX-512 instructions that LLVM has no portable spelling for, at any lane count."""

from thunkwright.codegen.values import Value, aligned, concatenate
from thunkwright.ir.dtypes import F32, S32, U8, U16

_CURRENT_ROUNDING = 4


def available(x: Value) -> bool:
    return "avx512dq" in x.fn.target.features and "avx512vl" in x.fn.target.features


def instruction(name: str, *operands: Value, immediate: int | None = None) -> Value:
    """`llvm.x86.avx512.NAME`, unmasked, on operands that are cut or padded to whole registers."""
    operands = aligned(*operands)
    fn, dtype, lanes = operands[0].fn, operands[0].dtype, operands[0].lanes
    bits = next((bits for bits in (128, 256) if lanes * dtype.bits <= bits), 512)
    width = bits // dtype.bits
    trailing = [] if immediate is None else [fn.constant(S32, immediate)]
    trailing += [fn.constant(dtype, 0, width), fn.constant(U16 if width == 16 else U8, -1)]
    if bits == 512 and name.startswith("mask."):
        trailing.append(fn.constant(S32, _CURRENT_ROUNDING))
    symbol = f"llvm.x86.avx512.{name}.{'ps' if dtype is F32 else 'pd'}.{bits}"
    pieces = []
    for start in range(0, lanes, width):
        picks = [lane if lane < lanes else -1 for lane in range(start, start + width)]
        registers = operands if lanes == width else [operand.shuffle(picks) for operand in operands]
        pieces.append(fn.call(symbol, dtype, *registers, *trailing, lanes=width, pure=True))
    whole = concatenate(pieces)
    return whole if whole.lanes == lanes else whole.shuffle(range(lanes))
