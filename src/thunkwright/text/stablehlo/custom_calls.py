"""The rule for custom calls, which gives them the attributes that XLA prints."""

import re

from thunkwright.ir import Instr, Layout, Shape, ops
from thunkwright.ir.ops.base import one_or_tuple
from thunkwright.text.stablehlo.dense import Dense
from thunkwright.text.stablehlo.lowering import RULES, Site, braced, quoted, rule
from thunkwright.text.stablehlo.scanner import STRING
from thunkwright.text.stablehlo.tree import Attributes, Symbol

_API_VERSIONS = {
    0: "",  # XLA cannot read its own API_VERSION_UNSPECIFIED
    1: "",
    2: "API_VERSION_STATUS_RETURNING",
    3: "API_VERSION_STATUS_RETURNING_UNIFIED",
    4: "API_VERSION_TYPED_FFI",
}
# Older producers serialise the ops that StableHLO lacks as calls.
_ENCODED_OPS = {"mhlo.erf": "erf", "mhlo.tan": "tan", "mhlo.topk": "topk"}
_STRING_OR_SPACE = re.compile(rf"({STRING})|(?:\s|//[^\n]*)+")


@rule("custom_call", operands=None, results=None, only_arrays=False)
def custom_call(s: Site) -> Instr | list[Instr]:
    a = s.attributes
    target, called = a.typed("call_target_name", str), tuple(map(s.function, a.listed("called_computations", Symbol)))
    if target in _ENCODED_OPS:
        s.attributes = a.group("mhlo.attributes")
        return RULES[_ENCODED_OPS[target]].apply(s)
    if target == "ApproxTopK" and len(called) == 1:
        return _exact_top_k(s, ops.Sort((a.group("mhlo.backend_config").typed("reduction_dim", int),), called[0], True))
    shape = s.shape
    if "result_layouts" in a:
        is_tuple = len(s.shapes) == 1 and shape.is_tuple
        results = _laid_out(a, "result_layouts", list(shape.elements) if is_tuple else s.shapes)
        shape = Shape.tuple_of(results) if is_tuple else one_or_tuple(results)
    instr = s.add(ops.CustomCall(target, a.flag("has_side_effect"), called), *s.operands, shape=shape)
    instr.attributes = {name: text for name, text in _hlo_attributes(s).items() if text}
    return instr


def _hlo_attributes(s: Site) -> dict[str, str]:
    a, constraints = s.attributes, ""
    if "operand_layouts" in a:
        shapes = _laid_out(a, "operand_layouts", [x.shape for x in s.operands])
        constraints = "{" + ", ".join(map(str, shapes)) + "}"
    aliases = ", ".join(
        f"{braced(alias.integers('output_tuple_indices', ()))}: "
        f"({alias.typed('operand_index', int, 0)}, {braced(alias.integers('operand_tuple_indices', ()))})"
        for alias in a.listed("output_operand_aliases", Attributes)
    )
    config = a.get("mhlo.backend_config", a.get("backend_config"))
    if isinstance(config, Attributes):
        api, text = _API_VERSIONS[4], _STRING_OR_SPACE.sub(lambda found: found[1] or " ", config.text).strip()
    else:
        api, text = a.choice("api_version", _API_VERSIONS, 1), a.typed("backend_config", str, "")
        text = text and quoted(text)
    return {
        "operand_layout_constraints": constraints,
        "output_to_operand_aliasing": aliases and f"{{{aliases}}}",
        "api_version": api,
        "backend_config": text,
    }


def _laid_out(attributes: Attributes, name: str, shapes: list[Shape]) -> list[Shape]:
    orders = [dense.integers() for dense in attributes.listed(name, Dense)]
    if [sorted(order) for order in orders] != [list(range(shape.rank)) for shape in shapes]:
        raise attributes.wrong(name, f"one order of dimensions for each of {Shape.tuple_of(shapes)}")
    return [
        shape._replace(layout=Layout(order)) if order else shape for shape, order in zip(shapes, orders, strict=True)
    ]


def _exact_top_k(s: Site, sort: ops.Sort) -> list[Instr]:
    """The exact answer meets any recall target."""
    count, (axis,) = len(s.shapes), sort.dimensions
    s.require(len(s.operands) == 2 * count, "needs one array and one initial value for each result of ApproxTopK")
    ordered = s.unpack(s.add(sort, *s.operands[:count]))
    s.require(axis < s.shapes[0].rank, f"finds no dimension {axis} in {s.shapes[0]}")
    return [s.slice(x, axis, 0, s.shapes[0].dims[axis]) for x in ordered]
