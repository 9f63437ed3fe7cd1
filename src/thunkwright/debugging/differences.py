"""Finds the first thunk at which two runs differ, from their logs of checksums."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from thunkwright.debugging.checksums import FORMAT, SUFFIX, VERSION
from thunkwright.debugging.wording import printable
from thunkwright.errors import Error

_LOG_NAME = re.compile(rf"(call|device[0-9]+)\.([0-9]+){re.escape(SUFFIX)}")
_REMEDY = "give two of the logs that the option checksums_to writes, or two of its folders"


class _Entry(NamedTuple):
    thunk: int
    name: str
    line: str
    side: str
    shapes: list[str]
    turns: list[int]
    sums: list[str]

    def __str__(self) -> str:
        turns = f", in turn {' / '.join(map(str, self.turns))}" * bool(self.turns)
        return f"thunk {self.thunk} ({self.name}){f' at {self.line}' * bool(self.line)}{turns}"


class Comparison(NamedTuple):
    agreed: int  # how many runs of thunks
    difference: str  # empty if there is none


def compare(first: Path, second: Path) -> Comparison:
    """Of two logs, or of two folders, whose logs are taken in the order of their calls."""
    for path in first, second:
        if not path.exists():
            raise Error(f"there is no {path}", cause="file", remedy=_REMEDY)
    if first.is_dir() != second.is_dir():
        raise Error(f"one of {first} and {second} is a folder, and the other is not", cause="file", remedy=_REMEDY)
    agreed = 0
    calls: list[list[dict[str, Path]]] = [_calls(path) for path in (first, second)]
    for ours, theirs in itertools.zip_longest(*calls, fillvalue=dict[str, Path]()):
        if ours.keys() != theirs.keys():
            lone = (ours | theirs)[min(ours.keys() ^ theirs.keys())]
            return Comparison(agreed, f"the other run has no call to match {lone}")
        # A difference spreads from one device to the others, where it shows later in the schedule.
        found = [_compare_logs(ours[device], theirs[device]) for device in ours]
        if differing := [each for each in found if each[1]]:
            entries, difference = min(differing)
            return Comparison(agreed + entries // 2, printable(difference, keeping="\n"))
        agreed += sum(entries for entries, _ in found) // 2
    return Comparison(agreed, "")


def _calls(path: Path) -> list[dict[str, Path]]:
    """For each call, the log of each device."""
    if not path.is_dir():
        return [{"": path}]
    calls: dict[int, dict[str, Path]] = {}
    for log in sorted(path.iterdir()):
        if named := _LOG_NAME.fullmatch(log.name):
            calls.setdefault(int(named[2]), {})[named[1]] = log
    if not calls:
        raise Error(f"{path} holds no log of checksums", cause="file", remedy=_REMEDY)
    return [calls[number] for number in sorted(calls)]


def _compare_logs(first: Path, second: Path) -> tuple[int, str]:
    """How many entries agree, and what comes then."""
    count = 0
    for ours, theirs in itertools.zip_longest(_entries(first), _entries(second)):
        if ours is None or theirs is None:
            return count, f"{second if ours else first} ends before {ours or theirs}"
        if difference := _difference(ours, theirs):
            return count, f"{difference}\n  logs: {first} and {second}"
        count += 1
    return count, ""


def _difference(ours: _Entry, theirs: _Entry) -> str:
    if (ours.thunk, ours.side, ours.shapes, ours.turns) != (theirs.thunk, theirs.side, theirs.shapes, theirs.turns):
        return f"the runs were compiled differently, or take different paths: one has {ours}, and the other {theirs}"
    differing = [
        f"{n} ({x})" for n, (x, a, b) in enumerate(zip(ours.shapes, ours.sums, theirs.sums, strict=True)) if a != b
    ]
    if not differing:
        return ""
    if ours.side == "inputs":
        cause = "It is an argument or a constant, or comes from a thunk that was not logged."
        return f"the runs first differ in input {', '.join(differing)} of {ours}\n  {cause}"
    return f"the runs first differ in output {', '.join(differing)} of {ours}\n  Its inputs agree."


def _entries(path: Path) -> Iterator[_Entry]:
    number = 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            header: Any = json.loads(file.readline(1 << 16))
            if header["format"] != FORMAT:
                raise ValueError
            if header["version"] != VERSION:
                raise Error(f"{path} has version {header['version']!r}, and only {VERSION} can be read", cause="file")
            for number, line in enumerate(file, 2):  # noqa: B007
                if line.strip():
                    entry = _Entry(**json.loads(line))
                    if len(entry.sums) != len(entry.shapes) or not isinstance(entry.turns, list):
                        raise ValueError
                    yield entry
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", cause="file") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        fault = "is not a log of checksums in UTF-8" if number == 1 else f"is damaged or cut short at line {number}"
        raise Error(f"{path} {fault}", cause="file", remedy=_REMEDY) from None
