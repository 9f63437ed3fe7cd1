"""The errors that thunkwright raises on purpose."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Source:
    """A text that was parsed, kept so that errors can quote it."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Location:
    """A stretch of a source. Lines are only counted when an error needs them."""

    source: Source
    offset: int
    length: int = 1

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.offset) + 1

    @property
    def column(self) -> int:
        return self.offset - self.source.text.rfind("\n", 0, self.offset)

    def narrowed(self, attribute: str) -> "Location":
        """The value of `attribute=` within this stretch, or the whole stretch if it has none."""
        pattern = re.compile(rf",\s*{re.escape(attribute)}\s*=\s*(\{{[^{{}}]*\}}|[^\s,]+)")
        found = attribute and pattern.search(self.source.text, self.offset, self.offset + self.length)
        return Location(self.source, found.start(1), len(found[1])) if found else self

    def quote(self, width: int = 100) -> str:
        """The source line, cut to `width` round the place, with carets under it."""
        start = self.offset - self.column + 1
        first = max(start, self.offset - width // 2) if self.column > width - 20 else start
        shown = self.source.text[first : first + width].split("\n")[0].rstrip("\r").replace("\t", " ")
        indent = self.offset - first
        carets = "^" * max(1, min(self.length, len(shown) - indent))
        gutter = str(self.line)
        return f"  {gutter} | {shown}\n  {' ' * len(gutter)} | {' ' * indent}{carets}"

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class Error(Exception):
    """Base of every error raised on purpose: where, what, and how to mend it."""

    cause = "error"

    def __init__(self, message: str, *, location: Location | None = None, remedy: str = "", cause: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.remedy = remedy
        if cause:
            self.cause = cause

    def __str__(self) -> str:
        text = f"error[{self.cause}]: {self.message}"
        if self.location:
            text = f"{self.location}: {text}\n{self.location.quote()}"
        return f"{text}\n  help: {self.remedy}" if self.remedy else text


class ParseError(Error):
    """The text is not well-formed."""

    cause = "syntax"


class ShapeError(Error):
    """An op does not fit its operands. `at` names the attribute at fault, if one is."""

    cause = "shape"

    def __init__(self, message: str, *, at: str = "", location: Location | None = None, remedy: str = "") -> None:
        super().__init__(message, location=location, remedy=remedy)
        self.at = at


class UnsupportedError(Error):
    """The program is valid, but this backend cannot run it."""

    cause = "unsupported"


class LimitError(Error):
    """The program passes a stated limit, or the machine's memory."""

    cause = "limit"


class ArgumentError(Error):
    """An executable was called with the wrong arguments."""

    cause = "argument"


class DeviceError(Error):
    """The devices of a run are out of step, or one has failed."""

    cause = "device"


class HandlerError(Error):
    """A foreign function failed. `code` is the status that it gave, in the numbering of XLA and PJRT."""

    cause = "ffi"
    _UNKNOWN, _CODES = 2, range(1, 17)

    def __init__(self, message: str, code: int = _UNKNOWN) -> None:
        super().__init__(message)
        self.code = code if code in self._CODES else self._UNKNOWN


class OptionError(Error):
    """An option or a pass name is unknown, or has a bad value."""

    cause = "option"


class PassError(Error):
    """A pass broke the contract of its pipeline."""

    cause = "pass"
