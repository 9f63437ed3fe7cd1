"""The grammar of regions and operations, in their generic and pretty forms."""

import difflib
import re
from collections.abc import Collection, Sequence

from thunkwright.errors import LimitError, Location, ParseError, ShapeError, Source, UnsupportedError
from thunkwright.ir import Shape
from thunkwright.ir.nesting import make_room
from thunkwright.text import limits
from thunkwright.text.stablehlo.attribute_parser import ANY_SHAPE, AttributeParser, unbounded
from thunkwright.text.stablehlo.dense import Dense
from thunkwright.text.stablehlo.scanner import NAME, token
from thunkwright.text.stablehlo.tree import Attributes, Operation, Region, Signature, Value

_OPERAND = re.compile(r"(%[\w.$-]++)(?:#(\d{1,9}))?+", re.ASCII)
_VALUE = token(_OPERAND.pattern)
# A line with one result, whose operands come first, and which is followed by another operation.
_LINE = re.compile(
    r"(?P<result>%\w+) = (?P<name>[\w.]++)(?P<operands>(?:(?:,| +[A-Z]+,)? %[\w.$-]++(?:#\d{1,9})?)*+)"
    r"(?P<rest>[^%@\n]{0,300}>)(?: loc\(#(?P<origin>\w+)\))?\n\s*+(?=%|[\w.]*return )",
    re.ASCII,
)
_RESULT = token(r"(%[\w.$-]+)(?:\s*:\s*(\d{1,9}))?\s*(,|=)")
OP_NAME = token(f'({NAME})|"({NAME})"')
_KEYWORD = token(r"(\w+)\s*=")
BLOCK = token(r"\^[\w.$-]+")
_EMPTY_LIST = token(r"\(\s*\)")
_FORMAT = re.compile(r"e(\d{1,9})m(\d{1,9})")

_DIALECTS = ("stablehlo", "mhlo", "chlo", "func")
SIZE_DIALECTS = ("arith.", "shape.", "tensor.")
_OTHER_SPELLINGS = {"return": "return", "call": "call", "sdy.return": "return", "sdy.constant": "constant",
                    "shape.assuming_yield": "return"}  # fmt: skip

# The pretty form's keywords, by op, where they differ from the generic form's attribute names.
_WINDOW = {"stride": "window_strides", "pad": "padding", "lhs_dilate": "lhs_dilation", "rhs_dilate": "rhs_dilation",
           "reverse": "window_reversal"}  # fmt: skip
