"""The skeleton behind loops, reductions, running sums and their chains, such as softmax.

The stages of a fusion fall into independent rows, and a team of threads takes each row through all of them. A plain
loop has rows of one element and teams of one thread.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from thunkwright.backends.gpu.kernels import teams
from thunkwright.backends.gpu.kernels.device import VECTOR_BYTES, DeviceFrame
from thunkwright.backends.gpu.kernels.points import (
    CODE_BUDGET,
    UNROLLED_FOLD,
    Batch,
    Evaluator,
    Loops,
    both,
    cost,
    indices_of,
    roots_of,
    size_of,
    step,
)
from thunkwright.backends.gpu.kernels.teams import Collective, Team
from thunkwright.codegen import elements
from thunkwright.codegen.nests.expressions import combined, eager_inputs
from thunkwright.codegen.nests.totals import Totals
from thunkwright.codegen.values import Value, select
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.index import ZERO, Affine, Var
from thunkwright.fusion.loops.nodes import Expr, Fold, KernelBuffer, Load, Nest, Prefix, Store, in_order
from thunkwright.ir import Computation
from thunkwright.ir.dtypes import PRED, S64

SLOT = Var("slot", 2)  # which of a block's rows a local buffer belongs to; points say how many there are
LONG_FOLD = 256  # from here on, a reducer that is no plain monoid is trusted to be associative, as HLO demands
_UNROLL = 4
_RUN = 64  # terms. Half of what a sum may take, since a long one is done in two steps
_WORTH_VECTORS = 1 << 16  # elements; fewer finish sooner with a thread each

RowStage = Nest | Prefix


class Access(NamedTuple):
    buffer: KernelBuffer
    offset: Affine

    @property
    def bytes(self) -> int:
        return min(self.buffer.size, size_of(list(self.offset.variables))) * self.buffer.dtype.size


def stores_of(stage: RowStage) -> tuple[Store, ...]:
    return stage.stores if isinstance(stage, Nest) else (stage.store,)


def stage_roots(stage: RowStage) -> list[Expr]:
    return stage.roots if isinstance(stage, Nest) else [*roots_of([stage.store]), stage.initial]


def accesses(stage: RowStage) -> list[Access]:
    loads = [x for x in in_order(stage_roots(stage)) if isinstance(x, Load)]
    return [Access(x.buffer, x.offset) for x in loads] + [Access(x.buffer, x.offset) for x in stores_of(stage)]


def shared_folds(stage: RowStage) -> list[Fold]:
    """The reductions that a team computes together."""
    folds = (x for x in in_order(stage_roots(stage), eager_inputs) if isinstance(x, Fold) and not stage.loops)
    return [fold for fold in folds if size_of(fold.loops) > UNROLLED_FOLD and _may_regroup(fold)]


def _may_regroup(fold: Fold) -> bool:
    fits = sum(x.dtype.size for x in fold.initial) < teams.EXCHANGE_BYTES
    return not isinstance(fold.combine, Computation) or (fits and size_of(fold.loops) >= LONG_FOLD)


class Rows:
    """`overwriting` are the results that may share an operand's memory. A part of a kernel has whole blocks."""

    def __init__(
        self,
        rows: Sequence[Var],
        stages: Sequence[RowStage],
        overwriting: Sequence[KernelBuffer] = (),
        is_part: bool = False,
    ) -> None:
        self.stages, self.overwriting = stages, overwriting
        self.written = list(dict.fromkeys(store.buffer for stage in stages for store in stores_of(stage)))
        self._traffic = [x for stage in stages for x in accesses(stage) if x.buffer.space == "argument"]
        inner = [loops for stage in stages for loops in (stage.loops, *(fold.loops for fold in shared_folds(stage)))]
        self._contiguous = Counter[Var]()  # the bytes that lie in order along each loop
        for access in self._traffic:
            self._contiguous.update({v: access.bytes for v in access.offset.variables if step(access.offset, v) == 1})
        minor = max(reversed(rows), key=self._contiguous.__getitem__, default=None)
        indices = [index for stage in stages for index in indices_of(stage_roots(stage), stores_of(stage))]
        self.rows = Loops(sorted(rows, key=lambda var: var is minor), indices)
        self.team = self._choose_team(minor, inner)
        if is_part:
            self.team = self.team._replace(per_block=teams.BLOCK // self.team.size)
        self.threads = self.team.threads
        self.blocks = -(-self.rows.size // (self.team.rows * self.team.per_block))

    def _choose_team(self, minor: Var | None, inner: list[tuple[Var, ...]]) -> Team:
        rows, length = self.rows.size, max(map(size_of, inner))
        along = {var for loops in inner for var in loops}
        local_bytes = sum(buffer.bytes for buffer in self.written if buffer.space == "local")
        if length <= teams.SHORT_ROW or (
            minor and self._contiguous[minor] > sum(self._contiguous[var] for var in along)
        ):
            width = math.gcd(self._width({minor} if minor else set(), rows * length), self.rows.minor)
            has_scan = any(isinstance(stage, Prefix) for stage in self.stages)
            if team := teams.team_across(rows, 1 if has_scan else length, width, local_bytes):
                return team
        return teams.team_along(rows, length, self._width(along, rows * length), local_bytes)

    def _width(self, loops: set[Var], count: int) -> int:
        """A vector fills one load of the narrowest array that lies along the loops, if the largest does."""
        lying = [x for x in self._traffic if any(step(x.offset, var) == 1 for var in loops)]
        folds = [fold for stage in self.stages for fold in shared_folds(stage)]
        if count < _WORTH_VECTORS or not lying or any(isinstance(fold.combine, Computation) for fold in folds):
            return 1
        if 4 * max(x.bytes for x in lying) < max(x.bytes for x in self._traffic):
            return 1
        sizes = [x.buffer.dtype.size for x in lying] + [fold.dtype.size for fold in folds]
        room = max(1, CODE_BUDGET // 2 // max(cost(stage_roots(stage)) for stage in self.stages))
        return min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes), 8, 1 << room.bit_length() - 1)

    def emit(self, frame: DeviceFrame, block: Value) -> None:
        spilled: set[KernelBuffer] = set()
        if len(self.stages) > 1:  # a trial finds what cannot stay in registers
            trial = DeviceFrame("trial", frame.fn.target)
            _Emitter(self, trial, trial.block, spilled)
        _Emitter(self, frame, block, spilled)


class _Emitter:
    def __init__(self, plan: Rows, frame: DeviceFrame, block: Value, spilled: set[KernelBuffer]) -> None:
        team, fn = plan.team, frame.fn
        self._plan, self._team, self._fn = plan, team, fn
        count = plan.rows.size // team.rows
        alone = team.size == 1  # then nobody waits for a thread without a row, and it can sit out
        has_row = block.to(S64) * team.per_block + frame.thread.to(S64) < count
        with fn.when(has_row) if alone and count % team.per_block else fn.scope():
            self._collective = Collective(frame, team)
            self._at = at = Evaluator(frame, plan.written, spilled, team.per_block * team.rows)
            thread = at.addressing.counter(frame.thread, team.threads)
            slot = thread % team.per_block if team.across else thread // team.size
            self._member = thread // team.per_block if team.across else thread % team.size
            number = at.addressing.counter(block, plan.blocks) * team.per_block + slot
            if alone:
                number = at.addressing.counter(at.addressing.value(number), count)
            first = number.guarded(count) * team.rows
            points = [plan.rows.point(first + k) | {SLOT: slot * team.rows + k} for k in range(team.rows)]
            self._rows = Batch(points, at.addressing.if_within(number, count))
            unseen: set[KernelBuffer] = set()  # stored since the team last met
            for stage in plan.stages:
                if any(access.buffer in unseen for access in accesses(stage)):
                    self._collective.synchronise()
                    unseen.clear()
                if isinstance(stage, Prefix):
                    self._prefix(stage)
                else:
                    self._nest(stage)
                unseen |= spilled & {store.buffer for store in stores_of(stage)}

    def _nest(self, nest: Nest) -> None:
        at, overwrites = self._at, any(store.buffer in self._plan.overwriting for store in nest.stores)
        at.begin(nest.roots, self._team.width)
        for fold in shared_folds(nest) if self._team.size > 1 else ():
            (self._fold_in_order if isinstance(fold.combine, Computation) else self._fold)(fold)

        def store(batches: list[Batch]) -> None:
            at.evaluate(nest.roots, [point for batch in batches for point in batch.points])
            if overwrites and not at.in_loop:
                self._collective.synchronise()
            for batch in batches:
                at.store(nest.stores, Batch(batch.points, both(self._rows.valid, batch.valid)))

        if nest.loops:
            before_loop = self._collective.synchronise if overwrites else lambda: None
            self._spread(Loops(nest.loops, indices_of(nest.roots, nest.stores)), nest.roots, store, before_loop)
        else:
            store([Batch(self._rows.points, at.addressing.if_within(self._member, 1))])

    def _spread(
        self,
        loops: Loops,
        roots: Sequence[Expr],
        visit: Callable[[list[Batch]], None],
        before_loop: Callable[[], None] = lambda: None,
    ) -> None:
        """Deal the points of `loops` to the members, a vector at a time. A short row needs no loop."""
        team, at = self._team, self._at
        width = 1 if team.across else math.gcd(team.width, loops.minor)
        vectors = loops.size // width
        turns = -(-vectors // team.size)

        def batch(turn: Affine) -> Batch:
            number = turn * team.size + self._member
            inner = [loops.point(number.guarded(vectors) * width + k) for k in range(width)]
            return Batch(
                [row | x for row in self._rows.points for x in inner], at.addressing.if_within(number, vectors)
            )

        held = teams.MOST_TURNS * max(4, width * team.rows)
        room, done = max(1, min(held, CODE_BUDGET // cost(roots)) // (width * team.rows)), 0
        if turns > room:
            unroll = min(room, _UNROLL)
            done = vectors // (team.size * unroll) * unroll
            before_loop()
            with at.loop(done // unroll) as turn:
                visit([batch(turn * unroll + k) for k in range(unroll)])
        if done < turns:
            visit([batch(ZERO + turn) for turn in range(done, turns)])

    def _fold(self, fold: Fold) -> None:
        at, op, rows = self._at, fold.combine, self._rows.points
        assert not isinstance(op, Computation)
        runs = [self._fn.variable(self._fn.element(idioms.identity(op, fold.dtype))) for _ in rows]
        totals = Totals(runs, op, -(-size_of(fold.loops) // self._team.size), _RUN)

        def add(batches: list[Batch]) -> None:
            at.evaluate(fold.values, [point for batch in batches for point in batch.points])
            for points, valid in batches:
                values, each = at.values(fold.values, points), len(points) // len(rows)
                for number, run in enumerate(runs):
                    new = old = run.get()
                    for inputs in values[number * each : (number + 1) * each]:
                        [new] = combined(op, [new], inputs)
                    run.set(new if valid is None else select(valid, new, old))
            totals.count(sum(len(batch.points) for batch in batches) // len(rows))

        def join(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
            return [elements.apply(op, two, fold.dtype) for two in zip(first, second, strict=True)]

        self._spread(Loops(fold.loops, indices_of(fold.values)), fold.values, add)
        sums = self._collective.reduce(list(map(totals.get, runs)), join, commutes=True)
        for row, x in zip(rows, join([x for [x] in at.values(fold.initial, rows)], sums), strict=True):
            at.assume(fold, row, [x])

    def _fold_in_order(self, fold: Fold) -> None:
        """Each member takes one stretch. A total ends with whether it holds any element, since none is neutral."""
        at, fn, [row], count = self._at, self._fn, self._rows.points, len(fold.initial)
        loops = Loops(fold.loops, indices_of(fold.values))

        def join(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
            joined = zip(combined(fold.combine, first[:count], second), second, strict=False)
            return [*(select(first[count], new, alone) for new, alone in joined), first[count] | second[count]]

        [initial] = at.values(fold.initial, [row])
        total = [fn.variable(x) for x in (*initial, fn.constant(PRED, False))]
        stretch = -(-loops.size // self._team.size)
        with at.loop(stretch) as turn:
            number = self._member * stretch + turn
            [values] = at.values(fold.values, [row | loops.point(number.guarded(loops.size))])
            counts = at.addressing.within(number, loops.size)
            values = [*values[:count], counts & values[count] if values[count:] else counts]
            for variable, x in zip(total, join([variable.get() for variable in total], values), strict=True):
                variable.set(x)
        values = self._collective.reduce([variable.get() for variable in total], join, commutes=False)
        at.assume(fold, row, combined(fold.combine, initial, values))

    def _prefix(self, prefix: Prefix) -> None:
        at, store, dtype, rows = self._at, prefix.store, prefix.store.buffer.dtype, self._rows.points
        *outer, along = prefix.loops
        at.begin(stage_roots(prefix), self._team.width)
        neutral = self._fn.element(idioms.identity(prefix.combine, dtype))

        def add(a: Value, b: Value) -> Value:
            return elements.apply(prefix.combine, [a, b], dtype)

        def scan(batches: list[Batch]) -> None:
            at.evaluate([store.value], [point for batch in batches for point in batch.points])
            for points, valid in batches:
                sums = [x for [x] in at.values([store.value], points)]
                if self._team.across:
                    sums = [add(carry.get(), x) for carry, x in zip(carries, sums, strict=True)]
                    following = sums
                    sums = list(map(totals.with_carried, carries, sums))
                else:
                    for k in range(1, len(sums)):
                        sums[k] = add(sums[k - 1], sums[k])
                    before, total = self._collective.scan(sums[-1], neutral, add)
                    start, following = add(carries[0].get(), before), [add(carries[0].get(), total)]
                    sums = [add(totals.with_carried(carries[0], start), x) for x in sums]
                for carry, total in zip(carries, following, strict=True):
                    carry.set(total)
                # A member past the end has no true sum, so it must not seem to hold a place that all may ask for.
                hold = valid is None or bool(points[0][along].terms)
                at.store([store], Batch(points, both(self._rows.valid, valid)), [[x] for x in sums], hold)
            totals.count(len(batches))

        others = Loops(outer, indices_of([store.value], [store]))
        with at.loop(others.size) if outer else nullcontext(ZERO) as number:
            whole, self._rows = self._rows, self._rows._replace(points=[row | others.point(number) for row in rows])
            carries = [self._fn.variable(x) for [x] in at.values([prefix.initial], rows)]
            totals = Totals(carries, prefix.combine, -(-along.extent // self._team.size), _RUN)
            self._spread(Loops([along], ()), [store.value], scan)
            self._rows = whole
