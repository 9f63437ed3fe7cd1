"""One stage of a plan, within one block, as loop IR."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

from thunkwright.fusion.loops import definitions, idioms, scatter_runs, storage, sums
from thunkwright.fusion.loops.definitions import converted
from thunkwright.fusion.loops.index import ZERO, Affine, Quotient, Remainder, Var, flatten
from thunkwright.fusion.loops.nodes import (
    Apply,
    BlockStage,
    Const,
    Expr,
    Fold,
    Load,
    Matmul,
    Nest,
    Pick,
    Prefix,
    Repeat,
    Store,
    Where,
    in_order,
)
from thunkwright.fusion.loops.plan import StagePlan
from thunkwright.fusion.loops.reader import Array, ArrayReader, Span, local_array, loops_over
from thunkwright.ir import Instr, ops

_LONG_ROW = 32  # elements, beside which one test per row costs nothing
_FEWEST_WOVEN_ROWS = 32
_MOST_NODES = 800  # in all copies of a stage's body


def main_instr(root: Instr) -> Instr:
    """The instruction behind a stage's root: a variadic op is reached through its elements."""
    return root.operands[0] if isinstance(root.op, ops.GetTupleElement) else root


def loop_dims(kind: str, root: Instr) -> tuple[int, ...]:
    """The dimensions that a stage loops over, reductions aside."""
    if kind == "update":
        return root.operands[1].shape.dims
    return main_instr(root).operands[-1].shape.dims if kind == "scatter" else root.shape.dims


def is_product(instr: Instr) -> bool:
    return isinstance(instr.op, ops.Dot | ops.Convolution)


def monoid_of(instr: Instr) -> ops.Op:
    combine = ops.Add() if is_product(instr) else idioms.monoid(instr.op.called[0])
    assert combine is not None
    return combine


def _are_short(parts: list["StageLowering"]) -> bool:
    """Whether they have little code in all, as when each computes one piece of a concatenation and no more."""
    sizes = (len(in_order(part._nest().roots)) for part in parts)
    return all(total < _MOST_NODES for total in itertools.accumulate(sizes))


