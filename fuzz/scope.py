"""A computation while it grows, with what is known about each of its values.

Two correct runs of a generated program agree bit for bit, because the freedoms of the numerical rules never get to
matter: sums take small whole numbers, an op that shows the sign of a zero or a NaN takes a settled operand, and an
inexact result is read by nothing but the root.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fuzz import values
from fuzz.cases import Tolerance
from thunkwright.ir import Builder, Computation, DType, Instr, Shape, dtypes, ops
from thunkwright.ir.arrays import Array, where
from thunkwright.ir.dtypes import BF16, C64, C128, F16, F32, F64, PRED, S32

T = TypeVar("T")

INTEGERS, FLOATS, INEXACT = ("signed", "unsigned"), ("float",), ("float", "complex")
REAL = ("pred", *INTEGERS, *FLOATS)
ANY = (*REAL, "complex")
ELEMENT_TYPES = [dtype for dtype in dtypes.BY_NAME.values() if dtype.kind in ANY]

_COMMON = [F32] * 30 + [S32] * 12 + [F64, BF16, PRED] * 4 + [F16, C64, C128, dtypes.U32, dtypes.S8, dtypes.S64]
_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 63, 64, 65)
_LARGE_SIZES = (1, 3, 8, 17, 48, 63, 64, 65, 100, 127, 128, 129, 255, 256, 257, 511, 1000, 1025, 4097, 20_011)
# Each element of the result is an element of one of the first operands, or all of them if None.
_MOVES = {
    ops.Broadcast: 1, ops.Reshape: 1, ops.Transpose: 1, ops.Reverse: 1, ops.Slice: 1, ops.DynamicSlice: 1, ops.Copy: 1,
    ops.Gather: 1, ops.Negate: 1, ops.DynamicUpdateSlice: 2, ops.Pad: 2, ops.Concatenate: None,
}  # fmt: skip


class Unfit(Exception):
    """The recipe cannot be applied here. What it has added so far is left unused."""


@dataclass
class Draft:
    """What all the computations of one module share."""

    random: random.Random
    room: int  # elements in a typical array
    portable: bool  # keep to what XLA:CPU computes exactly: it flushes subnormals and lacks some types
    recipes: Sequence[Callable[["Scope"], object]]
    arguments: list[np.ndarray] = field(default_factory=list)
    stateful: bool = False

    def __post_init__(self) -> None:
        self.numpy = np.random.default_rng(self.random.getrandbits(64))
        self.types = [t for t in ELEMENT_TYPES if not self.portable or t.bits >= (16 if t.is_float else 8)] + _COMMON


class Scope(Builder):
    def __init__(self, draft: Draft, name: str, depth: int) -> None:
        super().__init__(Computation(name))
        self.draft, self.depth = draft, depth
        self.pool: list[Array] = []  # what later steps may read
        self.leaves: list[Array] = []  # inexact results
        self.bounds: dict[Instr, int] = {}  # floats known to be whole numbers up to this size
        self.tolerances: dict[Instr, Tolerance] = {}
        self.choose, self.between = draft.random.choice, draft.random.randint

    def add(self, op: ops.Op, *operands: Instr, shape: Shape | None = None, name: str = "") -> Instr:
        shape = shape or op.infer([x.shape for x in operands], None)
        exists = isinstance(op, ops.Parameter | ops.GetTupleElement)  # refusing one would leave a step half done
        if shape.size > max(4 * self.draft.room, 4096) and not exists:
            raise Unfit
        instr = super().add(op, *operands, shape=shape, name=name)
        if type(op) in _MOVES and all(x in self.bounds for x in operands[: _MOVES[type(op)]]):
            self.bounds[instr] = max(self.bounds[x] for x in operands[: _MOVES[type(op)]])
        # A type with no NaN turns one into a zero of either sign.
        lacks_nan = shape.dtype.is_float and shape.dtype.bits < 8
        if lacks_nan or (shape.dtype.kind in (*INEXACT, "tuple") and self._is_loose(operands)):
            self.tolerances[instr] = Tolerance(any_zero=True)
        return instr

    def _is_loose(self, instrs: Iterable[Instr]) -> bool:
        return any(x in self.tolerances for x in instrs)

    def grow(self, steps: int) -> None:
        for _ in range(steps):
            try:
                made = self.choose(self.draft.recipes)(self)
            except Unfit:
                continue
            results = made if isinstance(made, list) else made.unpack() if made else []
            self.pool += [self.flushed(x) for x in results]

    def nested(self, name: str) -> "Scope":
        if self.depth >= 2:
            raise Unfit
        return Scope(self.draft, name, self.depth + 1)

    def chance(self, probability: float) -> bool:
        return self.draft.random.random() < probability

    def shuffled(self, items: Iterable[T]) -> list[T]:
        items = list(items)
        return self.draft.random.sample(items, len(items))

    def some(self, items: Iterable[T]) -> list[T]:
        return [item for item in items if self.chance(0.5)]

    def dtype(self, kinds: Sequence[str] = ANY) -> DType:
        return self.choose([dtype for dtype in self.draft.types if dtype.kind in kinds])

    def dims(self, rank: int | None = None, room: int | None = None) -> tuple[int, ...]:
        room = self.draft.room if room is None else room
        sizes = []
        for _ in range(self.choose((0, 1, 1, 2, 2, 2, 2, 3, 3, 4)) if rank is None else rank):
            fitting = [n for n in (_LARGE_SIZES if room > 1000 else _SIZES) if n <= max(room, 1)]
            size = max(self.choose(fitting), self.choose(fitting)) if room > 1000 else self.choose(fitting)
            sizes.append(0 if self.chance(0.015) else size)
            room //= size
        return tuple(self.shuffled(sizes))

    def given(self, value: np.ndarray) -> Array:
        """These very elements, as an argument where that is possible."""
        if self.depth or (value.size <= 64 and self.chance(0.25)):
            if value.size > 512:
                raise Unfit
            return Array(self, self.constant(value))
        self.draft.arguments.append(value)
        return Array(self, self.parameter(Shape(dtypes.from_numpy(value.dtype), value.shape)))

    def fresh(self, dtype: DType, dims: Sequence[int], small: bool = False) -> Array:
        dims = tuple(dims)
        if math.prod(dims) > max(4 * self.draft.room, 4096):
            raise Unfit
        if dtype.kind in INEXACT and values.exact_limit(dtype) and (small or self.chance(0.2)):
            x = self.given(values.whole_numbers(self.draft.numpy, dtype, dims, 3))
            self.bounds[x.instr] = 3
            return x
        return self.given(values.awkward(self.draft.numpy, dtype, dims, not self.draft.portable))

    def pick(self, kinds: Sequence[str] = ANY, least_rank: int = 0) -> Array:
        """Any value of these kinds, most often a recent one."""
        found = [x for x in self.pool if x.dtype.kind in kinds and x.rank >= least_rank]
        if found and self.chance(0.9):
            return found[-1] if self.chance(0.5) else self.choose(found)
        dims = self.dims()
        self.pool.append(self.array(self.dtype(kinds), dims if len(dims) >= least_rank else self.dims(least_rank)))
        return self.pool[-1]

    def array(self, dtype: DType, dims: Sequence[int], small: bool = False) -> Array:
        """A value of exactly this shape: an old one, one made to fit, or a new one, `small` if it is for a sum."""
        dims = tuple(dims)
        if (found := [x for x in self.pool if x.dtype is dtype and x.dims == dims]) and self.chance(0.6):
            return self.choose(found)
        if self.chance(0.1) and dims:
            return self.fresh(dtype, (), small).broadcast(dims)
        if (found := [x for x in self.pool if x.shape.size]) and self.chance(0.8 if self.depth else 0.3):
            return self.fit(self.cast(self.choose(found), dtype), dims)
        return self.fresh(dtype, dims, small)

    def fit(self, x: Array, dims: tuple[int, ...]) -> Array:
        """`x`, moved into other dimensions."""
        free = list(enumerate(dims))
        places = [free.pop(i)[0] for n in x.dims for i in [i for i, (_, m) in enumerate(free) if m == n][:1]]
        if len(places) == x.rank:
            return x.transpose(np.argsort(places).tolist()).broadcast(dims, sorted(places))
        if x.rank == len(dims) and all(have >= want for have, want in zip(x.dims, dims, strict=True)):
            return x.crop(dims)
        size = math.prod(dims)
        if size > x.shape.size:
            x = x.flatten().broadcast((-(-size // x.shape.size), x.shape.size), [1])
        return x.flatten().crop([size]).reshape(dims)

    def cast(self, x: Array, dtype: DType) -> Array:
        if x.dtype is dtype:
            return x
        result = (x.apply(ops.Real()) if x.dtype.is_complex and not dtype.is_complex else x).to(dtype)
        if dtype.kind in INEXACT and self.bounds.get(x.instr, math.inf) <= values.exact_limit(dtype):
            self.bounds[result.instr] = self.bounds[x.instr]
        return self.flushed(result)

    def small(self, x: Array, bound: int = 3, nan: bool = False) -> Array:
        """Whole numbers up to `bound`, and with `nan` perhaps NaN, which any order of summing passes on."""
        if x.dtype.kind not in INEXACT or self.bounds.get(x.instr, math.inf) <= bound:
            return x
        if x.dtype.is_complex:
            result = self._by_parts(x, lambda part: self.small(part, bound))
        else:
            if values.exact_limit(x.dtype) < bound:
                x = x.to(F32)
            result = x.maximum(-bound).minimum(bound).apply(self.choose([ops.Floor(), ops.RoundEven()]))
            if nan:
                return result
            result = where(x.equals(x), result, 1)
        self.bounds[result.instr] = bound
        return result

    def settled(self, x: Array, nans: bool = False) -> Array:
        """With the sign of each zero determined, and with `nans` the bits of each NaN too."""
        if x.dtype.kind not in INEXACT:
            return x
        loose = x.instr in self.tolerances or self.draft.portable
        if not loose and (not nans or type(x.instr.op) is ops.Parameter and not self.depth):
            return x
        if x.dtype.is_complex:
            result = self._by_parts(x, lambda part: self.settled(part, nans))
        else:
            result = where(x.equals(0), 0, x) if loose else x
            result = where(x.equals(x), result, self.choose([math.nan, 2])) if nans else result
        self.tolerances.pop(result.instr, None)
        return result

    def flushed(self, x: Array) -> Array:
        """For XLA's sake, with nothing so small that a product of it would be subnormal."""
        if not self.draft.portable or x.dtype.kind not in INEXACT or x.dtype is F16 or x.instr in self.bounds:
            return x
        if x.dtype.is_complex:
            return self._by_parts(x, self.flushed)
        return where(x.apply(ops.Abs()) < 2.0**-30, 0, x)

    def _by_parts(self, x: Array, change: Callable[[Array], Array]) -> Array:
        return change(x.apply(ops.Real())).apply(ops.Complex(), change(x.apply(ops.Imag())))

    def loose(self, x: Array) -> Array:
        """Note that the sign of a zero in `x` depends on the order of a sum."""
        if x.dtype.kind in (*INEXACT, "tuple"):
            self.tolerances[x.instr] = Tolerance(any_zero=True)
        return x

    def leaf(self, x: Array, tolerance: Tolerance, since: int | None = None) -> None:
        """Give an inexact result to the root. What was added from position `since` on is inexact too."""
        if self.depth:
            raise Unfit
        results = x.unpack()
        for instr in [x.instr, *[result.instr for result in results], *(self.added[since:] if since else [])]:
            self.tolerances[instr] = tolerance
        self.leaves += results
