"""How a nest's loops run: which are merged, which one fills the vector lanes, and which are unrolled."""

import itertools
import math
from collections import Counter

from thunkwright.codegen.nests.addressing import GATHERED_ROW, longest_shuffled_stride
from thunkwright.codegen.nests.levels import Level, merged_levels, weight
from thunkwright.fusion.loops.index import Affine, Lookup, Var
from thunkwright.fusion.loops.nodes import Fold, KernelBuffer, Load, Nest, Where, in_order, lookups
from thunkwright.ir import Computation, dtypes
from thunkwright.target import Target

_UNROLLED_FOLD = 16
_CODE_BUDGET = 320  # instructions that unrolling may make of one body
_SLIDING_BUDGET = 72  # copies of a window's tap
_WORTH_UNROLLING = 3000  # instructions run, per call of the program
_TOO_FEW_FOR_VECTORS = 4  # points
_POINTS_IN_REGISTERS, _STEPS_IN_REGISTERS = 64, 8  # the most for which a nest's arrays can stay there
_SHORT_LOOP = 4  # turns
_SHORT_ROW = 16  # vectors
_HIDES_A_MASK = 20  # instructions in a body, beside which computing a mask in every turn costs little
_HIDES_A_REMAINDER = 16  # steps
_STREAMED_SHARE = 4  # an array of this part of the cache may well come from beyond it
_TURNS_AHEAD = 2
_LINE_BYTES = 64
_LONG_RUN = 4096  # vector steps, from which more code for more overlap pays


