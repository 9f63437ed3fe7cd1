"""The devices that a module runs on, and the spellings of groups of them."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

from thunkwright.errors import ShapeError

Groups = tuple[tuple[int, ...], ...]
MOST_DEVICES = 1 << 20

_NUMBERS = r"\d{1,9}(?:,\d{1,9})*"
_IOTA = rf"\[({_NUMBERS})\](?:T\(({_NUMBERS})\))?"
_LISTED = rf"\{{(?:\{{(?:{_NUMBERS})?\}},?)*\}}"
_COUNTED = rf"\[(\d{{1,9}}),(\d{{1,9}})\]<={_IOTA}"
_MESH = rf"mesh\[(.*?)\](?:,?device_ids=\((?:{_IOTA}|({_NUMBERS}))\))?\{{(.*)\}}"
_MESH_AXIS = r"'([^']*)'=(\d{1,9})"
_GROUP_AXIS = r"'([^']*)'(?::\((\d{1,9})\)(\d{1,9}))?"


class DeviceGrid(NamedTuple):
    """Device `replica * partitions + partition` runs that partition of that replica."""

    replicas: int = 1
    partitions: int = 1

    @classmethod
    def of(cls, attributes: Mapping[str, str]) -> Self:
        """From the attributes of a module."""
        counts = [attributes.get(name, "1") for name in ("replica_count", "num_partitions")]
        if not all(re.fullmatch(r"[1-9]\d{0,8}", n) for n in counts) or math.prod(map(int, counts)) > MOST_DEVICES:
            raise ShapeError(f"a module cannot have {counts[0]} replicas of {counts[1]} partitions")
        return cls(*map(int, counts))

    @property
    def devices(self) -> int:
        return self.replicas * self.partitions

    def within_partitions(self, replicas: Groups) -> Groups:
        """Groups of replicas, as groups of devices: each partition has its own."""
        return tuple(tuple(r * self.partitions + p for r in g) for p in range(self.partitions) for g in replicas)

    def within_replicas(self, partitions: Groups) -> Groups:
        return tuple(tuple(r * self.partitions + p for p in g) for r in range(self.replicas) for g in partitions)

    def across_partitions(self, replicas: Groups) -> Groups:
        """Each group of replicas with all their partitions."""
        return tuple(tuple(r * self.partitions + p for p in range(self.partitions) for r in g) for g in replicas)


class IdGroups(NamedTuple):
    """Lists of ids as written: `{{0,1},{2,3}}`, `[2,2]<=[2,2]T(1,0)` or `mesh['x'=2,'y'=2] {'y'}`."""

    text: str = "{}"

    @classmethod
    def of(cls, groups: Iterable[Iterable[int]]) -> Self:
        return cls("{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}")

    @property
    def ids(self) -> Groups:
        try:
            return _decode("".join(self.text.split()))
        except (ValueError, KeyError, ZeroDivisionError):
            raise ShapeError(f"{self.text} does not list groups of ids", remedy="write them as {{0,1},{2,3}}") from None


@functools.lru_cache(256)
def _decode(text: str) -> Groups:
    if re.fullmatch(_LISTED, text):
        return tuple(tuple(_integers(group)) for group in re.findall(r"\{([\d,]*)\}", text[1:-1]))
    if found := re.fullmatch(_COUNTED, text):
        table = _iota(_integers(found[3]), _integers(found[4])).reshape(int(found[1]), int(found[2]))
    elif found := re.fullmatch(_MESH, text):
        table = _mesh_groups(*found.groups())
    else:
        raise ValueError(text)
    return tuple(map(tuple, table.tolist()))


def _integers(text: str | None) -> list[int]:
    return [int(number) for number in text.split(",")] if text else []


def _iota(dims: list[int], order: list[int]) -> np.ndarray:
    if math.prod(dims) > MOST_DEVICES:
        raise ValueError(dims)
    return np.arange(math.prod(dims)).reshape(dims).transpose(order or range(len(dims)))


def _mesh_groups(mesh: str, iota: str | None, order: str | None, listed: str | None, chosen: str) -> np.ndarray:
    """A group spans the chosen axes. `'x':(m)n` is the part of axis x of size n that follows a part of size m."""
    sizes = {name: int(size) for name, size in re.findall(_MESH_AXIS, mesh)}
    ids = np.array(_integers(listed)) if listed else _iota(_integers(iota) or list(sizes.values()), _integers(order))
    spans = [
        (name, int(before or 1), int(before or 1) * int(size or sizes[name]))
        for name, before, size in re.findall(_GROUP_AXIS, chosen)
    ]
    parts = []
    for name, size in sizes.items():
        cuts = sorted({1, size, *(cut for axis, *ends in spans if axis == name for cut in ends)})
        parts += [(name, low, high) for low, high in zip(cuts, cuts[1:], strict=False)]
    minor = [parts.index(span) for span in spans if span[1] != span[2]]
    table = ids.reshape([high // low for _, low, high in parts])
    table = table.transpose([d for d in range(len(parts)) if d not in minor] + minor)
    return table.reshape(-1, math.prod(high // low for _, low, high in spans))
