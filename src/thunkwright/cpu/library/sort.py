"""Sorting one array by its own values. `prepare` reduces every order by keys to this."""

from collections.abc import Callable
from dataclasses import dataclass

from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, any_lane, select
from thunkwright.cpu.library.merge_sort import merge_sort
from thunkwright.cpu.library.orders import Encoding, Key, find_keys
from thunkwright.cpu.library.quicksort import sort_words, word_range
from thunkwright.cpu.library.support import (
    count_lanes,
    each_vector,
    first_lanes,
    pieces_per_row,
    share,
    split,
    task_count,
)
from thunkwright.ir import ops
from thunkwright.ir.dtypes import PRED
from thunkwright.ir.graph import Instr
from thunkwright.target import Target

_NANOSECONDS_PER_ELEMENT = 2
_MAX_PIECES = 32  # every piece reads the whole row, so more would not help
_SAMPLES = 1024


def own_key(instr: Instr, keys: list[Key] | None) -> Key | None:
    """The key, if this sorts one array by nothing but its elements."""
    match keys:
        case [Key(Instr(ops.Parameter())) as key] if len(instr.operands) == 1 and Encoding.covers(instr.shape.dtype):
            return key
    return None


def implement_sort(instr: Instr, target: Target) -> Implementation:
    assert isinstance(instr.op, ops.Sort)
    key, shape = own_key(instr, find_keys(instr.op.to_apply)), instr.operands[0].shape
    assert instr.op.dimensions == (shape.rank - 1,), "run `prepare` first"
    if key is None:
        return merge_sort(instr.op.to_apply, [x.shape for x in instr.operands], target)
    length = shape.dims[-1]
    rows = shape.size // length
    encoding = Encoding(shape.dtype, key.descending)
    word, lanes = encoding.word, target.vector_bytes // encoding.word.size
    has_ties = shape.dtype.is_float and not key.total_order
    pieces = min(_MAX_PIECES, pieces_per_row(target, rows, length * _NANOSECONDS_PER_ELEMENT))
    tasks = rows * pieces if pieces > 1 else task_count(target, rows, shape.size * _NANOSECONDS_PER_ELEMENT)
    buffers = 1 if shape.dtype.size == word.size else 2  # where words fit in the result, it is the second buffer
    room = length + pieces * lanes  # each piece has a vector of slack

    def body(frame: Frame) -> None:
        fn = frame.fn
        with share(frame, rows * pieces, tasks) as item:
            number, piece = item / pieces, item % pieces
            row = _Row(frame.argument(0, encoding.storage) + number * length, length, encoding, has_ties, lanes)
            result = frame.argument(1, encoding.storage) + number * length
            count: int | Value = length
            if pieces == 1:
                words = frame.local(word, buffers * room)
                low, high = (fn.constant(word, bound) for bound in word_range(word))
                row.copy(words)
            else:
                low, high = row.bounds(frame.local(word, 2 * _SAMPLES), piece, pieces)
                start = row.count(lambda keys: keys < low)
                words = frame.argument(2, word) + (number * (buffers * room) + start + piece * lanes)
                result += start
                count = row.collect(words, lambda keys: (keys >= low) & (keys <= high))
            ordered = result.cast(word) if buffers == 1 else words + room
            sort_words(words, ordered, ordered, count, count)
            if has_ties:
                row.restore_ties(ordered, low, high)
            if buffers == 2 or shape.dtype is not word or key.descending:
                for i, mask in each_vector(fn, count, lanes):
                    encoding.store(result + i, (ordered + i).load(lanes, mask), mask)

    return Implementation([Kernel("sort", body, tasks)], rows * buffers * room * word.size if pieces > 1 else 0)


@dataclass
class _Row:
    """Passes over one row of the operand. An element's key is its word, but elements that tie have the same key."""

    elements: Pointer
    length: int
    encoding: Encoding
    has_ties: bool
    lanes: int

    def __post_init__(self) -> None:
        self.fn = self.elements.fn
        self._changed = self.fn.variable(self.fn.constant(self.encoding.word, 0, self.lanes))

    def _key(self, words: Value) -> Value:
        return self.encoding.merge_ties(words) if self.has_ties else words

    def _noted_keys(self, offset: Value, mask: Value | None) -> Value:
        words = self.encoding.load(self.elements + offset, self.lanes, mask)
        keys = self._key(words)
        if self.has_ties:
            self._changed.set(self._changed.get() | (words ^ keys))
        return keys

    def copy(self, keys: Pointer) -> None:
        for i, mask in each_vector(self.fn, self.length, self.lanes):
            (keys + i).store(self._noted_keys(i, mask))

    def count(self, test: Callable[[Value], Value]) -> Value:
        total = self.fn.variable(self.fn.index(0))
        for i, mask in each_vector(self.fn, self.length, self.lanes):
            passed = test(self._noted_keys(i, mask))
            total.set(total.get() + count_lanes(passed if mask is None else passed & mask))
        return total.get()

    def collect(self, target: Pointer, test: Callable[[Value], Value]) -> Value:
        """Copy the keys that pass, and count them. This writes up to a vector beyond them."""
        total = self.fn.variable(self.fn.index(0))
        for i, mask in each_vector(self.fn, self.length, self.lanes):
            keys = self._key(self.encoding.load(self.elements + i, self.lanes, mask))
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
        with fn.when(any_lane(self._changed.get().ne(0)), rare=True), fn.loop(0, 2) as which:
            zero, nan = self.encoding.tied_words
            tied = select(which.eq(0), low.like(zero), nan)
            with fn.when((tied >= low) & (tied <= high)):
                at = fn.variable(self.count(lambda keys: (keys >= low) & (keys < tied)))
                for i, mask in each_vector(fn, self.length, lanes):
                    words = self.encoding.load(self.elements + i, lanes, mask)
                    found = self._key(words).eq(tied) & (fn.constant(PRED, True) if mask is None else mask)
                    (ordered + at.get()).store(split(words, found), first_lanes(count_lanes(found), lanes))
                    at.set(at.get() + count_lanes(found))
