"""A cursor over MLIR text. It always rests on the start of a token, or on the end of the text."""

import re
from collections.abc import Callable
from typing import TypeVar

from thunkwright.errors import LimitError, Location, ParseError, Source
from thunkwright.text import limits

T = TypeVar("T")

SPACE = r"\s*+(?://[^\n]*+\s*+)*+"
STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
NAME = r"[A-Za-z_][\w.$]*+"


def token(pattern: str) -> re.Pattern[str]:
    """A pattern that also takes the space and comments after it."""
    return re.compile(f"(?:{pattern}){SPACE}", re.ASCII)


_SPACE = token("")
_STRING = token(f"({STRING})")
_WORD = token(f"({NAME})")
_INTEGER = token(r"(-?\d{1,20})(?!\d)")
_SYMBOL = token(f"@({NAME}|{STRING})")
_FOUND = re.compile(r"[%@#!^]?[\w.$]{1,40}|.", re.DOTALL)
_BRACKET = re.compile(rf'{STRING}|//[^\n]*|->|[<>]=|[][(){{}}<>"]')
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)", re.DOTALL)


def unquote(literal: str) -> str:
    """The value of a string literal. Bytes that are not UTF-8 are kept as surrogates."""
    body = literal[1:-1]
    if body.isascii() and "\\" not in body:
        return body
    return _ESCAPE.sub(_unescape, body.encode(errors="surrogatepass")).decode(errors="surrogateescape")


def _unescape(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)


class Scanner:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.text = source.text
        self.position = 0
        self.open_brackets = 0
        self.match(_SPACE)

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def at(self, literal: str | tuple[str, ...]) -> bool:
        return self.text.startswith(literal, self.position)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self.expected(what)

    def accept(self, literal: str) -> bool:
        if not self.text.startswith(literal, self.position):
            return False
        self.move_to(self.position + len(literal))
        return True

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise self.expected(f"'{literal}'")

    def move_to(self, position: int) -> None:
        self.position = position
        self.match(_SPACE)

    def word(self, what: str = "a name") -> str:
        return self.need(_WORD, what)[1]

    def integer(self) -> int:
        return int(self.need(_INTEGER, "an integer")[1])

    def string(self) -> str:
        return unquote(self.need(_STRING, "a string in double quotes")[1])

    def symbol(self) -> str:
        name = self.need(_SYMBOL, "a name that starts with @")[1]
        return unquote(name) if name[0] == '"' else name

    def items(self, opener: str, item: Callable[[], T]) -> list[T]:
        """A bracketed list with commas."""
        self.descend(opener)
        closer, found = _CLOSERS[opener], []
        while not self.accept(closer):
            found.append(item())
            if not self.accept(",") and not self.at(closer):
                raise self.expected(f"',' or '{closer}'")
        self.ascend()
        return found

    def descend(self, opener: str) -> None:
        """Take an opening bracket whose contents are read by recursion."""
        self.open_brackets += 1
        if self.open_brackets > limits.NESTING:
            raise LimitError(f"brackets nest deeper than the limit of {limits.NESTING}", location=self.here())
        self.expect(opener)

    def ascend(self) -> None:
        self.open_brackets -= 1

    def skip_brackets(self) -> None:
        """Pass over a bracket and all that it holds."""
        if not self.at(tuple(_CLOSERS)) or self.at("<="):
            raise self.expected("an opening bracket")
        closers: list[str] = []
        for found in _BRACKET.finditer(self.text, self.position):
            mark = found[0]
            if mark in _CLOSERS:
                closers.append(_CLOSERS[mark])
            elif mark == closers[-1]:
                closers.pop()
            elif len(mark) == 1:
                self.position = found.start()
                raise self.expected(f"'{closers[-1]}'")
            if not closers:
                self.move_to(found.end())
                return
        self.position = len(self.text)
        raise self.expected("a closing bracket")

    def here(self) -> Location:
        found = _FOUND.match(self.text, self.position)
        return Location(self.source, self.position, len(found[0]) if found else 1)

    def since(self, start: int) -> Location:
        return Location(self.source, start, len(self.text[start : self.position].rstrip()))

    def expected(self, what: str) -> ParseError:
        if found := _FOUND.match(self.text, self.position):
            return ParseError(f"expected {what}, found {found[0]!r}", location=self.here())
        return self.cut_off(f"where {what} should follow")

    def cut_off(self, detail: str) -> ParseError:
        return ParseError(
            f"the text is cut off {detail}",
            location=Location(self.source, len(self.text.rstrip())),
            remedy="save or copy the whole file again",
        )