@dataclass
class StageLowering:
    plan: StagePlan
    roots: list[Instr]
    targets: list[Array]
    arrays: dict[Instr, Array]
    spans: list[Span]
    reduced: list[Span]
    most_parts: int = 16

    def __post_init__(self) -> None:
        self.main = main_instr(self.roots[0])
        # The loops run as the result lies in memory.
        self._order = (
            storage.major_to_minor(self.roots[0].shape) if self.plan.kind != "scatter" else range(len(self.spans))
        )
        self._restart({})

    def _restart(self, inner: dict[int, int]) -> None:
        self.reader = ArrayReader(self.arrays, self.main if self.reduced else None, self.reduced)
        self.loops, self.index = loops_over(self.spans, "i", inner)
        self.loops = [var for d in self._order for var in self.loops if var in self.index[d].terms]

    def stages(self) -> list[BlockStage]:
        if self.plan.kind == "prefix":
            return self._prefix()
        if self.plan.kind == "scatter":
            return self._scatter_stages()
        nest = self._nest()
        nodes = in_order(nest.roots)
        inner = self._divisors(nest, nodes)
        if self.plan.kind == "map" and (parts := self._parts(nodes) or self._whole_and_rest(inner)):
            if woven := self._woven(parts):
                return woven
            if self._are_columns(parts):  # they may be woven once the rows are cut
                parts = self._parts(nodes, skipped=1) or parts
            return [stage for part in parts for stage in part.stages()]
        if inner:
            self._restart(inner)
            nest = self._nest()
        matmul = self._matmul() if self.plan.kind == "matmul" else None
        return (self._in_slabs(matmul) or [matmul]) if matmul else [nest]

    def _nest(self) -> Nest:
        index = self.index
        if self.plan.kind == "update":
            x, update, *starts = self.main.operands
            origin = definitions.window_starts(x, update.shape.dims, starts, self.reader)
            at = tuple(i + start for i, start in zip(index, origin, strict=True))
            stores = [self.targets[0].store(at, self.reader.read(update, index))]
        elif self.plan.partial:
            # A block's sum is made apart and then added, which keeps long sums accurate.
            fold, combine = self._fold(), monoid_of(self.main)
            block = Pick(Fold(fold.loops, combine, [Const(idioms.identity(combine, fold.dtype))], fold.values), 0)
            stores = [self.targets[0].store(index, Apply(combine, fold.dtype, self.targets[0].load(index), block))]
        else:
            stores = [t.store(index, self.reader.read(x, index)) for x, t in zip(self.roots, self.targets, strict=True)]
        return Nest(tuple(self.loops), tuple(stores))

    def _fold(self) -> Fold:
        node = self.reader.read(self.main, self.index)
        while not isinstance(node, Fold):
            node = node.inputs[0]
        return node

    def _parts(self, nodes: list[Expr], skipped: int = 0) -> list["StageLowering"]:
        """The stage cut where a pad or a concatenation changes sides, if that would happen within a vector's reach."""
        tests = [test for x in nodes if isinstance(x, Where) for test in zip(x.indices, x.limits, strict=True)]
        inside = 1
        for d in reversed(self._order[: len(self.spans) - skipped] if tests else []):
            origin, size = self.spans[d]
            var, edges = (self.index[d] - origin).as_var, {0, size}
            for index, limit in tests:
                if var and (step := index.terms.get(var)) and len(index.terms) == 1:
                    edges.update(-((index.constant + (step < 0) - bound) // step) for bound in (0, limit))
            cuts = sorted(edge for edge in edges if 0 <= edge <= size)
            if 2 < len(cuts) <= self.most_parts + 1:
                parts = self._cut(d, cuts)
                if len(nodes) * len(cuts) < _MOST_NODES or _are_short(parts):
                    return parts
            if (inside := inside * size) >= _LONG_ROW:
                break
        return []

    def _are_columns(self, parts: list["StageLowering"]) -> bool:
        are_last = all(part.spans[:-1] == self.spans[:-1] and part.spans[-1][1] == 1 for part in parts)
        return are_last and self._order[-1] == len(self.spans) - 1

    def _woven(self, parts: list["StageLowering"]) -> list[BlockStage]:
        """Parts that are the columns of a stack, as one nest: it shares their work, and stores whole rows."""
        *rows, (origin, columns) = self.spans
        if not self._are_columns(parts):
            return []
        loops, row = loops_over(rows, "i")
        stores = tuple(
            target.store(index, self.reader.read(x, index))
            for index in ((*row, origin + column) for column in range(columns))
            for x, target in zip(self.roots, self.targets, strict=True)
        )
        nest = Nest(tuple(loops), stores)
        nodes = in_order(nest.roots)
        is_plain = not any(isinstance(x, Where) for x in nodes) and all(i.is_linear for x in nodes for i in x.indices)
        return [nest] if is_plain and math.prod(var.extent for var in loops) >= _FEWEST_WOVEN_ROWS else []

    def _whole_and_rest(self, inner: dict[int, int]) -> list["StageLowering"]:
        for d, step in inner.items():
            if rest := (size := self.spans[d][1]) % step:
                return self._cut(d, [0, size - rest, size])
        return []

    def _cut(self, d: int, cuts: list[int]) -> list["StageLowering"]:
        before, (origin, _), after = self.spans[:d], self.spans[d], self.spans[d + 1 :]
        most_parts = self.most_parts // (len(cuts) - 1)
        return [
            dataclasses.replace(self, spans=[*before, (origin + low, high - low), *after], most_parts=most_parts)
            for low, high in itertools.pairwise(cuts)
        ]

    def _divisors(self, nest: Nest, nodes: list[Expr]) -> dict[int, int]:
        """The dimensions whose loops should be split, because indices divide them, with the inner size."""
        indices = [i for node in nodes for i in node.indices]
        if self.plan.kind == "matmul":  # it handles the panels of its right operand itself
            indices = [i for node in in_order(self._fold().values[:1]) for i in node.indices]
        else:
            indices += [store.offset for store in nest.stores]
        inner: dict[int, int] = {}
        may_cut = self.plan.kind == "map" and self.most_parts > 1
        for atom in (atom for index in indices for atom in index.atoms() if isinstance(atom, Quotient | Remainder)):
            for d, (origin, size) in enumerate(self.spans):
                var, step = (self.index[d] - origin).as_var, atom.divisor
                fits = size % step == 0 or (may_cut and step <= 4 and d == self._order[-1])
                if var and atom.inner.terms.get(var) == 1 and size > step and fits:
                    inner[d] = min(step, inner.get(d, size))
        return inner

    def _matmul(self) -> Matmul | None:
        """The stage as a matmul, if its operands lie as the micro-kernels need."""
        fold, result = self._fold(), self.targets[0].load(self.index)
        left, right = (x.inputs[0] if isinstance(x, Apply) and x.op == ops.Convert() else x for x in fold.values)
        if not (isinstance(left, Load) and isinstance(right, Load) and self.loops and fold.loops):
            return None
        *outer, column = self.loops
        layout = self.main.operands[1].shape.layout
        if column not in right.variables:
            left, right, layout = right, left, None
        group, width = storage.group_size(layout), storage.panel_width(layout)
        typed = (
            result.dtype is fold.dtype
            and left.dtype.size == right.dtype.size
            and left.dtype.size * group == fold.dtype.size
        )
        lies = width is not None or (right.offset.is_linear and right.offset.stride(column) == 1)
        strided = left.offset.is_linear and not left.offset.stride(column) and result.offset.stride(column) == 1
        grouped = left.dtype is right.dtype is fold.dtype if group == 1 else left.offset.stride(fold.loops[-1]) == 1
        if not (typed and lies and strided and grouped):
            return None
        batch = tuple(var for var in outer if var in right.variables)
        rows = tuple(var for var in outer if var not in batch)
        return Matmul(batch, rows, column, fold.loops, left, right, result, self.plan.partial, width, group)

    def _in_slabs(self, whole: Matmul) -> list[BlockStage]:
        """A deep matmul as slabs of its depth, each carried into the result. No stages, if it is one slab."""
        sizes, dtype, [total] = [size for _, size in self.reduced], whole.result.dtype, self.targets
        slab = sums.RUN * sums.MOST_RUNS_IN_A_TASK
        deepest = slab if self.plan.partial else sums.RUN * sums.MOST_RUNS
        if math.prod(sizes) <= deepest or not sums.rounds(ops.Add(), dtype):
            return []
        run = local_array(f"run{self.plan.roots[0]}", dtype, self.spans)
        loops, index = loops_over(self.spans, "i")
        accumulating = self.plan._replace(partial=True)

        def covering(reduced: list[Span], d: int) -> list[BlockStage]:
            """The stages for spans that have been cut down to one step before dimension `d`."""
            if math.prod(size for _, size in reduced) <= slab:
                part = dataclasses.replace(self, plan=accumulating, targets=[run], reduced=reduced)
                return [*part.stages(), Nest(tuple(loops), sums.carried(total, run, index))]
            (origin, size), step = reduced[d], max(1, slab // math.prod(sizes[d + 1 :]))
            number, rest = Var(f"slab{d}", size // step), size % step

            def piece(start: Affine, count: int) -> list[BlockStage]:
                return covering([*reduced[:d], (origin + start, count), *reduced[d + 1 :]], d + 1) if count else []

            return [Repeat(number, tuple(piece(number.index * step, step))), *piece(ZERO + size - rest, rest)]

        cleared = [run] if self.plan.partial else [run, total]
        clear = Nest(tuple(loops), tuple(array.store(index, definitions.zero(dtype)) for array in cleared))
        return [clear, *covering(self.reduced, 0)]

    def _scatter_stages(self) -> list[BlockStage]:
        whole, update = self._scatter(), self.main.operands[-1]
        # Of the whole window and not this block's part, so that the order of a sum does not depend on that.
        if math.prod(update.shape.dims[d] for d in self._window_dims()) >= scatter_runs.WIDE_WINDOW:
            return [whole]
        ordered = [d for d, i in enumerate(self.index) if i.variables & whole.ordered]
        is_staged = scatter_runs.is_worth_runs(whole, self._updates())
        streams = scatter_runs.stream_count(whole) if idioms.monoid(self.main.op.called[0]) else 1

        def stages(spans: list[Span]) -> list[BlockStage]:
            part = dataclasses.replace(self, spans=spans)
            length, rest = divmod(spans[ordered[-1]][1], streams) if streams > 1 else (0, 0)
            if length > 1 and rest:
                halves = part._cut(ordered[-1], [0, length * streams, length * streams + rest])
                return [stage for half in halves for stage in stages(half.spans)]
            if length > 1:
                part._restart({ordered[-1]: length})
            run = scatter_runs.Run(self.plan.roots[0], part.loops)
            applying = part._scatter(run if is_staged else None)
            return [*run.stages, scatter_runs.interleaved(applying) if length > 1 else applying]

        return scatter_runs.in_runs(self.spans, ordered, stages) if is_staged else stages(self.spans)

    def _window_dims(self) -> list[int]:
        """A window dimension that the indices do not move is left out if it lies outside them in memory."""
        op = self.main.op
        assert isinstance(op, ops.Scatter)
        last_index = max((d for d in range(len(self.index)) if d not in op.update_window_dims), default=-1)
        outer = {d for d in idioms.disjoint_update_dims(self.main) if d < last_index}
        outer.discard(idioms.window_dim_laid_last(self.main))
        return [d for d in op.update_window_dims if d not in outer]

    def _updates(self) -> list[Expr]:
        return [self.reader.read(x, self.index) for x in self.main.operands[len(self.roots) + 1 :]]

    def _scatter(self, run: scatter_runs.Run | None = None) -> Nest:
        instr, index, updates = self.main, self.index, self._updates()
        assert isinstance(instr.op, ops.Scatter)
        at, fits = definitions.scatter_target(instr, index, self.reader)
        offset = self.targets[0].offset(at)
        if run:
            offset, fits = run.place(offset, fits)
            updates = [run.value(x) for x in updates]
        present = [Load(target.buffer, offset) for target in self.targets]
        if self.plan.partial:
            dtype = present[0].dtype
            values: list[Expr] = [Apply(monoid_of(instr), dtype, present[0], converted(updates[0], dtype))]
        else:
            values = definitions.apply_reducer(instr.op.to_apply, [*present, *updates])
        window = frozenset().union(*(index[d].variables for d in self._window_dims()))
        loops = sorted(self.loops, key=lambda var: var in window)
        stores = tuple(Store(old.buffer, offset, value) for old, value in zip(present, values, strict=True))
        return Nest(tuple(loops), stores, frozenset(loops) - window, fits)

    def _prefix(self) -> list[BlockStage]:
        axis, combine, [target] = idioms.cumulative_dimension(self.main), monoid_of(self.main), self.targets
        assert axis is not None
        x, initial = self.main.operands[0], self.reader.read(self.main.operands[1], ())
        along = self.index[axis].as_var
        if along and along is self.loops[-1] and flatten(self.index, target.dims).stride(along) == 1:
            store = target.store(self.index, self.reader.read(x, self.index))
            return [Prefix(tuple(self.loops), store, combine, initial)]
        if x.shape.dims[axis] > sums.RUN and sums.rounds(combine, x.shape.dtype):
            return self._long_sum_down_columns(axis, initial)

        def step(at: Affine, before: Expr | None) -> Store:
            index = (*self.index[:axis], at, *self.index[axis + 1 :])
            before = before or target.load((*index[:axis], at - 1, *index[axis + 1 :]))
            return target.store(index, Apply(combine, x.shape.dtype, before, self.reader.read(x, index)))

        others, later = tuple(var for var in self.loops if var is not along), Var("step", x.shape.dims[axis] - 1)
        rest = Nest((later, *others), (step(later.index + 1, None),), frozenset([later]))
        return [Nest(others, (step(ZERO, initial),)), rest]

    def _long_sum_down_columns(self, axis: int, initial: Expr) -> list[BlockStage]:
        """Each result is the total of the earlier runs, plus its own run so far."""
        x, [target], dtype = self.main.operands[0], self.targets, initial.dtype
        row = [*self.spans[:axis], (ZERO, 1), *self.spans[axis + 1 :]]
        total, run = (local_array(f"{name}{self.plan.roots[0]}", dtype, row) for name in ("total", "run"))
        others, column = loops_over(row, "i")

        def add_rows(first: Affine, count: int) -> Nest:
            step = Var("step", count)
            index = (*column[:axis], first + step.index, *column[axis + 1 :])
            so_far = Apply(ops.Add(), dtype, run.load(column), self.reader.read(x, index))
            result = Apply(ops.Add(), dtype, total.load(column), so_far)
            return Nest((step, *others), (run.store(column, so_far), target.store(index, result)), frozenset([step]))

        count, rest = divmod(x.shape.dims[axis], sums.RUN)
        number, carry = Var("run", count), Nest(tuple(others), sums.carried(total, run, column))
        return [
            Nest(tuple(others), (total.store(column, initial), run.store(column, sums.nothing(dtype)))),
            Repeat(number, (add_rows(number.index * sums.RUN, sums.RUN), carry)),
            *([add_rows(ZERO + count * sums.RUN, rest)] if rest else []),
        ]
