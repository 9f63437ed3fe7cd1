"""Rewriting sorts, top-ks and FFTs into the forms that have kernels. All that this adds around them can be fused."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thunkwright.cpu.library.fft import MAX_COLUMN, radices
from thunkwright.cpu.library.orders import Encoding, Key, find_keys
from thunkwright.cpu.library.sort import own_key
from thunkwright.cpu.library.top_k import MAX_WIDE_K
from thunkwright.ir import Builder, Computation, Instr, Shape, dtypes, ops
from thunkwright.ir.builder import define
from thunkwright.ir.dtypes import F8E8M0FNU, F32, PRED, S32, S64, U32, U64
from thunkwright.passes.rewrite import Rules

prepare = Rules("prepare_library")


def _with(b: Builder, op: ops.Op, x: Instr, number: complex) -> Instr:
    return b.add(op, x, b.full(x.shape, number))


def _bitcast(b: Builder, x: Instr, dtype: dtypes.DType) -> Instr:
    return x if x.shape.dtype is dtype else b.add(ops.BitcastConvert(), x, shape=x.shape.with_dtype(dtype))


def _swap_with_last(b: Builder, x: Instr, dimension: int) -> Instr:
    order = list(range(x.shape.rank))
    order[dimension], order[-1] = order[-1], order[dimension]
    return b.transpose(x, order)


@prepare.rule(ops.Sort, ops.TopK, ops.Fft)
def fill_empty(b: Builder, root: Instr) -> Instr | None:
    shapes = [shape for _, shape in root.shape.leaves()]
    if shapes[0].size and root.operands[0].shape.size:
        return None
    return _like(b, root, [b.add(ops.Constant(ops.Literal(np.zeros(x.dims, x.dtype.numpy))), shape=x) for x in shapes])


@prepare.rule(ops.GetTupleElement)
def forward_element(b: Builder, root: Instr) -> Instr | None:
    """Lets the results that nothing uses die."""
    match root:
        case Instr(ops.GetTupleElement(index), [Instr(ops.Tuple(), elements)]):
            return elements[index]
    return None


def _like(b: Builder, root: Instr, results: Sequence[Instr]) -> Instr:
    return b.pack(results) if root.shape.is_tuple else results[0]


# Sort and top-k


@prepare.rule(ops.Sort)
def sort_last_dimension(b: Builder, root: Instr) -> Instr | None:
    assert isinstance(root.op, ops.Sort)
    (dimension,), dims = root.op.dimensions, root.operands[0].shape.dims
    if dims[dimension] == 1:
        return _like(b, root, root.operands)
    if dimension == len(dims) - 1:
        return None
    op = dataclasses.replace(root.op, dimensions=(len(dims) - 1,))
    results = b.unpack(b.add(op, *(_swap_with_last(b, x, dimension) for x in root.operands)))
    return _like(b, root, [_swap_with_last(b, x, dimension) for x in results])


@prepare.rule(ops.Sort)
def sort_by_keys(b: Builder, root: Instr) -> Instr | None:
    """Sorts words that hold keys above positions, then gathers the operands."""
    assert isinstance(root.op, ops.Sort)
    keys = find_keys(root.op.to_apply)
    if keys is None or own_key(root, keys) or root.operands[0].shape.dims[-1] >= 1 << 31:
        return None
    arrays = _on_arrays(b, root.op.to_apply, root.operands)
    keys = [key._replace(value=arrays[key.value]) for key in keys]
    if len(keys) > 1 and _counts_positions(keys[-1].value) and not keys[-1].descending:
        keys.pop()  # every sort here is stable
    order = _sorting_order(b, keys)
    return _like(b, root, [_take(b, x, order) for x in root.operands])


@prepare.rule(ops.TopK)
def sort_for_large_k(b: Builder, root: Instr) -> Instr | None:
    assert isinstance(root.op, ops.TopK)
    x, k = root.operands[0], root.op.k
    if k <= MAX_WIDE_K or (x.shape.dtype.size < 8 and 4 * k < x.shape.dims[-1]):
        return None
    indices = b.slice(_sorting_order(b, [Key(x, root.op.largest, total_order=True)]), x.shape.rank - 1, 0, k)
    return b.pack([_take(b, x, indices), indices])


@prepare.rule(ops.TopK)
def widen_top_k(b: Builder, root: Instr) -> Instr | None:
    assert isinstance(root.op, ops.TopK)
    x = root.operands[0]
    if Encoding.covers(x.shape.dtype):
        return None
    [rank] = _digits(b, Key(x, descending=False, total_order=True))
    indices = b.element(b.add(root.op, rank.value), 1)
    return b.pack([_take(b, x, indices), indices])


def _on_arrays(b: Builder, comparator: Computation, operands: Sequence[Instr]) -> dict[Instr, Instr]:
    """Each scalar of a comparator, computed for all elements."""
    dims = operands[0].shape.dims
    arrays: dict[Instr, Instr] = {}
    for instr in comparator.instructions:
        if isinstance(instr.op, ops.Parameter):
            arrays[instr] = operands[instr.op.number // 2]
        elif isinstance(instr.op, ops.Constant):
            arrays[instr] = b.broadcast(b.add(instr.op, shape=instr.shape), dims)
        else:
            shape = instr.shape.map_leaves(lambda scalar: scalar.with_dims(dims))
            arrays[instr] = b.add(instr.op, *(arrays[x] for x in instr.operands), shape=shape)
    return arrays


class _Digit(NamedTuple):
    """Part of a key, as a u32 that rises with it."""

    value: Instr
    bits: int


def _digits(b: Builder, key: Key) -> list[_Digit]:
    """Most significant first."""
    x = key.value
    if x.shape.dtype.is_float and not key.total_order:
        x = b.convert(x, F32) if x.shape.dtype.bits < 16 else x
        is_nan, x = b.add(ops.Compare("NE"), x, x), _bitcast(b, x, dtypes.signed(x.shape.dtype.bits))
        highest = (1 << x.shape.dtype.bits - 1) - 1
        x = b.add(ops.Select(), _with(b, ops.Compare("EQ"), x, ~highest), b.full(x.shape, 0), x)
        x = b.add(ops.Select(), is_nan, b.full(x.shape, highest), x)
    elif x.shape.dtype.is_float:
        x = b.convert(x, F32) if x.shape.dtype.bits == 6 else x  # no integer type is as wide
        x = _bitcast(b, x, (dtypes.unsigned if x.shape.dtype is F8E8M0FNU else dtypes.signed)(x.shape.dtype.bits))
    is_signed, bits = x.shape.dtype.kind == "signed", 1 if x.shape.dtype is PRED else x.shape.dtype.bits
    signed, unsigned = (S64, U64) if bits == 64 else (S32, U32)
    x = b.convert(x, signed if is_signed else unsigned)
    half = 1 << bits - 1
    if is_signed and key.value.shape.dtype.is_float:
        sign = _with(b, ops.ShiftRightArithmetic(), x, signed.bits - 1)
        x = b.add(ops.Xor(), x, _with(b, ops.And(), sign, half - 1))
    x = _with(b, ops.Add(), _bitcast(b, x, unsigned), half) if is_signed else x
    x = _with(b, ops.Xor(), x, 2 * half - 1) if key.descending else x
    if bits < 64:
        return [_Digit(x, bits)]
    return [_Digit(b.convert(part, U32), 32) for part in (_with(b, ops.ShiftRightLogical(), x, 32), x)]


def _sorting_order(b: Builder, keys: Sequence[Key]) -> Instr:
    """Each row's positions in stable order. Keys too wide for one word take several sorts, lowest digits first."""
    shape = keys[0].value.shape
    position_bits = (shape.dims[-1] - 1).bit_length()
    digits = [digit for key in keys for digit in _digits(b, key)]
    order = b.iota(shape.with_dtype(S32), shape.rank - 1)
    while digits:
        taken = [digits.pop()]
        while digits and position_bits + sum(digit.bits for digit in (*taken, digits[-1])) <= 64:
            taken.append(digits.pop())
        total_bits = position_bits + sum(digit.bits for digit in taken)
        word = {32: U32, 64: U64}.get(total_bits, S32 if total_bits < 32 else S64)  # signed words need no decoding
        words, shift = b.convert(b.iota(order.shape, shape.rank - 1), word), position_bits
        for value, bits in taken:
            words = b.add(ops.Or(), words, _with(b, ops.ShiftLeft(), b.convert(_take(b, value, order), word), shift))
            shift += bits
        less = define("less", [Shape(word)] * 2, lambda b, x, y: b.add(ops.Compare("LT"), x, y))
        words = b.add(ops.Sort((shape.rank - 1,), less), words)
        order = _take(b, order, b.convert(_with(b, ops.And(), words, (1 << position_bits) - 1), S32))
    return order


