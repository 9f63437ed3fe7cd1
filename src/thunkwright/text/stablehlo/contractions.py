"""Rules for dots, einsums and convolutions."""

from collections.abc import Sequence

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Instr, ops
from thunkwright.text.stablehlo.lowering import Site, braced, rule
from thunkwright.text.stablehlo.tree import Attributes

_ALGORITHMS = (
    "f16_f16_f16", "f16_f16_f32", "bf16_bf16_bf16", "bf16_bf16_f32", "bf16_bf16_f32_x3", "bf16_bf16_f32_x6",
    "bf16_bf16_f32_x9", "tf32_tf32_f32", "tf32_tf32_f32_x3", "f32_f32_f32", "f64_f64_f64", "any_f8_any_f8_f32",
    "any_f8_any_f8_f32_fast_accum",
)  # fmt: skip


def _precision(attributes: Attributes) -> str:
    levels = attributes.listed("precision_config", str)
    if not set(levels) <= {"DEFAULT", "HIGH", "HIGHEST"}:
        raise attributes.wrong("precision_config", "a list of DEFAULT, HIGH or HIGHEST")
    return braced([level.lower() for level in (levels * 2)[:2]]) if set(levels) - {"DEFAULT"} else ""


def _algorithm(attributes: Attributes) -> str:
    if "algorithm" not in attributes:
        return ""
    fields = attributes.typed("algorithm", Attributes)
    types = [fields.typed(name, str) for name in ("lhs_precision_type", "rhs_precision_type", "accumulation_type")]
    name = "_".join("any_f8" if each.startswith("f8") else each for each in types)
    if (passes := fields.typed("num_primitive_operations", int, 1)) != 1:
        name += f"_x{passes}"
    if fields.flag("allow_imprecise_accumulation"):
        name += "_fast_accum"
    if name not in _ALGORITHMS:
        raise UnsupportedError(f"dot algorithm {name} is not supported", location=attributes.locations.get("algorithm"))
    return f"dot_{name}"


def _dot_dims(numbers: Attributes) -> list[ops.Dims]:
    roles = ("lhs_contracting", "rhs_contracting", "lhs_batching", "rhs_batching")
    return [numbers.integers(f"{role}_dimensions", ()) for role in roles]


@rule("dot_general", operands=2)
def dot_general(s: Site) -> Instr:
    op = ops.Dot(*_dot_dims(s.attributes.group("dot_dimension_numbers")))
    return s.emit(op, operand_precision=_precision(s.attributes), algorithm=_algorithm(s.attributes))


@rule("dot", operands=2)
def dot(s: Site) -> Instr:
    return s.emit(ops.Dot((s.operands[0].shape.rank - 1,), (0,)), operand_precision=_precision(s.attributes))


def window(s: Site, sizes: Sequence[int], base_dilations: str, window_dilations: str) -> ops.Window:
    """Convolutions and reductions differ only in what they call their dilations."""

    def column(name: str, default: int, per_dimension: int = 1) -> tuple[int, ...]:
        count = per_dimension * len(sizes)
        values = s.attributes.integers(name, ()) or (default,) * count
        if len(values) != count:
            raise s.attributes.wrong(name, f"{count} integers")
        return values

    padding, reversed_ = column("padding", 0, 2), map(bool, column("window_reversal", 0))
    dilations = column(base_dilations, 1), column(window_dilations, 1)
    columns = sizes, column("window_strides", 1), padding[::2], padding[1::2], *dilations, reversed_
    return tuple(map(ops.WindowDim._make, zip(*columns, strict=True)))


def convolution_op(s: Site) -> ops.Convolution:
    a, kernel = s.attributes, s.operands[1].shape
    labels = a.typed("dimension_numbers", ops.ConvLabels)
    ranks = [x.shape.rank for x in s.operands[:2]] + [s.shape.rank]
    complete = all(sorted(roles) == list(range(kernel.rank)) for roles in labels) and set(ranks) == {kernel.rank}
    s.require(complete, "needs one label for each dimension of its operands and result")
    taps = window(s, [kernel.dims[d] for d in labels.kernel[2:]], "lhs_dilation", "rhs_dilation")
    return ops.Convolution(labels, taps, a.typed("feature_group_count", int, 1), a.typed("batch_group_count", int, 1))


@rule("convolution", operands=2)
def convolution(s: Site) -> Instr:
    return s.emit(convolution_op(s), operand_precision=_precision(s.attributes))


@rule("einsum", "unary_einsum", operands=None)
def einsum(s: Site) -> Instr:
    inputs, _, output = s.attributes.typed("einsum_config", str).replace(" ", "").partition("->")
    s.require(inputs.count(",") + 1 == len(s.operands) <= 2, "needs one or two operands, and labels for each")
    wanted = _labels(s, output, s.shape.rank)
    terms = [_labels(s, term, x.shape.rank) for term, x in zip(inputs.split(","), s.operands, strict=True)]
    factors = []
    for number, (x, term) in enumerate(zip(s.operands, terms, strict=True)):
        needed = wanted + [label for other in terms[:number] + terms[number + 1 :] for label in other]
        if summed := [d for d, label in enumerate(term) if label not in needed]:
            x = s.reduce(s.convert(x, s.shape.dtype), ops.Add(), 0, summed)
        factors.append((x, [label for label in term if label in needed]))
    product, labels = factors[0]
    if len(factors) == 2:
        (lhs, left), (rhs, right) = factors
        batch = [label for label in left if label in right and label in wanted]
        contracted = [label for label in left if label in right and label not in wanted]
        op = ops.Dot(*(tuple(map(side.index, role)) for role in (contracted, batch) for side in (left, right)))
        product = s.add(op, lhs, rhs, shape=op.infer([lhs.shape, rhs.shape], s.shape))
        labels = batch + [label for label in left + right if (label in left) != (label in right)]
    s.require(sorted(labels) == sorted(wanted), "has a result label that no operand has")
    return s.transpose(product, map(labels.index, wanted))


def _labels(s: Site, term: str, rank: int) -> list[str]:
    """An ellipsis stands for numbers that count down to 1, so that operands align at its right."""
    before, ellipsis, after = term.partition("...")
    count = rank - len(before) - len(after) if ellipsis else 0
    labels = [*before, *(f"...{n}" for n in range(count, 0, -1)), *after]
    s.require(len(labels) == rank, f"has labels '{term}' for {rank} dimensions")
    if len(set(labels)) != rank:
        raise UnsupportedError(f"a label that repeats in '{term}' is not supported")
    return labels


@rule("ragged_dot", operands=3)
def ragged_dot(s: Site) -> Instr:
    numbers = s.attributes.typed("ragged_dot_dimension_numbers", Attributes)
    groups = numbers.integers("lhs_ragged_dimensions"), numbers.integers("rhs_group_dimensions", ())
    op = ops.RaggedDot(*groups, *_dot_dims(numbers.group("dot_dimension_numbers")))
    return s.emit(op, operand_precision=_precision(s.attributes))
