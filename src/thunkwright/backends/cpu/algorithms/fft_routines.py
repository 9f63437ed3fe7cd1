"""The size-independent parts of an FFT.

They work on tiles. A tile holds one independent transform per lane: each of its entries is a vector of real parts
followed by a vector of imaginary parts. `real` is f32 or f64, and strides count reals.
"""

import cmath
import functools
import math
from collections.abc import Iterator

from thunkwright.backends.cpu.algorithms.support import (
    each_vector,
    first_lanes,
    smaller,
    vector_routine,
)
from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Operand, Value, multiply_add, pair, select
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import DType


def complex_of(real: DType) -> DType:
    return dtypes.BY_NAME[f"c{2 * real.bits}"]


# Complex arithmetic


def _add(a: Value, b: Value) -> Value:
    return pair(a.parts[0] + b.parts[0], a.parts[1] + b.parts[1])


def _subtract(a: Value, b: Value) -> Value:
    return pair(a.parts[0] - b.parts[0], a.parts[1] - b.parts[1])


def multiply(a: Value, b: Value) -> Value:
    (w, x), (y, z) = a.parts, b.parts
    return pair(multiply_add(w, y, -(x * z)), multiply_add(w, z, x * y))


def _scale(a: Value, factor: Operand) -> Value:
    return pair(a.parts[0] * factor, a.parts[1] * factor)


def _add_scaled(total: Value, a: Value, factor: float) -> Value:
    return pair(*(multiply_add(x, factor, y) for x, y in zip(a.parts, total.parts, strict=True)))


def _plus_minus_turned(a: Value, b: Value) -> tuple[Value, Value]:
    """a - ib and a + ib."""
    (w, x), (y, z) = a.parts, b.parts
    return pair(w + z, x - y), pair(w - z, x + y)