def _counts_positions(x: Instr) -> bool:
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


def _take(b: Builder, x: Instr, positions: Instr) -> Instr:
    """From each row of `x`, the elements at that row's `positions`."""
    if _counts_positions(x):
        return b.convert(positions, x.shape.dtype)
    if _counts_positions(positions):
        return x
    last = x.shape.rank - 1
    batch = tuple(range(last))
    return b.add(ops.Gather((), (last,), (last,), last + 1, (1,) * (last + 1), batch, batch), x, positions)


# FFT


@prepare.rule(ops.Fft)
def reduce_fft(b: Builder, root: Instr) -> Instr | None:
    """Kernels take lengths with small factors. A real length must also be even, and an outer one short."""
    assert isinstance(root.op, ops.Fft)
    kind, (*outer, length), x = root.op.fft_type, root.op.fft_length, root.operands[0]
    is_real = kind in ("RFFT", "IRFFT")
    columns_fit = all(n <= MAX_COLUMN and radices(n) is not None for n in outer)
    if columns_fit and radices(length) is not None and not (is_real and length % 2):
        return None
    if outer:
        return _dimensions_in_turn(b, x, kind, root.op.fft_length)
    if not is_real:
        return _bluestein(b, x, kind == "IFFT")
    last, half = x.shape.rank - 1, length // 2 + 1
    if kind == "RFFT":
        return b.slice(b.add(ops.Fft("FFT", (length,)), b.convert(x, root.shape.dtype)), last, 0, half)
    return b.add(ops.Real(), b.add(ops.Fft("IFFT", (length,)), _whole_spectrum(b, x, length)))


