"""Sorting networks for short runs of s32 or s64 words."""

from collections.abc import Callable, Sequence

import numpy as np

from thunkwright.backends.cpu.algorithms.support import larger, permute, smaller, word_range
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, select


def sort_scalars(source: Pointer, target: Pointer, size: int, wanted: int) -> None:
    for i, word in enumerate(_exchange([source[i] for i in range(size)], _odd_even_merges(size))[:wanted]):
        target[i] = word


def sort_vectors(source: Pointer, target: Pointer, size: Value, count: int, lanes: int) -> None:
    """A bitonic network on `count` vectors. Its loops stay loops, since LLVM is slow to compile many shuffles.

    Each lane is first sorted down the vectors. Then neighbouring groups of lanes are merged, and the whole transposed.
    """
    fn, word, levels = source.fn, source.dtype, lanes.bit_length() - 1
    lane, lane_numbers = fn.vector(word, range(lanes)), np.arange(lanes)
    masks = [fn.vector(word, range(v * lanes, (v + 1) * lanes)) < size.to(word).splat(lanes) for v in range(count)]
    loaded = [select(mask, (source + v * lanes).load(lanes, mask), word_range(word)[1]) for v, mask in enumerate(masks)]
    vectors = [fn.variable(words) for words in _exchange(loaded, _odd_even_merges(count))]

    def update(change: Callable[[list[Value]], list[Value]]) -> None:
        for vector, words in zip(vectors, change([vector.get() for vector in vectors]), strict=True):
            vector.set(words)

    def meet(own: list[Value], others: list[Value], distances: list[int], bit: Value) -> list[Value]:
        """Each lane meets the one at `distances[bit]` in another vector. Lanes that have `bit` keep the larger word."""
        orders = lane_numbers ^ np.array(distances)[:, None]
        is_upper = (lane & (fn.index(1) << bit).to(word)).ne(0)
        pairs = [(a, permute(b, orders, bit)) for a, b in zip(own, others, strict=True)]
        return [select(is_upper, larger(a, b), smaller(a, b)) for a, b in pairs]

    gaps = [count >> step for step in range(1, count.bit_length())]
    halving = [(v, v + gap) for gap in gaps for v in range(count) if not v & gap]
    with fn.loop(0, levels) as level:
        update(lambda x: meet(x, x[::-1], [(2 << bit) - 1 for bit in range(levels)], level))
        with fn.loop(0, level) as step:
            update(lambda x: meet(x, x, [1 << bit for bit in range(levels)], level - 1 - step))
        update(lambda x: _exchange(x, halving))
    woven = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
    with fn.loop(0, len(gaps)):
        update(lambda x: [x[v // 2].shuffle(woven[v % 2 * lanes :][:lanes], x[(v + count) // 2]) for v in range(count)])
    for v, vector in enumerate(vectors):
        (target + v * lanes).store(vector.get(), masks[v])


def _odd_even_merges(count: int) -> list[tuple[int, int]]:
    """Batcher's odd-even merge sort, as the pairs of positions to put in order."""
    return [
        (i, i + gap)
        for run in (1 << bit for bit in range((count - 1).bit_length()))
        for gap in (run >> bit for bit in range(run.bit_length()))
        for i in range(gap % run, count - gap)
        if (i - gap % run) // gap % 2 == 0 and i // (2 * run) == (i + gap) // (2 * run)
    ]


def _exchange(words: Sequence[Value], pairs: Sequence[tuple[int, int]]) -> list[Value]:
    words = list(words)
    for i, j in pairs:
        words[i], words[j] = smaller(words[i], words[j]), larger(words[i], words[j])
    return words
