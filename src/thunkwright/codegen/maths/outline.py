"""Keeping long or rare code out of kernels, so that LLVM compiles it once and not at every use."""

from collections.abc import Callable

from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value, aligned, any_lane, pair, select
from thunkwright.ir.dtypes import F32, F64, S64, DType


def call_shared(name: str, body: Callable[..., Value], *operands: Value, scalar: bool = False) -> Value:
    """`body(*operands)` in a routine that serves every lane count. The operands and the result have one type.

    The routine is given a row per real operand or complex part, and overwrites the first operand.
    """
    fn, dtype, arity = operands[0].fn, operands[0].dtype, len(operands)
    if fn.target.is_gpu:  # its stack is slow, and it has one lane
        return body(*operands)
    parts = [part for operand in aligned(*operands) for part in operand.parts or (operand,)]
    lanes = parts[0].lanes
    width = 1 if scalar else fn.target.vector_bytes // dtype.real.size
    padded = -(-lanes // width) * width
    rows = fn.stack(dtype.real, padded * len(parts))
    for row, part in enumerate(parts):
        (rows + row * padded).store(part if padded == lanes else part.shuffle([i % lanes for i in range(padded)]))
    routine = Routine(f"maths_{name}_{dtype}", (ADDRESS, S64), lambda fn: _over_rows(fn, body, dtype, arity, width))
    fn.call(fn.use(routine), None, rows.address, fn.index(padded))
    return _load(rows, dtype, 0, padded, lanes)


def _load(rows: Pointer, dtype: DType, operand: int, length: int | Value, lanes: int) -> Value:
    if not dtype.is_complex:
        return (rows + length * operand).load(lanes)
    return pair(*((rows + length * (2 * operand + part)).load(lanes) for part in range(2)))


def _over_rows(fn: Function, body: Callable[..., Value], dtype: DType, arity: int, width: int) -> None:
    address, length = fn.parameters
    with fn.loop(0, length, width) as start:
        rows = Pointer(address, dtype.real) + start
        result = body(*(_load(rows, dtype, operand, length, width) for operand in range(arity)))
        for row, part in enumerate(result.parts or (result,)):
            (rows + length * row).store(part)


def from_c_library(name: str, *operands: Value) -> Value:
    """A function of the C library, lane by lane. It is slow, so keep it for processors that leave no other way."""

    def body(*scalars: Value) -> Value:
        x = scalars[0]
        return x.fn.call(name + "f" * (x.dtype is F32), x.dtype, *scalars)

    return call_shared(f"c_{name}", body, *operands, scalar=True)


def call_by_value(name: str, body: Callable[..., Value], *operands: Value) -> Value:
    """`body` on f64s, in a routine. It is how a GPU keeps rare code out of a kernel."""
    fn = operands[0].fn
    routine = Routine(f"maths_{name}", (F64,) * len(operands), lambda fn: fn.leave(body(*fn.parameters)), F64)
    return fn.call(fn.use(routine), F64, *(x.to(F64) for x in operands)).to(operands[0].dtype)


def unless_rare(usual: Value, rare: Value, otherwise: Callable[[], Value]) -> Value:
    """`select(rare, otherwise(), usual)`, where `otherwise` only runs if some lane needs it."""
    fn = usual.fn
    result = fn.variable(usual)
    with fn.when(any_lane(rare), rare=True):
        result.set(select(rare, otherwise(), usual))
    return result.get()