def _dft(x: list[Value]) -> list[Value]:
    """The forward transform of a power of two, or an odd number, of values."""
    n, y = len(x), list(x)
    if n % 2 == 0:
        for k, (even, odd) in enumerate(zip(_dft(x[::2]), _dft(x[1::2]), strict=True)):
            if 4 * k == n:
                y[k], y[k + n // 2] = _plus_minus_turned(even, odd)
            else:
                odd = multiply(odd, odd.fn.constant(odd.dtype, cmath.exp(-2j * math.pi * k / n))) if k else odd
                y[k], y[k + n // 2] = _add(even, odd), _subtract(even, odd)
        return y
    half = range(1, n // 2 + 1)
    sums, differences = [_add(x[j], x[n - j]) for j in half], [_subtract(x[j], x[n - j]) for j in half]
    y[0] = functools.reduce(_add, sums, x[0])
    for k in half:
        cosines, sines = x[0], _scale(differences[0], math.sin(2 * math.pi * k / n))
        for j in half:
            angle = 2 * math.pi * (j * k % n) / n
            cosines = _add_scaled(cosines, sums[j - 1], math.cos(angle))
            sines = _add_scaled(sines, differences[j - 1], math.sin(angle)) if j > 1 else sines
        y[k], y[n - k] = _plus_minus_turned(cosines, sines)
    return y


def _load(entry: Pointer, lanes: int) -> Value:
    return pair(entry.load(lanes), (entry + lanes).load(lanes))


def _store(entry: Pointer, value: Value) -> None:
    entry.store(value.parts[0])
    (entry + value.lanes).store(value.parts[1])


def _column_masks(columns: Value, lanes: int) -> Iterator[Value | None]:
    """Where masks cost time, the caller's body is emitted twice, so that full tiles go without."""
    columns = smaller(columns, lanes)
    if columns.fn.target.has_masks:
        yield first_lanes(columns, lanes)
    else:
        yield from (mask for _, mask in each_vector(columns.fn, columns, lanes))


# Routines


@vector_routine
def butterflies(
    fn: Function, lanes: int, source: Pointer, target: Pointer, roots: Pointer, groups: Value, run: Value,
    inverse: Value, radix: int,
) -> None:  # fmt: skip
    """One Stockham pass over a tile of `radix * groups * run` entries. `roots` has `radix - 1` factors per group."""
    step = run * (2 * lanes)
    # The inverse butterfly is the forward one with its inputs reversed.
    stride = select(inverse.ne(0), -(groups * step), groups * step)
    wrap = select(inverse.ne(0), groups * step * radix, 0)
    with fn.loop(0, groups) as group, fn.loop(0, step, 2 * lanes) as offset:
        entry = source + (group * step + offset)
        inputs = [_load(entry, lanes)]
        entry += wrap
        for _ in range(1, radix):
            entry += stride
            inputs.append(_load(entry, lanes))
        first, *rest = _dft(inputs)
        outputs = [fn.variable(value) for value in rest]
        with fn.when(group.ne(0)):
            for k, output in enumerate(outputs):
                output.set(multiply(output.get(), (roots + group * (radix - 1))[k]))
        entry = target + (group * step * radix + offset)
        _store(entry, first)
        for output in outputs:
            entry += step
            _store(entry, output.get())


@vector_routine
def load_columns(
    fn: Function, lanes: int, tile: Pointer, matrix: Pointer, stride: Value, rows: Value, columns: Value
) -> None:
    """Fill a tile from up to `lanes` columns of a complex matrix."""
    for mask in _column_masks(columns, lanes):
        with fn.loop(0, rows) as row:
            value = (matrix + row * stride).cast(complex_of(tile.dtype)).load(lanes, mask)
            _store(tile + row * (2 * lanes), value)


@vector_routine
def store_columns(
    fn: Function, lanes: int, tile: Pointer, matrix: Pointer, stride: Value, rows: Value, columns: Value, scale: Value
) -> None:
    for mask in _column_masks(columns, lanes):
        with fn.loop(0, rows) as row:
            value = _scale(_load(tile + row * (2 * lanes), lanes), scale)
            (matrix + row * stride).cast(value.dtype).store(value, mask)


@vector_routine
def twiddle(fn: Function, lanes: int, tile: Pointer, by_lane: Pointer, by_entry: Pointer, entries: Value) -> None:
    """Multiply a tile by another, and each entry by a number."""
    with fn.loop(0, entries) as i:
        entry = tile + i * (2 * lanes)
        _store(entry, multiply(_load(entry, lanes), multiply(_load(by_lane + i * (2 * lanes), lanes), by_entry[i])))


@vector_routine
def mirror(
    fn: Function, lanes: int, source: Pointer, target: Pointer, first: Value, last: Value, count: Value,
    fine: Pointer, coarse: Pointer, scale: Value,
) -> None:  # fmt: skip
    """Between a real transform and the complex one of half its length, in either direction.

    Mixes the complex numbers at `first + i` and `last - i`, for each i below `count`, by entry i of the tile `fine`
    times the number at `coarse`.
    """
    source, target = source.cast(coarse.dtype), target.cast(coarse.dtype)
    backwards, factor = range(lanes)[::-1], _scale(coarse.load(), scale)
    for i, mask in each_vector(fn, count, lanes):
        front, back = first + i, last - (lanes - 1) - i
        back_mask = None if mask is None else mask.shuffle(backwards)
        a, b = (source + front).load(lanes, mask), (source + back).load(lanes, back_mask).shuffle(backwards)
        low, high = _mix(a, b, multiply(_load(fine + 2 * i, lanes), factor), scale)
        (target + front).store(low, mask)
        (target + back).store(high.shuffle(backwards), back_mask)


@vector_routine
def mirror_tile(fn: Function, lanes: int, tile: Pointer, half: Value, factors: Pointer, scale: Value) -> None:
    """As `mirror`, for entries k and `half - k` of a tile, from k = 1 on."""
    with fn.loop(1, (half >> 1) + 1) as k:
        front, back = tile + k * (2 * lanes), tile + (half - k) * (2 * lanes)
        low, high = _mix(_load(front, lanes), _load(back, lanes), _scale(factors[k], scale), scale)
        _store(front, low)
        _store(back, high)


def _mix(a: Value, b: Value, factor: Value, scale: Value) -> tuple[Value, Value]:
    (w, x), (y, z) = a.parts, b.parts
    even, odd = _scale(pair(w + y, x - z), scale), multiply(pair(w - y, x + z), factor)
    return _add(even, odd), pair(even.parts[0] - odd.parts[0], odd.parts[1] - even.parts[1])
