"""What an op was made by: the Python functions that called it, and the named scopes round it."""

import os
import re
from collections.abc import Iterator

from thunkwright.debugging.wording import op_label
from thunkwright.ir import Instr
from thunkwright.text.sources import SourceLines, StackFrame, is_whole_name, op_name

Path = tuple[str, ...]  # the outermost first

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PART = re.compile(r"(?:[^/(]|\([^)]*\)?)+")  # a scope's own name may have slashes, as in `jvp(a/b)`
_SAYS_NOTHING = re.compile(r"(?<=while)/(?:body|cond)\b|\bclosed_call\b|\b(?:\w+\()+\)+")  # the last is like `jvp()`
_CONTROL = ("while", "cond")


class Callers:
    def __init__(self, sources: SourceLines) -> None:
        self._sources = sources

    def scope(self, instr: Instr) -> Path:
        """The named scopes, transformations and jitted functions round it, and then its primitive. May be empty."""
        name = op_name(instr)
        for outer in self._enclosing(instr):
            if not is_whole_name(name) and (around := op_name(outer)):
                name = f"{around.rpartition('/')[0]}/{name}" if name.startswith(_CONTROL) else f"{around}/{name}"
        return tuple(_PART.findall(_SAYS_NOTHING.sub("", name)))

    def stack(self, instr: Instr) -> Path:
        """The functions that were running when it was traced, and then its primitive. May be empty."""
        frames = self._sources.stack(instr)
        for outer in self._enclosing(instr):  # JAX starts the stack afresh in some loops' bodies
            if (around := self._sources.stack(outer))[-1:] != frames[-1:]:
                frames = frames + around
        ours = next((depth for depth, frame in enumerate(frames) if frame.place.file.startswith(_PACKAGE)), None)
        # Each only once, since JAX repeats the frames that lead to a scan.
        functions = dict.fromkeys(_label(frame) for frame in reversed(frames[:ours]) if frame.function)
        return (*functions, primitive(instr)) if functions else ()

    def _enclosing(self, instr: Instr) -> Iterator[Instr]:
        while outer := self._sources.control_flow_around(instr):
            yield (instr := outer)


def primitive(instr: Instr) -> str:
    """The front end's op that it is a part of, such as `digamma`, or else its own."""
    name = op_name(instr).rpartition("/")[2]
    return name if name.isidentifier() and name not in (*_CONTROL, "closed_call") else op_label(instr)


def _label(frame: StackFrame) -> str:
    name = frame.function.replace(".<locals>", "")
    return f"{name} of {os.path.basename(frame.place.file)}" if name.startswith("<") else name
