"""The grammar of types, attributes and locations."""

import math
import re
from typing import Any

import numpy as np

from thunkwright.errors import LimitError, Location, ParseError, Source, UnsupportedError
from thunkwright.ir import DType, Shape, dtypes
from thunkwright.ir.ops import ConvLabels
from thunkwright.text import limits
from thunkwright.text.sources import is_installed
from thunkwright.text.stablehlo.dense import Dense
from thunkwright.text.stablehlo.scanner import NAME, SPACE, STRING, Scanner, token, unquote
from thunkwright.text.stablehlo.tree import Attributes, Origin, Program, Signature, Symbol

_ELEMENT_TYPES = {"i1": dtypes.PRED, "index": dtypes.S64, "complex<f32>": dtypes.C64, "complex<f64>": dtypes.C128}
for _dtype in dtypes.BY_NAME.values():
    if _dtype.is_float:
        _ELEMENT_TYPES[re.sub("e.*", lambda layout: layout[0].upper(), _dtype.name)] = _dtype
    elif _dtype.is_integer:
        for _prefix in ("i", "si") if _dtype.kind == "signed" else ("ui",):
            _ELEMENT_TYPES[f"{_prefix}{_dtype.bits}"] = _dtype

_PLAIN_TENSOR = token(r"(tensor<\w+(?:<f\d\d>)?>)")
_EXTENT_TENSOR = token(r"tensor<\?xindex>")
_DIMENSION = token(r"(\d{1,20}|\?|\*)\s*x")
_ELEMENT_TYPE = token(r"complex\s*<\s*\w+\s*>|!?[\w.]+")
_REAL = r"-?\d{1,400}\.\d*(?:[eE][-+]?\d+)?"
_COMPLEX = token(rf"<\s*:\s*f\d+\s+({_REAL})\s*,\s*({_REAL})\s*>")
_NUMBER = token(
    rf"(?:(0x[0-9a-fA-F]{{1,32}})|({_REAL})|(-?\d{{1,40}}))(?![\w.])"
    r"(?:\s*:\s*([su]?i\d+|[bt]?f\d\w*|index)\b)?"
)
_KEY = token(f"({NAME}|{STRING})")
_DIALECT_NAME = token(f"#({NAME})")
_ENUM = token(rf"<{SPACE}(?:\w+\s+)?(\w+){SPACE}>")
_DENSE_BODY = re.compile(r"[^>/]*+(?://[^\n]*+[^>/]*+)*+")
_LOCATION_ALIAS = token(r"loc\(#([\w.$]+)\)")
_LINE = token(r":\s*(\d{1,20})(?:\s*:\s*\d+)?(?:\s+to\s+\d*\s*:\s*\d+)?")
_LABEL = token(r"[a-z]|\d{1,4}")
_DIALECTS = ("stablehlo", "mhlo", "chlo")
_STRUCTS = (
    "gather", "scatter", "dot", "ragged_dot", "dot_algorithm", "channel_handle", "output_operand_alias",
    "type_extensions", "axis_ref", "replica_group_mesh_axes",
)  # fmt: skip
_NO_ORIGIN = Origin()

# A vector of sizes whose type does not say how many. The op that makes it does.
ANY_SHAPE = Shape(dtypes.S64, (0,), dynamic=(0,))
_OTHER_TYPES = {name: Shape(dtype) for name, dtype in _ELEMENT_TYPES.items()} | {
    "!stablehlo.token": Shape(dtypes.TOKEN),
    "!mhlo.token": Shape(dtypes.TOKEN),
    "!shape.shape": ANY_SHAPE,
    "!shape.size": Shape(dtypes.S64),
    "!shape.witness": Shape(dtypes.PRED),
}


def unbounded(location: Location) -> UnsupportedError:
    return UnsupportedError(
        "a dynamic dimension with no bound is not supported",
        location=location,
        remedy="export the program with static shapes, or refine them with stablehlo-opt",
    )


