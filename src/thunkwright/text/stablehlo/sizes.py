"""Rules for MLIR's `tensor` and `shape` dialects, which front ends use to compute sizes.

A size is an `s64[]`, a shape a vector of them, and a witness a `pred[]`. A witness is always true: the ops that rely on
one have static shapes, which the verifier checks.
"""

import functools
from collections.abc import Sequence

from thunkwright.ir import Instr, Shape, dtypes, ops
from thunkwright.text.stablehlo.lowering import Site, rule
from thunkwright.text.stablehlo.plain import same_op

_ON_SIZES: dict[str, type[ops.Op]] = {
    "add": ops.Add, "mul": ops.Multiply, "div": ops.Divide, "max": ops.Maximum, "min": ops.Minimum,
}  # fmt: skip


def _joined(s: Site, parts: Sequence[Instr], dtype: dtypes.DType = dtypes.S64) -> Instr:
    """The elements of all the parts, as one vector."""
    if not parts:
        return s.constant([], dtype)
    return s.add(ops.Concatenate((0,)), *(s.reshape(x, [x.shape.size]) for x in parts))


def _shape_of(s: Site, x: Instr) -> Instr:
    if not x.shape.dynamic:
        return s.constant(x.shape.dims, dtypes.S64)
    return s.convert(_joined(s, [s.add(ops.GetDimensionSize((d,)), x) for d in range(x.shape.rank)]), dtypes.S64)


def _element(s: Site, x: Instr, indices: Sequence[Instr]) -> Instr:
    return s.reshape(s.add(ops.DynamicSlice((1,) * x.shape.rank), x, *indices), [])


def _shapes(s: Site) -> list[Instr]:
    s.require(s.operands, "needs an operand")
    for x in s.operands:
        s.require(x.shape.rank == 1 and x.shape.dtype is dtypes.S64, f"works on shapes, not on {x.shape}")
    return s.operands


def _all(s: Site, x: Instr) -> Instr:
    return s.reduce(x, ops.And(), True, [0])


@rule("tensor.from_elements", "shape.from_extents", operands=None)
def from_elements(s: Site) -> Instr:
    s.require(len(s.operands) == s.shape.size, f"has {len(s.operands)} elements for {s.shape}")
    return s.emit(ops.Reshape(), [_joined(s, s.operands, s.shape.dtype)])


@rule("tensor.splat", operands=1)
def splat(s: Site) -> Instr:
    return s.emit(ops.Broadcast(()))


@rule("tensor.empty", operands=0)
def empty(s: Site) -> Instr:
    return s.full(s.shape, 0)


@rule("tensor.extract", "shape.get_extent", operands=None)
def extract(s: Site) -> Instr:
    s.require(s.operands, "needs an operand")
    return _element(s, s.operands[0], s.operands[1:])


@rule("tensor.insert", operands=None)
def insert(s: Site) -> Instr:
    s.require(len(s.operands) >= 2, "needs an element and a tensor")
    value, x, *indices = s.operands
    return s.emit(ops.DynamicUpdateSlice(), [x, s.broadcast(value, (1,) * x.shape.rank), *indices])


@rule("tensor.reshape", "tensor.collapse_shape", "tensor.expand_shape", operands=None)
def reshape(s: Site) -> Instr:
    return s.emit(ops.Reshape(), s.operands[:1])


@rule(
    "tensor.cast", "shape.to_extent_tensor", "shape.from_extent_tensor", "shape.index_to_size", "shape.size_to_index",
    operands=1,
)  # fmt: skip
def same_value(s: Site) -> list[Instr]:
    return s.operands


@rule("tensor.dim", "shape.dim", operands=2)
def dimension(s: Site) -> Instr:
    return _element(s, _shape_of(s, s.operands[0]), s.operands[1:])


@rule("tensor.rank", operands=1)
def rank_of_tensor(s: Site) -> Instr:
    return s.constant(s.operands[0].shape.rank, dtypes.S64)


@rule("shape.rank", operands=1)
def rank_of_shape(s: Site) -> Instr:
    return s.constant(_shapes(s)[0].shape.size, dtypes.S64)


@rule("shape.shape_of", operands=1)
def shape_of(s: Site) -> Instr:
    return _shape_of(s, s.operands[0])


@rule("shape.const_shape", operands=0)
def constant_shape(s: Site) -> Instr:
    return s.constant(_fitting(s, s.attributes.integers("shape")), dtypes.S64)


@rule("shape.const_size", operands=0)
def constant_size(s: Site) -> Instr:
    return s.constant(_fitting(s, [s.attributes.typed("value", int)])[0], dtypes.S64)


def _fitting(s: Site, sizes: Sequence[int]) -> Sequence[int]:
    s.require(all(abs(size) < 2**63 for size in sizes), "has a size that is too large")
    return sizes


@rule("shape.num_elements", operands=1)
def number_of_elements(s: Site) -> Instr:
    return s.reduce(_shapes(s)[0], ops.Multiply(), 1, [0])


@rule("shape.concat", operands=2)
def concatenate(s: Site) -> Instr:
    return _joined(s, _shapes(s))


@rule("shape.any", operands=None)
def any_shape(s: Site) -> list[Instr]:
    return _shapes(s)[:1]


def _aligned(s: Site) -> list[Instr]:
    """The shapes, with ones in front to make their ranks equal."""
    rank, one = max(x.shape.size for x in _shapes(s)), s.constant(1, dtypes.S64)
    return [s.add(ops.Pad(((rank - x.shape.size, 0, 0),)), x, one) for x in s.operands]


def _is_one(s: Site, sizes: Instr) -> Instr:
    return s.add(ops.Compare("EQ"), sizes, s.full(sizes.shape, 1))


def _common(s: Site, shapes: Sequence[Instr]) -> Instr:
    return functools.reduce(lambda x, y: s.add(ops.Select(), _is_one(s, x), y, x), shapes)


@rule("shape.broadcast", operands=None)
def broadcast(s: Site) -> Instr:
    return _common(s, _aligned(s))


@rule("shape.is_broadcastable", operands=None)
def is_broadcastable(s: Site) -> Instr:
    common = _common(s, shapes := _aligned(s))
    fits = [s.add(ops.Or(), _is_one(s, x), s.add(ops.Compare("EQ"), x, common)) for x in shapes]
    return _all(s, _joined(s, fits))


@rule("shape.shape_eq", operands=None)
def are_equal(s: Site) -> Instr:
    first = _shapes(s)[0]
    if any(x.shape != first.shape for x in s.operands):
        return s.constant(False)
    return _all(s, _joined(s, [s.add(ops.Compare("EQ"), first, x) for x in s.operands]))


for _name, _class in _ON_SIZES.items():
    same_op(f"shape.{_name}", _class())


@rule(
    "shape.const_witness", "shape.cstr_broadcastable", "shape.cstr_eq", "shape.cstr_require", "shape.assuming_all",
    operands=None,
)  # fmt: skip
def witness(s: Site) -> Instr:
    return s.full(Shape(dtypes.PRED), True)


@rule("shape.assuming", operands=1, results=None, regions=1, only_arrays=False)
def assuming(s: Site) -> list[Instr]:
    s.require(not s.op.regions[0].arguments, "has a region that takes no arguments")
    return s.body.run(s.op.regions[0])
