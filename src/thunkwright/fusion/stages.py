"""Decides which values get memory. Each of those roots a stage; the rest are computed where a stage reads them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from thunkwright.analysis.parts import is_shared_access
from thunkwright.fusion import costs, reasons
from thunkwright.fusion.loops import definitions, idioms
from thunkwright.fusion.loops.index import Index, Quotient, Remainder, Var
from thunkwright.fusion.loops.nodes import Expr
from thunkwright.fusion.loops.plan import StageKind, is_unfused
from thunkwright.fusion.loops.stage import loop_dims, main_instr
from thunkwright.fusion.loops.views import stays_strided
from thunkwright.ir import Computation, Instr, ops
from thunkwright.passes.algebra.table import as_rearranged

# LLVM's time grows faster than a function's length, and much faster than its number of buffers.
MOST_MEMBERS = 600
MOST_ARRAYS = 64
_UNROLLED_REDUCTION = 16
_MANY_READS = 4
_CHEAP = 3  # cycles per vector that are better spent again than saved by a trip through memory


@functools.lru_cache(maxsize=4096)
def loop_variable(position: int, extent: int) -> Var:
    """Stages share their variables, so that equal indices compare equal across stages."""
    return Var(f"i{position}", extent)


@dataclass(eq=False)
class Stage:
    kind: StageKind
    roots: list[Instr]
    dims: tuple[int, ...]
    reduced: tuple[int, ...] = ()
    members: dict[Instr, None] = field(default_factory=dict)
    reads: dict[Instr, dict[Index, float]] = field(default_factory=dict)  # from memory: how often at each index
    cycles: float = 0
    nested: int = 0  # members that choose or reduce, each of which may nest code one level deeper

    def __post_init__(self) -> None:
        self.outputs = list(self.roots)  # the roots that are likely to be stored
        self.variables = [loop_variable(*numbered) for numbered in enumerate(self.dims + self.reduced)]
        self.index = tuple([var.index for var in self.variables[: len(self.dims)]])

    @property
    def main(self) -> Instr:
        return main_instr(self.roots[0])

    @property
    def size(self) -> int:
        return len(self.members) + 12 * self.nested

    @property
    def arrays(self) -> int:
        return len(self.reads) + len(self.outputs)

    @property
    def updated(self) -> Sequence[Instr]:
        """The operands whose memory the roots take over."""
        return self.main.operands[: len(self.roots)] if self.kind in ("update", "scatter") else ()

    def absorb(self, other: "Stage") -> None:
        """Join another map over the same dimensions."""
        self.roots += other.roots
        self.members |= other.members
        self.outputs = [x for x in self.outputs + other.outputs if any(user not in self.members for user in x.users)]
        self.cycles += other.cycles
        self.nested += other.nested
        for root in other.roots:
            self.reads.pop(root, None)
        for source, indices in other.reads.items():
            if source not in self.members or source not in self.roots:
                self.reads.setdefault(source, {}).update(indices)


def is_fusible(instr: Instr) -> bool:
    op = instr.op
    if isinstance(op, ops.GetTupleElement):
        return isinstance(instr.operands[0].op, ops.Reduce | ops.ReduceWindow | ops.Scatter)
    if isinstance(op, ops.Constant):
        return instr.shape.size == 1
    if isinstance(op, ops.Copy):
        return instr.shape.is_array
    if isinstance(op, ops.Concatenate | ops.Scatter):
        return not is_unfused(instr)
    return isinstance(op, ops.Elementwise) or type(op) in definitions.RULES


class _Recorder:
    """Notes what an instruction's definition reads."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.found: list[tuple[Instr, Index]] = []

    def read(self, instr: Instr, index: Index) -> Expr:
        self.found.append((instr, index))
        value = Expr(instr.shape.dtype)
        # An integer may become an index, and then it matters which loops leave it unchanged.
        varying = as_rearranged(instr)[1].values() if instr.shape.dtype.is_integer else range(len(index))
        value.variables = value.variables.union(*(index[d].variables for d in varying))
        return value

    def loops(self, instr: Instr, index: Index, extents: Sequence[int]) -> tuple[Sequence[Var], Index]:
        stage = self.stage
        own = stage.reduced and instr is stage.main
        loops = stage.variables[len(stage.dims) :] if own else [Var("k", extent) for extent in extents]
        return loops, tuple([var.index for var in loops])


