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
from thunkwright.text.printer import unique_names

Named = Instr | Computation

_MARK = re.compile("\udc00[0-9]+\udc00")  # no decoded text has a lone surrogate


class Lineages:
    """`marks` holds a stand-in for the name of all that was in the module when `follow` last saw it."""

    def __init__(self) -> None:
        self.marks: dict[Named, str] = {}
        self._hints: dict[str, str] = {}
        self._families: dict[Hashable, list[str]] = defaultdict(list)
        self._clashing: set[str] = set()

    def follow(self, module: Module) -> None:
        bodies = {computation: computation.instructions for computation in reversed(module.computations())}
        before, present = self.marks, [*bodies, *itertools.chain(*bodies.values())]
        self.marks = {thing: before[thing] for thing in present if thing in before}
        gone: dict[Hashable, list[str]] = defaultdict(list)
        for thing in reversed(before):
            if thing not in self.marks:
                gone[_family(thing), _dims(thing)].append(before[thing])
        self._adopt(list(bodies), gone)
        for instrs in bodies.values():
            self._adopt(instrs, gone)
            for fusion in (x for x in instrs if isinstance(x.op, ops.Fusion) and x.op.calls not in before):
                self._hand_down(fusion)

    def _adopt(self, scope: Sequence[Named], gone: dict[Hashable, list[str]]) -> None:
        """Give each a lineage that no other in `scope` has."""
        used = {self.marks[thing] for thing in scope if thing in self.marks}
        hints = set(map(self._hints.__getitem__, used))
        for thing in (thing for thing in scope if thing not in self.marks):
            family, replaced = self._families[_family(thing)], gone.get((_family(thing), _dims(thing)))
            mark = replaced.pop() if replaced else family[0] if len(family) == 1 else ""
            if not mark or mark in used:
                family.append(mark := f"\udc00{len(self._hints)}\udc00")
                self._hints[mark] = thing.name
            if self._hints[mark] in hints:
                self._clashing.add(mark)
            self.marks[thing] = mark
            used.add(mark)
            hints.add(self._hints[mark])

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
        """What has a thunk in the `final` module is named as that module prints it."""
        names: dict[str, str] = {}
        if final:
            scopes = [unique_names(each.instructions) for each in control_flow_computations(final)]
            for printed in unique_names(final.computations()[::-1]), *scopes:
                for thing, name in printed.items():
                    names.setdefault(self.marks[thing], name)
        moved = {name for mark, name in names.items() if mark in self._clashing}
        taken, numbers = {*names.values(), *self._hints.values()}, itertools.count(1)
        for mark, hint in self._hints.items():
            if mark not in names:
                numbered = (f"{hint}.{number}" for number in numbers)
                is_free = mark not in self._clashing and hint not in moved
                names[mark] = hint if is_free else next(name for name in numbered if name not in taken)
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
    return type(thing), thing.name, location and location.offset


def _dims(thing: Named) -> Hashable:
    return thing.shape.dims if isinstance(thing, Instr) else None
