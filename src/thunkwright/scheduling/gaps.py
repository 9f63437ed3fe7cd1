"""Paths that leave a group and come back. Sets of groups are bits of an integer, so one sweep serves them all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from thunkwright.errors import Error
from thunkwright.ir import Instr, ops
from thunkwright.scheduling.annotations import Annotation, Groups, frontend_attribute

Key = TypeVar("Key")
Neighbours = Callable[[Instr], Iterable[Instr]]


def predecessors(instr: Instr) -> tuple[Instr, ...]:
    return instr.operands + instr.control_predecessors


def successors(instr: Instr) -> tuple[Instr, ...]:
    return (*instr.users, *instr.control_successors)


def spread(order: Iterable[Instr], marks: Mapping[Instr, int], sources: Neighbours) -> dict[Instr, int]:
    """For each instruction, its own mark and those of all that it reaches through `sources`."""
    masks: dict[Instr, int] = {}
    for instr in order:
        mask = marks.get(instr, 0)
        for source in sources(instr):
            mask |= masks[source]
        masks[instr] = mask
    return masks


def fills(order: Sequence[Instr], groups: Mapping[Key, list[Instr]]) -> dict[Key, list[Instr]]:
    """For each group that has a gap: the outsiders that lie on a path from one member to another."""
    keys, marks = list(groups), _marks(groups)
    upstream, downstream = spread(order, marks, predecessors), spread(reversed(order), marks, successors)
    found: dict[Key, list[Instr]] = {}
    for instr in order:
        for number in _bits(upstream[instr] & downstream[instr] & ~marks.get(instr, 0)):
            found.setdefault(keys[number], []).append(instr)
    return found


def interleaved_pair(order: Sequence[Instr], groups: Groups) -> tuple[Annotation, Annotation] | None:
    """Two groups of which each has a member that depends on the other."""
    upstream, keys = spread(order, _marks(groups), predecessors), list(groups)
    needs = [0] * len(keys)
    for number, members in enumerate(groups.values()):
        for member in members:
            needs[number] |= upstream[member]
        for earlier in _bits(needs[number] & (1 << number) - 1):
            if needs[earlier] >> number & 1:
                return keys[earlier], keys[number]
    return None


def _marks(groups: Mapping[Key, list[Instr]]) -> dict[Instr, int]:
    return {member: 1 << number for number, members in enumerate(groups.values()) for member in members}


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


def gap_path(members: Sequence[Instr], fill: Sequence[Instr], skip_barriers: bool = False) -> list[Instr] | None:
    """A shortest path from a member through `fill` to a member."""
    inside, between = set(members), set(fill)
    came_from = {after: member for member in members for after in successors(member) if after in between}
    queue = list(came_from)
    for outsider in queue:
        for after in _steps_past_barriers(outsider) if skip_barriers else successors(outsider):
            if after in inside:
                path = [after, outsider]
                while path[-1] not in inside:
                    path.append(came_from[path[-1]])
                return path[::-1]
            if after in between and after not in came_from:
                came_from[after] = outsider
                queue.append(after)
    return None


def _steps_past_barriers(instr: Instr) -> Iterator[Instr]:
    """Enters no barrier, and follows only its own element through a tuple."""
    for after in successors(instr):
        if isinstance(after.op, ops.Tuple) and instr in after.operands:
            readers = list(after.users)
            if len(readers) == 1:
                readers = list(readers[0].users) if isinstance(readers[0].op, ops.OptBarrier) else []
            element = ops.GetTupleElement(after.operands.index(instr))
            yield next((reader for reader in readers if reader.op == element), after)
        elif not isinstance(after.op, ops.OptBarrier):
            yield after


def gap_error(annotation: Annotation, path: Sequence[Instr], settings: str) -> Error:
    """`settings` names those that fill gaps and dissolve groups."""
    lines = [
        f'scheduling group "{annotation}" has a gap: a path leaves it at {path[0].name} and returns at {path[-1].name}'
    ]
    for before, instr in zip([None, *path], path, strict=False):
        value = frontend_attribute(instr)
        group = "in no group" if value is None else f'in group "{value}"'
        edge = ", by a control edge" if before and instr in before.control_successors else ""
        lines.append(f"  {instr.name}, {group}{edge}" + (f", at {instr.location}" if instr.location else ""))
        lines.append(f"    {instr.location.quote().splitlines()[0].strip() if instr.location else instr}")
    outsiders = path[1].name + (" and the rest of the path" if len(path) > 3 else "")
    remedy = f"annotate {outsiders} too, or take one end out of the group; or set {settings}"
    return Error("\n".join(lines), location=path[-1].location, remedy=remedy, cause="gap")