def _dimensions_in_turn(b: Builder, x: Instr, kind: str, lengths: Sequence[int]) -> Instr:
    dimensions = range(-len(lengths), 0)
    for d in dimensions if kind == "IRFFT" else reversed(dimensions):
        op = ops.Fft(kind if d == -1 else kind.replace("R", ""), (lengths[d],))
        x = _swap_with_last(b, b.add(op, _swap_with_last(b, x, d)), d)
    return x


def _whole_spectrum(b: Builder, x: Instr, length: int) -> Instr:
    """The spectrum of a real signal, from its first half. Frequencies that are their own mirror image are real."""
    last = x.shape.rank - 1
    real, imaginary = b.add(ops.Real(), x), b.add(ops.Imag(), x)
    frequency = b.iota(real.shape.with_dtype(S64), last)
    has_mirror = _with(b, ops.Compare("NE"), frequency, 0)
    if length % 2 == 0:
        has_mirror = b.add(ops.And(), has_mirror, _with(b, ops.Compare("NE"), frequency, length // 2))
    front = b.add(ops.Complex(), real, b.add(ops.Select(), has_mirror, imaginary, b.full(real.shape, 0)))
    if length <= 2:
        return front
    back = b.slice(b.add(ops.Complex(), real, b.add(ops.Negate(), imaginary)), last, 1, (length + 1) // 2)
    return b.add(ops.Concatenate((last,)), front, b.add(ops.Reverse((last,)), back))


def _bluestein(b: Builder, x: Instr, inverse: bool) -> Instr:
    """A transform of any length, as a convolution with a chirp at a length that has small factors."""
    length, last, dtype = x.shape.dims[-1], x.shape.rank - 1, x.shape.dtype
    size = min(odd << math.ceil(math.log2((2 * length - 1) / odd)) for odd in (1, 3, 5))
    chirp = np.exp((1j if inverse else -1j) * np.pi * (np.arange(length) ** 2 % (2 * length) / length))
    taps = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()

    def times(x: Instr, row: object) -> Instr:
        return b.add(ops.Multiply(), x, b.broadcast(b.constant(row, dtype), x.shape.dims, (last,)))

    padding = ((0, 0, 0),) * last + ((0, size - length, 0),)
    x = b.add(ops.Fft("FFT", (size,)), b.add(ops.Pad(padding), times(x, chirp), b.constant(0, dtype)))
    x = b.add(ops.Fft("IFFT", (size,)), times(x, np.fft.fft(taps) / (length if inverse else 1)))
    return times(b.slice(x, last, 0, length), chirp)
