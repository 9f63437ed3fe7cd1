"""The line of the user's program that an instruction came from, as its metadata tells."""

import bisect
import functools
import linecache
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from thunkwright.errors import Location, Source
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.text.attributes import unescaped
from thunkwright.text.scanner import STRING

_FIELD = re.compile(rf"(\w++)\s*=\s*({STRING}|\d++)")
_TABLE_PART = re.compile(rf"([A-Za-z]++)|(\d++)\s++({STRING}|\{{[^{{}}]*+\}})")
_SOURCE_FIELDS = ("source_file", "source_line", "stack_frame_id")


class SourceLine(NamedTuple):
    file: str
    line: int

    @property
    def code(self) -> str:
        """The text of the line, if it is in a notebook's cell or in a Python file on this machine."""
        is_python = self.file in linecache.cache or (self.file.endswith(".py") and os.path.isfile(self.file))
        return linecache.getline(self.file, self.line).strip() if is_python else ""

    @property
    def location(self) -> Location | None:
        """For an error to quote, if there is `code`."""
        if not (code := self.code):
            return None
        text = "\n" * (self.line - 1) + linecache.getline(self.file, self.line).rstrip()
        return Location(Source(self._short_file, text), len(text) - len(code), len(code))

    @property
    def _short_file(self) -> str:
        return self.file.removeprefix(os.getcwd() + os.sep)

    def __str__(self) -> str:
        return f"{self._short_file}:{self.line}"


class StackFrame(NamedTuple):
    place: SourceLine
    function: str = ""


def is_installed(file: str) -> bool:
    """Whether a file belongs to a library, so that the line which called it says more."""
    return "/site-packages/" in file or "/dist-packages/" in file


def op_name(instr: Instr) -> str:
    """What the front end calls the op, as in `jit(loss)/jit(softmax)/exp`, or ""."""
    return _text(_fields(instr.attributes.get("metadata", "")).get("op_name", ""))


def is_whole_name(name: str) -> bool:
    """Whether an `op_name` starts at a jitted function. In a function that is called, JAX starts each afresh."""
    return name.startswith(("jit(", "pjit("))


def inlined(attributes: Mapping[str, str], call: Mapping[str, str]) -> Mapping[str, str]:
    """The attributes of a callee's instruction in its caller. JAX gives a line to a call of `softmax`, not its ops."""
    if "metadata" not in call:
        return attributes
    return {**attributes, "metadata": _inlined_metadata(attributes.get("metadata", ""), call["metadata"])}


def inherit_line(instrs: Iterable[Instr], caller: Instr) -> None:
    """For instructions that have been taken out of a loop or a branch, and so can no longer borrow its line."""
    for instr in instrs:
        instr.attributes = inlined(instr.attributes, caller.attributes)


@functools.lru_cache(maxsize=4096)
def _inlined_metadata(own: str, call: str) -> str:
    inner, outer = _fields(own), _fields(call)
    has_source = "stack_frame_id" in inner or not is_installed(inner.get("source_file", "/site-packages/"))
    source = {} if has_source else {key: outer[key] for key in _SOURCE_FIELDS if key in outer}
    name, around = (fields.get("op_name", "")[1:-1] for fields in (inner, outer))
    repeats_call = is_whole_name(name) and name.partition("/")[0] == around.partition("/")[0]
    whole = name if repeats_call else "/".join(filter(None, [around, name]))
    if own in ("", call) or (whole == name and not source):
        return own or call
    merged = {**({} if source else inner), **({"op_name": f'"{whole}"'} if whole else {}), **source}
    return "{" + " ".join(f"{key}={value}" for key, value in merged.items()) + "}"


class SourceLines:
    """Reads `source_file` and `source_line`, or `stack_frame_id` and the module's tables."""

    def __init__(self, module: Module) -> None:
        self._callers: dict[Computation, Instr] = {
            callee: caller for each in module.computations() for caller in each.callers for callee in caller.op.called
        }
        self._tables: dict[tuple[str, int], str] = {}
        title = ""
        for heading, number, row in _TABLE_PART.findall(module.preamble):
            title = heading or title
            self._tables[title, _number(number)] = row
        # Some versions of XLA print a parent's number plus one, which makes the first frame its own parent.
        self._parent_excess = _number(self._row("StackFrames", 1).get("parent_frame_id", ""))
        self._known: dict[str, SourceLine | None] = {}
        self._stacks: dict[str, list[StackFrame]] = {}
        self._has_front_end = bool(module.preamble) or any("metadata" in x.attributes for x in module.entry.parameters)
        self._line_ends: dict[Source, list[int]] = {}

    def of(self, instr: Instr) -> SourceLine | None:
        """The innermost line outside installed libraries.

        An op with none takes that of the loop or call that it is in, or else its line in the user's text.
        """
        within: Instr | None = instr
        fallback = None
        while within:
            if (metadata := within.attributes.get("metadata", "")) not in self._known:
                stack = [frame.place for frame in self.stack(within)]
                self._known[metadata] = min(stack, key=lambda line: is_installed(line.file), default=None)
            if (found := self._known[metadata]) and not is_installed(found.file):
                return found
            within, fallback = self.control_flow_around(within), fallback or found
        location = instr.location
        is_unseen = location and location.source.name.startswith("<") and self._has_front_end
        return fallback or (self._line_in_text(location) if location and not is_unseen else None)

    def control_flow_around(self, instr: Instr) -> Instr | None:
        """The loop, branch or call that it is in. A fusion's metadata is only that of one of its ops."""
        caller = self._callers.get(instr.parent)
        return self._callers.get(caller.parent) if caller and isinstance(caller.op, ops.Fusion) else caller

    def stack(self, instr: Instr) -> list[StackFrame]:
        """As far as its own metadata tells, the innermost first."""
        if (metadata := instr.attributes.get("metadata", "")) not in self._stacks:
            self._stacks[metadata] = list(self._frames(_fields(metadata)))
        return self._stacks[metadata]

    def _line_in_text(self, location: Location) -> SourceLine:
        if (ends := self._line_ends.get(source := location.source)) is None:
            ends = self._line_ends[source] = [found.start() for found in re.finditer("\n", source.text)]
        return SourceLine(source.name, bisect.bisect_left(ends, location.offset) + 1)

    def _row(self, title: str, number: int) -> Mapping[str, str]:
        return _fields(self._tables.get((title, number), ""))

    def _name(self, title: str, number: str) -> str:
        return _text(self._tables.get((title, _number(number)), ""))

    def _frames(self, fields: Mapping[str, str]) -> Iterator[StackFrame]:
        if file := _text(fields.get("source_file", "")):
            yield StackFrame(SourceLine(file, _number(fields.get("source_line", ""))))
        number = _number(fields.get("stack_frame_id", ""))
        while frame := self._row("StackFrames", number):
            place = self._row("FileLocations", _number(frame.get("file_location_id", "")))
            if file := self._name("FileNames", place.get("file_name_id", "")):
                function = self._name("FunctionNames", place.get("function_name_id", ""))
                yield StackFrame(SourceLine(file, _number(place.get("line", ""))), function)
            parent = _number(frame.get("parent_frame_id", "")) - self._parent_excess
            number = parent if parent < number else 0


@functools.lru_cache(maxsize=4096)
def _fields(text: str) -> Mapping[str, str]:
    return dict(_FIELD.findall(text))


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 20 else 0


def _text(quoted: str) -> str:
    return unescaped(quoted).decode(errors="replace") if quoted.startswith('"') else ""
