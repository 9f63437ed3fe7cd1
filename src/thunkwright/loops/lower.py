"""From a fusion and its plan to the loop IR."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from thunkwright.ir import Instr, Layout, ops
from thunkwright.loops import definitions, idioms, storage
from thunkwright.loops.definitions import converted
from thunkwright.loops.index import ZERO, Affine, Index, Quotient, Remainder, Var, flatten
from thunkwright.loops.nodes import (
    Apply,
    Buffer,
    Const,
    Expr,
    Fold,
    Grid,
    Load,
    Matmul,
    Nest,
    Pick,
    Prefix,
    Region,
    Stage,
    Store,
    Where,
    in_order,
)
from thunkwright.loops.plan import StagePlan, plan_of
from thunkwright.loops.sharing import share_locals

_WORTH_SHARING = 1024  # bytes: smaller buffers may end up in registers
_LONG_ROW = 32  # elements, beside which one test per row costs nothing
_MOST_NODES = 800  # in all copies of a stage's body

Span = tuple[Affine, int]  # where a block starts along a dimension, and its size there


@dataclass(frozen=True)
class Array:
    """The part of an instruction's value, from `origin`, that a buffer holds from `start` on."""

    buffer: Buffer
    dims: tuple[int, ...]
    layout: Layout | None = None
    origin: Index = ()
    start: Affine = ZERO

    def offset(self, index: Index) -> Affine:
        if self.origin:
            index = tuple([i - first for i, first in zip(index, self.origin, strict=True)])
        return storage.stored_offset(index, self.dims, self.layout) + self.start

    def load(self, index: Index) -> Load:
        return Load(self.buffer, self.offset(index))

    def store(self, index: Index, value: Expr) -> Store:
        return Store(self.buffer, self.offset(index), value)


def main_instr(root: Instr) -> Instr:
    """The instruction behind a stage's root: a variadic op is reached through its elements."""
    return root.operands[0] if isinstance(root.op, ops.GetTupleElement) else root


def loop_dims(kind: str, root: Instr) -> tuple[int, ...]:
    """The dimensions that a stage loops over, reductions aside."""
    if kind == "update":
        return root.operands[1].shape.dims
    return main_instr(root).operands[-1].shape.dims if kind == "scatter" else root.shape.dims


class _Reader:
    """Builds expressions, down to the instructions that are in memory. Deep chains use no recursion."""

    def __init__(self, arrays: dict[Instr, Array], main: Instr | None = None, spans: Sequence[Span] = ()) -> None:
        self._arrays, self._main, self._spans = arrays, main, spans
        self._known: dict[tuple[Instr, Index], Expr] = {}
        self._loops: dict[tuple[Instr, Index], tuple[Sequence[Var], Index]] = {}
        self._missing: list[tuple[Instr, Index]] = []
        self._depth = 0

    def loops(self, instr: Instr, index: Index, extents: Sequence[int]) -> tuple[Sequence[Var], Index]:
        if (instr, index) not in self._loops:
            spans = self._spans if instr is self._main else [(ZERO, extent) for extent in extents]
            self._loops[instr, index] = _loops_over(spans, "k" + "k" * len(self._loops) * (instr is not self._main))
        return self._loops[instr, index]

    def read(self, instr: Instr, index: Index) -> Expr:
        key = instr, index
        if known := self._known.get(key):
            return known
        if instr in self._arrays:
            return self._known.setdefault(key, self._arrays[instr].load(index))
        if self._depth > 40:
            self._missing.append(key)
            return Expr(instr.shape.dtype)
        if self._depth:
            return self._define(key)
        pending = [key]
        while pending:
            if pending[-1] in self._known:
                pending.pop()
            else:
                self._define(pending[-1])
                pending += self._missing
                self._missing = []
        return self._known[key]

    def _define(self, key: tuple[Instr, Index]) -> Expr:
        if self._missing:  # this attempt is lost already
            return Expr(key[0].shape.dtype)
        self._depth += 1
        value = definitions.define(*key, self)
        self._depth -= 1
        if not self._missing:
            self._known[key] = value
        return value


