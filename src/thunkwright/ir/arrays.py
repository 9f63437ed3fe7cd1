"""Arrays under construction, so that an expansion reads like NumPy. Every operator adds an instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from thunkwright.ir import Builder, Computation, DType, Instr, Shape, define, ops
from thunkwright.ir.dtypes import S32
from thunkwright.ir.ops import Dims


def _operator(op: ops.Op) -> Callable[[Array, Operand], Array]:
    return lambda x, y: x.apply(op, y)


@dataclass(frozen=True, eq=False)
class Array:
    """Python numbers and rank-0 arrays are broadcast to fit; anything else must be placed with `broadcast`."""

    b: Builder
    instr: Instr

    @property
    def shape(self) -> Shape:
        return self.instr.shape

    @property
    def dims(self) -> Dims:
        return self.instr.shape.dims

    @property
    def rank(self) -> int:
        return len(self.instr.shape.dims)

    @property
    def dtype(self) -> DType:
        return self.instr.shape.dtype

    def build(self, op: ops.Op, *others: Array, shape: Shape | None = None) -> Array:
        """`op` on this array and `others`, as they are."""
        operands = [self.instr, *(other.instr for other in others)]
        return Array(self.b, self.b.add(op, *operands, shape=op.infer([x.shape for x in operands], shape)))

    def scalar(self, value: Operand, dtype: DType | None = None) -> Array:
        return value if isinstance(value, Array) else Array(self.b, self.b.constant(value, dtype or self.dtype))

    def like(self, value: Operand) -> Array:
        """`value` with this array's dimensions, and its type too if `value` is a Python number."""
        other = self.scalar(value)
        return other if other.dims else other.broadcast(self.dims)

    def apply(self, op: ops.Op, *others: Operand) -> Array:
        """An elementwise op."""
        operands = [self, *map(self.scalar, others)]
        first, *rest = map(max(operands, key=lambda x: x.rank).like, operands)
        return first.build(op, *rest)

    __add__ = __radd__ = _operator(ops.Add())
    __mul__ = __rmul__ = _operator(ops.Multiply())
    __sub__ = _operator(ops.Subtract())
    __truediv__ = _operator(ops.Divide())  # on integers, towards zero
    __mod__ = _operator(ops.Remainder())
    __and__ = _operator(ops.And())
    __or__ = _operator(ops.Or())
    __xor__ = _operator(ops.Xor())
    __lshift__ = _operator(ops.ShiftLeft())
    __rshift__ = _operator(ops.ShiftRightLogical())
    __lt__ = _operator(ops.Compare("LT"))
    __le__ = _operator(ops.Compare("LE"))
    __gt__ = _operator(ops.Compare("GT"))
    __ge__ = _operator(ops.Compare("GE"))
    equals = _operator(ops.Compare("EQ"))
    maximum = _operator(ops.Maximum())
    minimum = _operator(ops.Minimum())

    def __rsub__(self, other: Operand) -> Array:
        return self.scalar(other) - self

    def __neg__(self) -> Array:
        return self.build(ops.Negate())

    def __invert__(self) -> Array:
        return self.build(ops.Not())

    def __matmul__(self, other: Array) -> Array:
        batch = tuple(range(self.rank - 2))
        return self.build(ops.Dot((self.rank - 1,), (self.rank - 2,), batch, batch), other)

    def __getitem__(self, key: Any) -> Array:
        """Slices and integers, for the last dimensions after `...` and otherwise for the first."""
        keys = list(key) if isinstance(key, tuple) else [key]
        whole = [slice(None)] * self.rank
        keys = whole[len(keys) - 1 :] + keys[1:] if keys[0] is ... else keys + whole[len(keys) :]
        pairs = list(zip(keys, self.dims, strict=True))
        bounds = tuple(k.indices(n) if isinstance(k, slice) else (k, k + 1, 1) for k, n in pairs)
        cut = self if bounds == tuple((0, n, 1) for n in self.dims) else self.build(ops.Slice(bounds))
        return cut.reshape(n for k, n in zip(keys, cut.dims, strict=True) if isinstance(k, slice))

    def to(self, dtype: DType) -> Array:
        return Array(self.b, self.b.convert(self.instr, dtype))

    def view(self, dtype: DType) -> Array:
        """The same bits as another type."""
        return self if dtype is self.dtype else self.build(ops.BitcastConvert(), shape=Shape(dtype))

    def reshape(self, dims: Iterable[int]) -> Array:
        shape = self.shape.with_dims(dims)
        return self if shape.dims == self.dims else self.build(ops.Reshape(), shape=shape)

    def flatten(self) -> Array:
        return self.reshape([self.shape.size])

    def transpose(self, order: Iterable[int]) -> Array:
        return Array(self.b, self.b.transpose(self.instr, order))

    def broadcast(self, dims: Iterable[int], dimensions: Iterable[int] = ()) -> Array:
        shape, placed = self.shape.with_dims(dims), tuple(dimensions)
        same = shape.dims == self.dims and placed == tuple(range(self.rank))
        return self if same else self.build(ops.Broadcast(placed), shape=shape)

    def stretch(self, dims: Dims) -> Array:
        """Repeat the dimensions of size 1."""
        kept = [d for d in range(self.rank) if self.dims[d] == dims[d] or self.dims[d] != 1]
        return self if self.dims == dims else self.reshape(self.dims[d] for d in kept).broadcast(dims, kept)

    def pad_to(self, dims: Iterable[int], fill: Operand = 0) -> Array:
        padding = tuple((0, wide - n, 0) for n, wide in zip(self.dims, dims, strict=True))
        return self.build(ops.Pad(padding), self.scalar(fill)) if any(map(any, padding)) else self

    def crop(self, dims: Iterable[int]) -> Array:
        return self[(..., *map(slice, dims))]

    def window(self, starts: dict[int, Array], sizes: Iterable[int]) -> Array:
        """A dynamic slice. Dimensions that `starts` leaves out start at 0."""
        return self.build(ops.DynamicSlice(tuple(sizes)), *self._starts(starts))

    def updated(self, update: Array, starts: dict[int, Array]) -> Array:
        return self.build(ops.DynamicUpdateSlice(), update, *self._starts(starts))

    def _starts(self, starts: dict[int, Array]) -> list[Array]:
        dtype = next((start.dtype for start in starts.values()), S32)
        return [self.scalar(starts.get(d, 0), dtype) for d in range(self.rank)]

    def at(self, index: Array, dimension: int = 0) -> Array:
        """The entry at a computed index, which keeps the dimension, with size 1."""
        dimension %= self.rank
        return self.window({dimension: index}, (1 if d == dimension else n for d, n in enumerate(self.dims)))

    def reduce(self, combine: ops.Op, initial: Any, dimensions: Iterable[int]) -> Array:
        return Array(self.b, self.b.reduce(self.instr, combine, initial, dimensions))

    def sum(self, dimensions: Iterable[int]) -> Array:
        return self.reduce(ops.Add(), 0, dimensions)

    def iota(self, dimension: int, dtype: DType = S32) -> Array:
        """Each element's index along a dimension."""
        return Array(self.b, self.b.iota(Shape(dtype, self.dims), dimension % self.rank))

    def unpack(self) -> list[Array]:
        return arrays(self.b, self.b.unpack(self.instr))