class AttributeParser(Scanner):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.parsed = Program(self.here())
        self.references: list[Symbol] = []
        self._aliases: dict[str, Any] = {}
        self._shapes: dict[str, Shape] = {}

    def alias_definition(self) -> None:
        """`#name = attribute`, `#name = loc(...)` or `!name = type`."""
        if self.accept("!"):
            name = self.word()
            self.expect("=")
            if self.at("tuple"):  # aliases of aliases could describe a tuple of any size in a few lines
                raise UnsupportedError("an alias of a tuple type is not supported", location=self.here())
            self._shapes[f"!{name}"] = self.type()
            return
        name = self.need(_DIALECT_NAME, "an alias")[1]
        self.expect("=")
        if self.at("loc"):
            self.parsed.origins[name] = self._resolved(self.origin())
        else:
            self._aliases[name] = self.attribute()

    # Types

    def type(self) -> Shape:
        start = self.position
        plain = self.match(_PLAIN_TENSOR)
        if plain and (shape := self._shapes.get(plain[1])):
            return shape
        self.position = start
        if self.match(_EXTENT_TENSOR):
            return ANY_SHAPE
        if self.accept("tensor"):
            shape = self._tensor_type(start)
            if plain:
                self._shapes[plain[1]] = shape
            return shape
        if self.accept("tuple"):
            return Shape.tuple_of(self.items("<", self.type))
        name = self.need(_ELEMENT_TYPE, "a type")[0].split()[0]
        if name in _OTHER_TYPES:
            return _OTHER_TYPES[name]
        if name in self._shapes:
            return self._shapes[name]
        self.position = start
        raise self.expected("a tensor, tuple, token or scalar type")

    def types(self) -> list[Shape]:
        """A list of types, with or without parentheses."""
        if self.at("("):
            return self.items("(", self.type)
        found = [self.type()]
        while self.accept(","):
            found.append(self.type())
        return found

    def signature(self) -> Signature:
        inputs = self.items("(", self.type)
        self.expect("->")
        return Signature(inputs, self.items("(", self.type) if self.at("(") else [self.type()])

    def _tensor_type(self, start: int) -> Shape:
        self.descend("<")
        sizes = []
        while found := self.match(_DIMENSION):
            sizes.append(found[1])
        dtype = self._element_type()
        encoding = self.attribute() if self.accept(",") else Attributes()
        if not isinstance(encoding, Attributes):
            raise UnsupportedError("only bounds may follow a tensor's element type", location=self.since(start))
        self.expect(">")
        self.ascend()
        bounds = encoding.typed("bounds", list, [None] * len(sizes))
        if len(bounds) != len(sizes):
            raise ParseError("this type needs one bound per dimension", location=self.since(start))
        dims = tuple(int(size) if size.isdigit() else bound for size, bound in zip(sizes, bounds, strict=True))
        if not all(type(size) is int and size >= 0 for size in dims):
            raise unbounded(self.since(start))
        if len(dims) > limits.RANK:
            raise LimitError(f"rank {len(dims)} is over the limit of {limits.RANK}", location=self.since(start))
        if math.prod(filter(None, dims)) > limits.ELEMENTS:
            raise LimitError(f"this array is over the limit of {limits.ELEMENTS} elements", location=self.since(start))
        return Shape(dtype, dims, dynamic=tuple(d for d, size in enumerate(sizes) if size == "?"))

    def _element_type(self) -> DType:
        if self.at("!quant."):
            raise UnsupportedError(
                "quantized types are not supported",
                location=self.here(),
                remedy="turn them into integer arithmetic with stablehlo-opt --stablehlo-legalize-quant-to-math",
            )
        location = self.here()
        name = "".join(self.need(_ELEMENT_TYPE, "an element type")[0].partition("//")[0].split())
        if name not in _ELEMENT_TYPES:
            raise UnsupportedError(f"element type {name} is not supported", location=location)
        return _ELEMENT_TYPES[name]

    # Attributes

    def attribute(self) -> Any:
        """Enumerations become strings. What no rule reads becomes None."""
        if number := self.match(_NUMBER):
            return self.typed(_number(*number.groups()), _ELEMENT_TYPES.get(number[4]))
        match self.text[self.position : self.position + 1]:
            case "[":
                return self.items("[", self.attribute)
            case "{":
                return self.fields("{", Attributes())
            case '"':
                return self.string()
            case "#":
                return self._dialect_attribute()
            case "@":
                location = self.here()
                self.references.append(Symbol(self.symbol(), location))
                return self.references[-1]
            case "(":
                return self.signature()
            case "?":
                return self.expect("?")
        word = self.word("an attribute's value")
        if not self.at(("<", "(")):
            return {"true": True, "false": False}.get(word, word)
        if word in ("dense", "dense_resource"):
            return self._dense(word == "dense_resource")
        return self._array() if word == "array" else self.skip_brackets()

    def fields(self, opener: str, into: Attributes) -> Attributes:
        """`name = value` pairs in brackets. A name alone is true."""

        def field() -> None:
            start, name = self.position, self.need(_KEY, "an attribute's name")[1]
            location = Location(self.source, start, len(name))
            name = unquote(name) if name[0] == '"' else name
            into.locations[name] = location
            into[name] = self.attribute() if self.accept("=") else True

        start = self.position
        self.items(opener, field)
        into.text = self.text[start : self.position]
        return into

    def conv_labels(self) -> ConvLabels:
        """`[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]`"""
        x = self._labels("bf")
        self.expect("x")
        kernel = self._labels("oi")
        self.expect("->")
        return ConvLabels(x, kernel, self._labels("bf"))

    def _labels(self, letters: str) -> tuple[int, ...]:
        start = self.position
        labels = self.items("[", lambda: self.need(_LABEL, "a dimension's label")[0].split()[0])
        roles = [*letters, *map(str, range(len(labels) - 2))]
        if sorted(labels) != sorted(roles):
            raise ParseError(f"expected each of {', '.join(roles)} once", location=self.since(start))
        return tuple(map(labels.index, roles))

    def _dialect_attribute(self) -> Any:
        location, name = self.here(), self.need(_DIALECT_NAME, "an attribute's name")[1]
        if not self.at("<"):
            if name not in self._aliases and name not in self.parsed.origins and "." not in name:
                raise ParseError(f"alias #{name} is not defined", location=location)
            return self._aliases.get(name)
        dialect, _, kind = name.partition(".")
        if name == "complex.number":
            return self._complex_number()
        if dialect not in _DIALECTS:
            return self.skip_brackets()
        if kind in _STRUCTS:
            return self.fields("<", Attributes())
        if kind == "bounds":
            encoding = Attributes()
            encoding["bounds"] = self.items("<", self.attribute)
            return encoding
        if kind == "conv":
            self.expect("<")
            labels = self._raw_conv_labels() if self.at("raw") else self.conv_labels()
            self.expect(">")
            return labels
        enum = self.match(_ENUM)
        return enum[1] if enum else self.skip_brackets()

    def _raw_conv_labels(self) -> ConvLabels:
        self.expect("raw")
        raw = Attributes()
        while not self.at(">"):
            name = self.word()
            self.expect("=")
            raw[name] = self.items("[", self.integer) if self.at("[") else self.integer()
            self.accept(",")

        def role(array: str, *named: str) -> tuple[int, ...]:
            firsts = [raw.typed(f"{array}_{name}_dimension", int, 0) for name in named]
            return (*firsts, *raw.integers(f"{array}_spatial_dimensions", ()))

        kernel = role("kernel", "output_feature", "input_feature")
        return ConvLabels(role("input", "batch", "feature"), kernel, role("output", "batch", "feature"))

    def _complex_number(self) -> complex:
        parts = self.need(_COMPLEX, "a type and two numbers")
        if self.accept(":"):
            self._element_type()
        return complex(float(parts[1]), float(parts[2]))

    def _array(self) -> Any:
        """`array<i64: 1, 2>`"""
        self.descend("<")
        dtype = _ELEMENT_TYPES.get(self.word("an element type"))
        values: list[Any] = []
        while self.accept("," if values else ":"):
            values.append(self.attribute())
        self.expect(">")
        self.ascend()
        return self.typed(values, dtype)

    def typed(self, value: Any, dtype: DType | None) -> Any:
        """A number, or a list of them, with the type that it was written with. Ops' attributes have no use for that."""
        return value

    def _dense(self, is_resource: bool) -> Dense:
        self.expect("<")
        body = self.need(_DENSE_BODY, "values")
        self.expect(">")
        self.expect(":")
        start, shape = self.position, self.type()
        if not shape.is_array or shape.dynamic:
            raise ParseError("a constant needs a tensor type with static sizes", location=self.since(start))
        return Dense(shape, Location(self.source, body.start(), body.end() - body.start()), is_resource)

    # Locations

    def origin(self) -> Origin | str | None:
        """An optional `loc(...)`."""
        if not self.at("loc"):
            return None
        if alias := self.match(_LOCATION_ALIAS):
            return alias[1]
        self.expect("loc")
        return _merged(self.items("(", self._place))

    def _resolved(self, origin: Origin | str | None) -> Origin:
        return origin if isinstance(origin, Origin) else self.parsed.origins.get(origin or "", _NO_ORIGIN)

    def _place(self) -> Origin:
        if alias := self.match(_DIALECT_NAME):
            return self._resolved(alias[1])
        if self.accept("unknown"):
            return _NO_ORIGIN
        if self.accept("callsite"):
            self.descend("(")
            callee = self._place()
            self.expect("at")
            caller = self._place()
            self.expect(")")
            self.ascend()
            best = min(callee, caller, key=lambda origin: (not origin.file, is_installed(origin.file)))
            return Origin(file=best.file, line=best.line)
        if self.accept("fused"):
            if self.at("<"):
                self.skip_brackets()
            return _merged(self.items("[", self._place))
        if not self.at('"'):
            raise self.expected("a location")
        name = self.string()
        if line := self.match(_LINE):
            return Origin(file=name, line=int(line[1]))
        inner = _merged(self.items("(", self._place)) if self.at("(") else _NO_ORIGIN
        return inner._replace(op_type=name[:-1]) if name.endswith(":") else inner._replace(op_name=name)


def _merged(origins: list[Origin]) -> Origin:
    """Each field from the first that has it."""
    if len(origins) == 1:
        return origins[0]
    return Origin._make(next(filter(None, column), column[0]) for column in zip(_NO_ORIGIN, *origins, strict=True))


def _number(hexadecimal: str | None, real: str | None, integer: str | None, type_name: str | None) -> int | float:
    if real:
        return float(real)
    value = int(hexadecimal, 16) if hexadecimal else int(integer or 0)
    dtype = _ELEMENT_TYPES.get(type_name or "")
    if hexadecimal and dtype and dtype.is_float:
        return float(np.array(value % 2**dtype.bits, f"u{dtype.size}").view(dtype.numpy))
    return bool(value) if type_name == "i1" else value
