"""Choosing the entry of a text by its name."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from thunkwright.errors import Error

T = TypeVar("T")

HOW_TO_CHOOSE = "choose one with --entry NAME, or in Python with entry=NAME on parse or load"
_MOST_LISTED = 50


def listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)


def named(name: str, candidates: Mapping[str, T], kind: str) -> T:
    if name not in candidates:
        raise Error(f"the text has no {kind} named {name}", cause="argument", remedy=f"it has {listed(candidates)}")
    return candidates[name]
