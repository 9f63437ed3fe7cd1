"""Names that stay the same from pass to pass, so that a diff shows only what a pass did.

An instruction's own name is a hint that many may share, and a printer numbers those afresh each time. So each
instruction is given a lineage, which its replacements and copies inherit. Lineages get their names at the end.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.ir.printer import unique_names

Named = Instr | Computation

_MARK = re.compile("\udc00[0-9]+\udc00")  # no decoded text has a lone surrogate


class Lineages:
    """`marks` holds a stand-in for the name of all that was in the module when `follow` last saw it."""

    def __init__(self) -> None:
        self.marks: dict[Named, str] = {}
        self._hints: dict[str, str] = {}
        self._families: dict[Hashable, list[str]] = defaultdict(list)
        self._seen: dict[str, dict[str, int]] = defaultdict(dict)  # by lineage and scope: a bit for each time
        self._now = 1

    def follow(self, module: Module) -> None:
        bodies = {computation: computation.instructions for computation in reversed(module.computations())}
        before, present = self.marks, [*bodies, *itertools.chain(*bodies.values())]
        self.marks = {thing: before[thing] for thing in present if thing in before}
        gone: dict[Hashable, list[str]] = defaultdict(list)
        for thing in reversed(before):
            if thing not in self.marks:
                gone[_family(thing), _dims(thing)].append(before[thing])
        self._now <<= 1
        self._adopt("", list(bodies), gone)
        for computation, instrs in bodies.items():
            self._adopt(self.marks[computation], instrs, gone)
            for fusion in (x for x in instrs if isinstance(x.op, ops.Fusion) and x.op.calls not in before):
                self._hand_down(fusion)

    def _adopt(self, scope: str, members: Sequence[Named], gone: dict[Hashable, list[str]]) -> None:
        """Give each a lineage that no other member has."""
        used = {self.marks[thing] for thing in members if thing in self.marks}
        for thing in (thing for thing in members if thing not in self.marks):
            family, replaced = self._families[_family(thing)], gone.get((_family(thing), _dims(thing)))
            mark = replaced.pop() if replaced else family[0] if len(family) == 1 else ""
            if not mark or mark in used:
                family.append(mark := f"\udc00{len(self._hints)}\udc00")
                self._hints[mark] = thing.name
            self.marks[thing] = mark
            used.add(mark)
        for mark in used:
            self._seen[mark][scope] = self._seen[mark].get(scope, 0) | self._now

    def _hand_down(self, fusion: Instr) -> None:
        """A fusion's parameters go by the names of its operands, and it shares its own with the op that it is for."""
        [body] = fusion.op.called
        heirs = {outer: heir for heir, outer in zip(body.parameters, fusion.operands, strict=True) if not heir.location}
        for inner in body.instructions:
            if _family(inner) == _family(fusion):
                heirs[fusion] = inner
        for outer, heir in heirs.items():
            self.marks.setdefault(heir, self.marks[outer])

    def names(self, final: Module | None) -> "Names":
        """Two lineages share a name only if they never meet. The first choice is the name that `final` prints."""
        wishes = []
        if final:
            wishes += [(self.marks[each], name) for each, name in unique_names(final.computations()[::-1]).items()]
            for computation in control_flow_computations(final):
                wishes += [(self.marks[instr], name) for instr, name in unique_names(computation.instructions).items()]
        wishes += self._hints.items()
        names: dict[str, str] = {}
        taken: dict[tuple[str, str], int] = defaultdict(int)
        for mark, name in wishes:
            if mark not in names and not any(taken[scope, name] & times for scope, times in self._seen[mark].items()):
                names[mark] = name
                for scope, times in self._seen[mark].items():
                    taken[scope, name] |= times
        wished, numbers = {name for _, name in wishes}, itertools.count(1)
        for mark, hint in self._hints.items():
            if mark not in names:
                names[mark] = next(name for number in numbers if (name := f"{hint}.{number}") not in wished)
        return Names(self.marks, names)


class Names:
    def __init__(self, marks: dict[Named, str], names: dict[str, str]) -> None:
        self._marks, self._names = marks, names

    def __getitem__(self, thing: Named) -> str:
        return self._names[self._marks[thing]]

    def filled_in(self, text: str) -> str:
        return _MARK.sub(lambda found: self._names.get(found[0], ""), text)


def _family(thing: Named) -> Hashable:
    location = thing.location if isinstance(thing, Instr) else None
    return isinstance(thing, Instr), thing.name, location.offset if location else None


def _dims(thing: Named) -> Hashable:
    return thing.shape.dims if isinstance(thing, Instr) else None
