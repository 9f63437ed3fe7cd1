"""Rules for the ops that are one HLO instruction with no region."""

import math
from collections.abc import Callable

from thunkwright.errors import ParseError, UnsupportedError
from thunkwright.ir import Instr, dtypes, ops
from thunkwright.text.stablehlo.dense import Dense
from thunkwright.text.stablehlo.lowering import Site, rule
from thunkwright.text.stablehlo.tree import Attributes

_ELEMENTWISE: dict[str, type[ops.Op]] = {
    "abs": ops.Abs, "acos": ops.Acos, "acosh": ops.Acosh, "add": ops.Add, "and": ops.And, "asin": ops.Asin,
    "asinh": ops.Asinh, "atan2": ops.Atan2, "atanh": ops.Atanh,
    "cbrt": ops.Cbrt, "ceil": ops.Ceil, "clamp": ops.Clamp, "complex": ops.Complex, "convert": ops.Convert,
    "cosh": ops.Cosh, "cosine": ops.Cos, "count_leading_zeros": ops.Clz, "divide": ops.Divide, "erf": ops.Erf,
    "exp2": ops.Exp2, "exponential": ops.Exp, "exponential_minus_one": ops.Expm1, "floor": ops.Floor, "fma": ops.Fma,
    "imag": ops.Imag, "is_finite": ops.IsFinite, "log": ops.Log, "log2": ops.Log2, "log_plus_one": ops.Log1p,
    "logistic": ops.Logistic, "maximum": ops.Maximum, "minimum": ops.Minimum, "mulhi": ops.MulHi,
    "multiply": ops.Multiply, "negate": ops.Negate, "not": ops.Not, "or": ops.Or, "popcnt": ops.PopCount,
    "power": ops.Power, "real": ops.Real, "remainder": ops.Remainder, "round_nearest_afz": ops.RoundAway,
    "round_nearest_even": ops.RoundEven, "rsqrt": ops.Rsqrt, "select": ops.Select, "shift_left": ops.ShiftLeft,
    "shift_right_arithmetic": ops.ShiftRightArithmetic, "shift_right_logical": ops.ShiftRightLogical,
    "sign": ops.Sign, "sine": ops.Sin, "sinh": ops.Sinh, "sqrt": ops.Sqrt,
    "stochastic_convert": ops.StochasticConvert, "subtract": ops.Subtract, "tan": ops.Tan, "tanh": ops.Tanh,
    "xor": ops.Xor,
}  # fmt: skip


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_DIRECTIONS = _same("EQ", "NE", "LT", "LE", "GT", "GE")
_TOTAL_ORDER = {"NOTYPE": False, "FLOAT": False, "SIGNED": False, "UNSIGNED": False, "TOTALORDER": True}
_FFT_TYPES = _same("FFT", "IFFT", "RFFT", "IRFFT")
_TRANSPOSES = _same("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")
_GENERATORS = {"DEFAULT": "rng_default", "THREE_FRY": "rng_three_fry", "PHILOX": "rng_philox"}


def _direct(
    kind: str, operands: int | None, make: Callable[[Attributes], ops.Op], results: int = 1, only_arrays: bool = True
) -> None:
    """The op keeps its operands; `make` turns its attributes into ours."""
    rule(kind, operands=operands, results=results, only_arrays=only_arrays)(lambda s: s.emit(make(s.attributes)))


def same_op(kind: str, op: ops.Op, only_arrays: bool = True) -> None:
    """Declare that `kind` is the HLO op `op`, on the same operands."""
    _direct(kind, op.arity, lambda _: op, only_arrays=only_arrays)


def _dimension(a: Attributes) -> tuple[int]:
    return (a.typed("dimension", int),)


def _normalisation(a: Attributes) -> tuple[float, int]:
    return a.typed("epsilon", float), a.typed("feature_index", int)


def _triangular_solve(a: Attributes) -> ops.Op:
    flags = a.flag("left_side"), a.flag("lower"), a.flag("unit_diagonal")
    return ops.TriangularSolve(*flags, a.choice("transpose_a", _TRANSPOSES))


def _top_k(a: Attributes) -> ops.Op:
    return ops.TopK(a.typed("k", int), a.typed("largest", bool, True))


for _kind, _class in _ELEMENTWISE.items():
    same_op(_kind, _class())
