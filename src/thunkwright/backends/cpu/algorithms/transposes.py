"""Transposing a square of reals in registers."""

from thunkwright.backends.cpu.algorithms.support import first_lanes, smaller, vector_routine
from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import PRED


@vector_routine
def transpose(
    fn: Function, lanes: int, source: Pointer, source_stride: Value, rows: Value, columns: Value,
    target: Pointer, target_stride: Value, width: Value,
) -> None:  # fmt: skip
    """Transpose up to `lanes` rows and columns of reals. The first `width` of each new row are written, zero-padded."""
    padded = fn.stack(source.dtype, lanes * lanes)
    ragged_source, ragged_target = (rows < lanes) | (columns < lanes), (columns < lanes) | (width < lanes)
    with fn.when(ragged_source, rare=True), fn.loop(0, lanes) as i:
        mask = first_lanes(select(i < rows, smaller(columns, lanes), 0), lanes)
        padded[i * lanes] = (source + smaller(i, rows - 1) * source_stride).load(lanes, mask)
    row = Pointer(select(ragged_source, padded.address, source.address), source.dtype)
    vectors = []
    for _ in range(lanes):
        vectors.append(row.load(lanes))
        row += select(ragged_source, lanes, source_stride)
    row = Pointer(select(ragged_target, padded.address, target.address), source.dtype)
    for vector in _transposed(vectors):
        row.store(vector)
        row += select(ragged_target, lanes, target_stride)
    with fn.when(ragged_target, rare=True), fn.loop(0, smaller(columns, lanes)) as i:
        (target + i * target_stride).store((padded + i * lanes).load(lanes), first_lanes(smaller(width, lanes), lanes))


@vector_routine
def transpose_with_masks(
    fn: Function, lanes: int, source: Pointer, source_stride: Value, rows: Value, columns: Value,
    target: Pointer, target_stride: Value, width: Value,
) -> None:  # fmt: skip
    """The same. Where masks are cheap, it is faster on a ragged square, and a little slower on a whole one."""
    read, written = (first_lanes(smaller(count, lanes), lanes) for count in (columns, width))
    vectors = [fn.variable(fn.constant(source.dtype, 0, lanes)) for _ in range(lanes)]
    with fn.repeat() as leave_if:
        for i, variable in enumerate(vectors):
            variable.set((source + source_stride * i).load(lanes, read))
            leave_if(rows <= i + 1)
        leave_if(fn.constant(PRED, True))
    with fn.repeat() as leave_if:
        for i, vector in enumerate(_transposed([variable.get() for variable in vectors])):
            (target + target_stride * i).store(vector, written)
            leave_if(columns <= i + 1)
        leave_if(fn.constant(PRED, True))


def _transposed(vectors: list[Value]) -> list[Value]:
    """Interleave within 16-byte parts, then move whole parts: every target has one instruction for each."""
    lanes, part = len(vectors), 16 // vectors[0].dtype.size
    woven = [i // part * part + i % part // 2 + i % 2 * lanes for i in range(lanes)]
    for _ in range(part.bit_length() - 1):
        vectors = [
            vectors[first + i].shuffle([pick + half for pick in woven], vectors[first + i + part // 2])
            for first in range(0, lanes, part)
            for i in range(part // 2)
            for half in (0, part // 2)
        ]
    even_parts = [i // part * 2 * part + i % part for i in range(lanes)]
    for _ in range((lanes // part).bit_length() - 1):
        vectors = [
            vectors[first + i].shuffle([pick + odd for pick in even_parts], vectors[first + i + part])
            for odd in (0, part)
            for first in range(0, lanes, 2 * part)
            for i in range(part)
        ]
    return vectors
