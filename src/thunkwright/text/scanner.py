"""A cursor over HLO text: spaces, names, numbers, brackets and shapes."""

import math
import re
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar

from thunkwright.errors import LimitError, Location, ParseError, Source, UnsupportedError
from thunkwright.ir import dtypes
from thunkwright.ir.shapes import Layout, Shape
from thunkwright.text import limits

T = TypeVar("T")

COMMENT = r"//[^\n]*+|/\*(?s:.*?)\*/"
SPACE = rf"\s*+(?:(?:{COMMENT})\s*+)*+"
NAME = r"[A-Za-z_][\w.-]*+"
STRING = r'"[^"\\]*+(?:\\[\s\S][^"\\]*+)*+"'
ARRAY_SHAPE = r"\w++\[[^\]\n]*+\](?:\{[^{}\n]*+\})?"

_SPACE = re.compile(SPACE)
_NAME = re.compile(rf"%?({NAME})")
_STRING = re.compile(STRING)
_INTEGER = re.compile(r"-?[0-9]{1,19}(?![0-9.])")
_WORD = re.compile(r"[%\w.+-]{1,40}|\S")
_ARRAY_SHAPE = re.compile(ARRAY_SHAPE + r"(?!\s*\{[\d:])")
_SHAPE = re.compile(_ARRAY_SHAPE.pattern + r"|\((?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+\)")
_LAYOUT_START = re.compile(r"\{(?!\s*(%|ROOT\b|[\w.-]+\s*=))|\s+\{(?=[\d:])")  # and not a computation's body
_LAYOUT_FIELD = re.compile(r"([A-Z]+|[#*])(?=\()")
_BRACKET_OR_HIDING = re.compile(rf'[(){{}}\[\]]|{STRING}|{COMMENT}|"|\n[ \t]*+(?:ROOT )?%?{NAME} = \(*\w+\[')
_PLAIN = re.compile(r'(?:[^\s,"(){}\[\]/]|/(?![/*]))*+')
# A value goes on after a space only as in `literal=s32[2] {1,2}` and `replica_groups=mesh['x'=2] {'x'}`.
_VALUE_GOES_ON = re.compile(r"(?<=[\]})])[ \t]+(?=[{(\d-]|(?:true|false|nan|inf)\b)")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

CUT_OFF = "the text ends too early: is the file cut off?"


