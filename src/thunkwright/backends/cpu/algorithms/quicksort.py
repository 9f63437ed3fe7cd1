"""A vector quicksort of s32 or s64 words, which finishes short runs with a bitonic network."""

import functools

from thunkwright.backends.cpu.algorithms.networks import sort_scalars, sort_vectors
from thunkwright.backends.cpu.algorithms.support import (
    count_lanes,
    first_lanes,
    invoke,
    larger,
    smaller,
    split,
    word_range,
)
from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value, select
from thunkwright.ir.dtypes import S64, DType

MAX_SCALAR_SORT = 8
_NETWORK_VECTORS = 8
# From this depth on, a pivot halves the range of values, so no input takes more than one further level per bit.
_SAMPLED_LEVELS = 48
_RUN_FIELDS = 5


def sort_words(words: Pointer, spare: Pointer, result: Pointer, count: int | Value, wanted: int | Value) -> None:
    """Put the `wanted` smallest of `count` words in `result`, which is `words` or `spare`. Both are overwritten."""
    fn, word = words.fn, words.dtype
    lanes = fn.target.vector_bytes // word.size
    if isinstance(count, int) and isinstance(wanted, int) and count <= MAX_SCALAR_SORT:
        sort_scalars(words, result, count, wanted)
    elif isinstance(count, int) and count <= _NETWORK_VECTORS * lanes:
        vectors = 1 << ((count - 1) // lanes).bit_length()
        build = functools.partial(_network, word, vectors)
        invoke(fn, Routine(f"sort_{vectors}_vectors_{word}", (ADDRESS, ADDRESS, S64), build), words, result, count)
    else:
        routine = Routine(f"quicksort_{word}", (ADDRESS,) * 3 + (S64, S64), functools.partial(_quicksort, word))
        invoke(fn, routine, words, spare, result, count, wanted)


def _network(word: DType, vectors: int, fn: Function) -> None:
    words, result, count = fn.parameters
    sort_vectors(Pointer(words, word), Pointer(result, word), count, vectors, fn.target.vector_bytes // word.size)


def _quicksort(word: DType, fn: Function) -> None:
    """Each level moves a run to the other buffer. A pending run is its start, size, bounds of values and level."""
    words, spare, result, count, wanted = fn.parameters
    lanes = fn.target.vector_bytes // word.size
    pending = fn.stack(S64, _RUN_FIELDS * (_SAMPLED_LEVELS + word.bits + 2))
    height = fn.variable(fn.index(0))

    def push(*run: int | Value) -> None:
        top = height.get()
        for field, value in enumerate(run):
            (pending + top)[field] = fn.index(value).to(S64)
        height.set(top + _RUN_FIELDS)

    def popped() -> list[Value]:
        """Read again in each branch, which keeps that branch's arithmetic inside it."""
        top = pending + height.get()
        return [top[field] for field in range(_RUN_FIELDS)]

    def buffer(level: Value) -> Pointer:
        return Pointer(select((level & 1).eq(0), words, spare), word)

    push(0, count, *word_range(word), 0)
    with fn.repeat() as leave_if:
        leave_if(height.get().eq(0))
        height.set(height.get() - _RUN_FIELDS)
        start, size, low, high, _ = popped()
        is_short = size <= _NETWORK_VECTORS * lanes
        needed, all_equal = start < wanted, low.eq(high)
        with fn.when(needed & is_short):
            start, size, _, _, level = popped()
            sort_vectors(buffer(level) + start, Pointer(result, word) + start, size, _NETWORK_VECTORS, lanes)
        with fn.when(needed & ~is_short & all_equal, rare=True):
            start, size, value, _, _ = popped()
            with fn.loop(0, size, lanes) as i:
                (Pointer(result, word) + start + smaller(i, size - lanes)).store(value.to(word).splat(lanes))
        with fn.when(needed & ~is_short & ~all_equal):
            start, size, low, high, level = popped()
            low, high, source = low.to(word), high.to(word), buffer(level) + start
            middle = (low & high) + ((low ^ high) >> 1)
            pivot = select(level < _SAMPLED_LEVELS, smaller(_sample_median(source, size), high - 1), middle)
            left = _partition(source, buffer(level + 1) + start, size, pivot, lanes)
            push(start + left, size - left, pivot + 1, high, level + 1)
            push(start, left, low, pivot, level + 1)


def _sample_median(words: Pointer, size: Value) -> Value:
    def median(a: Value, b: Value, c: Value) -> Value:
        return larger(smaller(a, b), smaller(larger(a, b), c))

    step = (size - 1) >> 3
    return median(*(median(*(words[step * i] for i in range(first, 9, 3))) for first in range(3)))


def _partition(source: Pointer, target: Pointer, size: Value, pivot: Value, lanes: int) -> Value:
    """Copy the words up to `pivot` to the front of `target` and the others to its back. Returns how many the first are.

    Whole vectors are stored at both ends. The odd words go first, so the gap between the ends always has room.
    """
    fn, odd = source.fn, size & (lanes - 1)
    words, valid = source.load(lanes), first_lanes(odd, lanes)
    is_low = words <= pivot
    target.store(split(words, is_low & valid))
    (target + (size - lanes)).store(split(words, is_low | ~valid))
    front = fn.variable(count_lanes(is_low & valid))
    with fn.loop(odd, size, lanes) as i:
        words = (source + i).load(lanes)
        is_low, at = words <= pivot, front.get()
        arranged = split(words, is_low)
        (target + at).store(arranged)
        (target + (size - lanes - i) + at).store(arranged)
        front.set(at + count_lanes(is_low))
    return front.get()
