"""Index arithmetic, and the vector loads and stores that suit an offset's stride."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, concatenate, intrinsic, transposed
from thunkwright.fusion.loops.index import ZERO, Affine, Atom, Guarded, Quotient, Remainder, Var
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import S32, S64, DType

GATHERED_ROW = 4  # neighbouring elements that are loaded together for one index
_NEAR_BYTES = 512


def longest_shuffled_stride(elements: int) -> int:
    """Up to here, loading everything and shuffling beats loading lane by lane. A small array stays in registers."""
    return 7 if elements > 64 else 4


class Lanes(NamedTuple):
    """`var` numbers the lanes of a vector of `width`, of which `mask` marks those in use."""

    var: Var
    width: int
    mask: Value | None = None
    is_spare: bool = False  # seldom run, so short code matters most. If not, the first `var.extent` lanes are in use


def _clamp_rarely(index: Value, high: int) -> Value:
    """The weights make it a branch, so an access need not wait for the clamp of an index that is in range."""
    inside, edge = index.to(dtypes.U64) <= high, ~(index >> 63) & high
    text = f'select {inside}, {index}, {edge}, !prof !{{!"branch_weights", i32 2000, i32 1}}'
    return index.fn.pure(S64, 1, text, index)


def _columns(rows: Sequence[Value]) -> list[Value]:
    """A vector for each lane of the rows."""
    run = rows[0].lanes
    side = 1 << (run - 1).bit_length()
    if run < side:
        rows = [row.shuffle([*range(run), *[-1] * (side - run)]) for row in rows]
    # Vector j holds rows j, j + side, ... side by side, so each stretch of `side` lanes is a square of its own.
    return transposed([concatenate(rows[j::side]) for j in range(side)])[:run]


class Addressing:
    def __init__(self, fn: Function) -> None:
        self.fn = fn
        self.bound: dict[Var, Value] = {}
        self._lanes: dict[Var, Lanes] = {}  # the variables that differ from lane to lane
        self.lookup_variables: dict[tuple[str, int], Var] = {}

    def counter(self, value: Value, extent: int) -> Affine:
        var = Var("n", extent)
        self.bound[var] = value
        return var.index

    def new_lanes(self, used: int, width: int, remaining: Value | None = None, is_spare: bool = False) -> Lanes:
        """With `remaining`, only that many lanes are in use."""
        var, numbers = Var("lane", used), self.fn.vector(S32, range(width))
        mask: Value | None
        if remaining is not None:
            mask = numbers < intrinsic("smin", remaining, width).to(S32)
        else:
            mask = self.fn.vector(dtypes.PRED, [lane < used for lane in range(width)]) if used < width else None
        self.bound[var] = numbers
        return self._lanes.setdefault(var, Lanes(var, width, mask, is_spare or remaining is not None))

    def clamped(self, value: Value, high: int, lanes: Lanes | None) -> Affine:
        """An integer value as an index from 0 to `high`."""
        if value.uniform is not None:
            return ZERO + min(max(int(value.uniform), 0), high)
        bits = 32 if value.dtype.bits <= 32 and high < 1 << 31 else 64
        if value.dtype.kind == "signed" and value.lanes == 1:
            index = _clamp_rarely(value.to(S64), high)
        elif value.dtype.kind == "signed":
            index = intrinsic("smin", intrinsic("smax", value.to(dtypes.signed(bits)), 0), high)
        else:
            index = intrinsic("umin", value.to(dtypes.unsigned(bits)), high)
        index = index.to(S64) if value.lanes == 1 else index
        # Known by the result, since one that was computed in a branch is of no use outside it.
        if (index.ref, high) not in self.lookup_variables:
            var = self.lookup_variables[index.ref, high] = Var("lookup", high + 1)
            self.bound[var] = index
            if lanes and value.lanes > 1:
                self._lanes[var] = lanes
        return self.lookup_variables[index.ref, high].index

    def lanes_of(self, index: Affine | Atom) -> Lanes | None:
        return next((self._lanes[var] for var in index.variables if var in self._lanes), None)

    def number(self, index: Affine, dtype: DType = S64) -> Value:
        """Terms are added from the outermost loop inwards, so that each partial sum is hoisted."""
        terms = [(self.atom_value(atom, dtype), c) for atom, c in index.terms.items()]
        total = self.fn.constant(dtype, index.constant)
        for value, c in sorted(terms, key=lambda term: (term[0].lanes, term[0].depth)):
            term = value if c == 1 else value * c
            total = term if total.uniform == 0 else total + term
        return total

    def atom_value(self, atom: Atom, dtype: DType) -> Value:
        if isinstance(atom, Var):
            return self.bound[atom].to(dtype)
        assert isinstance(atom, Quotient | Remainder | Guarded)
        inner = self.number(atom.inner, self.index_type(atom.inner))
        if isinstance(atom, Guarded):
            inner = intrinsic("smax", inner, 0) if atom.inner.low < 0 else inner
            return (intrinsic("smin", inner, atom.limit - 1) if atom.inner.high >= atom.limit else inner).to(dtype)
        inner = inner.to(dtypes.unsigned(inner.dtype.bits))
        return (inner / atom.divisor if isinstance(atom, Quotient) else inner % atom.divisor).to(dtype)

    def index_type(self, index: Affine, limit: int = 0) -> DType:
        return S32 if self.lanes_of(index) and max(-index.low, index.high, limit) < 1 << 30 else S64

    def within(self, index: Affine, limit: int) -> Value:
        dtype = self.index_type(index, limit)
        return self.number(index, dtype).to(dtypes.unsigned(dtype.bits)) < limit

    def address(self, base: Pointer, offset: Affine) -> Pointer:
        """One pointer or, if the offset differs from lane to lane, one per lane."""
        varying = {atom: c for atom, c in offset.terms.items() if self.lanes_of(atom)}
        terms = [self.number(Affine({atom: c}, 0)) for atom, c in offset.terms.items() if atom not in varying]
        for term in sorted(terms, key=lambda term: term.depth):
            base += term
        base += offset.constant  # last, where it folds into the instruction
        if varying:
            spread = Affine(varying, 0)
            return base + self.number(spread, self.index_type(spread))
        return base

    def _strided(self, offset: Affine, lanes: Lanes) -> tuple[Affine, int] | None:
        """Lane 0's offset and the stride, if there is one."""
        first = Affine({atom: c for atom, c in offset.terms.items() if atom is not lanes.var}, offset.constant)
        return None if self.lanes_of(first) else (first, offset.terms.get(lanes.var, 0))

    def prefetch_all(self, base: Pointer, offsets: Sequence[Affine]) -> None:
        """One request per cache line."""
        per_line = max(1, 64 // base.dtype.size)
        strided = (self._strided(offset, lanes) for offset in offsets if (lanes := self.lanes_of(offset)))
        for start in dict.fromkeys(first - first.constant % per_line for first, _ in filter(None, strided)):
            self.address(base, start).prefetch(2)

    def load_all(self, base: Pointer, size: int, offsets: Sequence[Affine]) -> list[Value]:
        """Strided or gathered loads from neighbouring offsets are made together, as rows that are then transposed."""
        loaded: dict[Affine, Value] = {}
        wanted = set(offsets)
        for offset in sorted(dict.fromkeys(offsets), key=lambda offset: offset.constant):
            if offset in loaded:
                continue
            lanes = self.lanes_of(offset)
            if lanes is None:
                loaded[offset] = self.address(base, offset).load()
            elif self._is_gathered(offset) and lanes.mask is None and self._fits_a_register(base, size):
                loaded[offset] = self._from_register(base, size, offset, lanes.width)
            elif offset + 1 in wanted and (rows := self._rows(base, size, offset, lanes, wanted)):
                loaded |= {offset + k: column for k, column in enumerate(_columns(rows))}
            else:
                loaded[offset] = self._load(base, size, offset, lanes)
        return [loaded[offset] for offset in offsets]

    def _rows(self, base: Pointer, size: int, offset: Affine, lanes: Lanes, wanted: set[Affine]) -> list[Value]:
        """For each lane, the wanted elements from `offset` on. No rows, unless that beats a load for each column."""
        if lanes.is_spare:
            return []
        used = [min(lane, lanes.var.high) for lane in range(lanes.width)]
        run = next(k for k in itertools.count(1) if k == lanes.width or offset + k not in wanted)
        if (strided := self._strided(offset, lanes)) and abs(strided[1]) > longest_shuffled_stride(size):
            (first, stride), run = strided, 1 << (run.bit_length() - 1)
            if lanes.width % run == 0:
                start = self.address(base, first)
                return [(start + stride * lane).load(run) for lane in used]
        elif self._is_gathered(offset) and lanes.width % GATHERED_ROW == 0:
            varying = Affine({atom: c for atom, c in offset.terms.items() if self.lanes_of(atom)}, 0)
            start, places = self.address(base, offset - varying), self.number(varying, self.index_type(varying))
            return [(start + places.lane(lane)).load(min(run, GATHERED_ROW)) for lane in used]
        return []

    def _is_gathered(self, offset: Affine) -> bool:
        """Whether it differs from lane to lane by numbers that the program computes."""
        return any(atom in self._lanes and self._lanes[atom].var is not atom for atom in offset.terms)

    def _fits_a_register(self, base: Pointer, size: int) -> bool:
        return base.dtype.size >= 4 and size * base.dtype.size <= self.fn.target.vector_bytes

    def _from_register(self, base: Pointer, size: int, offset: Affine, width: int) -> Value:
        """LLVM makes one permutation of this."""
        table = base.load(size).shuffle([at if at < size else -1 for at in range(max(size, width))])
        places = self.number(offset, dtypes.signed(8 * base.dtype.real.size))
        value = table.lane(places.lane(0)).splat(width)
        for lane in range(1, width):
            value = value.with_lane(lane, table.lane(places.lane(lane)))
        return value

    def _load(self, base: Pointer, size: int, offset: Affine, lanes: Lanes) -> Value:
        width, mask, bare, guards = lanes.width, lanes.mask, offset, []
        while guard := next((a for a in bare.terms if isinstance(a, Guarded) and self.lanes_of(a)), None):
            bare += (guard.inner - guard.index) * bare.terms[guard]
            guards.append(guard)
        strided = self._strided(bare, lanes)
        if (
            strided is None
            or not strided[1]
            or (abs(strided[1]) > longest_shuffled_stride(size) and (guards or lanes.is_spare))
        ):
            return self.address(base, offset).load(width, mask)
        first, stride = strided
        start = self.address(base, first)
        if abs(stride) > longest_shuffled_stride(size):
            value = start.load().splat(width)
            for lane in range(1, lanes.var.extent):
                value = value.with_lane(lane, start[lane * stride])
            return value

        # Loads of neighbouring fields start at one place, so that they are shared.
        step = abs(stride)
        lead = first.constant % step if stride > 0 else step * (width - 1)
        picks = [lead + lane * stride for lane in range(width)]
        if first.low - lead >= 0 and first.high - lead + step * width <= size:
            wide = (start + -lead).load(step * width)  # what the idle lanes read lies within the buffer
        elif stride == 1 and mask is None and not guards:
            wide = start.load(width)
        elif stride == 1:
            for guard in guards:
                inside = self.within(guard.inner, guard.limit)
                mask = inside if mask is None else mask & inside
            wide = self._near_buffer(base, size, first, width).load(width, mask)
        else:
            wide = concatenate(
                [self._within_buffer(base, size, first + (k * width - lead), width) for k in range(step)]
            )
        return wide if stride == 1 else wide.shuffle(picks)

    def _within_buffer(self, base: Pointer, size: int, first: Affine, width: int) -> Value:
        """One vector, less what lies outside the buffer. LLVM makes slow code of a mask that is wider."""
        if first.low >= 0 and first.high + width <= size:
            return self.address(base, first).load(width)
        dtype = S32 if max(-first.low, first.high, size) < 1 << 30 else S64
        places = self.number(first).to(dtype) + self.fn.vector(dtype, range(width))
        return self._near_buffer(base, size, first, width).load(width, places.to(dtypes.unsigned(dtype.bits)) < size)

    def _near_buffer(self, base: Pointer, size: int, first: Affine, width: int) -> Pointer:
        """A load whose lanes are all masked still takes hundreds of cycles if its page is not mapped."""
        if max(-first.low, first.high - size) * base.dtype.size > _NEAR_BYTES:
            first = Guarded(first + (width - 1), size + width - 1).index - (width - 1)
        return self.address(base, first)

    def store_all(self, base: Pointer, values: dict[Affine, Value], in_place: bool = False) -> None:
        """Strided stores that fill each other's gaps become one. With `in_place`, what follows is loaded next."""
        pending = dict(sorted(values.items(), key=lambda item: item[0].constant))
        for offset in list(pending):
            if offset not in pending:
                continue
            value, lanes = pending.pop(offset), self.lanes_of(offset)
            strided = lanes and self._strided(offset, lanes)
            if lanes is None or not strided:
                self.address(base, offset).store(value, lanes and lanes.mask)
                continue
            (first, stride), width = strided, lanes.width
            start = self.address(base, first)
            if stride == 1 and in_place and lanes.var.extent < width:
                # A load waits for a masked store that covers it, even with lanes that are off.
                start.store(value.splat(width).shuffle(range(lanes.var.extent)))
            elif stride == 1:
                start.store(value.splat(width), lanes.mask)
            elif 1 < stride <= len(pending) + 1 and all(offset + k in pending for k in range(1, stride)):
                fields = [x.splat(width) for x in (value, *(pending.pop(offset + k) for k in range(1, stride)))]
                self._store_woven(start, fields, lanes)
            elif lanes.is_spare:
                self.address(base, offset).store(value, lanes.mask)
            else:
                for lane in range(lanes.var.extent):
                    start[lane * stride] = value.lane(lane)

    def _store_woven(self, start: Pointer, fields: list[Value], lanes: Lanes) -> None:
        stride, width, joined = len(fields), lanes.width, concatenate(fields)
        piece = stride * width if lanes.mask is None else width
        for first in range(0, stride * lanes.var.extent, piece):
            places = range(first, first + piece)
            mask = None if lanes.mask is None else lanes.mask.shuffle([at // stride for at in places])
            (start + first).store(joined.shuffle([at % stride * width + at // stride for at in places]), mask)
