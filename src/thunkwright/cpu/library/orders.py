"""Recognising the comparators that order elements by keys, and turning elements into words that sort alike."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, select
from thunkwright.ir import dtypes, ops
from thunkwright.ir.dtypes import BF16, F16, F32, F64, S32, S64, DType
from thunkwright.ir.graph import Computation, Instr

_INFINITY_BITS = {F16: 0x7C00, BF16: 0x7F80, F32: 0xFF << 23, F64: 0x7FF << 52}


class Key(NamedTuple):
    """A value that a comparator computes alike from both elements, and how it orders them.

    Floats that are not in total order have equal zeros, and equal NaNs above all else.
    """

    value: Instr  # as computed from either element
    descending: bool
    total_order: bool


def find_keys(comparator: Computation) -> list[Key] | None:
    """The keys, most significant first, if the comparator is their strict lexicographic order."""
    sides = _Sides(comparator)
    keys: list[Key] = []
    rest = comparator.root
    while (last := sides.key(rest, ("LT", "GT"))) is None:
        for decides, ties, directions, otherwise in _tie_breaks(rest):
            key, tie = sides.key(decides, ("LT", "GT")), sides.key(ties, directions)
            if key and tie and sides.same(key, tie):
                keys.append(key)
                rest = otherwise
                break
        else:
            return None
    return [_without_canonicalising(key) for key in (*keys, last)]


def _tie_breaks(root: Instr) -> list[tuple[Instr, Instr, tuple[str, ...], Instr]]:
    """Ways to read `root` as (an order, its test for ties, that test's direction, what breaks ties)."""
    match root:
        case Instr(ops.Or(), [a, b]):
            return [
                (order, tie, ("EQ",), rest)
                for order, both in ((a, b), (b, a))
                if isinstance(both.op, ops.And)
                for tie, rest in (both.operands, both.operands[::-1])
            ]
        case Instr(ops.Select(), [test, a, b]):
            return [(b, test, ("EQ",), a), (a, test, ("NE",), b)]
    return []


class _Sides:
    """For each instruction of a comparator, which elements it reads, and a number for the function that it is."""

    def __init__(self, comparator: Computation) -> None:
        self.reads: dict[Instr, int] = {}  # bit 0 for the first element, bit 1 for the second
        self.function: dict[Instr, int] = {}
        numbers: dict[Hashable, int] = {}
        for instr in comparator.instructions:
            form: Hashable = instr.op, instr.shape.dtype, tuple(self.function[x] for x in instr.operands)
            self.reads[instr] = 0
            if isinstance(instr.op, ops.Parameter):
                form, self.reads[instr] = instr.op.number // 2, 1 << instr.op.number % 2
            for operand in instr.operands:
                self.reads[instr] |= self.reads[operand]
            self.function[instr] = numbers.setdefault(form, len(numbers))

    def key(self, instr: Instr, directions: tuple[str, ...]) -> Key | None:
        match instr:
            case Instr(ops.Compare(direction, total_order), [a, b]) if direction in directions:
                mirrored = self.function[a] == self.function[b] and {self.reads[a], self.reads[b]} == {1, 2}
                if mirrored and not a.shape.dtype.is_complex:
                    descending = (direction == "GT") == (self.reads[a] == 1)
                    return Key(a, descending, total_order and a.shape.dtype.is_float)
        return None

    def same(self, a: Key, b: Key) -> bool:
        return self.function[a.value] == self.function[b.value] and a.total_order == b.total_order


def _without_canonicalising(key: Key) -> Key:
    """JAX makes all zeros +0 and all NaNs +NaN, then uses total order. That is the plain order of a `Key`."""
    match key.value:
        case Instr(
            ops.Select(),
            [
                Instr(ops.Compare("NE", False), [x, x2]),
                Instr(ops.Constant(nan)),
                Instr(
                    ops.Select(),
                    [Instr(ops.Compare("EQ", False), [x3, Instr(ops.Constant(a))]), Instr(ops.Constant(b)), x4],
                ),
            ],
        ) if key.total_order and x is x2 is x3 is x4 and x.shape.dtype in _INFINITY_BITS:
            if np.isnan(nan.array) and not np.signbit(nan.array) and a.array == 0 and b.array == 0:
                return Key(x, key.descending, False)
    return key


class Encoding(NamedTuple):
    """A one-to-one map from elements to signed words, which rise in total order, or fall if `descending`."""

    dtype: DType
    descending: bool

    @staticmethod
    def covers(dtype: DType) -> bool:
        return dtype in _INFINITY_BITS or (dtype.kind in ("pred", "signed", "unsigned") and dtype.bits >= 8)

    @property
    def word(self) -> DType:
        return S64 if self.dtype.size == 8 else S32

    @property
    def keeps_size(self) -> bool:
        return self.dtype.size == self.word.size

    @property
    def storage(self) -> DType:
        """The integer type as which elements are loaded and stored."""
        is_signed = self.dtype.kind in ("signed", "float")
        return (dtypes.signed if is_signed else dtypes.unsigned)(self.dtype.bits)

    @property
    def magnitude(self) -> int:
        return (1 << self.dtype.bits - 1) - 1

    def load(self, elements: Pointer, lanes: int = 1, mask: Value | None = None) -> Value:
        bits = self._flip(elements.load(lanes, mask).to(self.word))
        return ~bits if self.descending else bits

    def store(self, elements: Pointer, words: Value, mask: Value | None = None) -> None:
        elements.store(self._flip(~words if self.descending else words).to(self.storage), mask)

    def merge_ties(self, words: Value) -> Value:
        """The words of floats, with one word for both zeros and one for all NaNs."""
        infinity = _INFINITY_BITS[self.dtype]
        zero, nan = self.tied_words
        return select((words > infinity) | (words < ~infinity), nan, select(words.eq(~zero), zero, words))

    @property
    def tied_words(self) -> tuple[int, int]:
        """What `merge_ties` gives: the words of +0 and of the usual NaN."""
        nan = _INFINITY_BITS[self.dtype] | _INFINITY_BITS[self.dtype] >> 1
        return (~0, ~nan) if self.descending else (0, nan)

    def _flip(self, bits: Value) -> Value:
        if self.dtype.is_float:
            return bits ^ (bits >> self.word.bits - 1 & self.magnitude)
        return bits ^ ~self.magnitude if self.dtype.kind == "unsigned" and self.dtype.size >= 4 else bits
