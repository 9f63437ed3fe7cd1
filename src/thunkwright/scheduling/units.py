"""Ordering instructions so that each group stays in one piece."""

import heapq
from collections.abc import Iterable, Mapping, Sequence

from thunkwright.ir import Instr, ops
from thunkwright.scheduling.annotations import annotation_of
from thunkwright.scheduling.gaps import predecessors

Unit = list[Instr]  # a group, or an instruction that is in none
Needs = Mapping[Instr, Sequence[Instr]]  # for each instruction, operands first: those that must run before it


def group_ids(order: Iterable[Instr]) -> dict[Instr, int]:
    """Iteration ids play no part in scheduling. A mere name for a member's result is a member too."""
    ids: dict[Instr, int] = {}
    for instr in order:
        if instr.attributes and (annotation := annotation_of(instr)) and annotation.group is not None:
            ids[instr] = annotation.group
        elif isinstance(instr.op, ops.GetTupleElement | ops.Bitcast) and instr.operands[0] in ids:
            ids[instr] = ids[instr.operands[0]]
    return ids


def with_chain(order: Iterable[Instr], chain: Sequence[Instr]) -> dict[Instr, Sequence[Instr]]:
    """The needs of each instruction, if those in `chain` are also to run in that order."""
    needs: dict[Instr, Sequence[Instr]] = {instr: predecessors(instr) for instr in order}
    for before, after in zip(chain, chain[1:], strict=False):
        needs[after] = (*needs[after], before)
    return needs


def contiguous(needs: Needs, ids: Mapping[Instr, int]) -> list[Unit]:
    """The units, as near to the given order as their needs allow.

    A group that cannot run in one piece, as after its loop is unrolled, is cut where it has to be.
    """
    if not ids:
        return [[instr] for instr in needs]
    members: dict[object, Unit] = {}
    for instr in needs:
        members.setdefault(ids.get(instr, instr), []).append(instr)
    units = in_order(needs, list(members.values()))
    # Before a cut, all else that can run is taken, however late it was. A second round needs no cuts.
    return units if len(units) == len(members) else in_order(needs, units)


def in_order(needs: Needs, given: Sequence[Unit]) -> list[Unit]:
    order = list(needs)
    position = {instr: place for place, instr in enumerate(order)}
    units = {position[unit[0]]: unit for unit in given}
    key_of = {instr: key for key, unit in units.items() for instr in unit}
    blockers = dict.fromkeys(units, 0)
    unblocks: dict[Instr, list[int]] = {}
    for instr, key in key_of.items():
        for before in needs[instr]:
            if key_of[before] != key:
                blockers[key] += 1
                unblocks.setdefault(before, []).append(key)
    ready = sorted(key for key, count in blockers.items() if not count)
    placed: set[Instr] = set()
    left = (instr for instr in order if instr not in placed)
    result = []
    while len(placed) < len(order):
        if ready:
            unit = units[heapq.heappop(ready)]
            placed.update(unit)
        else:
            key, unit = key_of[next(left)], []
            for instr in units[key]:
                if placed.issuperset(needs[instr]):
                    unit.append(instr)
                    placed.add(instr)
            units[key] = [instr for instr in units[key] if instr not in placed]
        result.append(unit)
        for key in (key for instr in unit for key in unblocks.get(instr, ())):
            blockers[key] -= 1
            if not blockers[key]:
                heapq.heappush(ready, key)
    return result