class StageFinder:
    """Walks from users to operands, carrying the indices at which each stage reads each value."""

    def __init__(self, computation: Computation, lanes: int, is_matmul: Callable[[Instr], bool]) -> None:
        self.stages: list[Stage] = []
        self.aliases: dict[Instr, None] = {}  # reshapes that only rename memory
        self.stored_because: dict[Instr, str] = {}  # for the main instruction of each stage
        self._lanes, self._is_matmul = lanes, is_matmul
        self._uses: dict[Instr, dict[tuple[Stage, Index], float]] = {}
        self.in_memory = {computation.root}  # whatever is read by anything but a stage's loops
        order = computation.instructions
        self._kinds = {instr: self._kind(instr) for instr in order if is_fusible(instr)}
        self.overwriters = {x: instr for instr in order for x in self._overwritten_by(instr)}
        self._recompute: dict[Instr, tuple[int, int]] = {}
        for instr in order:
            self._recompute[instr] = self._recompute_cost(instr)
        for instr in reversed(order):
            self._visit(instr)
        self.stages.reverse()

    def _kind(self, instr: Instr) -> StageKind | None:
        """The kind of stage that an instruction needs for itself, or None if it can be part of another."""
        op = instr.op
        if isinstance(op, ops.Elementwise):
            return None
        if isinstance(op, ops.Copy | ops.GetTupleElement):
            return "map"
        if isinstance(op, ops.Scatter):
            return "scatter"
        if isinstance(op, ops.DynamicUpdateSlice):
            is_small_part = instr.shape.size > max(8, 2 * instr.operands[1].shape.size)
            return "update" if is_small_part or is_shared_access(instr) else None
        if self._is_matmul(instr):
            return "matmul"
        if idioms.cumulative_dimension(instr) is not None:
            return "prefix"
        return "reduce" if instr.shape.is_tuple or definitions.reduction_size(instr) > _UNROLLED_REDUCTION else None

    def _overwritten_by(self, instr: Instr) -> list[Instr]:
        if isinstance(instr.op, ops.Conditional):  # a branch may hand on what it is given, changed in place
            return [x for x in instr.operands[1:] if x.shape.is_array and x.shape.compatible(instr.shape)]
        return [instr.operands[0]] if self._kinds.get(instr) in ("update", "scatter") else []

    def _recompute_cost(self, instr: Instr) -> tuple[int, int]:
        """The cycles per vector and the bytes read, were a reader to compute this value for itself."""
        if self._kinds.get(instr, "opaque"):
            return 0, instr.shape.bytes
        cycles, moved = costs.vector_cost(instr), 0
        expands = isinstance(instr.op, ops.Broadcast)
        for operand in dict.fromkeys(instr.operands):
            inlined = self._is_cheap(operand) or (len(operand.users) == 1 and not expands)
            more_cycles, more_bytes = self._recompute[operand] if inlined else (0, operand.shape.bytes)
            cycles += more_cycles if operand.shape.size > 1 or instr.shape.size == 1 else 0
            moved += more_bytes
        return cycles, min(moved, instr.shape.bytes) if isinstance(instr.op, costs.VIEWS) else moved

    def _is_cheap(self, instr: Instr) -> bool:
        cycles, moved = self._recompute[instr]
        return cycles <= _CHEAP and moved <= 1.25 * instr.shape.bytes

    def _visit(self, instr: Instr) -> None:
        uses, reason = self._uses.pop(instr, {}), None
        if instr not in self._kinds:
            self.in_memory.update(instr.operands)
        elif self._kinds[instr] is None and not (reason := self._why_not_inline(instr, uses)):
            unable = [stage for stage, index in uses if _is_operand(stage, index) and not stays_strided(instr, index)]
            for (stage, index), count in list(uses.items()):
                if stage not in unable:
                    self._expand(stage, instr, index, count)
                    del uses[stage, index]
        for (stage, index), count in uses.items():
            stage.reads.setdefault(instr, {})[index] = count
        if instr not in self._kinds or isinstance(instr.op, ops.Constant | ops.GetTupleElement):
            return
        if uses or instr in self.in_memory or instr.shape.is_tuple:
            if isinstance(instr.op, ops.Reshape) and not uses:
                self.aliases[instr] = None
                self.in_memory.add(instr.operands[0])
            else:
                self._add_stage(instr)
                if kind := self._kinds[instr]:
                    reason = reasons.OWN_LOOPS[kind]
                self.stored_because[instr] = reason or (reasons.NOT_STRIDED if uses else reasons.NEEDED_IN_MEMORY)

    def _why_not_inline(self, instr: Instr, uses: dict[tuple[Stage, Index], float]) -> str | None:
        op, size = instr.op, instr.shape.size
        if not instr.operands:
            return None
        source = instr.operands[0]
        if source in self.overwriters and 2 * size <= source.shape.size:
            return reasons.READ_BEFORE_UPDATE  # read later, it would keep the whole array from being updated in place
        is_flat = isinstance(op, (ops.Elementwise, ops.Reshape, ops.Slice, ops.DynamicSlice, ops.Broadcast))
        if size > 64 and not is_flat and any(_is_tangled(stage, index) for stage, index in uses):
            return reasons.TANGLED
        if size > 64 and _is_slow_to_read(instr):
            rereads = [count for (stage, _), count in uses.items() if stage.kind != "matmul"]
            if max(rereads, default=0) >= _MANY_READS * size:
                return reasons.SLOW_TO_REREAD
        if isinstance(op, costs.VIEWS):
            few = len(uses) <= 32 + 2 * len({stage for stage, _ in uses})
            return None if few or source not in self._kinds else reasons.TOO_MANY_INDICES
        if instr in self.in_memory:
            return reasons.NEEDED_IN_MEMORY
        for stage, index in uses:
            if _is_operand(stage, index):
                return reasons.MATMUL_OPERAND
            if stage.size >= MOST_MEMBERS:
                return reasons.READER_TOO_LARGE
        is_short = self._recompute[instr][0] <= 8 or _picks_pieces(instr, (index for _, index in uses))
        if sum(uses.values()) <= 1.1 * size and (len(uses) == 1 or (len(uses) <= 4 and is_short)):
            return None
        return None if len(uses) <= 8 and self._is_cheap(instr) else reasons.REPEATS_WORK

    def _add_stage(self, instr: Instr) -> None:
        kind = self._kinds[instr] or ("reduce" if definitions.reduction_extents(instr) else "map")
        roots = sorted(instr.users, key=lambda user: user.op.index) if instr.shape.is_tuple else [instr]  # type: ignore[attr-defined]
        reduced = tuple(definitions.reduction_extents(instr)) if kind in ("reduce", "matmul") else ()
        stage = Stage(kind, roots, loop_dims(kind, roots[0]), reduced, dict.fromkeys([*roots, instr]))
        self.stages.append(stage)
        count, recorder = math.prod(stage.dims), _Recorder(stage)
        if kind in ("map", "reduce", "matmul"):
            self._expand(stage, instr, stage.index, count)
            return
        if kind == "update":
            x, update, *starts = instr.operands
            definitions.window_starts(x, update.shape.dims, starts, recorder)
            recorder.read(update, stage.index)
        elif kind == "scatter":
            definitions.scatter_target(instr, stage.index, recorder)
            recorder.found += [(update, stage.index) for update in instr.operands[len(roots) + 1 :]]
            stage.cycles += 3 * instr.operands[len(roots)].shape.size
        else:
            recorder.found += [(instr.operands[0], stage.index), (instr.operands[1], ())]
        stage.cycles += count * (8 if kind == "prefix" else 2) / self._lanes
        self.in_memory.update(stage.updated)
        for operand, index in recorder.found:
            self._use(stage, operand, index, _elements_read(operand, index))

    def _expand(self, stage: Stage, instr: Instr, index: Index, count: float) -> None:
        """Compute `instr` at `index` within `stage`, `count` times in all."""
        stage.members[instr] = None
        op, shape = instr.op, instr.shape
        if not isinstance(op, costs.VIEWS):
            width = max(instr.operands[0].shape.dtype.size / 4, 0.25 if stage.kind == "matmul" else 1)
            stage.cycles += costs.vector_cost(instr) * width * max(count / self._lanes, 0.5)
        if isinstance(op, ops.Elementwise):
            for operand in instr.operands:
                self._use(stage, operand, index if operand.shape.dims else (), count)
            return
        stage.nested += not isinstance(op, costs.VIEWS)
        recorder = _Recorder(stage)
        definitions.define(instr, index, recorder)
        for operand, at in recorder.found:
            partly = isinstance(op, ops.Pad | ops.Concatenate) or (
                isinstance(op, ops.Gather | ops.DynamicUpdateSlice) and operand is instr.operands[1]
            )
            share = min(operand.shape.size / math.prod(shape.dims), 1) if partly else definitions.reduction_size(instr)
            self._use(stage, operand, at, count * share)

    def _use(self, stage: Stage, operand: Instr, index: Index, count: float) -> None:
        if count > 1 and not any(i.terms and i.variables for i in index):
            count = 1  # it is hoisted out of every loop
        uses = self._uses.setdefault(operand, {})
        uses[stage, index] = max(count, uses.get((stage, index), 0))


