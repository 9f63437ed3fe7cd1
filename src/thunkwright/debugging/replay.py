"""Runs a fusion again, op by op in the interpreter, to learn which op made a NaN or an infinity in its results.

Beside each value goes an array of origins: for each bad element, the op and the element at which it arose. So a NaN
that a `select` drops, or that came in with an operand, blames nobody.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from thunkwright.interpreter import Value, evaluate_instr
from thunkwright.ir import Instr, Shape, ops
from thunkwright.runtime.arguments import Array

MOVES = (
    ops.Broadcast, ops.Reshape, ops.Transpose, ops.Reverse, ops.Slice, ops.Pad, ops.Concatenate, ops.DynamicSlice,
    ops.DynamicUpdateSlice, ops.Gather, ops.Copy, ops.Select,
)  # fmt: skip

# An origin is an op's position, and then an element's. The earliest is the least, and these three come after all.
_ELEMENT_BITS = 40
_WRITTEN, _INHERITED, _FINE = (np.int64(2**63 - n) for n in (3, 2, 1))


class Kind(NamedTuple):
    noun: str
    cause: str
    test: Callable[[Array], Array]

    def where(self, array: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.test(array))


NAN, INFINITY = Kind("a NaN", "nan", np.isnan), Kind("an infinity", "infinity", np.isinf)


class Origin(NamedTuple):
    position: int  # among the fused instructions
    instr: Instr
    element: tuple[int, ...]


def is_inexact(shape: Shape) -> bool:
    return any(leaf.dtype.real.is_float for _, leaf in shape.leaves())


def leaves(value: Value) -> list[Array]:
    return [leaf for element in value for leaf in leaves(element)] if isinstance(value, tuple) else [value]


class Replay:
    def __init__(self, fusion: Instr, inputs: Sequence[Array]) -> None:
        [body] = fusion.op.called
        self._order = body.instructions
        self._outside = dict(zip(body.parameters, fusion.operands, strict=True))
        self._values: dict[Instr, Value] = dict(zip(body.parameters, inputs, strict=True))
        self._origins: dict[Kind, dict[Instr, Array | None]] = {NAN: {}, INFINITY: {}}

    def source(self, instr: Instr) -> Instr:
        """For a parameter, the operand of the fusion."""
        return self._outside.get(instr, instr)

    def value(self, wanted: Instr) -> Value:
        for _, instr in self._needed([wanted], self._values):
            self._values[instr] = evaluate_instr(instr, [self._values[x] for x in instr.operands])
        return self._values[wanted]

    def origin(self, kind: Kind, results: Sequence[Instr], index: tuple[int, ...] = ()) -> Origin | None:
        """The first op that made a bad element of `results`, or the one at `index`."""
        origins = self._origins[kind]
        for result in results:
            self.value(result)
        for position, instr in self._needed(results, origins):
            origins[instr] = self._trace(kind, position, instr)
        found = (np.min(each[index] if each.ndim else each) for x in results if (each := origins[x]) is not None)
        if (first := min(found, default=_FINE)) >= _WRITTEN:
            return None
        position, element = divmod(int(first), 1 << _ELEMENT_BITS)
        dims = leaves(self._values[self._order[position]])[0].shape
        return Origin(position, self._order[position], tuple(map(int, np.unravel_index(element, dims))))

    def gives(self, kind: Kind, results: Sequence[Instr]) -> bool:
        """Whether `results`, which `origin` has been asked about, have any bad element."""
        return any(self._origins[kind][result] is not None for result in results)

    def _needed(self, wanted: Iterable[Instr], known: dict[Instr, Any]) -> list[tuple[int, Instr]]:
        needed = set(wanted)
        for instr in reversed(self._order):
            if instr in needed and instr not in known:
                needed.update(instr.operands)
        return [(position, x) for position, x in enumerate(self._order) if x in needed and x not in known]

    def _trace(self, kind: Kind, position: int, instr: Instr) -> Array | None:
        """None if no element is bad. The arrays of a tuple, as a variadic reduce gives, count as one."""
        arrays = [
            x
            for x, (_, leaf) in zip(leaves(self._values[instr]), instr.shape.leaves(), strict=True)
            if is_inexact(leaf)
        ]
        if not arrays or not (bad := functools.reduce(np.logical_or, map(kind.where, arrays))).any():
            return None
        given = [self._origins[kind][x] for x in instr.operands]
        if not instr.operands:
            # A NaN that the program chooses, as when a factorisation fails, is made then. An infinity is only a mask.
            is_written = kind is NAN and isinstance(self.source(instr).op, ops.Constant)
            return np.where(bad, _WRITTEN if is_written else _INHERITED, _FINE)
        if isinstance(instr.op, MOVES):
            passed = evaluate_instr(instr, list(map(self._in_place_of, instr.operands, given)))
            if not isinstance(instr.op, ops.Select):
                return np.asarray(passed)
        else:
            in_step = isinstance(instr.op, ops.Elementwise | ops.GetTupleElement)
            known = [x if in_step and x.shape == bad.shape else x.min() for x in given if x is not None]
            passed = functools.reduce(np.minimum, known, np.asarray(_FINE))
        own = (position << _ELEMENT_BITS) + np.arange(bad.size).reshape(bad.shape)
        return np.where(bad, np.where((passed == _FINE) | (passed == _WRITTEN), own, passed), _FINE)

    def _in_place_of(self, operand: Instr, origins: Array | None) -> Array:
        """What to give an op that only moves elements, for it to move their origins."""
        if not is_inexact(operand.shape):
            return np.asarray(self._values[operand])
        return np.broadcast_to(_FINE, operand.shape.dims) if origins is None else origins
