"""Emits expressions at points. Unrolled copies advance in step, so they share loads and their folds' loops."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from thunkwright.codegen import elements
from thunkwright.codegen.function import Variable
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.nests.addressing import Addressing, Lanes
from thunkwright.codegen.nests.levels import Level, weight
from thunkwright.codegen.nests.totals import Totals
from thunkwright.codegen.values import Value, any_lane, multiply_add, select
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.index import ZERO, Affine, Atom, Guarded, Lookup, Var
from thunkwright.fusion.loops.nodes import (
    Apply,
    Const,
    Expr,
    Fold,
    KernelBuffer,
    Load,
    Pick,
    Where,
    in_order,
    lookups,
)
from thunkwright.ir import Computation, dtypes, ops

Point = dict[Var, Affine]  # what each loop variable stands for, in one copy of the body
Chain = list[Value]  # a fold's accumulators. One result may have several chains, which are joined at the end
Result = TypeVar("Result")
_SUMS_IN_FLIGHT = 8  # independent accumulators that hide the latency of an add
_CHAINS_WITHOUT_A_LOOP = 2  # neighbouring work hides the rest
_SHORTEST_CHAIN = 3  # terms, below which joining the chains costs more than they save
_WORTH_SKIPPING = 16  # instructions
_NEARBY = 32  # elements


def eager_inputs(node: Expr) -> Sequence[Expr]:
    if type(node) is Fold:
        return node.initial
    return lookups(node.indices) if type(node) is Where else node.inputs


def _may_point_far_outside(node: Expr) -> bool:
    """Whether a masked load may point far from its array. That is safe, but very slow where nothing is mapped."""
    guards = (atom for atom in node.offset.atoms() if isinstance(atom, Guarded)) if isinstance(node, Load) else ()
    return any(guard.inner.low < -_NEARBY or guard.inner.high > guard.limit + _NEARBY for guard in guards)


class ExpressionEmitter:
    """A back end adds the loops and the stores. It may set `fold_levels`, and override `compute` and `addressing`."""

    def __init__(self, addressing: Addressing, pointers: Callable[[KernelBuffer], Pointer]) -> None:
        self.fn, self.addressing, self.pointers = addressing.fn, addressing, pointers
        self._known: dict[Hashable, Sequence[Value]] = {}
        self.sources: dict[KernelBuffer, Pointer] = {}  # for loads, which may be hoisted if nothing writes there
        self.fold_levels: dict[Fold, list[Level]] = {}
        self.prefetches: dict[Load, list[Affine]] = {}  # offsets to fetch beside a load
        self.fields: dict[Load, list[Load]] = {}  # gathers that are made together
        self._user_counts = Counter[Expr]()

    def prepare(self, nodes: list[Expr], written: list[KernelBuffer]) -> None:
        self._user_counts = Counter(x for node in nodes for x in node.inputs)
        for node in nodes:
            if isinstance(node, Fold):
                self.fold_levels[node] = [Level(var, var.extent) for var in node.loops]
            elif isinstance(node, Load):
                pointer = self.pointers(node.buffer)
                self.sources[node.buffer] = pointer if node.buffer in written else pointer.frozen()

    @contextmanager
    def scoped(self, scope: AbstractContextManager[Result]) -> Iterator[Result]:
        """Values that are made in a scope are forgotten with it."""
        count = len(self._known)
        with scope as result:
            yield result
        while len(self._known) > count:
            self._known.popitem()

    def sweep(self, levels: Sequence[Level], points: list[Point], visit: Callable[[list[Point]], None]) -> None:
        if not levels:
            visit(points)
            return
        level, addressing = levels[0], self.addressing
        width, span = level.width, level.width * level.unroll
        fixed = dict.fromkeys(level.absorbed, ZERO)

        def lanes(used: int, remaining: Value | None = None) -> Affine:
            if used == 1:
                return ZERO
            is_spare = level.masked and used < width and level.steps > 4
            return addressing.new_lanes(used, width if level.masked else used, remaining, is_spare).var.index

        def cover(start: Affine, count: int, whole: Affine) -> None:
            starts = [
                start + at + (whole if count - at >= width else lanes(count - at)) for at in range(0, count, width)
            ]
            self.sweep(levels[1:], [p | fixed | {level.var: at} for p in points for at in starts], visit)

        turns, rest = divmod(level.extent, span)
        if level.one_body and rest and turns:
            with self.scoped(self.fn.loop(0, turns + 1)) as turn:
                cover(addressing.counter(turn, turns + 1) * span, span, lanes(width, level.extent - turn * span))
        elif level.is_unrolled:
            cover(ZERO, level.extent, lanes(width))
        else:
            with self.scoped(self.fn.loop(0, turns)) as turn:
                cover(addressing.counter(turn, turns) * span, span, lanes(width))
            if width == 1 and rest & (rest - 1):  # a power of two can still be transposed
                with self.scoped(self.fn.loop(0, rest)) as turn:
                    cover(addressing.counter(turn, rest) + turns * span, 1, ZERO)
            elif rest:
                cover(ZERO + turns * span, rest, lanes(width))

    def _key(self, node: Expr, point: Point) -> Hashable:
        return node, *map(point.get, node.variables)

    def value(self, node: Expr, point: Point) -> Value:
        return self._known[self._key(node, point)][0]

    def is_known(self, node: Expr, point: Point) -> bool:
        return self._key(node, point) in self._known

    def assume(self, node: Expr, point: Point, values: Sequence[Value]) -> None:
        """Give a node its value at a point, which the caller has found in its own way."""
        self._known[self._key(node, point)] = values

    def _lanes(self, node: Expr, point: Point) -> Lanes | None:
        found = (self.addressing.lanes_of(point[var]) for var in node.variables if var in point)
        return next(filter(None, found), None)

    def resolve(self, index: Affine, point: Point) -> Affine:
        """The index in terms of run-time values."""

        def value_of(atom: Atom) -> Affine:
            if type(atom) is Lookup:
                value = elements.widen(self.value(atom.source, point))
                return self.addressing.clamped(value, atom.high, self._lanes(atom.source, point))
            return point.get(atom) or atom.index  # type: ignore[call-overload]

        return index.substitute(value_of)

    def evaluate(self, roots: Sequence[Expr], points: list[Point]) -> None:
        known = self._known
        for node in in_order(roots, eager_inputs) if points else ():
            missing = {key: point for point in points if (key := self._key(node, point)) not in known}
            if missing:
                known.update(zip(missing, self.compute(node, list(missing.values())), strict=True))

    def compute(self, node: Expr, points: list[Point]) -> Sequence[Sequence[Value]]:
        if type(node) is Apply:
            return [[elements.apply(node.op, [self.value(x, p) for x in node.inputs], node.dtype)] for p in points]
        if type(node) is Load:
            ahead = [self.resolve(offset, point) for offset in self.prefetches.get(node, ()) for point in points]
            self.addressing.prefetch_all(self.sources[node.buffer], ahead)
            return [[x] for x in self._load(node, points)]
        if type(node) is Const:
            return [[self.fn.element(node.value)]]
        if type(node) is Pick:
            return [[self._known[self._key(node.inputs[0], point)][node.number]] for point in points]
        if type(node) is Fold:
            return self._fold(node, points)
        if type(node) is Where:
            return [[x] for x in self._where(node, points)]
        return [[self.addressing.number(self.resolve(node.indices[0], point), node.dtype)] for point in points]

    def _load(self, node: Load, points: list[Point]) -> list[Value]:
        others = [(field, point) for field in self.fields.get(node, ()) if field is not node for point in points]
        offsets = [self.resolve(load.offset, point) for load, point in [*((node, p) for p in points), *others]]
        values = self.addressing.load_all(self.sources[node.buffer], node.buffer.size, offsets)
        for (field, point), value in zip(others, values[len(points) :], strict=True):
            self.assume(field, point, [value])
        return values[: len(points)]

    def _where(self, node: Where, points: list[Point]) -> list[Value]:
        conditions = [self._condition(node, point) for point in points]
        sides = []
        for side, wanted in ((node.inside, True), (node.outside, False)):
            shared, skippable = self._shared_parts(side, any(c.lanes > 1 for c in conditions))
            needing = [(p, c) for p, c in zip(points, conditions, strict=True) if c.uniform in (None, wanted)]
            self.evaluate(shared if skippable else [side], [p for p, _ in needing])
            self.evaluate([side], [p for p, c in needing if c.uniform is not None])
            sides.append({id(p): self._side(side, p, c if wanted else ~c) for p, c in needing})
        inside, outside = sides
        return [
            select(c, inside[id(p)], outside[id(p)]) if c.uniform is None else (inside if c.uniform else outside)[id(p)]
            for p, c in zip(points, conditions, strict=True)
        ]

    def _condition(self, node: Where, point: Point) -> Value:
        tests = []
        for index, limit in zip(node.indices, node.limits, strict=True):
            index = self.resolve(index, point)
            if index.high < 0 or index.low >= limit:
                return self.fn.constant(dtypes.PRED, False)
            if index.low < 0 or index.high >= limit:
                tests.append(self.addressing.within(index, limit))
        tests.sort(key=lambda test: (test.lanes, test.depth))
        return functools.reduce(Value.__and__, tests) if tests else self.fn.constant(dtypes.PRED, True)

    def _shared_parts(self, side: Expr, is_masked: bool) -> tuple[list[Expr], bool]:
        """What others need of one side of a choice anyway, and whether the rest is worth jumping over."""
        parts = in_order([side])
        counts = Counter([side, *(x for part in parts for x in part.inputs)])
        shared = [part for part in parts if counts[part] < self._user_counts[part] and part.variables <= side.variables]
        own = set(parts) - set(in_order(shared))
        return shared, sum(map(weight, own)) > _WORTH_SKIPPING or (is_masked and any(map(_may_point_far_outside, own)))

    def _side(self, side: Expr, point: Point, needed: Value) -> Value:
        if self.is_known(side, point):
            return self.value(side, point)
        lanes = self._lanes(side, point)
        result = self.fn.variable(self.fn.constant(side.dtype, 0, lanes.width if lanes else 1))
        with self.scoped(self.fn.only_when(any_lane(needed))):
            self.evaluate([side], [point])
            result.set(self.value(side, point))
        return result.get()

    def _fold(self, fold: Fold, points: list[Point]) -> list[list[Value]]:
        levels, combine = self.fold_levels[fold], fold.combine
        across = levels[-1] if levels and levels[-1].width > 1 else None  # the lanes hold parts of one reduction
        chains = [self._first_chains(fold, point, across, _chain_count(levels, len(points))) for point in points]
        if all(level.is_unrolled for level in levels):
            self.sweep(levels, points, lambda inner: self._take_terms(fold, chains, inner, across))
        else:
            chains = self._fold_in_loops(fold, points, chains, across)
        if isinstance(combine, Computation):
            return [own[0] for own in chains]
        results = [_tree(combine, [x for [x] in own]) for own in chains]
        if across:
            results = self._across_lanes(combine, results, [self.value(fold.initial[0], point) for point in points])
        return [[x] for x in results]

    def _first_chains(self, fold: Fold, point: Point, across: Level | None, count: int) -> list[Chain]:
        starts = [] if across else [[self.value(x, point) for x in fold.initial]]
        if not isinstance(fold.combine, Computation):
            starts += [[self.fn.element(idioms.identity(fold.combine, fold.dtype))]] * (count - len(starts))
        lanes = across or self._lanes(fold, point)
        return [[x.splat(lanes.width if lanes else 1) for x in start] for start in starts]

    def _fold_in_loops(
        self, fold: Fold, points: list[Point], first: list[list[Chain]], across: Level | None
    ) -> list[list[Chain]]:
        levels, count = self.fold_levels[fold], len(first[0])
        variables = [[list(map(Variable, chain)) for chain in own] for own in first]
        steps = math.prod(level.steps for level in levels)
        totals = Totals(_flat(variables), fold.combine, -(-steps // count), fold.longest_run)

        def read(get: Callable[[Variable], Value]) -> list[list[Chain]]:
            return [[list(map(get, chain)) for chain in own] for own in variables]

        def step(inner: list[Point]) -> None:
            self.evaluate(fold.values, inner)
            chains = read(Variable.get)
            self._take_terms(fold, chains, inner, across)
            for variable, x in zip(_flat(variables), _flat(chains), strict=True):
                variable.set(x)
            totals.count(-(-len(inner) // (len(points) * count)))

        self.sweep(levels, points, step)
        return read(totals.get)

    def _take_terms(self, fold: Fold, chains: list[list[Chain]], inner: list[Point], across: Level | None) -> None:
        """`chains` has an entry for each outer point, whose `inner` points are dealt to its chains in turn."""
        self.evaluate(fold.values, inner)
        for number, point in enumerate(inner):
            owner, turn = divmod(number, len(inner) // len(chains))
            chain = chains[owner][turn % len(chains[owner])]
            values = [self.value(x, point) for x in fold.values]
            if across is None:
                chain[:] = combined(fold.combine, chain, values)
                continue
            [total] = combined(fold.combine, chain, [widened(x, across.width) for x in values])
            used = self._used_lanes(point[across.var], across.width)
            chain[:] = [total if used is None else select(used, total, chain[0])]

    def _used_lanes(self, index: Affine, width: int) -> Value | None:
        lanes = self.addressing.lanes_of(index)
        if lanes and lanes.width == width:
            return lanes.mask
        return self.fn.vector(dtypes.PRED, [lane < (lanes.width if lanes else 1) for lane in range(width)])

    def _across_lanes(self, op: ops.Op, vectors: list[Value], initial: list[Value]) -> list[Value]:
        """Each vector's lanes, combined. Two vectors fold into the halves of one, so a batch shares its steps."""
        dtype, lanes = vectors[0].dtype, vectors[0].lanes
        width = part = 1 << (lanes - 1).bit_length()  # `part` lanes belong to each reduction
        if width != lanes:
            neutral = self.fn.element(idioms.identity(op, dtype)).splat(lanes)
            vectors = [x.shuffle([min(lane, lanes) for lane in range(width)], neutral) for x in vectors]
        while part > 1:
            pairs = [(vectors[k], vectors[min(k + 1, len(vectors) - 1)]) for k in range(0, len(vectors), 2)]
            width, part = width if len(vectors) > 1 else width // 2, part // 2
            low = [lane // part * 2 * part + lane % part for lane in range(width)]
            high = [lane + part for lane in low]
            vectors = [elements.apply(op, [a.shuffle(low, b), a.shuffle(high, b)], dtype) for a, b in pairs]
        if len({x.ref for x in initial}) == 1 and not dtype.is_complex:
            vectors = [elements.apply(op, [initial[0], x], dtype) for x in vectors]
            return [vectors[k // width].lane(k % width) for k in range(len(initial))]
        return [_tree(op, [x, vectors[k // width].lane(k % width)]) for k, x in enumerate(initial)]


def _chain_count(levels: Sequence[Level], results: int) -> int:
    """How many chains each result of a fold gets."""
    if levels and levels[-1].width > 1:
        return levels[-1].unroll
    copies = math.prod(level.unroll for level in levels)
    if all(level.is_unrolled for level in levels):
        return min(copies // _SHORTEST_CHAIN, _CHAINS_WITHOUT_A_LOOP // results)
    return min(copies, _SUMS_IN_FLIGHT // results)


def _flat(per_point: list[list[list[Result]]]) -> list[Result]:
    return [x for own in per_point for chain in own for x in chain]


def widened(x: Value, width: int) -> Value:
    """The lanes that are added repeat the last."""
    return x.splat(width) if x.lanes in (1, width) else x.shuffle([min(lane, x.lanes - 1) for lane in range(width)])


def combined(combine: ops.Op | Computation, totals: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    if isinstance(combine, Computation):
        results = elements.evaluate(combine, [*totals, *values[: len(totals)]])
        counts = values[len(totals) :]
        return [select(counts[0], new, old) for new, old in zip(results, totals, strict=True)] if counts else results
    dtype = totals[0].dtype
    if len(values) == 2:
        if dtype.is_float or dtype.is_integer:
            return [multiply_add(values[0], values[1], totals[0])]
        values = [elements.apply(ops.Multiply(), values, dtype)]
    return [elements.apply(combine, [totals[0], values[0]], dtype)]


def _tree(op: ops.Op, values: list[Value]) -> Value:
    while len(values) > 1:
        values = [*values[2:], elements.apply(op, values[:2], values[0].dtype)]
    return values[0]