class Schedule:
    def __init__(self, nest: Nest, target: Target, repeats: int) -> None:
        self._nest, self._target = nest, target
        self.nodes = in_order(nest.roots)
        loads = [node for node in self.nodes if isinstance(node, Load)]
        self._accesses = [(load.offset, False) for load in loads] + [(store.offset, True) for store in nest.stores]
        self._stored = {store.offset for store in nest.stores}
        indices = [i for node in self.nodes for i in node.indices] + [store.offset for store in nest.stores]
        self.loops = merged_levels(nest.loops, indices, nest.ordered)
        self.folds = {node: merged_levels(node.loops, indices) for node in self.nodes if isinstance(node, Fold)}
        self._levels = {level.var: level for level in itertools.chain(self.loops, *self.folds.values())}
        self._weights = Counter[frozenset[Var]]()
        for node in self.nodes:
            variables = node.variables | frozenset(node.loops) if isinstance(node, Fold) else node.variables
            self._weights[variables] += weight(node)
        self._body = sum(size for variables, size in self._weights.items() if variables) + len(nest.stores)
        self._lanes = self._lane_count()

        self._points = math.prod(level.extent for level in self.loops)
        self._shuffled_stride = longest_shuffled_stride(self._points)
        self._longest_fold = max(map(_size, self.folds.values()), default=1)
        self._copies, self._transposes = 1, False
        few = self._points * self._longest_fold <= _TOO_FEW_FOR_VECTORS
        candidates = [level for level in reversed(self.loops) if level.var not in nest.ordered]
        candidates += [level for fold in self.folds for level in self._may_fill_lanes(fold)]
        self.vector = None if few else min([*candidates, None], key=self._cost)
        if self.vector:
            self._vectorise(self.vector)
        # A result that is stored where an operand is loaded may take its memory.
        self.rewrites_short_rows = any(load.offset in self._stored for load in loads) and self._has_short_rows()
        self._unroll(repeats)

    def _may_fill_lanes(self, fold: Fold) -> list[Level]:
        """A fold's last loop and, if that is short, the long ones, since a layout may have put one of them last."""
        levels = self.folds[fold]
        if not levels or isinstance(fold.combine, Computation):
            return []
        *others, last = levels
        return [last, *(level for level in others if last.extent < self._lanes <= level.extent // 2)]

    def _has_short_rows(self) -> bool:
        vector = self.vector
        return vector is not None and len(self.loops) > 1 and 1 < vector.extent / vector.width <= _SHORT_ROW

    def prefetches(self) -> dict[Load, list[Affine]]:
        """What to fetch beside the loads from large arrays whose order no hardware foresees."""
        vector = self.vector
        if vector is None or vector.is_unrolled:
            return {}
        if vector not in self.loops:
            return self._next_rows(vector)
        large = [x for x in self.nodes if isinstance(x, Load) and x.buffer.bytes > self._target.cache_bytes]
        found = {load: self._next_row(load, vector) for load in large}
        # A reduction down columns reads a short piece of many rows. It fetches what it needs a few turns on.
        folded = in_order(value for fold, levels in self.folds.items() if _size(levels) > 8 for value in fold.values)
        for load in set(large).intersection(folded):
            if load.offset.stride(vector.var) == 1:
                found[load] = [load.offset + _TURNS_AHEAD * vector.unroll * vector.width]
        return found

    def fields(self) -> dict[Load, list[Load]]:
        """Gathers from one short row, as of a point's coordinates, each with all of those."""
        rows: dict[tuple[KernelBuffer, Affine], list[Load]] = {}
        for load in self.nodes:
            if isinstance(load, Load) and self.vector and any(self.vector.var in x.variables for x in load.inputs):
                rows.setdefault((load.buffer, load.offset - load.offset.constant), []).append(load)
        return {load: row for row in rows.values() if len(row) <= GATHERED_ROW for load in row}

    def _next_rows(self, vector: Level) -> dict[Load, list[Affine]]:
        """Sums along several short rows at once end before the hardware has seen where they are going."""
        found = {}
        for load in (node for node in self.nodes if isinstance(node, Load) and node.offset.stride(vector.var) == 1):
            rows = [level for level in self.loops if load.offset.stride(level.var)]
            is_large = _STREAMED_SHARE * load.buffer.bytes > self._target.cache_bytes
            if is_large and load.buffer.space == "argument" and rows and rows[-1].unroll > 1:
                ahead = _TURNS_AHEAD * rows[-1].unroll * load.offset.terms[rows[-1].var]
                if _STREAMED_SHARE * ahead * load.dtype.size <= self._target.cache_bytes:
                    found[load] = [load.offset + ahead]
        return found

    def _next_row(self, load: Load, vector: Level) -> list[Affine]:
        """For a gather that picks from all over one row after another: this vector's share of the next row."""
        picks = [atom for atom in load.offset.terms if vector.var in atom.variables]
        if len(self.loops) < 2 or len(picks) != 1 or type(picks[0]) is not Lookup:
            return []
        pick = picks[0].index * load.offset.terms[picks[0]]
        row, per_line = load.offset - pick, max(1, _LINE_BYTES // load.dtype.size)
        step, share = row.stride(self.loops[-2].var), -(-pick.high // vector.extent)
        if not step or 2 * share > per_line:  # most of the lines would go unread
            return []
        return [row + step + vector.var.index * share + at for at in range(0, share * vector.width, per_line)]

    def _lane_count(self) -> int:
        """A vector's worth of the element size that most of the work has."""
        sizes = Counter[int]()
        for node in self.nodes:
            if node.variables and node.dtype is not dtypes.PRED:
                computed = node.dtype.is_float and not isinstance(node, Load | Where)
                sizes[max(node.dtype.real.size, 4 * computed)] += weight(node)
        for store in self._nest.stores:
            sizes[store.buffer.dtype.real.size] += 1
        return self._target.vector_bytes // (8 if 3 * sizes[8] > sizes.total() else min(max(sizes), 4))

    def _width(self, level: Level) -> int:
        return min(self._lanes, 1 << (level.extent - 1).bit_length())

    def _cost(self, vector: Level | None) -> float:
        order = sorted(self.loops, key=lambda level: level is vector)
        width = self._width(vector) if vector else 1

        def count(variables: frozenset[Var]) -> float:
            """How often an instruction on these variables runs, once it is hoisted."""
            own = [self._levels[var] for var in variables if var in self._levels]
            in_loop = any(level not in order and level.extent > _UNROLLED_FOLD for level in own)
            last = len(order) if in_loop else max((order.index(level) for level in own if level in order), default=0)
            around = own + [level for level in order[:last] if level not in own]
            return math.prod(-(-level.extent // width) if level is vector else level.extent for level in around)

        total = sum(size * count(variables) for variables, size in self._weights.items())
        if vector:
            total += sum(
                self._penalty(*access, vector, width) * count(access[0].variables) for access in self._accesses
            )
            for fold, levels in self.folds.items():
                if vector in levels:
                    batched = self.loops and self.loops[-1].extent >= width and self._body < 12
                    total += (4 if batched else 3 * width.bit_length()) * count(fold.variables)
        return total

    def _penalty(self, offset: Affine, is_store: bool, vector: Level, width: int) -> float:
        """What an access costs beyond a plain one."""
        stride = _lane_stride(offset, vector, width)
        if stride in (0, 1):
            return 0
        if stride is None:
            short = (level for level in self.loops if level.extent <= GATHERED_ROW and offset.stride(level.var) == 1)
            row = None if is_store or not lookups([offset]) else next(short, None)
            return 2.5 * width / (row.extent if row else 1)
        if is_store:
            is_filled = stride > 1 and all({offset + k, offset + (k - stride)} & self._stored for k in range(1, stride))
            return 2 if is_filled or self._woven(offset, stride) else 2 * width
        if abs(stride) <= self._shuffled_stride:
            return abs(stride)
        across = self._across(offset)
        return 1.5 * width if across is None else 2 + 2 * width / min(across.extent, width)

    def _woven(self, offset: Affine, stride: int | None) -> Level | None:
        """A short loop whose steps fill the gaps of a strided store, so that unrolling it makes one plain store."""
        levels = (level for level in self.loops if level.extent == stride and level.extent <= self._shuffled_stride)
        return next((level for level in levels if offset.stride(level.var) == 1), None)

    def _across(self, offset: Affine) -> Level | None:
        """A loop along which a strided load is contiguous, so that several steps of it can be transposed."""
        levels = (level for level in self._levels.values() if level.var not in self._nest.ordered)
        return next((level for level in levels if offset.stride(level.var) == 1 and level.extent >= 4), None)

    def _vectorise(self, vector: Level) -> None:
        # Masks would keep a small array in memory.
        in_registers = self._points <= _POINTS_IN_REGISTERS and vector.extent <= self._lanes
        vector.masked = self._target.has_masks and not in_registers
        vector.width = self._width(vector) if vector.masked else min(self._lanes, vector.extent)
        if vector in self.loops:
            woven = self._woven_levels()
            self.loops.sort(key=lambda level: (level is vector, level in woven))
        for levels in self.folds.values():
            levels.sort(key=lambda level: level is vector)

    def _woven_levels(self) -> list[Level]:
        vector = self.vector
        offsets = (store.offset for store in self._nest.stores)
        levels = [self._woven(at, _lane_stride(at, vector, vector.width)) for at in offsets] if vector else []
        return [level for level in levels if level and level.var not in self._nest.ordered]

    def _unroll(self, repeats: int) -> None:
        """Every copy of the body costs compile time, so a nest that does little work gets none."""
        vector = self.vector
        vector_steps = repeats * self._points * self._longest_fold / (vector.width if vector else 1)
        is_hot = max(vector_steps * self._body, repeats * self._cost(vector)) >= _WORTH_UNROLLING
        if is_hot or (not vector and self._points <= _TOO_FEW_FOR_VECTORS):
            free = [level for level in self.loops if level.var not in self._nest.ordered]
            self._unroll_folds()
            for level in self._woven_levels():  # before transposes use up the budget
                self._grow(level, level.extent)
            self._unroll_transposes(free)
            self._unroll_sliding(free, vector_steps)
            self._unroll_within_lines(free)
            self._unroll_short_loops(free)
            self._unroll_for_overlap(free, vector_steps)
        if vector and vector.masked and vector.unroll == 1:
            is_plain = all(_lane_stride(offset, vector, vector.width) in (0, 1) for offset, _ in self._accesses)
            vector.one_body = not is_hot or (self._body > _HIDES_A_MASK and is_plain and not self.rewrites_short_rows)

    def _unroll_short_loops(self, free: list[Level]) -> None:
        if math.prod(level.steps for level in free) <= _STEPS_IN_REGISTERS and self._points <= _POINTS_IN_REGISTERS:
            for level in free:
                self._grow(level, level.steps)
        ordered = [level for level in self.loops if level not in free]
        streams = ordered[-1:] if self._nest.condition and len(ordered) > 1 else []  # of a scatter
        for level in free[-2:] + streams:
            if level is not self.vector and (level.extent <= _SHORT_LOOP or self._shares_loads(level)):
                self._grow(level, level.extent)

    def _shares_loads(self, level: Level) -> bool:
        """Whether its steps fill the gaps of a shuffled access, so that they can all use one wide one."""
        vector = self.vector
        strides = (
            ((offset, _lane_stride(offset, vector, vector.width)) for offset, _ in self._accesses) if vector else ()
        )
        return any(self._woven(offset, stride) is level for offset, stride in strides)

    def _unroll_for_overlap(self, free: list[Level], vector_steps: float) -> None:
        vector = self.vector
        if any(not level.is_unrolled for levels in self.folds.values() for level in levels):
            self._unroll_chains(free)
        elif vector and vector not in free and free:
            self._grow(free[-1], vector.width, 2 * _CODE_BUDGET, power_of_two=True)  # rows share their last steps
        elif vector and self._copies == 1 and vector_steps >= _LONG_RUN:
            copies = 2 if vector.steps % 2 == 0 or vector.steps > _HIDES_A_REMAINDER else 1
            self._grow(vector, copies, 2 * _CODE_BUDGET)

    def _grow(self, level: Level, factor: int, budget: int = _CODE_BUDGET, power_of_two: bool = False) -> None:
        """Unroll by up to `factor`, and by a divisor of the trip count if one is near."""
        others = self._copies // level.unroll
        factor = min(factor, level.steps, budget // (self._body * others))
        if factor > level.unroll:
            divisors = (f for f in range(factor, factor // 2, -1) if level.steps % f == 0)
            level.unroll = 1 << (factor.bit_length() - 1) if power_of_two else next(divisors, factor)
            self._copies = others * level.unroll

    def _unroll_folds(self) -> None:
        most = 1
        for levels in self.folds.values():
            self._copies = 1
            for level in reversed(levels):
                copies = level.steps * self._copies
                if copies > (4 if level is self.vector else _UNROLLED_FOLD) or copies * self._body > 2 * _CODE_BUDGET:
                    break
                self._grow(level, level.steps, 2 * _CODE_BUDGET)
            most = max(most, self._copies)
        self._copies = most

    def _unroll_transposes(self, free: list[Level]) -> None:
        """A strided load becomes rows to transpose, if the loop along those rows is unrolled."""
        vector, innermost = self.vector, [levels[-1] for levels in self.folds.values() if levels]
        for offset, is_store in self._accesses if vector else ():
            assert vector is not None
            strided = not is_store and abs(_lane_stride(offset, vector, vector.width) or 0) > self._shuffled_stride
            across = self._across(offset) if strided else None
            if across and across is not vector and across in free + innermost:
                self._transposes = True
                if across.unroll == 1 and self._copies <= 16:
                    run = min(vector.width, across.extent, max(4, _CODE_BUDGET // (3 * self._body * self._copies)))
                    across.unroll = 1 << (run.bit_length() - 1)
                    self._copies *= across.unroll
                    self._body += 6  # each copy's share of the shuffles

    def _unroll_within_lines(self, free: list[Level]) -> None:
        """Short rows that move apart, as pixels do in a transpose, use up each cache line while it is at hand."""
        if len(free) < 3 or free[-1] is not self.vector or free[-1].steps > 1 or self._points < _LONG_RUN:
            return
        outer, inner = free[-3:-1]
        for load in (node for node in self.nodes if isinstance(node, Load)):
            near, far = ((load.offset.stride(level.var) or 0) * load.dtype.size for level in (outer, inner))
            if 0 < near < _LINE_BYTES < far:
                self._grow(outer, min(2 * _SHORT_LOOP, 2 * _LINE_BYTES // near))

    def _unroll_sliding(self, free: list[Level], vector_steps: float) -> None:
        """Neighbouring places of a window share most of their loads, and all of their weights."""
        taps = [levels[-1] for levels in self.folds.values() if levels and levels[-1].is_unrolled]
        if self.vector not in free or len(self.folds) != 1 or not taps or vector_steps < _LONG_RUN:
            return
        for level in (level for level in reversed(free) if level is not self.vector and level.unroll == 1):
            steps = [(offset.stride(level.var), offset.stride(taps[0].var)) for offset, _ in self._accesses]
            if any(along and tap and along % tap == 0 and along // tap < taps[0].extent for along, tap in steps):
                self._grow(level, self._target.vector_registers // 4, _SLIDING_BUDGET * self._body)
                return

    def _unroll_chains(self, free: list[Level]) -> None:
        """Independent accumulators hide the latency of a reduction's chain."""
        vector = self.vector

        def chains() -> int:
            return math.prod(level.unroll for level in {*free, vector} if level)

        if vector and vector not in free and self._is_all_pairs(free[-2:]):
            self._unroll_tile(*free[-2:])
            return
        if vector and vector not in free:
            self._grow(vector, 4 // chains())
        for level in sorted(free[:-3:-1] if not self._transposes else [], key=self._own_work):
            self._grow(level, level.unroll * self._target.vector_registers // 4 // chains())
        for fold, levels in self.folds.items() if vector in free or not vector else ():
            if levels and levels[-1].unroll == 1 and not isinstance(fold.combine, Computation):
                self._grow(levels[-1], 8 // chains())

    def _own_work(self, level: Level) -> int:
        """The vector instructions in a fold that each copy of this loop's body needs for itself."""
        if self.vector not in self.loops:
            return 0
        assert self.vector is not None
        summed = {inner.var for levels in self.folds.values() for inner in levels}
        both = {level.var, self.vector.var}
        return sum(size for variables, size in self._weights.items() if both <= variables and variables & summed)

    def _is_all_pairs(self, levels: list[Level]) -> bool:
        """Whether there are two loops, and the reduction has for each of them a load that only the other moves."""
        assert self.vector is not None
        loads = [offset.variables for offset, _ in self._accesses if self.vector.var in offset.variables]
        moved = {tuple(level.var in variables for level in levels) for variables in loads}
        return moved == {(True, False), (False, True)}

    def _unroll_tile(self, first: Level, second: Level) -> None:
        """A tile of accumulators shares its loads. The longer loop goes outside, so that its operand is read once."""
        short, long = sorted((first, second), key=lambda level: level.extent)
        self._grow(short, _SHORT_LOOP)
        self._grow(long, min(2 * _SHORT_LOOP, self._target.vector_registers // 2 // short.unroll))
        self.loops[-2:] = long, short


def _size(levels: list[Level]) -> int:
    return math.prod(level.extent for level in levels)


def _lane_stride(offset: Affine, vector: Level, width: int) -> int | None:
    stride = offset.stride(vector.var)
    if stride is None:
        lane = Var("lane", min(width, vector.extent))
        start = Var("step", -(-vector.extent // width)).index * width
        return offset.where({vector.var: start + lane.index}).unguarded().stride(lane)
    return stride
