"""Arm's instructions that sum several products into each 32-bit lane: four of bytes, or two of bf16."""

from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S8, S32, U32, DType

BF16_DOT = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"

_SIGN_BITS = 0x80808080


def add_byte_products(left_type: DType, left: Value, right: Value, total: Value) -> Value:
    """`left` and `right` hold four bytes in each lane. Those on the right are signed."""
    if left_type is S8:
        return _dot("sdot", left, right, total)
    if "i8mm" in total.fn.target.features:
        return _dot("usdot", left, right, total)
    # left . right = (left - 128) . right - (-128) . right. The rows of a tile share the second product.
    sign_bits = total.fn.constant(U32, _SIGN_BITS, total.lanes)
    lowered = _dot("sdot", left.bitcast(U32) ^ sign_bits, right, total)
    return lowered - _dot("sdot", sign_bits, right, total.fn.constant(S32, 0, total.lanes))


def _dot(instruction: str, left: Value, right: Value, total: Value) -> Value:
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return total.fn.call(name, S32, total, left.bitcast(S8), right.bitcast(S8), lanes=total.lanes, pure=True)
