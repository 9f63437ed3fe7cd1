"""A vector quicksort of s32 or s64 words, which finishes short runs with a bitonic network."""

import functools
from collections.abc import Iterator

from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Value, select
from thunkwright.cpu.library.support import count_lanes, first_lanes, invoke, larger, smaller, split
from thunkwright.ir.dtypes import S64, DType

_NETWORK_VECTORS = (2, 8)
# From this depth on, a pivot halves the range of values, so no input takes more than one further level per bit.
_SAMPLED_LEVELS = 48
_RUN_FIELDS = 5


def word_range(word: DType) -> tuple[int, int]:
    return -(1 << word.bits - 1), (1 << word.bits - 1) - 1


def sort_words(words: Pointer, spare: Pointer, result: Pointer, count: int | Value, wanted: int | Value) -> None:
    """Put the `wanted` smallest of `count` words in `result`, which is `words` or `spare`. Both are overwritten."""
    word = words.dtype
    routine = Routine(f"quicksort_{word}", (ADDRESS,) * 3 + (S64, S64), functools.partial(_quicksort, word))
    invoke(words.fn, routine, words, spare, result, count, wanted)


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
        with fn.repeat() as done_if:
            done = fn.constant(S64, 0).eq(0)
            start, size, low, high, _ = popped()
            done_if(start >= wanted)
            for vectors in _NETWORK_VECTORS:
                with fn.when(size <= vectors * lanes):
                    first, length, _, _, level = popped()
                    _sort_short(buffer(level) + first, Pointer(result, word) + first, length, vectors, lanes)
                    done_if(done)
            with fn.when(low.eq(high), rare=True):
                first, length, value, _, _ = popped()
                with fn.loop(0, length, lanes) as i:
                    (Pointer(result, word) + first + smaller(i, length - lanes)).store(value.to(word).splat(lanes))
                done_if(done)
            start, size, low, high, level = popped()
            low, high, source = low.to(word), high.to(word), buffer(level) + start
            middle = (low & high) + ((low ^ high) >> 1)
            pivot = select(level < _SAMPLED_LEVELS, smaller(_sample_median(source, size), high - 1), middle)
            left = _partition(source, buffer(level + 1) + start, size, pivot, lanes)
            push(start + left, size - left, pivot + 1, high, level + 1)
            push(start, left, low, pivot, level + 1)
            done_if(done)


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


def _sort_short(source: Pointer, target: Pointer, size: Value, vectors: int, lanes: int) -> None:
    masks = [
        source.fn.vector(source.dtype, range(v * lanes, (v + 1) * lanes)) < size.to(source.dtype)
        for v in range(vectors)
    ]
    padding = word_range(source.dtype)[1]
    loaded = [select(mask, (source + v * lanes).load(lanes, mask), padding) for v, mask in enumerate(masks)]
    for v, words in enumerate(_bitonic_sort(loaded)):
        (target + v * lanes).store(words, masks[v])


def _bitonic_stages(size: int) -> Iterator[int]:
    """In each stage, wire i meets wire i ^ stage, and the lower wire takes the smaller word."""
    for level in range(1, size.bit_length()):
        yield (1 << level) - 1
        yield from (1 << bit for bit in reversed(range(level - 1)))


def _bitonic_sort(vectors: list[Value]) -> list[Value]:
    """Words stay wherever a stage leaves them, and `wires` tracks which wire each lane holds."""
    lanes, vectors = vectors[0].lanes, list(vectors)
    wires = [[v // 2 * 2 * lanes + 2 * lane + v % 2 for lane in range(lanes)] for v in range(len(vectors))]
    for stage in _bitonic_stages(len(vectors) * lanes):
        home = {wire: v for v, held in enumerate(wires) for wire in held}
        partners = [home[held[0] ^ stage] for held in wires]
        for a, b in enumerate(partners):
            within = a == b
            b = a ^ 1 if within else b
            if a > b:
                continue
            both = wires[a] + wires[b]
            meets = [both.index(wire ^ stage) for wire in both]
            # One side of each meeting, moving as few lanes as possible.
            picks = [i if i < meets[i] else meets[i + lanes] for i in range(lanes)]
            x = vectors[a].shuffle(picks, vectors[b]) if within else vectors[a]
            y = vectors[a].shuffle([meets[pick] for pick in picks], vectors[b])
            vectors[a], vectors[b] = smaller(x, y), larger(x, y)
            wires[a] = [min(both[pick], both[pick] ^ stage) for pick in picks]
            wires[b] = [wire ^ stage for wire in wires[a]]
    ordered = []
    for v in range(len(vectors)):
        both = wires[v & ~1] + wires[v | 1]
        ordered.append(vectors[v & ~1].shuffle([both.index(v * lanes + i) for i in range(lanes)], vectors[v | 1]))
    return ordered