def suggest(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches  # slow to import, and only errors need it

    return "".join(f"did you mean {match}?" for match in get_close_matches(word, list(known), n=1))


class Scanner:
    """Every method skips spaces and comments first, and leaves `pos` just after what it read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.text = source.text
        self.pos = 0
        self.shapes: dict[str, Shape] = {}  # by their text, so that each is read once

    def skip(self) -> int:
        if space := _SPACE.match(self.text, self.pos):
            self.pos = space.end()
        return self.pos

    def since(self, start: int) -> Location:
        return Location(self.source, start, max(1, self.pos - start))

    def fail(self, message: str, start: int, remedy: str = "") -> NoReturn:
        raise ParseError(message, location=self.since(start), remedy=remedy)

    def expected(self, what: str, remedy: str = "") -> NoReturn:
        found = _WORD.match(self.text, start := self.skip())
        if not found:
            self.pos = len(self.text.rstrip())
            self.fail(f"expected {what}, but {CUT_OFF}", self.pos)
        if self.text.startswith("/*", start):
            self.fail(f"this comment is never closed, so {CUT_OFF}", start)
        self.pos = found.end()
        self.fail(f"expected {what}, but found {found[0]!r}", start, remedy)

    def at(self, token: str | tuple[str, ...]) -> bool:
        return self.text.startswith(token, self.skip())

    def accept(self, token: str) -> bool:
        found = self.text.startswith(token, self.pos) or self.at(token)
        if found:
            self.pos += len(token)
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.expected(repr(token))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.skip()):
            self.pos = found.end()
        return found

    def need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        return self.match(pattern) or self.expected(what)

    def name(self, what: str = "a name") -> str:
        return self.need(_NAME, what)[1]

    def integer(self) -> int:
        return int(self.need(_INTEGER, "an integer")[0])

    def string(self) -> str:
        """A quoted string, as written."""
        if not self.at('"'):
            self.expected("a quoted string")
        found = self.match(_STRING) or self.fail(f"this string is never closed, so {CUT_OFF}", self.pos)
        return found[0]

    def listed(self, item: Callable[[], T], brackets: str = "{}") -> tuple[T, ...]:
        self.expect(brackets[0])
        items: list[T] = []
        while not self.accept(brackets[1]):
            if items and not self.accept(","):
                self.expected(f"',' or {brackets[1]!r}")
            items.append(item())
        return tuple(items)

    def bracketed(self) -> str:
        """From the opening bracket at the cursor to its partner, as written."""
        start = self.skip()
        opened: list[int] = []
        for found in _BRACKET_OR_HIDING.finditer(self.text, start):
            token = found[0]
            if token in _CLOSERS:
                opened.append(found.start())
            elif token == _CLOSERS[self.text[opened[-1]]]:
                opened.pop()
                if not opened:
                    self.pos = found.end()
                    return self.text[start : self.pos]
            elif token == '"':
                self.fail(f"this string is never closed, so {CUT_OFF}", found.start())
            elif token[0] in ")]}\n":  # another kind of bracket, or the next instruction
                self.fail(f"this {self.text[opened[-1]]!r} is never closed", opened[-1])
        raise ParseError(f"this bracket is never closed, so {CUT_OFF}", location=self.since(opened[-1]))

    def raw_value(self) -> str:
        """The value of an attribute that we do not interpret, as written."""
        start, text = self.skip(), self.text
        while True:
            if plain := _PLAIN.match(text, self.pos):
                self.pos = plain.end()
            if text.startswith('"', self.pos):
                self.string()
            elif text.startswith(("(", "[", "{"), self.pos):
                self.bracketed()
            elif more := _VALUE_GOES_ON.match(text, self.pos):
                self.pos = more.end()
            else:
                return text[start : self.pos] or self.expected("a value")

    def shape(self, depth: int = 0) -> Shape:
        start = self.skip()
        found = (_ARRAY_SHAPE if depth else _SHAPE).match(self.text, start)
        if found and (known := self.shapes.get(found[0])):
            self.pos = found.end()
            return known
        if self.text.startswith("(", start):
            if depth >= limits.NESTING:
                raise LimitError(f"tuples nest deeper than the limit of {limits.NESTING}", location=self.since(start))
            shape = Shape.tuple_of(self.listed(lambda: self.shape(depth + 1), "()"))
        elif self.accept("b("):  # a buffer, which only XLA's own custom calls can use
            shape = Shape(dtypes.OPAQUE, elements=(self._array_shape(self.skip()),))
            self.expect(")")
        else:
            shape = self._array_shape(start)
        self.shapes[self.text[start : self.pos]] = shape
        return shape

    def _array_shape(self, start: int) -> Shape:
        name = self.name("a shape")
        dtype = dtypes.BY_NAME.get(name)
        if dtype is None or dtype is dtypes.TUPLE:
            self.fail(f"{name} is not an element type that thunkwright knows", start, suggest(name, dtypes.BY_NAME))
        entries = self.listed(self._dimension, "[]")
        dims = tuple(size for size, _ in entries)
        if len(dims) > limits.RANK:
            raise LimitError(f"rank {len(dims)} is over the limit of {limits.RANK}", location=self.since(start))
        if math.prod(filter(None, dims)) > limits.ELEMENTS:
            raise LimitError(f"this array is over the limit of {limits.ELEMENTS} elements", location=self.since(start))
        if dims and dtype is dtypes.TOKEN:
            self.fail("a token has no dimensions", start, "write token[]")
        layout = self._layout(len(dims)) if _LAYOUT_START.match(self.text, self.pos) else None
        return Shape(dtype, dims, layout, dynamic=tuple(d for d, (_, bound) in enumerate(entries) if bound))

    def _dimension(self) -> tuple[int, bool]:
        start = self.skip()
        if self.accept("?"):
            remedy = "give it a size, or a bound such as <=128"
            raise UnsupportedError("this dimension is unbounded", location=self.since(start), remedy=remedy)
        is_bound = self.accept("<=")
        if (size := self.integer()) < 0:
            self.fail("a dimension cannot be negative", start)
        return size, is_bound

    def _layout(self, rank: int) -> Layout | None:
        start = self.skip()
        self.pos += 1
        order: list[int] = []
        while not self.at((":", "}")):
            if order:
                self.expect(",")
            order.append(self.integer())
        layout = Layout(tuple(order))
        if self.accept(":"):
            while field := self.match(_LAYOUT_FIELD):
                layout = self._layout_field(layout, field[1])
        self.expect("}")
        if sorted(order) != list(range(rank)):
            self.fail(f"this layout does not fit an array of rank {rank}", start, "list each dimension exactly once")
        return None if layout == Layout(()) else layout

    def _layout_field(self, layout: Layout, field: str) -> Layout:
        if field == "T":
            while self.at("("):
                tile = self.listed(lambda: -1 if self.accept("*") else self.integer(), "()")
                layout = layout._replace(tiles=(*layout.tiles, tile))
            return layout
        if field in ("E", "S"):
            self.expect("(")
            number = self.integer()
            self.expect(")")
            return layout._replace(element_bits=number) if field == "E" else layout._replace(memory_space=number)
        while self.at("("):
            field += self.bracketed()
        return layout._replace(other=layout.other + field)
