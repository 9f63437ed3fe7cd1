"""A pass made of rules, each of which replaces one instruction."""

from collections.abc import Callable, Collection
from typing import TypeVar

from thunkwright.ir import Builder, Computation, Instr, Layout, ops
from thunkwright.passes.base import ComputationPass, Context
from thunkwright.support import provenance

Rule = Callable[[Builder, Instr], Instr | None]
RuleT = TypeVar("RuleT", bound=Rule)


def is_replaceable(instr: Instr) -> bool:
    """Whether only the value of `instr` matters: not its place in the order, its layout or a dynamic size."""
    shape = instr.shape
    if instr.control_predecessors or instr.control_successors or shape.dynamic:
        return False
    if shape.layout and shape.layout != Layout.row_major(shape.rank) and type(instr.op) is not ops.GetTupleElement:
        return False
    if any(operand.shape.dynamic for operand in instr.operands):
        return False
    return not any(type(user.op) is ops.Bitcast for user in instr.users)


class Rules(ComputationPass):
    """A table of rules, and the pass that applies them, operands first.

    A rule returns the replacement, or None; or the instruction itself, after changing it in place. The driver rewires
    users, hands on the name and location, drops what is left unused, and tries the rules on what was added.
    `may_replace` can veto any replacement.
    """

    def __init__(self, name: str, may_replace: Callable[[Instr], bool] | None = None) -> None:
        super().__init__(self.rewrite)
        self.name = name
        self._may_replace = may_replace
        self._is_built_in = provenance.is_importing_ours()
        self._rules: list[tuple[Collection[type[ops.Op]], Rule]] = []
        self._by_class: dict[type[ops.Op], list[Rule]] = {}

    def rule(self, *classes: type[ops.Op]) -> Callable[[RuleT], RuleT]:
        """Decorates a rule for these ops and their subclasses. Rules are tried in the order of their definition."""

        def add(rule: RuleT) -> RuleT:
            if self._is_built_in:
                provenance.note_new_rule()
            self._rules.append((classes, rule))
            self._by_class.clear()
            return rule

        return add

    def without(self, rule: Rule) -> "Rules":
        """The same pass, less one rule."""
        rest = Rules(self.name, self._may_replace)
        rest._rules = [(classes, other) for classes, other in self._rules if other is not rule]
        return rest

    def rewrite(self, computation: Computation, context: Context | None = None) -> bool:
        instructions = computation.instructions
        table = {cls: self._rules_for(cls) for cls in {type(instr.op) for instr in instructions}}
        if not any(table.values()):
            return False
        pending = [instr for instr in reversed(instructions) if table[type(instr.op)]]
        b = Builder(computation)
        changed = False
        while pending:
            instr = b.origin = pending.pop()
            if instr not in computation:
                continue
            for rule in self._rules_for(type(instr.op)):
                new = rule(b, instr)
                if new is None and not b.added:
                    continue
                replaced = new is not None and self._install(b, instr, new)
                added, b.added = b.added[::-1], []
                for fresh in added:
                    computation.prune(fresh)
                if replaced:
                    pending += [instr, *added] if new is instr else added
                    changed = True
                    if context and context.record:
                        context.record.rules[getattr(rule, "__name__", "rule")] += 1
                    break
        return changed

    def _install(self, b: Builder, old: Instr, new: Instr) -> bool:
        if new is not old:
            if self._may_replace and not self._may_replace(old):
                return False
            if new in b.added:
                new.name = old.name
            b.computation.replace(old, new)
        return True

    def _rules_for(self, cls: type[ops.Op]) -> list[Rule]:
        if (found := self._by_class.get(cls)) is None:
            found = self._by_class[cls] = [rule for classes, rule in self._rules if issubclass(cls, tuple(classes))]
        return found
