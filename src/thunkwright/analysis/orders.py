"""Recognising the comparators that order elements by keys."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from thunkwright.ir import Computation, Instr, ops
from thunkwright.ir.dtypes import BF16, F16, F32, F64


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
        ) if key.total_order and x is x2 is x3 is x4 and x.shape.dtype in (F16, BF16, F32, F64):
            if np.isnan(nan.array) and not np.signbit(nan.array) and a.array == 0 and b.array == 0:
                return Key(x, key.descending, False)
    return key
