"""Reading and writing the frontend attribute by which users put instructions in scheduling groups."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from thunkwright.errors import Error
from thunkwright.ir import Instr
from thunkwright.scheduling import KEY

NOOP = "noop"  # reads as no annotation
_ATTRIBUTE = "frontend_attributes"
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[^"{},]+|.', re.DOTALL)
_INTEGER = re.compile(r"\s*([+-]?)0*([0-9]{1,19})\s*")


class Annotation(NamedTuple):
    """`GROUP:ITERATION`, of which either may be absent."""

    group: int | None
    iteration: int | None = None

    def __str__(self) -> str:
        group = "" if self.group is None else str(self.group)
        return group if self.iteration is None else f"{group}:{self.iteration}"


Groups = dict[Annotation, list[Instr]]  # of one computation


def frontend_attribute(instr: Instr, key: str = KEY) -> str | None:
    text = instr.attributes.get(_ATTRIBUTE)
    value = _entries(text).get(key) if text and key in text else None
    return value and value.strip('"')


def annotation_of(instr: Instr) -> Annotation | None:
    text = frontend_attribute(instr)
    try:
        return None if text is None else parse(text)
    except ValueError as problem:
        raise Error(
            f'{instr.name} has the scheduling annotation "{text}", {problem}',
            location=instr.location and instr.location.narrowed(_ATTRIBUTE),
            remedy="write GROUP, GROUP:ITERATION or :ITERATION, with a GROUP of 0 or more",
            cause="malformed-annotation",
        ) from None


def annotate(instr: Instr, annotation: Annotation | None) -> None:
    """Set or erase the annotation, and keep the other frontend attributes."""
    entries = {**_entries(instr.attributes.get(_ATTRIBUTE, "{}")), KEY: f'"{annotation}"'}
    if annotation is None:
        del entries[KEY]
    attributes = {**instr.attributes, _ATTRIBUTE: "{" + ",".join(map("=".join, entries.items())) + "}"}
    if not entries:
        del attributes[_ATTRIBUTE]
    instr.attributes = attributes


def groups_of(instrs: Iterable[Instr]) -> Groups:
    groups: Groups = {}
    for instr in instrs:
        if (annotation := annotation_of(instr)) is not None:
            groups.setdefault(annotation, []).append(instr)
    return groups


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Annotation | None:
    """Raises a ValueError that says what is wrong."""
    if text == NOOP:
        return None
    if text.count(":") > 1:
        raise ValueError("which has more than one colon")
    group, _, iteration = text.partition(":")
    annotation = Annotation(_integer(group), _integer(iteration))
    if annotation.group is not None and annotation.group < 0:
        raise ValueError("whose group id is negative")
    return annotation


def _integer(text: str) -> int | None:
    if not text:
        return None
    found = _INTEGER.fullmatch(text)
    if not found or not -(2**63) <= (value := int(found[1] + found[2])) < 2**63:
        raise ValueError(f'in which "{text}" is not a 64-bit integer')
    return value


@functools.lru_cache(maxsize=4096)
def _entries(text: str) -> dict[str, str]:
    """From `{a="1",b={...}}` to each key's value as written."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text.strip()[1:-1]):
        depth += (token == "{") - (token == "}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    pairs = (item.partition("=") for item in items if item.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}