same_op("reshape", ops.Reshape())
same_op("dynamic_update_slice", ops.DynamicUpdateSlice())
same_op("tuple", ops.Tuple(), only_arrays=False)
same_op("copy", ops.Copy(), only_arrays=False)
same_op("after_all", ops.AfterAll(), only_arrays=False)
same_op("create_token", ops.AfterAll(), only_arrays=False)
same_op("add_dependency", ops.AddDependency(), only_arrays=False)
_direct("get_tuple_element", 1, lambda a: ops.GetTupleElement(a.typed("index", int)), only_arrays=False)
_direct("iota", 0, lambda a: ops.Iota(a.typed("iota_dimension", int)))
_direct("transpose", 1, lambda a: ops.Transpose(a.integers("permutation")))
_direct("reverse", 1, lambda a: ops.Reverse(a.integers("dimensions")))
_direct("slice", 1, lambda a: ops.Slice(a.rows("start_indices", "limit_indices", "strides")))
_direct("pad", 2, lambda a: ops.Pad(a.rows("edge_padding_low", "edge_padding_high", "interior_padding")))
_direct("concatenate", None, lambda a: ops.Concatenate(_dimension(a)))
_direct("dynamic_slice", None, lambda a: ops.DynamicSlice(a.integers("slice_sizes")))
_direct("get_dimension_size", 1, lambda a: ops.GetDimensionSize(_dimension(a)))
_direct("set_dimension_size", 2, lambda a: ops.SetDimensionSize(_dimension(a)))
_direct("fft", 1, lambda a: ops.Fft(a.choice("fft_type", _FFT_TYPES), a.integers("fft_length")))
_direct("cholesky", 1, lambda a: ops.Cholesky(a.flag("lower")))
_direct("triangular_solve", 2, _triangular_solve)
_direct("batch_norm_inference", 5, lambda a: ops.BatchNormInference(*_normalisation(a)))
_direct("batch_norm_training", 3, lambda a: ops.BatchNormTraining(*_normalisation(a)), results=3)
_direct("batch_norm_grad", 5, lambda a: ops.BatchNormGrad(*_normalisation(a)), results=3)
_direct("rng_bit_generator", 1, lambda a: ops.RngBitGenerator(a.choice("rng_algorithm", _GENERATORS)), results=2)
_direct("top_k", 1, _top_k, results=2)
_direct("topk", 1, _top_k, results=2)


@rule("constant", operands=0)
def constant(s: Site) -> Instr:
    dense = s.attributes.typed("value", Dense)
    if not dense.is_resource:
        array = dense.array
    elif (name := dense.text.strip()) in (resources := s.body.lowering.program.resources):
        array = dense.from_hex(resources[name], header_bytes=4)  # the header is the alignment
    elif name == "__elided__":
        return s.add(ops.ElidedConstant(dense.location.offset), shape=dense.shape)
    else:
        problem = f"resource {name} is not in the text, which may be cut off"
        raise ParseError(problem, location=dense.location, remedy="keep the {-# ... #-} section at the end of the file")
    literal = s.add(ops.Constant(ops.Literal(array)), shape=dense.shape.with_dims(array.shape))
    return literal if array.ndim or not dense.shape.dims else s.broadcast(literal, dense.shape.dims)


@rule("compare", operands=2)
def compare(s: Site) -> Instr:
    total = s.attributes.choice("compare_type", _TOTAL_ORDER, "NOTYPE") and s.operands[0].shape.dtype.is_float
    return s.emit(ops.Compare(s.attributes.choice("comparison_direction", _DIRECTIONS), total))


@rule("reduce_precision", operands=1)
def reduce_precision(s: Site) -> Instr:
    op = ops.ReducePrecision(s.attributes.typed("exponent_bits", int), s.attributes.typed("mantissa_bits", int))
    if op.mantissa_bits:
        return s.emit(op)
    x = s.operands[0]  # a format with no mantissa has no NaN: StableHLO gives infinity, where HLO keeps the NaN
    return s.emit(ops.Select(), [s.add(ops.Compare("EQ"), x, x), s.add(op, x), s.full(x.shape, math.inf)])