def _elements_read(instr: Instr, index: Index) -> int:
    return math.prod(size for size, i in zip(instr.shape.dims, index, strict=True) if i.terms)


def _picks_pieces(instr: Instr, indices: Iterable[Index]) -> bool:
    """Whether it is a concatenation of which each read needs one piece, as the components of an index vector do."""
    return isinstance(instr.op, ops.Concatenate) and not any(at[instr.op.dimensions[0]].terms for at in indices)


def _is_slow_to_read(instr: Instr) -> bool:
    """Whether vectors of it need more than a plain load."""
    op, dims = instr.op, instr.shape.dims
    if isinstance(op, ops.Transpose):
        kept = [source for source, size in zip(op.dimensions, dims, strict=True) if size > 1]
        return kept[-1] != max(kept)
    return isinstance(op, ops.Pad | ops.Concatenate | ops.Gather)


def _is_tangled(stage: Stage, index: Index) -> bool:
    """Whether an index divides the loop that would fill the lanes, where no one split of that loop can undo it."""
    loops = [var for var in stage.variables[: len(stage.dims)] if var.extent > 1]
    divisions = [atom for i in index for atom in i.terms if isinstance(atom, Quotient | Remainder)]
    if not loops or not divisions:
        return False
    if len(loops) > 1 and loops[-1].extent <= 4 and len({x.divisor for x in divisions if loops[-2] in x.variables}) > 1:
        return True
    for atom in (atom for atom in divisions if loops[-1] in atom.variables):
        is_misaligned = len(atom.inner.terms) > 1 and loops[-1].extent % atom.divisor
        if is_misaligned or stage.kind == "prefix" or atom.inner.terms.get(loops[-1]) != 1:
            return True
    return False


def _is_operand(stage: Stage, index: Index) -> bool:
    """Whether a read at `index` is a matmul's, which takes its operands from memory."""
    return stage.kind == "matmul" and any(i.variables for i in index)
