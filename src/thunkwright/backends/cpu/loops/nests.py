"""Emits a nest or a prefix sum as vector loops."""

from contextlib import AbstractContextManager, nullcontext

from thunkwright.backends.cpu.loops.schedule import Schedule
from thunkwright.codegen import elements
from thunkwright.codegen.nests.expressions import ExpressionEmitter, Point, widened
from thunkwright.codegen.nests.levels import Level
from thunkwright.codegen.nests.totals import Totals
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.index import Affine
from thunkwright.fusion.loops.nodes import (
    Nest,
    Prefix,
    in_order,
    lookups,
)

_WIDEST_PREFIX = 16  # lanes


class NestEmitter(ExpressionEmitter):
    def nest(self, nest: Nest, repeats: int) -> None:
        schedule = Schedule(nest, self.fn.target, repeats)
        self.prepare(schedule.nodes, [store.buffer for store in nest.stores])
        self.fold_levels, self.prefetches, self.fields = schedule.folds, schedule.prefetches(), schedule.fields()
        ordered = [level for level in schedule.loops if level.var in nest.ordered]

        def store(points: list[Point]) -> None:
            self.evaluate(nest.roots, points)
            for buffer in dict.fromkeys(one.buffer for one in nest.stores):
                stores = [one for one in nest.stores if one.buffer is buffer]
                values = {self.resolve(one.offset, p): self.value(one.value, p) for one in stores for p in points}
                self.addressing.store_all(self.pointers(buffer), values, schedule.rewrites_short_rows)

        def guarded(points: list[Point]) -> None:
            for point in points:
                guard: AbstractContextManager[None] = nullcontext()
                if nest.condition:
                    self.evaluate([nest.condition], [point])
                    guard = self.scoped(self.fn.when(self.value(nest.condition, point)))
                with guard:
                    self.sweep(schedule.loops[len(ordered) :], [point], store)

        self.sweep(ordered, [{}], guarded)

    def prefix(self, prefix: Prefix) -> None:
        """Each vector is summed within itself in log2(lanes) steps, then joined to what came before."""
        store, (*outer, along) = prefix.store, prefix.loops
        dtype, target = store.buffer.dtype, self.fn.target
        self.prepare(in_order([store.value, prefix.initial]), [store.buffer])
        width = min(
            _WIDEST_PREFIX, max(1, target.vector_bytes // dtype.real.size), 1 << (along.extent - 1).bit_length()
        )
        neutral = self.fn.element(idioms.identity(prefix.combine, dtype))

        def row(points: list[Point]) -> None:
            self.evaluate([prefix.initial], points)
            carry = self.fn.variable(self.value(prefix.initial, points[0]).splat(width))
            totals = Totals([carry], prefix.combine, -(-along.extent // width))

            def vector(points: list[Point]) -> None:
                for point in points:
                    self.evaluate([store.value], [point])
                    lanes = self.addressing.lanes_of(point[along])
                    x = widened(self.value(store.value, point), width)
                    for shift in (1 << k for k in range(width.bit_length() - 1)):
                        earlier = neutral.splat(width).shuffle(range(width - shift, 2 * width - shift), x)
                        x = elements.apply(prefix.combine, [earlier, x], dtype)
                    before = carry.get()
                    carry.set(elements.apply(prefix.combine, [before, x.shuffle([width - 1] * width)], dtype))
                    x = totals.with_carried(carry, elements.apply(prefix.combine, [before, x], dtype))
                    x = x.shuffle(range(lanes.width if lanes else 1))
                    self.addressing.store_all(self.pointers(store.buffer), {self.resolve(store.offset, point): x})
                totals.count(len(points))

            self.sweep([Level(along, along.extent, width=width, masked=target.has_masks)], points, vector)

        self.sweep([Level(var, var.extent) for var in outer], [{}], row)

    def fixed_offset(self, offset: Affine) -> Affine:
        """An offset with its lookups computed. They must not depend on the stage's loops."""
        sources = lookups([offset])
        self.prepare(in_order(sources), [])
        self.evaluate(sources, [{}])
        return self.resolve(offset, {})