@rule("bitcast_convert", operands=1)
def bitcast_convert(s: Site) -> Instr:
    """An i1 is one bit, the lowest first, where HLO's pred is a byte."""
    x = s.operands[0]
    if (x.shape.dtype is dtypes.PRED) == (s.shape.dtype is dtypes.PRED):
        return s.emit(ops.BitcastConvert())
    bits, whole = (x.shape, s.shape) if x.shape.dtype is dtypes.PRED else (s.shape, x.shape)
    s.require(bits.dims == (*whole.dims, whole.dtype.bits), f"cannot regroup {x.shape} as {s.shape}")
    word = dtypes.unsigned(whole.dtype.bits)
    places = s.iota(bits.with_dtype(word), whole.rank)
    if bits is x.shape:
        packed = s.reduce(s.add(ops.ShiftLeft(), s.convert(x, word), places), ops.Or(), 0, [whole.rank])
        return s.emit(ops.BitcastConvert(), [packed])
    words = s.broadcast(s.add(ops.BitcastConvert(), x, shape=whole.with_dtype(word)), bits.dims, range(whole.rank))
    lowest = s.add(ops.And(), s.add(ops.ShiftRightLogical(), words, places), s.full(places.shape, 1))
    return s.emit(ops.Convert(), [lowest])


@rule("broadcast_in_dim", operands=1)
def broadcast_in_dim(s: Site) -> Instr:
    return stretched(s, s.operands[0], s.attributes.integers("broadcast_dimensions"))


def stretched(s: Site, x: Instr, placed: tuple[int, ...], dims: tuple[int, ...] | None = None) -> Instr:
    """A broadcast as XLA wants it: dimensions of size 1 are dropped and the others ordered beforehand."""
    shape = s.shape if dims is None else x.shape.with_dims(dims)
    if placed or x.shape.dims:
        ops.Broadcast(placed).infer([x.shape], shape)
        kept = [d for d, size in enumerate(x.shape.dims) if size == shape.dims[placed[d]]]
        x, places = s.reshape(x, (x.shape.dims[d] for d in kept)), [placed[d] for d in kept]
        x, placed = s.transpose(x, sorted(range(len(kept)), key=places.__getitem__)), tuple(sorted(places))
    return x if x.shape == shape else s.add(ops.Broadcast(placed), x, shape=shape)


@rule("broadcast", operands=1)
def broadcast(s: Site) -> Instr:
    sizes, x = s.attributes.integers("broadcast_sizes"), s.operands[0]
    s.require(sizes + x.shape.dims == s.shape.dims, f"cannot make {s.shape} by putting {list(sizes)} before {x.shape}")
    return s.emit(ops.Broadcast(tuple(range(len(sizes), s.shape.rank))))


@rule("gather", operands=2)
def gather(s: Site) -> Instr:
    return s.emit(gather_op(s.attributes, s.attributes.integers("slice_sizes")))


def gather_op(attributes: Attributes, slice_sizes: tuple[int, ...]) -> ops.Gather:
    numbers = attributes.typed("dimension_numbers", Attributes)
    return ops.Gather(
        numbers.integers("offset_dims", ()),
        numbers.integers("collapsed_slice_dims", ()),
        numbers.integers("start_index_map", ()),
        numbers.typed("index_vector_dim", int, 0),
        slice_sizes,
        numbers.integers("operand_batching_dims", ()),
        numbers.integers("start_indices_batching_dims", ()),
        attributes.flag("indices_are_sorted"),
    )


@rule("torch_index_select", operands=2)
def torch_index_select(s: Site) -> Instr:
    x, index = (operand.shape for operand in s.operands)
    axis, batch = s.attributes.typed("dim", int), s.attributes.typed("batch_dims", int)
    axis, batch = axis + x.rank * (axis < 0), batch + index.rank * (batch < 0)
    s.require(0 <= batch <= min(axis, index.rank) and axis < x.rank, f"cannot index {x} by {index} as it says")
    after = axis + index.rank - batch
    offsets, shared = (*range(batch, axis), *range(after, after + x.rank - axis - 1)), tuple(range(batch))
    sizes = tuple(min(size, 1) if d < batch or d == axis else size for d, size in enumerate(x.dims))
    return s.emit(ops.Gather(offsets, (axis,), (axis,), index.rank, sizes, shared, shared))


@rule("rng", operands=3)
def rng(s: Site) -> Instr:
    distribution = s.attributes.choice("rng_distribution", {"UNIFORM": "rng_uniform", "NORMAL": "rng_normal"})
    return s.emit(ops.Rng(distribution), s.operands[:2])


@rule("optimization_barrier", operands=None, results=None, only_arrays=False)
def optimization_barrier(s: Site) -> Instr:
    return s.emit(ops.OptBarrier(), [s.bundle(s.operands)])


@rule("uniform_quantize", "uniform_dequantize", operands=1)
def quantize(s: Site) -> Instr:
    raise UnsupportedError(f"{s.op.name} is not supported, since quantized types are not")
