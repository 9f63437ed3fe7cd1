"""Turns any FFT into complex ones, of one dimension, whose lengths have small factors."""

import math
from collections.abc import Sequence

import numpy as np

from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.dtypes import S64
from thunkwright.passes.expand.sorting import swap_with_last, with_number


def simpler_fft(b: Builder, op: ops.Fft, x: Instr) -> Instr:
    """One step of the way."""
    kind, (*outer, length) = op.fft_type, op.fft_length
    if outer:
        return _dimensions_in_turn(b, x, kind, op.fft_length)
    if kind in ("FFT", "IFFT"):
        return _bluestein(b, x, kind == "IFFT")
    last, half = x.shape.rank - 1, length // 2 + 1
    if kind == "RFFT":
        return b.slice(b.add(ops.Fft("FFT", (length,)), b.convert(x, op.infer([x.shape], None).dtype)), last, 0, half)
    return b.add(ops.Real(), b.add(ops.Fft("IFFT", (length,)), _whole_spectrum(b, x, length)))


def _dimensions_in_turn(b: Builder, x: Instr, kind: str, lengths: Sequence[int]) -> Instr:
    dimensions = range(-len(lengths), 0)
    for d in dimensions if kind == "IRFFT" else reversed(dimensions):
        op = ops.Fft(kind if d == -1 else kind.replace("R", ""), (lengths[d],))
        x = swap_with_last(b, b.add(op, swap_with_last(b, x, d)), d)
    return x


def _whole_spectrum(b: Builder, x: Instr, length: int) -> Instr:
    """The spectrum of a real signal, from its first half. Frequencies that are their own mirror image are real."""
    last = x.shape.rank - 1
    real, imaginary = b.add(ops.Real(), x), b.add(ops.Imag(), x)
    frequency = b.iota(real.shape.with_dtype(S64), last)
    has_mirror = with_number(b, ops.Compare("NE"), frequency, 0)
    if length % 2 == 0:
        has_mirror = b.add(ops.And(), has_mirror, with_number(b, ops.Compare("NE"), frequency, length // 2))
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