Operand = Array | bool | int | float | complex


def arrays(b: Builder, instrs: Iterable[Instr]) -> list[Array]:
    return [Array(b, instr) for instr in instrs]


def full(b: Builder, shape: Shape, value: Any) -> Array:
    return Array(b, b.full(shape, value))


def zeros(b: Builder, shape: Shape) -> Instr:
    """Stands in for a value, of any shape, whose contents are undefined."""
    if shape.is_tuple:
        return b.pack([zeros(b, element) for element in shape.elements])
    return b.full(shape, 0) if shape.is_array else b.add(ops.AfterAll())


def positions(b: Builder, dims: Dims, dtype: DType) -> Array:
    """0, 1, 2... in row-major order."""
    return Array(b, b.iota(Shape(dtype, (Shape(dtype, dims).size,)), 0)).reshape(dims)


def where(condition: Array, chosen: Operand, otherwise: Operand) -> Array:
    typed = chosen if isinstance(chosen, Array) else otherwise
    assert isinstance(typed, Array)
    operands = [condition, typed.scalar(chosen), typed.scalar(otherwise)]
    first, *rest = map(max(operands, key=lambda x: x.rank).like, operands)
    return first.build(ops.Select(), *rest)


def concatenate(parts: Sequence[Array], dimension: int) -> Array:
    first, *rest = parts
    return first.build(ops.Concatenate((dimension % first.rank,)), *rest) if rest else first


