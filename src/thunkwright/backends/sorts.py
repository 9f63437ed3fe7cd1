"""Rules that give sorts and top-ks the forms that have kernels. All that they add around them can be fused."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from thunkwright.analysis.orders import Key, find_keys
from thunkwright.codegen.orders import Encoding, own_key
from thunkwright.ir import Builder, Instr, Shape, ops
from thunkwright.ir.arrays import on_arrays
from thunkwright.ir.builder import define
from thunkwright.ir.dtypes import S32, S64, U32, U64
from thunkwright.passes.expand.sorting import counts_positions, key_digits, swap_with_last, take, with_number


def fill_empty(b: Builder, root: Instr) -> Instr | None:
    shapes = [shape for _, shape in root.shape.leaves()]
    if shapes[0].size and root.operands[0].shape.size:
        return None
    return _with_results_of(
        b, root, [b.add(ops.Constant(ops.Literal(np.zeros(x.dims, x.dtype.numpy))), shape=x) for x in shapes]
    )


def forward_element(b: Builder, root: Instr) -> Instr | None:
    """Lets the results that nothing uses die."""
    match root:
        case Instr(ops.GetTupleElement(index), [Instr(ops.Tuple(), elements)]):
            return elements[index]
    return None


def _with_results_of(b: Builder, root: Instr, results: Sequence[Instr]) -> Instr:
    return b.pack(results) if root.shape.is_tuple else results[0]


def sort_last_dimension(b: Builder, root: Instr) -> Instr | None:
    assert isinstance(root.op, ops.Sort)
    (dimension,), dims = root.op.dimensions, root.operands[0].shape.dims
    if dims[dimension] == 1:
        return _with_results_of(b, root, root.operands)
    if dimension == len(dims) - 1:
        return None
    op = dataclasses.replace(root.op, dimensions=(len(dims) - 1,))
    results = b.unpack(b.add(op, *(swap_with_last(b, x, dimension) for x in root.operands)))
    return _with_results_of(b, root, [swap_with_last(b, x, dimension) for x in results])


def sort_by_keys(b: Builder, root: Instr) -> Instr | None:
    """Sorts words that hold keys above positions, then gathers the operands."""
    assert isinstance(root.op, ops.Sort)
    keys = find_keys(root.op.to_apply)
    if keys is None or own_key(root, keys) or root.operands[0].shape.dims[-1] >= 1 << 31:
        return None
    arrays = on_arrays(b, root.op.to_apply, [x for x in root.operands for _ in range(2)])
    keys = [key._replace(value=arrays[key.value]) for key in keys]
    if len(keys) > 1 and counts_positions(keys[-1].value) and not keys[-1].descending:
        keys.pop()  # every sort here is stable
    order = sorting_order(b, keys)
    return _with_results_of(b, root, [take(b, x, order) for x in root.operands])


def widen_top_k(b: Builder, root: Instr) -> Instr | None:
    assert isinstance(root.op, ops.TopK)
    x = root.operands[0]
    if Encoding.covers(x.shape.dtype):
        return None
    [rank] = key_digits(b, Key(x, descending=False, total_order=True))
    indices = b.element(b.add(root.op, rank.value), 1)
    return b.pack([take(b, x, indices), indices])


def sorting_order(b: Builder, keys: Sequence[Key]) -> Instr:
    """Each row's positions in stable order. Keys too wide for one word take several sorts, lowest digits first."""
    shape = keys[0].value.shape
    position_bits = (shape.dims[-1] - 1).bit_length()
    digits = [digit for key in keys for digit in key_digits(b, key)]
    order = b.iota(shape.with_dtype(S32), shape.rank - 1)
    while digits:
        taken = [digits.pop()]
        while digits and position_bits + sum(digit.bits for digit in (*taken, digits[-1])) <= 64:
            taken.append(digits.pop())
        total_bits = position_bits + sum(digit.bits for digit in taken)
        word = {32: U32, 64: U64}.get(total_bits, S32 if total_bits < 32 else S64)  # signed words need no decoding
        words, shift = b.convert(b.iota(order.shape, shape.rank - 1), word), position_bits
        for value, bits in taken:
            words = b.add(
                ops.Or(), words, with_number(b, ops.ShiftLeft(), b.convert(take(b, value, order), word), shift)
            )
            shift += bits
        less = define("less", [Shape(word)] * 2, lambda b, x, y: b.add(ops.Compare("LT"), x, y))
        words = b.add(ops.Sort((shape.rank - 1,), less), words)
        order = take(b, order, b.convert(with_number(b, ops.And(), words, (1 << position_bits) - 1), S32))
    return order
