"""Time by call stack or by named scope, as the rows of a tree."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from thunkwright.debugging.callers import Path
from thunkwright.debugging.profile import Work

_NEARLY_ALL = 0.9


class Branch(NamedTuple):
    depth: int
    names: Path  # several, where each has only the next within it
    work: Work  # of all that is within it
    rank: int  # of the slowest path through it. The rows of the lowest ranks make a tree too


def branches(by_path: Mapping[Path, Work]) -> list[Branch]:
    """Depth first, and the slower of two siblings first. `by_path` has the slowest first."""
    ranks = {path: rank for rank, path in enumerate(by_path)}
    rows: list[Branch] = []
    pending = _groups(by_path, [path for path in by_path if path], depth=0, start=0)
    while pending:
        work, paths, depth, start = pending.pop()
        first, end = paths[0], start + 1
        while all(end < len(path) and path[end] == first[end] for path in paths):
            end += 1
        rows.append(Branch(depth, first[start:end], work, ranks[first]))
        pending += _groups(by_path, [path for path in paths if len(path) > end], depth + 1, end)
    return rows


def pruned(rows: list[Branch], paths: int) -> list[Branch]:
    """What leads to the slowest `paths`. A row that is nearly all one row under it gives its names to that."""
    shown = [row for row in rows if row.rank < paths]
    kept: list[Branch] = []
    depths, names = {0: 0}, Path()  # the new depth for each old one
    for number, row in enumerate(shown):
        children = _children(row, shown[number + 1 :])
        is_joined = len(children) == 1 and children[0].work.seconds >= _NEARLY_ALL * row.work.seconds
        depths[row.depth + 1], names = depths[row.depth] + (not is_joined), names + row.names
        if not is_joined:
            kept.append(row._replace(depth=depths[row.depth], names=names))
            names = ()
    return kept


def _children(row: Branch, following: list[Branch]) -> list[Branch]:
    within = itertools.takewhile(lambda other: other.depth > row.depth, following)
    return [other for other in within if other.depth == row.depth + 1]


def _groups(
    by_path: Mapping[Path, Work], paths: list[Path], depth: int, start: int
) -> list[tuple[Work, list[Path], int, int]]:
    """The paths by their name at `start`, the slowest group last."""
    named: dict[str, list[Path]] = {}
    for path in paths:
        named.setdefault(path[start], []).append(path)
    groups = [(Work.total(by_path[path] for path in group), group, depth, start) for group in named.values()]
    return sorted(groups, key=lambda group: group[0].seconds)
