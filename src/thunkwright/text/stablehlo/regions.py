"""Rules for calls and for the ops with regions. HLO has no closures, so what a region captures becomes an operand."""

from collections.abc import Sequence

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Computation, Instr, Shape, ops
from thunkwright.text.stablehlo.contractions import window
from thunkwright.text.stablehlo.lowering import RULES, Site, passed_in, rule
from thunkwright.text.stablehlo.tree import Attributes, Region, Symbol, Value

# JAX wraps these in composites so that they survive serialisation.
_WRAPPED = ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "mulhi", "sinh", "tan", "top_k")
_CAN_CAPTURE = ("map", "reduce", "reduce_window", "scatter", "sort")


def _shapes(values: Sequence[Value] | Sequence[Instr]) -> list[Shape]:
    return [value.shape for value in values]


def _require_shapes(s: Site, what: str, values: Sequence[Value], wanted: Sequence[Shape]) -> None:
    has, needs = Shape.tuple_of(_shapes(values)), Shape.tuple_of(wanted)
    if not has.compatible(needs):
        s.require(False, f"has a region that {what} {has}, where it needs {needs}")


@rule("call", operands=None, results=None, only_arrays=False)
def call(s: Site) -> Instr:
    return s.emit(ops.Call(s.function(s.attributes.typed("callee", Symbol))))


@rule("composite", operands=None, results=None, only_arrays=False)
def composite(s: Site) -> Instr | list[Instr]:
    dialect, _, kind = s.attributes.typed("name", str).partition(".")
    if dialect == "chlo" and kind in _WRAPPED:
        s.attributes = s.attributes.group("composite_attributes")
        return RULES[kind].apply(s)
    return s.emit(ops.Call(s.function(s.attributes.typed("decomposition", Symbol))))


@rule("fusion", operands=None, results=None, regions=1, only_arrays=False)
def inline_region(s: Site) -> list[Instr]:
    region = s.op.regions[0]
    _require_shapes(s, "takes", region.arguments, _shapes(s.operands))
    s.body.bind(region.arguments, s.operands)
    return s.body.run(region)


# Control flow


@rule("while", operands=None, results=None, regions=2, only_arrays=False)
def while_loop(s: Site) -> list[Instr]:
    condition, step = s.op.regions
    outer = passed_in(condition, step)
    state = s.operands + [s.body.instr(value) for value in outer]
    _require_shapes(s, "returns", step.returned, _shapes(s.operands))
    computations = []
    for name, region in (("condition", condition), ("body", step)):
        _require_shapes(s, "takes", region.arguments, _shapes(s.operands))
        body = s.body.nested(name)
        body.bind(region.arguments + outer, body.bundled_parameter(_shapes(region.arguments + outer)))
        computations.append(body.finish(body.run(region) + [body.instr(x) for x in outer if region is step]))
    initial = s.bundle(state)
    loop = s.add(ops.While(*computations), initial, shape=computations[1].parameters[0].shape)
    return (s.unpack(loop) if len(state) != 1 else [loop])[: len(s.operands)]


@rule("case", "if", operands=1, results=None, regions=None, only_arrays=False)
def conditional(s: Site) -> Instr:
    branches, operands = [], [s.operands[0]]
    for region in s.op.regions:
        _require_shapes(s, "takes", region.arguments, [])
        _require_shapes(s, "returns", region.returned, s.shapes)
        body, outer = s.body.nested("branch"), passed_in(region)
        body.bind(outer, body.bundled_parameter(_shapes(outer)))
        branches.append(body.finish(body.run(region)))
        operands.append(s.bundle([s.body.instr(value) for value in outer]))
    return s.emit(ops.Conditional(tuple(branches)), operands)


@rule("scan", operands=None, results=None, regions=1)
def scan(s: Site) -> Instr | list[Instr]:
    """What the body captures is carried from step to step, unchanged."""
    region, outer = s.op.regions[0], passed_in(s.op.regions[0])
    s.require(len(region.arguments) == len(s.operands), "needs a region with one argument for each operand")
    carries = sum(x.shape.rank == value.shape.rank for x, value in zip(s.operands, region.arguments, strict=True))
    step = _function(s, region, region.arguments + outer, outer)
    op = ops.Scan((s.attributes.typed("dimension", int),), carries + len(outer), step, s.attributes.flag("is_reverse"))
    return _without_riders(s, op, s.operands + [s.body.instr(value) for value in outer], outer)


# Regions on scalars. A captured scalar rides along as one more array, whose every element is that scalar.


def _captured_scalars(s: Site, region: Region) -> list[Value]:
    outer = passed_in(region)
    for value in outer:
        if value.shape.dims or not value.shape.is_array or s.op.kind not in _CAN_CAPTURE:
            raise UnsupportedError(f"the region of {s.op.name} cannot use an outer {value.shape}")
    return outer


def _copies(values: Sequence[Value]) -> list[Value]:
    return [Value(value.shape, value.depth) for value in values]


def _riders(s: Site, outer: Sequence[Value], like: Instr) -> list[Instr]:
    return [s.broadcast(s.body.instr(value), like.shape.dims) for value in outer]


