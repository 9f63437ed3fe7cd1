"""Building expressions that load from the arrays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from thunkwright.fusion.loops import definitions, storage
from thunkwright.fusion.loops.index import ZERO, Affine, Index, Lookup, Var
from thunkwright.fusion.loops.nodes import Apply, Expr, KernelBuffer, Load, Store, Where
from thunkwright.ir import DType, Instr, Layout, dtypes, ops

_CHAIN = 6  # instructions that are looked through

Span = tuple[Affine, int]  # where a block starts along a dimension, and its size there


@dataclass(frozen=True)
class Array:
    """The part of an instruction's value, from `origin`, that a buffer holds from `start` on."""

    buffer: KernelBuffer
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


def local_array(name: str, dtype: DType, spans: Sequence[Span], layout: Layout | None = None) -> Array:
    """Memory of a block's own for these spans of a value."""
    dims = tuple(size for _, size in spans)
    buffer = KernelBuffer(name, dtype, storage.stored_size(dims, layout), "local")
    return Array(buffer, dims, layout, tuple(origin for origin, _ in spans))


class ArrayReader:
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
            self._loops[instr, index] = loops_over(spans, "k" + "k" * len(self._loops) * (instr is not self._main))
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
        value = _skipping_a_side(definitions.define(*key, self), key[0])
        self._depth -= 1
        if not self._missing:
            self._known[key] = value
        return value


def _skipping_a_side(value: Expr, instr: Instr) -> Expr:
    """A choice that is the same for all elements becomes a branch, if that spares it a costly function."""
    if not (type(value) is Apply and type(value.op) is ops.Select and instr.op == value.op):
        return value
    test, if_true, if_false = value.inputs
    if test.variables or not any(_ends_a_costly_chain(side) for side in instr.operands[1:]):
        return value
    return Where([(Lookup(definitions.converted(test, dtypes.U8), 1).index, 1)], if_false, if_true)


def _ends_a_costly_chain(instr: Instr) -> bool:
    for _ in range(_CHAIN):
        if len(instr.users) > 1 or not _is_link(instr):
            return False
        if isinstance(instr.op, ops.Elementary):
            return True
        instr = max(instr.operands, key=_is_link)
    return False


def _is_link(instr: Instr) -> bool:
    return isinstance(instr.op, ops.Elementwise | ops.Reshape)


def loops_over(spans: Sequence[Span], stem: str, inner: dict[int, int] | None = None) -> tuple[list[Var], Index]:
    """Loops that cover `spans`, and the index that they give. Dimension d is two loops if `inner` has its size."""
    loops, index = [], []
    for d, (origin, size) in enumerate(spans):
        step = (inner or {}).get(d, 1)
        outer, fine = Var(f"{stem}{d}", size // step), Var(f"{stem}{d}_", step)
        loops += [var for var in (outer, fine) if var.extent > 1]
        index.append(origin + outer.index * step + fine.index)
    return loops, tuple(index)