_KEYWORDS = {
    "": {"dim": "dimension", "dims": "dimensions", "precision": "precision_config", "config": "einsum_config"},
    "broadcast": {"sizes": "broadcast_sizes"},
    "broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "dynamic_broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "dynamic_iota": {"dim": "iota_dimension"},
    "dynamic_slice": {"sizes": "slice_sizes"},
    "fft": {"type": "fft_type", "length": "fft_length"},
    "iota": {"dim": "iota_dimension"},
    "pad": {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"},
    "rng": {"distribution": "rng_distribution"},
    "rng_bit_generator": {"algorithm": "rng_algorithm"},
    "transpose": {"dims": "permutation"},
}
# The attributes that the pretty form writes with no keyword, in order.
_POSITIONAL = {
    "call": ("callee",),
    "compare": ("comparison_direction", "compare_type"),
    "composite": ("name",),
    "custom_call": ("call_target_name",),
    "get_tuple_element": ("index",),
}


class OperationParser(AttributeParser):
    """Resolves every use of a value as it reads, and notes which regions capture it."""

    def __init__(self, source: Source, known: Collection[str]) -> None:
        super().__init__(source)
        self._known = known
        self._kinds: dict[str, str] = {}
        self._values: dict[str, Sequence[Value]] = {}  # inner regions' names come last
        self._open: list[Region] = []
        self._lines: dict[tuple[str, str, str], tuple[Operation, list[Shape]]] = {}

    def _attribute_clause(self, into: Attributes) -> None:
        if self.accept("attributes"):
            self.fields("{", into)

    # Regions and values

    def _region(self, arguments: list[Value] | None = None) -> Region:
        region, outer_names = Region(self.here()), len(self._values)
        if len(self._open) >= limits.CALL_DEPTH:
            raise LimitError(f"regions nest deeper than the limit of {limits.CALL_DEPTH}", location=self.here())
        make_room(len(self._open) + 1)
        self.expect("{")
        outer_brackets, self.open_brackets = self.open_brackets, 0  # regions have a limit of their own
        if self.match(BLOCK):
            if self.at("("):
                arguments = self.items("(", self._argument)
            self.expect(":")
        self._open.append(region)
        region.arguments = arguments or []
        for value in region.arguments:
            if any(leaf is ANY_SHAPE for _, leaf in value.shape.leaves()):
                raise unbounded(region.location)
            self._define(value.name, [value], region.location)
        while (operation := self._operation()).kind != "return":
            region.operations.append(operation)
        region.returned = operation.operands
        self.expect("}")
        self.open_brackets = outer_brackets
        self._open.pop()
        while len(self._values) > outer_names:
            self._values.popitem()
        return region

    def _typed_name(self) -> Value:
        name = self.need(_VALUE, "an argument's name")[1]
        self.expect(":")
        return Value(self.type(), len(self._open) + 1, name=name)

    def _argument(self) -> Value:
        value = self._typed_name()
        value.origin = self.origin()
        return value

    def _define(self, name: str, values: Sequence[Value], location: Location) -> None:
        if name in self._values:
            raise ParseError(f"{name} is defined twice", location=location)
        self._values[name] = values

    def _use(self) -> Value:
        return self._resolve(self.need(_VALUE, "a value"))

    def _resolve(self, use: re.Match[str]) -> Value:
        values, index = self._values.get(use[1], ()), int(use[2] or 0)
        if index >= len(values):
            problem = f"has no result {index}" if values else "is not defined"
            raise ParseError(f"{use[1]} {problem}", location=Location(self.source, use.start(), len(use[1])))
        value = values[index]
        for region in self._open[value.depth :]:
            region.captured[value] = None
        return value

    # Operations

    def _operation(self) -> Operation:
        """Most lines repeat an earlier one but for the names of their values, and are not parsed again."""
        line = _LINE.match(self.text, self.position)
        if not line:
            return self._new_operation()
        key = line["name"], _OPERAND.sub("%", line["operands"]), line["rest"]
        if key not in self._lines:
            op = self._new_operation()
            if self.position == line.end() and not op.regions and op.origin == line["origin"]:
                self._lines[key] = op, [x.shape for x in op.operands]
            return op
        model, inputs = self._lines[key]
        operands = [self._resolve(use) for use in _OPERAND.finditer(self.text, *line.span("operands"))]
        if [x.shape for x in operands] != inputs:
            return self._new_operation()
        location = Location(self.source, line.start("name"), len(model.name))
        op = Operation(model.name, model.kind, location, model.attributes, operands, [], [], line["origin"])
        op.results.append(Value(model.results[0].shape, len(self._open), op))
        self._define(line["result"], op.results, location)
        self.position = line.end()
        return op

    def _new_operation(self) -> Operation:
        names: list[re.Match[str]] = []
        while result := self.match(_RESULT):
            names.append(result)
            if result[3] == "=":
                break
        found = self.need(OP_NAME, "an operation" if names else "an operation or a return")
        name, count = found[1] or found[2], sum(int(result[2] or 1) for result in names)
        location = Location(self.source, found.start(), len(name) + (0 if found[1] else 2))
        op = Operation(name, self._kinds.get(name) or self._kind(name, location), location, Attributes())
        inputs, shapes = self._signature(op, bool(found[1]), count)
        op.origin = self.origin()
        if names and count != len(shapes):
            raise ParseError(f"{name} has {len(shapes)} result types for {count} names", location=location)
        self._check_operand_types(op, inputs)
        op.results = [Value(shape, len(self._open), op) for shape in shapes]
        first = 0
        for result in names:
            last = first + int(result[2] or 1)
            self._define(result[1], op.results[first:last], location)
            first = last
        return op

    def _signature(self, op: Operation, is_pretty: bool, count: int) -> Signature:
        """Read into `op` all that follows its name, up to its location."""
        return self._pretty(op, count) if is_pretty else self._generic(op)

    def _kind(self, name: str, location: Location) -> str:
        dialect, _, short = name.partition(".")
        kind = short if dialect in _DIALECTS else name if name.startswith(("sdy.", *SIZE_DIALECTS)) else ""
        kind = _OTHER_SPELLINGS.get(name, kind)
        if kind != "return" and kind not in self._known:
            close = difflib.get_close_matches(kind or name, list(self._known), 1, 0.75)
            remedy = f"did you mean {close[0]}?" if close and kind else "convert the program to StableHLO ops first"
            raise UnsupportedError(f"op {name} is not supported", location=location, remedy=remedy)
        self._kinds[name] = kind
        return kind

    def _check_operand_types(self, op: Operation, inputs: list[Shape]) -> None:
        has = [x.shape for x in op.operands]
        if has != inputs and not Shape.tuple_of(has).compatible(Shape.tuple_of(inputs)):
            problem = f"{op.name} declares operands {Shape.tuple_of(inputs)}, but is given {Shape.tuple_of(has)}"
            raise ShapeError(problem, location=op.location)

    def _generic(self, op: Operation) -> Signature:
        op.operands = self._generic_head(op.attributes)
        if self.at("("):
            op.regions = self.items("(", self._region)
        return self._generic_tail(op.attributes)

    def _generic_head(self, attributes: Attributes) -> list[Value]:
        operands = self.items("(", self._use)
        if self.accept("<"):
            self.fields("{", attributes)
            self.expect(">")
        return operands

    def _generic_tail(self, attributes: Attributes) -> Signature:
        if self.at("{"):
            self.fields("{", attributes)
        self.expect(":")
        return self.signature()

    # The pretty form

    def _pretty(self, op: Operation, count: int) -> Signature:
        match op.kind:
            case "constant":
                return self._constant(op)
            case "return" if not self.at("%"):
                return Signature([], [])
            case "while":
                return self._while(op)
            case "reduce":
                return self._reduce(op)
            case "scan":
                self._scan(op)
            case kind if kind.startswith("sdy."):
                self._sharding_op(op)
            case _:
                self._clauses(op)
        if self.at("{"):
            self.fields("{", op.attributes)
        if op.kind == "optimization_barrier" and not op.operands:
            self.match(_EMPTY_LIST)
            return Signature([], [])
        self.expect(":")
        listed = self.types()
        if self.accept("->"):
            return Signature(listed, self.types())
        if op.kind == "return":
            return Signature(listed, [])
        results = listed[-max(count, 1) :] if op.kind != "sdy.sharding_group" else []
        return Signature([x.shape for x in op.operands], results)

    def _clauses(self, op: Operation) -> None:
        """Most ops are a run of operands, `keyword = value` pairs and bare values, some in parentheses."""
        attributes, unnamed, parentheses = op.attributes, iter(_POSITIONAL.get(op.kind, ())), 0
        while True:
            if use := self.match(_VALUE):
                op.operands.append(self._resolve(use))
            elif self.at((":", "{")) and not parentheses:
                return
            elif keyword := self.match(_KEYWORD):
                self._keyword(op, keyword[1], Location(self.source, keyword.start(), len(keyword[1])))
            elif self.accept("("):
                parentheses += 1
            elif parentheses and self.accept(")"):
                parentheses -= 1
            elif op.kind == "slice" and self.at("["):
                self._slice_bounds(attributes)
            elif name := next(unnamed, ""):
                attributes.locations[name] = self.here()
                attributes[name] = self.symbol() if name == "call_target_name" else self._bare_value()
            else:
                raise self.expected("')'" if parentheses else "an operand, an attribute or ':'")
            if self.at(","):
                self.move_to(self.position + 1)

    def _bare_value(self) -> object:
        if self.accept("["):
            index = self.integer()
            self.expect("]")
            return index
        return self.attribute() if self.at(("@", '"')) else self.word()

    def _keyword(self, op: Operation, keyword: str, location: Location) -> None:
        attributes = op.attributes
        if keyword in ("batching_dims", "contracting_dims"):
            role = keyword.removesuffix("dims") + "dimensions"
            attributes[f"lhs_{role}"] = self.items("[", self.integer)
            self.expect("x")
            attributes[f"rhs_{role}"] = self.items("[", self.integer)
        elif keyword == "dim_numbers":
            attributes["dimension_numbers"] = self.conv_labels()
        elif keyword == "window":
            window = self.fields("{", Attributes())
            for name, value in window.items():
                if name not in _WINDOW:
                    raise ParseError(f"a window has no {name}", location=window.locations[name])
                attributes[_WINDOW[name]], attributes.locations[_WINDOW[name]] = value, window.locations[name]
        elif keyword == "format":
            if not (bits := _FORMAT.fullmatch(self.word())):
                raise ParseError("expected a format such as e5m10", location=location)
            attributes.update(exponent_bits=int(bits[1]), mantissa_bits=int(bits[2]))
        else:
            name = _KEYWORDS.get(op.kind, _KEYWORDS[""]).get(keyword, keyword)
            attributes.locations[name] = location
            attributes[name] = self.fields("<", Attributes()) if self.at("<") else self.attribute()

    def _slice_bounds(self, attributes: Attributes) -> None:
        def bounds() -> tuple[int, int, int]:
            start = self.integer()
            self.expect(":")
            return start, self.integer(), self.integer() if self.accept(":") else 1

        rows = self.items("[", bounds)
        for column, name in enumerate(("start_indices", "limit_indices", "strides")):
            attributes[name] = [row[column] for row in rows]

    def _constant(self, op: Operation) -> Signature:
        if self.at("("):
            return self._generic(op)
        if self.at("{"):
            self.fields("{", op.attributes)
        op.attributes.locations["value"] = self.here()
        op.attributes["value"] = self.attribute()
        return Signature([], [op.attributes.typed("value", Dense).shape])

    def _while(self, op: Operation) -> Signature:
        def binding() -> str:
            name = self.need(_VALUE, "a loop variable")[1]
            self.expect("=")
            op.operands.append(self._use())
            return name

        names = self.items("(", binding)
        shapes = self.types() if self.accept(":") else []
        self._check_operand_types(op, shapes)
        self._attribute_clause(op.attributes)
        for keyword in ("cond", "do"):
            self.expect(keyword)
            depth = len(self._open) + 1
            op.regions.append(self._region([Value(s, depth, name=n) for n, s in zip(names, shapes, strict=True)]))
        return Signature(shapes, shapes)

    def _reduce(self, op: Operation) -> Signature:
        initials = []
        while self.accept("("):
            op.operands.append(self._use())
            self.expect("init")
            self.expect(":")
            initials.append(self._use())
            self.expect(")")
            self.accept(",")
        op.operands += initials
        location, applied = self.here(), self.word() if self.accept("applies") else ""
        for keyword in ("across", "dimensions", "="):
            self.expect(keyword)
        op.attributes["dimensions"] = self.items("[", self.integer)
        signature = self._generic_tail(op.attributes)
        if applied and signature.results:
            op.regions = [self._region_of_one_op(applied, Shape(signature.results[0].dtype), location)]
            return signature
        self.expect("reducer")
        pairs = []
        while self.at("("):
            pairs.append(self.items("(", self._argument))
        op.regions = [self._region([x for pair in pairs for x in pair[:1]] + [x for pair in pairs for x in pair[1:]])]
        return signature

    def _region_of_one_op(self, name: str, scalar: Shape, location: Location) -> Region:
        depth = len(self._open) + 1
        arguments = [Value(scalar, depth), Value(scalar, depth)]
        op = Operation(name, self._kind(name, location), location, Attributes(), arguments)
        if op.kind == "return":
            raise ParseError("expected an op with two operands", location=location)
        op.results = [Value(scalar, depth, op)]
        return Region(location, arguments, [op], op.results)

    def _scan(self, op: Operation) -> None:
        op.operands = self.items("(", self._use)
        self.expect("inits")
        op.operands += self.items("(", self._use)
        while keyword := self.match(_KEYWORD):
            op.attributes[keyword[1]] = self.attribute()
        self._attribute_clause(op.attributes)
        op.regions = [self._region()]

    def _sharding_op(self, op: Operation) -> None:
        """The shardings of a body are kept as text, and the others passed over."""
        if self.at("<"):
            self.skip_brackets()
        has_body = self.at("(")
        op.operands = self.items("(", self._use) if has_body else [self._use()]
        start = self.position
        while self.match(_KEYWORD) or self.at("<"):
            if self.at(("<", "[", "{")):
                self.skip_brackets()
            else:
                self.attribute()
        if has_body:
            op.attributes["shardings"] = self.text[start : self.position]
            op.regions = [self._region(self.items("(", self._argument))]