def stack(parts: Sequence[Array], dimension: int) -> Array:
    dims = parts[0].dims
    dimension %= len(dims) + 1
    return concatenate([part.reshape((*dims[:dimension], 1, *dims[dimension:])) for part in parts], dimension)


def pack(b: Builder, parts: Iterable[Array]) -> Instr:
    return b.pack(part.instr for part in parts)


def one_or_tuple(parts: Sequence[Array]) -> Instr:
    return parts[0].instr if len(parts) == 1 else pack(parts[0].b, parts)


def function(name: str, parameters: Sequence[Shape], body: Callable[..., Sequence[Array]]) -> Computation:
    """A computation that gives the array, or the tuple of arrays, that `body(*parameters)` lists."""
    return define(name, parameters, lambda b, *inputs: one_or_tuple(body(*arrays(b, inputs))))


def repeat(
    count: int | Array, state: Sequence[Array], fixed: Sequence[Array], step: Callable[..., Sequence[Array]]
) -> list[Array]:
    """A counted loop: `state = step(i, *state, *fixed)`. The step may use no array but those that it is given."""
    if not count:
        return list(state)
    outer = state[0].b
    computed = [count] if isinstance(count, Array) else []
    start = pack(outer, [state[0].scalar(0, S32), *state, *fixed, *computed])

    def body(b: Builder, parameter: Instr) -> Instr:
        i, *carried = Array(b, parameter).unpack()
        return pack(b, [i + 1, *step(i, *carried[: len(state) + len(fixed)]), *carried[len(state) :]])

    def more(b: Builder, carried: Instr) -> Instr:
        limit = Array(b, b.element(carried, len(start.operands) - 1)) if computed else count
        return (Array(b, b.element(carried, 0)) < limit).instr

    condition = define("more", [start.shape], more)
    loop = outer.add(ops.While(condition, define("step", [start.shape], body)), start)
    return arrays(outer, [outer.element(loop, 1 + n) for n in range(len(state))])


def on_arrays(b: Builder, scalar: Computation, arguments: Sequence[Instr]) -> dict[Instr, Instr]:
    """Each instruction of an elementwise function of scalars, computed for all the elements of its arguments."""
    dims = arguments[0].shape.dims
    copies = dict(zip(scalar.parameters, arguments, strict=True))
    for instr in scalar.instructions:
        operands = [copies[x] for x in instr.operands]
        match instr.op:
            case ops.Parameter():
                pass
            case ops.Constant():
                copies[instr] = b.broadcast(b.add(instr.op, shape=instr.shape), dims)
            case ops.GetTupleElement(number):
                copies[instr] = b.element(operands[0], number)
            case op:
                copies[instr] = b.add(op, *operands, shape=instr.shape.map_leaves(lambda leaf: leaf.with_dims(dims)))
    return copies


def results_on_arrays(b: Builder, scalar: Computation, arguments: Sequence[Instr]) -> list[Instr]:
    return b.unpack(on_arrays(b, scalar, arguments)[scalar.root])
