"""Sorting one array by its own values. `prepare` reduces every order by keys to this."""

from collections.abc import Callable

from thunkwright.analysis.orders import find_keys
from thunkwright.backends.cpu.algorithms.merge_sort import merge_sort
from thunkwright.backends.cpu.algorithms.quicksort import sort_words
from thunkwright.backends.cpu.algorithms.support import (
    ceil_div,
    count_lanes,
    each_vector,
    first_lanes,
    pieces_per_row,
    share,
    smaller,
    split,
    task_count,
    word_range,
)
from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.orders import Encoding, own_key
from thunkwright.codegen.values import Value, any_lane, select
from thunkwright.ir import ops
from thunkwright.ir.dtypes import PRED
from thunkwright.ir.graph import Instr
from thunkwright.target import Target

_NANOSECONDS_PER_ELEMENT = 2
_MAX_PIECES = 32  # every piece reads the whole row, so more would not help
_SAMPLES = 1024
_GROUP_ELEMENTS = 1024


def implement_sort(instr: Instr, target: Target) -> Implementation:
    assert isinstance(instr.op, ops.Sort)
    key, shape = own_key(instr, find_keys(instr.op.to_apply)), instr.operands[0].shape
    assert instr.op.dimensions == (shape.rank - 1,), "run `prepare` first"
    if key is None:
        return merge_sort(instr.op.to_apply, [x.shape for x in instr.operands], target)
    length = shape.dims[-1]
    rows = shape.size // length
    encoding = Encoding(shape.dtype, key.descending)
    has_ties = shape.dtype.is_float and not key.total_order
    pieces = min(_MAX_PIECES, pieces_per_row(target, rows, length * _NANOSECONDS_PER_ELEMENT))
    if pieces > 1:
        return _sort_in_pieces(rows, length, pieces, encoding, has_ties, target)
    return _sort_rows(rows, length, encoding, has_ties, target)