def _loops_over(spans: Sequence[Span], stem: str, inner: dict[int, int] | None = None) -> tuple[list[Var], Index]:
    """Loops that cover `spans`, and the index that they give. Dimension d is two loops if `inner` has its size."""
    loops, index = [], []
    for d, (origin, size) in enumerate(spans):
        step = (inner or {}).get(d, 1)
        outer, fine = Var(f"{stem}{d}", size // step), Var(f"{stem}{d}_", step)
        loops += [var for var in (outer, fine) if var.extent > 1]
        index.append(origin + outer.index * step + fine.index)
    return loops, tuple(index)


class Lowering:
    """`grids` are the kernels of a fusion, to be run in turn. They take its operands, its results and a workspace."""

    def __init__(self, fusion: Instr) -> None:
        assert isinstance(fusion.op, ops.Fusion)
        self.plan, body = plan_of(fusion), fusion.op.calls
        self.instrs = body.instructions
        self.task = Var("task", self.plan.tasks)
        self.workspace_bytes = 0
        results = body.root.operands if isinstance(body.root.op, ops.Tuple) else (body.root,)
        self.arguments: dict[Instr, Array] = {}
        for number, instr in enumerate((*body.parameters, *results)):
            shape = instr.shape
            size = storage.stored_size(shape.dims, shape.layout)
            buffer = Buffer(f"arg{number}", shape.dtype, size, "argument", number)
            self.arguments[instr] = Array(buffer, shape.dims, shape.layout)
        self.partials = {s: self._partial(self.instrs[s.roots[0]]) for s in self.plan.stages if s.partial}

        regions = tuple(self._region(pieces) for pieces in itertools.product(*self._pieces()))
        self.grids = [Grid(self.task, regions, tuple(map(self._clear_partial, self.partials)))]
        if self.partials:
            self.grids += map(self._join_partials, self.partials)

    def _partial(self, root: Instr) -> Array:
        dtype = definitions.product_type(root) if _is_product(root) else idioms.accumulator_type(root.shape.dtype)
        stride = -(-root.shape.size * dtype.size // 64) * 64 // dtype.size  # tasks share no cache line
        size, start = stride * self.plan.tasks, self.workspace_bytes
        self.workspace_bytes += size * dtype.size
        buffer = Buffer(f"partial{start}", dtype, size, "argument", len(self.arguments), start)
        return Array(buffer, root.shape.dims, start=self.task.index * stride)

    def _extents(self, stage: StagePlan) -> list[int]:
        root = self.instrs[stage.roots[0]]
        reduced = definitions.reduction_extents(main_instr(root)) if stage.kind in ("reduce", "matmul") else []
        return [*loop_dims(stage.kind, root), *reduced]

    def _pieces(self) -> Iterator[list[tuple[Var, Span]]]:
        """Per axis: its whole tiles, then what they leave."""
        first = self.plan.stages[0]
        for axis, tile in enumerate(self.plan.tiles):
            count, rest = divmod(self._extents(first)[first.axes[axis]], tile)
            block = Var(f"b{axis}", count)
            yield [(block, (block.index * tile, tile))] + [(Var("last", 1), (ZERO + count * tile, rest))] * bool(rest)

    def _region(self, pieces: Sequence[tuple[Var, Span]]) -> Region:
        arrays = {instr: array for instr, array in self.arguments.items() if isinstance(instr.op, ops.Parameter)}
        stages: list[Stage] = []
        for stage in self.plan.stages:
            spans = [(ZERO, extent) for extent in self._extents(stage)]
            for position, (_, span) in zip(stage.axes, pieces, strict=True):
                spans[position] = span
            roots = [self.instrs[position] for position in stage.roots]
            rank = len(loop_dims(stage.kind, roots[0]))
            targets = [
                self.partials.get(stage) or self.arguments.get(root) or _local(root, position, spans[:rank])
                for root, position in zip(roots, stage.roots, strict=True)
            ]
            stages += _StageLowering(stage, roots, targets, arrays, spans[:rank], spans[rank:]).stages()
            arrays.update(zip(roots, targets, strict=True))
        share_locals(stages, _WORTH_SHARING)
        return Region(tuple(var for var, _ in pieces if var.extent > 1), tuple(stages))

    def _clear_partial(self, stage: StagePlan) -> Stage:
        array = self.partials[stage]
        loops, index = _loops_over([(ZERO, size) for size in array.dims], "i")
        neutral = idioms.identity(_monoid(self.instrs[stage.roots[0]]), array.buffer.dtype)
        return Nest(tuple(loops), (array.store(index, Const(neutral)),))

    def _join_partials(self, stage: StagePlan) -> Grid:
        root, array = self.instrs[stage.roots[0]], self.partials[stage]
        dims, dtype = root.shape.dims, array.buffer.dtype
        cut = next((d for d, size in enumerate(dims) if size > 1), 0)
        shared = array.buffer.size * dtype.size > 1 << 17
        tasks = max(n for n in range(1, self.plan.tasks + 1) if dims[cut] % n == 0) if shared else 1
        block, spans = Var("b0", tasks), [(ZERO, size) for size in dims]
        if tasks > 1:
            spans[cut] = block.index * (dims[cut] // tasks), dims[cut] // tasks
        loops, index = _loops_over(spans, "i")
        reader = _Reader({instr: array for instr, array in self.arguments.items() if instr is not root})
        if _is_product(root):
            initial: Expr = definitions.zero(dtype)
        else:
            initial = reader.read(*((root.operands[0], index) if stage.kind == "scatter" else (root.operands[1], ())))
        total = Fold([self.task], _monoid(root), [converted(initial, dtype)], [array.load(index)])
        nest = Nest(tuple(loops), (self.arguments[root].store(index, converted(Pick(total, 0), root.shape.dtype)),))
        return Grid(Var("task", tasks), (Region((block,) * (tasks > 1), (nest,)),))


def _is_product(instr: Instr) -> bool:
    return isinstance(instr.op, ops.Dot | ops.Convolution)


def _monoid(instr: Instr) -> ops.Op:
    combine = ops.Add() if _is_product(instr) else idioms.monoid(instr.op.called[0])
    assert combine is not None
    return combine


def _local(root: Instr, position: int, spans: Sequence[Span]) -> Array:
    dims, layout = tuple(size for _, size in spans), root.shape.layout
    buffer = Buffer(f"local{position}", root.shape.dtype, storage.stored_size(dims, layout), "local")
    return Array(buffer, dims, layout, tuple(origin for origin, _ in spans))


@dataclass
class _StageLowering:
    plan: StagePlan
    roots: list[Instr]
    targets: list[Array]
    arrays: dict[Instr, Array]
    spans: list[Span]
    reduced: list[Span]
    most_parts: int = 12

    def __post_init__(self) -> None:
        self.main = main_instr(self.roots[0])
        self._restart({})

    def _restart(self, inner: dict[int, int]) -> None:
        self.reader = _Reader(self.arrays, self.main if self.reduced else None, self.reduced)
        self.loops, self.index = _loops_over(self.spans, "i", inner)

    def stages(self) -> list[Stage]:
        if self.plan.kind == "prefix":
            return self._prefix()
        if self.plan.kind == "scatter":
            return [self._scatter()]
        nest = self._nest()
        nodes = in_order(nest.roots)
        if self.plan.kind == "map" and (parts := self._parts(nodes)):
            return [stage for part in parts for stage in part.stages()]
        inner = self._divisors(nest, nodes)
        for d, step in inner.items():
            if rest := self.spans[d][1] % step:
                return [
                    stage
                    for part in self._cut(d, [0, self.spans[d][1] - rest, self.spans[d][1]])
                    for stage in part.stages()
                ]
        if inner:
            self._restart(inner)
            nest = self._nest()
        return [(self._matmul() if self.plan.kind == "matmul" else None) or nest]

    def _nest(self) -> Nest:
        index = self.index
        if self.plan.kind == "update":
            x, update, *starts = self.main.operands
            origin = definitions.window_starts(x, update.shape.dims, starts, self.reader)
            at = tuple(i + start for i, start in zip(index, origin, strict=True))
            stores = [self.targets[0].store(at, self.reader.read(update, index))]
        elif self.plan.partial:
            fold = self._fold()
            resumed = Fold(fold.loops, fold.combine, [self.targets[0].load(index)], fold.values)
            stores = [self.targets[0].store(index, Pick(resumed, 0))]
        else:
            stores = [t.store(index, self.reader.read(x, index)) for x, t in zip(self.roots, self.targets, strict=True)]
        return Nest(tuple(self.loops), tuple(stores))

    def _fold(self) -> Fold:
        node = self.reader.read(self.main, self.index)
        while not isinstance(node, Fold):
            node = node.inputs[0]
        return node

    def _parts(self, nodes: list[Expr]) -> list["_StageLowering"]:
        """The stage cut where a pad or a concatenation changes sides, if that would happen within a vector's reach."""
        tests = [test for x in nodes if isinstance(x, Where) for test in zip(x.indices, x.limits, strict=True)]
        inside = 1
        for d, (origin, size) in reversed(list(enumerate(self.spans)) if tests else []):
            var, edges = (self.index[d] - origin).as_var, {0, size}
            for index, limit in tests:
                if var and (step := index.terms.get(var)) and len(index.terms) == 1:
                    edges.update(-((index.constant + (step < 0) - bound) // step) for bound in (0, limit))
            cuts = sorted(edge for edge in edges if 0 <= edge <= size)
            if 2 < len(cuts) <= self.most_parts + 1 and len(nodes) * len(cuts) < _MOST_NODES:
                return self._cut(d, cuts)
            if (inside := inside * size) >= _LONG_ROW:
                break
        return []

    def _cut(self, d: int, cuts: list[int]) -> list["_StageLowering"]:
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
        for atom in (atom for index in indices for atom in index.atoms() if isinstance(atom, Quotient | Remainder)):
            for d, (origin, size) in enumerate(self.spans):
                var = (self.index[d] - origin).as_var
                may_cut = (
                    self.plan.kind == "map" and self.most_parts > 1 and atom.divisor <= 4 and d == len(self.spans) - 1
                )
                if (
                    var
                    and atom.inner.terms.get(var) == 1
                    and size > atom.divisor
                    and (may_cut or not size % atom.divisor)
                ):
                    inner[d] = min(atom.divisor, inner.get(d, size))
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
        typed = result.dtype is fold.dtype and left.dtype is right.dtype and left.dtype.size * group == fold.dtype.size
        lies = width is not None or (right.offset.is_linear and right.offset.stride(column) == 1)
        strided = left.offset.is_linear and not left.offset.stride(column) and result.offset.stride(column) == 1
        grouped = left.dtype is fold.dtype if group == 1 else left.offset.stride(fold.loops[-1]) == 1
        if not (typed and lies and strided and grouped):
            return None
        batch = tuple(var for var in outer if var in right.variables)
        rows = tuple(var for var in outer if var not in batch)
        return Matmul(batch, rows, column, fold.loops, left, right, result, self.plan.partial, width, group)

    def _scatter(self) -> Nest:
        instr, index, count = self.main, self.index, len(self.roots)
        assert isinstance(instr.op, ops.Scatter)
        at, fits = definitions.scatter_target(instr, index, self.reader)
        present = [target.load(at) for target in self.targets]
        updates = [self.reader.read(x, index) for x in instr.operands[count + 1 :]]
        if self.plan.partial:
            dtype = present[0].dtype
            values: list[Expr] = [Apply(_monoid(instr), dtype, present[0], converted(updates[0], dtype))]
        else:
            values = definitions.apply_reducer(instr.op.to_apply, [*present, *updates])
        # A window dimension that the indices do not move may stay outside them, where memory has it.
        last_index = max((d for d in range(len(index)) if d not in instr.op.update_window_dims), default=-1)
        outer = [d for d in idioms.disjoint_update_dims(instr) if d < last_index]
        window = frozenset().union(*(index[d].variables for d in instr.op.update_window_dims if d not in outer))
        loops = sorted(self.loops, key=lambda var: var in window)
        stores = tuple(target.store(at, value) for target, value in zip(self.targets, values, strict=True))
        return Nest(tuple(loops), stores, frozenset(loops) - window, fits)

    def _prefix(self) -> list[Stage]:
        axis, combine, [target] = idioms.cumulative_dimension(self.main), _monoid(self.main), self.targets
        assert axis is not None
        x, initial = self.main.operands[0], self.reader.read(self.main.operands[1], ())
        along = self.index[axis].as_var
        if along and along is self.loops[-1] and flatten(self.index, target.dims).stride(along) == 1:
            store = target.store(self.index, self.reader.read(x, self.index))
            return [Prefix(tuple(self.loops), store, combine, initial)]

        def step(at: Affine, before: Expr | None) -> Store:
            index = (*self.index[:axis], at, *self.index[axis + 1 :])
            before = before or target.load((*index[:axis], at - 1, *index[axis + 1 :]))
            return target.store(index, Apply(combine, x.shape.dtype, before, self.reader.read(x, index)))

        others, later = tuple(var for var in self.loops if var is not along), Var("step", x.shape.dims[axis] - 1)
        rest = Nest((later, *others), (step(later.index + 1, None),), frozenset([later]))
        return [Nest(others, (step(ZERO, initial),)), rest]