def _function(s: Site, region: Region, parameters: Sequence[Value], extra: Sequence[Value] = ()) -> Computation:
    body = s.body.nested("region")
    body.parameters(parameters)
    return body.finish(body.run(region) + [body.instr(value) for value in extra])


def reducer_of(s: Site, region: Region, count: int) -> tuple[Computation, list[Value]]:
    """A region that combines `count` pairs, and the outer scalars that it needs as further pairs."""
    s.require(count and len(region.arguments) == 2 * count, f"needs a region that takes {2 * max(count, 1)} scalars")
    for value in region.arguments:
        s.require(value.shape.is_array and not value.shape.dims, f"has a region that takes {value.shape}, not a scalar")
    outer = _captured_scalars(s, region)
    parameters = region.arguments[:count] + outer + region.arguments[count:] + _copies(outer)
    return _function(s, region, parameters, outer), outer


def promoted(s: Site, arrays: Sequence[Instr], region: Region) -> list[Instr]:
    """A region may work in a wider type than its op's operands have."""
    return [s.convert(x, value.shape.dtype) for x, value in zip(arrays, region.arguments, strict=False)]


def _without_riders(s: Site, op: ops.Op, operands: Sequence[Instr], outer: Sequence[Value]) -> Instr | list[Instr]:
    return s.unpack(s.add(op, *operands))[: -len(outer)] if outer else s.emit(op, operands)


@rule("reduce", "reduce_window", operands=None, results=None, regions=1)
def reduce(s: Site) -> Instr | list[Instr]:
    count, region = len(s.shapes), s.op.regions[0]
    s.require(len(s.operands) == 2 * count, "needs one array and one initial value for each result")
    combine, outer = reducer_of(s, region, count)
    arrays = promoted(s, s.operands[:count], region) + _riders(s, outer, s.operands[0])
    initials = promoted(s, s.operands[count:], region) + [s.body.instr(value) for value in outer]
    if s.op.kind == "reduce":
        return _without_riders(s, ops.Reduce(s.attributes.integers("dimensions"), combine), arrays + initials, outer)
    sizes = s.attributes.integers("window_dimensions")
    op = ops.ReduceWindow(combine, window(s, sizes, "base_dilations", "window_dilations"))
    return _without_riders(s, op, arrays + initials, outer)


@rule("scatter", operands=None, results=None, regions=1)
def scatter(s: Site) -> Instr | list[Instr]:
    count, region = len(s.shapes), s.op.regions[0]
    s.require(len(s.operands) == 2 * count + 1, "needs indices, and one array and one update for each result")
    combine, outer = reducer_of(s, region, count)
    numbers = s.attributes.typed("scatter_dimension_numbers", Attributes)
    op = ops.Scatter(
        numbers.integers("update_window_dims", ()),
        numbers.integers("inserted_window_dims", ()),
        numbers.integers("scatter_dims_to_operand_dims", ()),
        numbers.typed("index_vector_dim", int, 0),
        combine,
        numbers.integers("input_batching_dims", ()),
        numbers.integers("scatter_indices_batching_dims", ()),
        s.attributes.flag("indices_are_sorted"),
        s.attributes.flag("unique_indices"),
    )
    arrays = promoted(s, s.operands[:count], region) + _riders(s, outer, s.operands[0])
    updates = promoted(s, s.operands[count + 1 :], region) + _riders(s, outer, s.operands[-1])
    return _without_riders(s, op, [*arrays, s.operands[count], *updates], outer)


@rule("select_and_scatter", operands=3, regions=2)
def select_and_scatter(s: Site) -> Instr:
    select, combine = (reducer_of(s, region, 1)[0] for region in s.op.regions)
    sizes = s.attributes.integers("window_dimensions", (1,) * s.operands[0].shape.rank)
    op = ops.SelectAndScatter(select, combine, window(s, sizes, "base_dilations", "window_dilations"))
    return s.emit(op, [s.operands[0], *promoted(s, s.operands[1:], s.op.regions[1])])


@rule("sort", operands=None, results=None, regions=1)
def sort(s: Site) -> Instr | list[Instr]:
    s.require(s.operands, "needs an operand")
    region, axis = s.op.regions[0], s.attributes.typed("dimension", int, -1)
    outer = _captured_scalars(s, region)
    pairs = [value for pair in zip(outer, _copies(outer), strict=True) for value in pair]
    axis += s.operands[0].shape.rank * (axis < 0)
    op = ops.Sort((axis,), _function(s, region, region.arguments + pairs), s.attributes.flag("is_stable"))
    return _without_riders(s, op, s.operands + _riders(s, outer, s.operands[0]), outer)


@rule("map", operands=None, regions=1)
def map_elements(s: Site) -> Instr:
    s.require(s.operands, "needs an operand")
    region = s.op.regions[0]
    outer = _captured_scalars(s, region)
    op = ops.Map(_function(s, region, region.arguments + outer), tuple(range(s.shape.rank)))
    return s.emit(op, s.operands + _riders(s, outer, s.operands[0]))
