"""Expressions of the loop IR at the points that one thread holds. Neighbouring points share vector loads and stores."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from thunkwright.backends.gpu.kernels.device import VECTOR_BYTES, DeviceFrame, DevicePointer
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.nests.addressing import Addressing, Lanes
from thunkwright.codegen.nests.expressions import ExpressionEmitter, Point
from thunkwright.codegen.nests.levels import merged_levels, weight
from thunkwright.codegen.values import Value, intrinsic
from thunkwright.fusion.loops.index import ZERO, Affine, Atom, Guarded, Remainder, Var
from thunkwright.fusion.loops.nodes import Expr, Fold, KernelBuffer, Load, Store, in_order, lookups
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import S32, S64, DType

UNROLLED_FOLD = 16
CODE_BUDGET = 2000  # instructions that unrolling may make of one stage


class Batch(NamedTuple):
    """Points of one thread. Where `valid` is false they repeat others, so that they can be computed but not kept."""

    points: list[Point]
    valid: Value | None = None


def both(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a & b


def size_of(loops: Sequence[Var]) -> int:
    return math.prod(var.extent for var in loops)


def cost(roots: Sequence[Expr]) -> int:
    """About how many instructions one point takes."""
    nodes = in_order(roots, lambda x: x.initial if isinstance(x, Fold) else x.inputs)
    folds = [x for x in nodes if isinstance(x, Fold)]
    copies = [size if (size := size_of(fold.loops)) <= UNROLLED_FOLD else 1 for fold in folds]
    return 1 + sum(map(weight, nodes)) + sum(n * cost(fold.values) for n, fold in zip(copies, folds, strict=True))


def step(offset: Affine, var: Var) -> float:
    """How far an offset mostly moves per step of `var`."""
    total = 0.0
    for atom, c in offset.terms.items():
        if atom is var:
            total += c
        elif var in atom.variables:
            total += c * step(atom.inner, var) if isinstance(atom, Guarded | Remainder) else math.inf
    return abs(total)


class Loops:
    """Several loops as one count. Neighbours that every index treats as one loop need no division."""

    def __init__(self, loops: Sequence[Var], indices: Sequence[Affine]) -> None:
        self.levels = merged_levels(loops, indices)

    @property
    def size(self) -> int:
        return math.prod(level.extent for level in self.levels)

    @property
    def minor(self) -> int:
        return self.levels[-1].extent if self.levels else 1

    def point(self, number: Affine) -> Point:
        point: Point = {}
        for level in reversed(self.levels):
            point |= dict.fromkeys(level.absorbed, ZERO) | {level.var: number % level.extent}
            number //= level.extent
        return point


def indices_of(roots: Sequence[Expr], stores: Sequence[Store] = ()) -> list[Affine]:
    return [index for node in in_order(roots) for index in node.indices] + [store.offset for store in stores]


class DeviceAddressing(Addressing):
    """A thread has one lane, and counts in 32 bits wherever bounds allow."""

    def __init__(self, frame: DeviceFrame) -> None:
        super().__init__(frame.fn)
        self._lookups: dict[Atom, Value] = {}

    def clamped(self, value: Value, high: int, lanes: Lanes | None) -> Affine:
        if value.uniform is not None:
            return super().clamped(value, high, lanes)
        var = self.lookup_variables.setdefault((value.ref + value.dtype.name, high), Var("lookup", high + 1))
        self._lookups[var] = value
        return var.index

    def atom_value(self, atom: Atom, dtype: DType) -> Value:
        if (value := self._lookups.get(atom)) is None:
            return super().atom_value(atom, dtype)
        bits = 32 if value.dtype.bits <= 32 and atom.high < 1 << 31 else 64
        if value.dtype.kind == "signed":
            value = intrinsic("smax", value.to(dtypes.signed(bits)), 0)
        return intrinsic("umin", value.to(dtypes.unsigned(bits)), atom.high).to(dtype)

    def index_type(self, index: Affine, limit: int = 0) -> DType:
        return S32 if max(-index.low, index.high, limit) < 1 << 30 else S64

    def value(self, index: Affine) -> Value:
        return self.number(index, self.index_type(index))

    def if_within(self, index: Affine, limit: int) -> Value | None:
        return self.within(index, limit) if index.high >= limit else None

    def at(self, base: Pointer, offset: Affine) -> DevicePointer:
        """The constant comes last, where it folds into the instruction."""
        assert isinstance(base, DevicePointer)
        varying = Affine(offset.terms, 0)
        return (base + self.value(varying) if varying.terms else base) + offset.constant

    def load_all(self, base: Pointer, size: int, offsets: Sequence[Affine]) -> list[Value]:
        loaded: dict[Affine, Value] = {}
        for run in _runs(offsets, base.dtype):
            loaded.update(zip(run, self.at(base, run[0]).load_run(len(run)), strict=True))
        return [loaded[offset] for offset in offsets]

    def store_all(self, base: Pointer, values: dict[Affine, Value], in_place: bool = False) -> None:
        for run in _runs(list(values), base.dtype):
            self.at(base, run[0]).store_run([values[offset] for offset in run])


def _runs(offsets: Sequence[Affine], dtype: DType) -> Iterator[list[Affine]]:
    """The offsets, in stretches that one aligned instruction can move."""
    pending = dict.fromkeys(sorted(offsets, key=lambda offset: offset.constant))
    for first in list(pending):
        if first in pending:
            count = math.gcd(VECTOR_BYTES // dtype.size, first.constant, *first.terms.values())
            while not all(first + k in pending for k in range(1, count)):
                count //= 2
            yield (run := [first + k for k in range(count)])
            for offset in run:
                del pending[offset]


class Evaluator(ExpressionEmitter):
    """What a thread stores, it also keeps in registers for later stages.

    `spilled` collects the buffers that are read by another thread than wrote them. A local buffer gets memory only if
    it is there from the start, with room for `slots` rows.
    """

    addressing: DeviceAddressing

    def __init__(
        self,
        frame: DeviceFrame,
        written: Sequence[KernelBuffer],
        spilled: set[KernelBuffer] | None = None,
        slots: int = 1,
    ) -> None:
        super().__init__(DeviceAddressing(frame), self.pointer)
        self.frame, self._written, self._slots = frame, list(written), slots
        self.spilled = set() if spilled is None else spilled
        self._locals: dict[KernelBuffer, DevicePointer] = {}
        self._held: dict[tuple[KernelBuffer, Affine], Value] = {}
        self._depth = self.fn.depth

    def pointer(self, buffer: KernelBuffer) -> DevicePointer:
        if buffer.space == "argument":
            return self.frame.argument(buffer.number, buffer.dtype)
        if buffer not in self._locals:
            self._locals[buffer] = self.frame.shared(buffer.dtype, buffer.size * self._slots)
        return self._locals[buffer]

    @property
    def in_loop(self) -> bool:
        return self.fn.depth > self._depth

    def begin(self, roots: Sequence[Expr], copies: int = 1) -> None:
        """Get ready for a stage, of which the thread will compute about `copies` points at once."""
        nodes = in_order(roots)
        self.prepare([x for x in nodes if not (isinstance(x, Load) and x.buffer.space == "local")], self._written)
        for fold in (x for x in nodes if isinstance(x, Fold)):
            room = max(1, min(UNROLLED_FOLD, CODE_BUDGET // (copies * cost(fold.values))))
            levels = self.fold_levels[fold] = Loops(fold.loops, indices_of(fold.values)).levels
            for level in reversed(levels):
                level.unroll = level.extent if level.extent <= room else min(room, 4) if level is levels[-1] else 1
                room = room // level.extent

    def values(self, roots: Sequence[Expr], points: list[Point]) -> list[list[Value]]:
        """Per point, per root."""
        self.evaluate(roots, points)
        return [[self.value(root, point) for root in roots] for point in points]

    @contextmanager
    def loop(self, count: int) -> Iterator[Affine]:
        with self.scoped(self.fn.loop(0, count)) as turn:
            yield self.addressing.counter(turn, count)

    def apart(self) -> AbstractContextManager[object]:
        """Forget afterwards what was assumed, since a point that is not valid may equal a later one that is."""
        return self.scoped(nullcontext())

    def when(self, condition: Value | None) -> AbstractContextManager[object]:
        return nullcontext() if condition is None else self.scoped(self.fn.when(condition))

    def store(
        self, stores: Sequence[Store], batch: Batch, values: Sequence[Sequence[Value]] = (), hold: bool = True
    ) -> None:
        """All that the stores need must have been evaluated, or their `values` be given per point."""
        values = values or [[self.value(store.value, point) for store in stores] for point in batch.points]
        placed = [
            (store.buffer, {self.resolve(store.offset, p): row[n] for p, row in zip(batch.points, values, strict=True)})
            for n, store in enumerate(stores)
        ]
        if hold and not self.in_loop:
            self._held |= {(buffer, offset): x for buffer, elements in placed for offset, x in elements.items()}
        if placed := [entry for entry in placed if entry[0].space == "argument" or entry[0] in self.spilled]:
            with self.when(batch.valid):
                for buffer, elements in placed:
                    self.addressing.store_all(self.pointer(buffer), elements)

    def compute(self, node: Expr, points: list[Point]) -> Sequence[Sequence[Value]]:
        if type(node) is Load and node.buffer in self._written:
            held = [self._held.get((node.buffer, self.resolve(node.offset, point))) for point in points]
            if len(found := [[x] for x in held if x is not None]) == len(points):
                return found
            self.spilled.add(node.buffer)
            self.sources[node.buffer] = self.pointer(node.buffer)
        return super().compute(node, points)


def roots_of(stores: Sequence[Store]) -> list[Expr]:
    return [*lookups(store.offset for store in stores), *(store.value for store in stores)]