def _sort_rows(rows: int, length: int, encoding: Encoding, has_ties: bool, target: Target) -> Implementation:
    """Short rows are encoded and decoded several at a time, which fills the vectors."""
    group = max(1, min(rows, _GROUP_ELEMENTS // length))
    groups = ceil_div(rows, group)
    tasks = task_count(target, groups, rows * length * _NANOSECONDS_PER_ELEMENT)

    def body(frame: Frame) -> None:
        fn = frame.fn
        with share(frame, groups, tasks) as number:
            first = number * (group * length)
            size = smaller(rows * length - first, group * length) if rows % group else group * length
            elements, result = (frame.argument(n, encoding.storage) + first for n in range(2))
            words = frame.local(encoding.word, group * length)
            ordered = result.cast(encoding.word) if encoding.keeps_size else frame.local(encoding.word, group * length)
            passes = _Passes(elements, size, encoding, has_ties)
            passes.copy(words)
            with fn.loop(0, size, length) as row:
                sort_words(words + row, ordered + row, ordered + row, length, length)
            if has_ties:
                with fn.when(passes.merged_ties(), rare=True), fn.loop(0, size, length) as row:
                    bounds = (fn.constant(encoding.word, bound) for bound in word_range(encoding.word))
                    _Passes(elements + row, length, encoding, has_ties).restore_ties(ordered + row, *bounds)
            passes.decode(ordered, result, size)

    return Implementation([Kernel("sort", body, tasks)])


def _sort_in_pieces(
    rows: int, length: int, pieces: int, encoding: Encoding, has_ties: bool, target: Target
) -> Implementation:
    """Each task picks a range of keys out of the whole row and sorts those, so no task waits for another."""
    word, slack = encoding.word, target.vector_bytes // encoding.word.size
    room = length + pieces * slack
    stride = room if encoding.keeps_size else 2 * room

    def body(frame: Frame) -> None:
        row, piece = frame.task / pieces, frame.task % pieces
        passes = _Passes(frame.argument(0, encoding.storage) + row * length, length, encoding, has_ties)
        low, high = passes.bounds(frame.local(word, 2 * _SAMPLES), piece, pieces)
        start = passes.count(lambda keys: keys < low)
        words = frame.argument(2, word) + (row * stride + start + piece * slack)
        result = frame.argument(1, encoding.storage) + (row * length + start)
        count = passes.collect(words, lambda keys: (keys >= low) & (keys <= high))
        ordered = result.cast(word) if encoding.keeps_size else words + room
        sort_words(words, ordered, ordered, count, count)
        if has_ties:
            with frame.fn.when(passes.merged_ties(), rare=True):
                passes.restore_ties(ordered, low, high)
        passes.decode(ordered, result, count)

    return Implementation([Kernel("sort_pieces", body, rows * pieces)], rows * stride * word.size)


class _Passes:
    """Loops over some elements. An element's key is its word, but floats that tie have the same key."""

    def __init__(self, elements: Pointer, length: int | Value, encoding: Encoding, has_ties: bool) -> None:
        self.fn = elements.fn
        self.elements, self.length, self.encoding, self.has_ties = elements, length, encoding, has_ties
        self.lanes = self.fn.target.vector_bytes // encoding.word.size
        self._changed = self.fn.variable(self.fn.constant(encoding.word, 0, self.lanes))

    def _key(self, words: Value) -> Value:
        return self.encoding.merge_ties(words) if self.has_ties else words

    def _noted_keys(self, offset: Value, mask: Value | None) -> Value:
        words = self.encoding.load(self.elements + offset, self.lanes, mask)
        keys = self._key(words)
        if self.has_ties:
            self._changed.set(self._changed.get() | (words ^ keys))
        return keys

    def merged_ties(self) -> Value:
        """Whether `copy` or `collect` met an element that its key does not give back."""
        return any_lane(self._changed.get().ne(0))

    def copy(self, keys: Pointer) -> None:
        for i, mask in each_vector(self.fn, self.length, self.lanes):
            (keys + i).store(self._noted_keys(i, mask), mask)

    def decode(self, words: Pointer, result: Pointer, count: int | Value) -> None:
        if self.encoding != (self.encoding.word, False):
            for i, mask in each_vector(self.fn, count, self.lanes):
                self.encoding.store(result + i, (words + i).load(self.lanes, mask), mask)

    def count(self, test: Callable[[Value], Value]) -> Value:
        total = self.fn.variable(self.fn.index(0))
        for i, mask in each_vector(self.fn, self.length, self.lanes):
            passed = test(self._key(self.encoding.load(self.elements + i, self.lanes, mask)))
            total.set(total.get() + count_lanes(passed if mask is None else passed & mask))
        return total.get()

    def collect(self, target: Pointer, test: Callable[[Value], Value]) -> Value:
        """Copy the keys that pass, and count them. This writes up to a vector beyond them."""
        total = self.fn.variable(self.fn.index(0))
        for i, mask in each_vector(self.fn, self.length, self.lanes):
            keys = self._noted_keys(i, mask)
            passed = test(keys) if mask is None else test(keys) & mask
            (target + total.get()).store(split(keys, passed))
            total.set(total.get() + count_lanes(passed))
        return total.get()

    def bounds(self, samples: Pointer, piece: Value, pieces: int) -> tuple[Value, Value]:
        """The lowest and highest key of a piece. Every piece takes the same sample, so their ranges fit together."""
        with self.fn.loop(0, _SAMPLES) as i:
            scattered = i * 0x9E3779B1 % self.length
            samples[i] = self._key(self.encoding.load(self.elements + scattered))
        sort_words(samples, samples + _SAMPLES, samples, _SAMPLES, _SAMPLES)
        lowest, highest = word_range(self.encoding.word)
        below, top = (samples[i * (_SAMPLES - 1) / pieces] for i in (piece, piece + 1))
        below, top = (select(key.eq(highest), highest - 1, key) for key in (below, top))
        return select(piece.eq(0), lowest, below + 1), select(piece.eq(pieces - 1), highest, top)

    def restore_ties(self, ordered: Pointer, low: Value, high: Value) -> None:
        """Put the row's own zeros and NaNs, in their first order, in the place of their keys."""
        fn, lanes = self.fn, self.lanes
        with fn.loop(0, 2) as which:
            zero, nan = self.encoding.tied_words
            tied = select(which.eq(0), low.like(zero), nan)
            with fn.when((tied >= low) & (tied <= high)):
                at = fn.variable(self.count(lambda keys: (keys >= low) & (keys < tied)))
                for i, mask in each_vector(fn, self.length, lanes):
                    words = self.encoding.load(self.elements + i, lanes, mask)
                    found = self._key(words).eq(tied) & (fn.constant(PRED, True) if mask is None else mask)
                    (ordered + at.get()).store(split(words, found), first_lanes(count_lanes(found), lanes))
                    at.set(at.get() + count_lanes(found))
