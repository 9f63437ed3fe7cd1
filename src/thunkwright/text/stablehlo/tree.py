"""What the parser makes of the text: operations, their values, regions and attributes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from thunkwright.errors import Location, ParseError
from thunkwright.ir import Shape
from thunkwright.text.stablehlo.dense import Dense

T = TypeVar("T")


class Symbol(NamedTuple):
    """A reference to a function or a mesh."""

    name: str
    location: Location


class Signature(NamedTuple):
    inputs: list[Shape]
    results: list[Shape]


class Origin(NamedTuple):
    """The part of a `loc(...)` that HLO's metadata can hold."""

    op_type: str = ""
    op_name: str = ""
    file: str = ""
    line: int = 0


_KINDS = {
    int: "an integer", float: "a number", bool: "true or false", str: "a name or a string", list: "a list",
    Symbol: "a function's name", Dense: "a dense<...> constant", Signature: "a function type",
}  # fmt: skip


class Attributes(dict[str, Any]):
    """Attribute values by name, with accessors that check their kind. With no default, an attribute is required."""

    __slots__ = ("locations", "text")

    def __init__(self) -> None:
        self.locations: dict[str, Location] = {}
        self.text = ""  # a dictionary as it was written

    def wrong(self, name: str, wanted: str) -> ParseError:
        problem = "must be" if name in self else "is missing; it should be"
        return ParseError(f"attribute {name} {problem} {wanted}", location=self.locations.get(name))

    def typed(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.get(name, default)
        if type(value) is not kind:
            raise self.wrong(name, _KINDS.get(kind, "of another kind"))
        return value

    def listed(self, name: str, kind: type[T]) -> list[T]:
        """A list, which is empty if it is absent."""
        values = self.typed(name, list, [])
        if not all(type(value) is kind for value in values):
            raise self.wrong(name, f"a list in which each is {_KINDS.get(kind, 'a set of fields')}")
        return values

    def flag(self, name: str) -> bool:
        return self.typed(name, bool, False)

    def integers(self, name: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """From a list, an `array<i64: ...>` or a `dense<...>`. Pairs are flattened."""
        if name not in self and default is not None:
            return default
        values = self.get(name)
        if isinstance(values, Dense):
            return values.integers()
        if type(values) is list:
            flat = [value for entry in values for value in (entry if type(entry) is list else (entry,))]
            if all(isinstance(value, int) for value in flat):
                return tuple(map(int, flat))
        raise self.wrong(name, "a list of integers")

    def rows(self, *names: str) -> tuple[Any, ...]:
        """Several lists of the same length, as one tuple per position."""
        columns = [self.integers(name) for name in names]
        for name, column in zip(names, columns, strict=True):
            if len(column) != len(columns[0]):
                raise self.wrong(name, f"as long as {names[0]}")
        return tuple(zip(*columns, strict=True))

    def choice(self, name: str, choices: dict[Any, T], default: object = None) -> T:
        value = self.get(name, default)
        if not isinstance(value, str | int) or value not in choices:
            raise self.wrong(name, f"one of {', '.join(map(str, choices))}")
        return choices[value]

    def group(self, name: str) -> "Attributes":
        """The fields of a nested attribute. The pretty form writes them among the op's own."""
        return self.typed(name, Attributes, self)


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    depth: int  # how many regions enclose its definition
    definition: "Operation | None" = None  # None for a region's argument
    name: str = ""
    origin: Origin | str | None = None  # of an argument, which is where JAX writes its name


@dataclass(eq=False, slots=True)
class Region:
    location: Location
    arguments: list[Value] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)
    returned: list[Value] = field(default_factory=list)
    captured: dict[Value, None] = field(default_factory=dict)  # used here or further in, but defined further out


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    kind: str  # the name without its dialect
    location: Location
    attributes: Attributes
    operands: list[Value] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    origin: Origin | str | None = None  # a string names an alias, which may be defined later in the text


class Function(NamedTuple):
    name: str
    attributes: Attributes
    body: Region
    references: list[Symbol]


@dataclass(slots=True)
class Program:
    start: Location
    attributes: Attributes = field(default_factory=Attributes)
    functions: dict[str, Function] = field(default_factory=dict)
    meshes: dict[str, str] = field(default_factory=dict)  # as written
    origins: dict[str, Origin] = field(default_factory=dict)
    resources: dict[str, Location] = field(default_factory=dict)  # the string of each `dense_resource`
