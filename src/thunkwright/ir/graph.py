"""The mutable graph: instructions, computations and modules. Every edit goes through `Computation`."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from thunkwright.errors import Error, Location
from thunkwright.ir.ops.base import Op
from thunkwright.ir.ops.control import Parameter
from thunkwright.ir.shapes import Shape

NO_ATTRIBUTES: Mapping[str, str] = MappingProxyType({})
_module_ids = itertools.count()


class Instr:
    """One op applied to operands. Read its fields freely; change them through its computation."""

    __slots__ = (
        "attributes", "control_predecessors", "control_successors", "location", "name", "op", "operands", "parent",
        "shape", "users",
    )  # fmt: skip
    __match_args__ = ("op", "operands")

    def __init__(self, parent: "Computation", op: Op, operands: tuple["Instr", ...], shape: Shape, name: str) -> None:
        self.parent = parent
        self.op = op
        self.operands = operands
        self.shape = shape
        self.name = name  # a hint: `Module.make_names_unique` settles clashes
        self.users: dict[Instr, None] = {}
        # What the op does not interpret (metadata, sharding, backend_config...), as written. Replace, never mutate.
        self.attributes: Mapping[str, str] = NO_ATTRIBUTES
        self.control_predecessors: tuple[Instr, ...] = ()
        self.control_successors: tuple[Instr, ...] = ()
        self.location: Location | None = None

    @property
    def has_side_effect(self) -> bool:
        return self.op.has_side_effect or any(called.has_side_effect for called in self.op.called)

    def __repr__(self) -> str:
        return f"{self.name} = {self.shape} {self.op.opcode}({', '.join(x.name for x in self.operands)})"


class Computation:
    """A function: instructions in an order that respects their dependencies, and a root."""

    root: Instr

    def __init__(self, name: str, execution_thread: str = "main") -> None:
        self.name = name
        self.execution_thread = execution_thread
        self._instrs: dict[Instr, None] = {}
        self._parameters: dict[int, Instr] = {}
        self._callers: dict[Instr, None] = {}
        self._effects: dict[Instr, None] = {}
        self._sorted = True

    @property
    def instructions(self) -> list[Instr]:
        """A snapshot, operands first. In a scheduled module this order is the schedule."""
        if not self._sorted:
            self._sort()
        return list(self._instrs)

    @property
    def parameters(self) -> list[Instr]:
        return [self._parameters[number] for number in sorted(self._parameters)]

    @property
    def callers(self) -> list[Instr]:
        """The instructions here that call other computations."""
        return list(self._callers)

    @property
    def has_side_effect(self) -> bool:
        pending, seen = [self], {self}
        while pending:
            if (computation := pending.pop())._effects:
                return True
            for caller in computation._callers:
                pending += [callee for callee in caller.op.called if callee not in seen]
                seen.update(caller.op.called)
        return False

    def __len__(self) -> int:
        return len(self._instrs)

    def __contains__(self, instr: Instr) -> bool:
        return instr in self._instrs

    def __repr__(self) -> str:
        return f"<computation {self.name}>"

    def add(self, op: Op, operands: Iterable[Instr], shape: Shape, name: str = "", like: Instr | None = None) -> Instr:
        """Append an instruction. With `like`, it takes that one's name, attributes and location."""
        instr = Instr(self, op, tuple(operands), shape, name or (like.name if like else op.opcode))
        if like is not None:
            instr.attributes, instr.location = like.attributes, like.location
        for operand in instr.operands:
            operand.users[instr] = None
        self._instrs[instr] = None
        self._register(instr)
        return instr

    def update(
        self, instr: Instr, *, op: Op | None = None, operands: Iterable[Instr] | None = None, shape: Shape | None = None
    ) -> None:
        """Change an instruction in place, keeping its users."""
        if op is not None:
            self._unregister(instr)
            instr.op = op
            self._register(instr)
        if operands is not None:
            changed = tuple(operands)
            for operand in instr.operands:
                operand.users.pop(instr, None)
            for operand in changed:
                operand.users[instr] = None
            instr.operands = changed
            self._sorted = False
        if shape is not None:
            instr.shape = shape

    def replace_uses(self, old: Instr, new: Instr, users: Iterable[Instr] | None = None) -> None:
        """Make `users` read `new` where they read `old`. By default: all but `new` itself, and the root."""
        if users is None and self.root is old:
            self.root = new
        for user in list(old.users if users is None else users):
            if user is not new and user in old.users:
                user.operands = tuple([new if operand is old else operand for operand in user.operands])
                del old.users[user]
                new.users[user] = None
                self._sorted = False

    def replace(self, old: Instr, new: Instr) -> None:
        """Put `new` in the place of `old`, control edges included, and drop what that leaves unused."""
        self.replace_uses(old, new)
        if old.users:
            return
        for before in old.control_predecessors:
            if before is not new:
                self.add_control_edge(before, new)
        for after in old.control_successors:
            if after is not new:
                self.add_control_edge(new, after)
        self.remove(old)
        for operand in old.operands:
            self.prune(operand)

    def remove(self, instr: Instr) -> None:
        """Delete an instruction that nothing uses, and its control edges."""
        if instr.users or instr is self.root:
            raise Error(f"{instr.name} cannot be removed: it is still in use", cause="pass")
        for operand in instr.operands:
            operand.users.pop(instr, None)
        for before in instr.control_predecessors:
            self.remove_control_edge(before, instr)
        for after in instr.control_successors:
            self.remove_control_edge(instr, after)
        del self._instrs[instr]
        self._unregister(instr)

    def is_dead(self, instr: Instr) -> bool:
        if instr.users or instr is self.root or instr.control_predecessors or instr.control_successors:
            return False
        return instr in self._instrs and not isinstance(instr.op, Parameter) and not instr.has_side_effect

    def prune(self, instr: Instr) -> None:
        """Remove `instr` if it is dead, then whatever only it kept alive."""
        pending = [instr]
        while pending:
            if self.is_dead(candidate := pending.pop()):
                self.remove(candidate)
                pending.extend(candidate.operands)

    def add_control_edge(self, before: Instr, after: Instr) -> None:
        if before not in after.control_predecessors:
            after.control_predecessors += (before,)
            before.control_successors += (after,)
            self._sorted = False

    def remove_control_edge(self, before: Instr, after: Instr) -> None:
        after.control_predecessors = tuple(x for x in after.control_predecessors if x is not before)
        before.control_successors = tuple(x for x in before.control_successors if x is not after)

    def reorder(self, order: Sequence[Instr]) -> None:
        """Set the schedule: the same instructions, in an order that respects their dependencies."""
        if len(order) != len(self._instrs):
            raise Error(f"a schedule of {self.name} lists {len(order)} of {len(self)} instructions", cause="pass")
        self._instrs, self._sorted = dict.fromkeys(order), True

    def inline(self, callee: "Computation", arguments: Sequence[Instr]) -> dict[Instr, Instr]:
        """Copy the body of `callee` here, on `arguments`. Returns each instruction's copy."""
        return self.copy_from(callee, dict(zip(callee.parameters, arguments, strict=True)))

    def clone(self) -> "Computation":
        """A copy that calls the same computations."""
        twin = Computation(self.name, self.execution_thread)
        twin.root = twin.copy_from(self, {})[self.root]
        return twin

    def copy_from(self, other: "Computation", copies: dict[Instr, Instr]) -> dict[Instr, Instr]:
        """Copy here each instruction of `other` for which `copies` has no stand-in, and enter it in `copies`."""
        for instr in other.instructions:
            if instr not in copies:
                copies[instr] = self.add(instr.op, [copies[x] for x in instr.operands], instr.shape, like=instr)
                for before in instr.control_predecessors:
                    self.add_control_edge(copies[before], copies[instr])
        return copies

    def _register(self, instr: Instr) -> None:
        op = instr.op
        if op.callee_fields:
            self._callers[instr] = None
        if op.has_side_effect:
            self._effects[instr] = None
        if type(op) is Parameter:
            self._parameters[op.number] = instr

    def _unregister(self, instr: Instr) -> None:
        self._callers.pop(instr, None)
        self._effects.pop(instr, None)
        if type(instr.op) is Parameter and self._parameters.get(instr.op.number) is instr:
            del self._parameters[instr.op.number]

    def _sort(self) -> None:
        """Keep the present order, but pull each instruction's inputs in front of it."""
        done: dict[Instr, None] = {}
        open_: set[Instr] = set()
        for start in self._instrs:
            for operand in start.operands + start.control_predecessors:
                if operand not in done:
                    break
            else:
                done[start] = None
                continue
            stack = [start]
            while stack:
                instr = stack[-1]
                if instr not in done:
                    waiting = [x for x in instr.operands + instr.control_predecessors if x not in done]
                    if waiting:
                        if instr in open_:
                            raise Error(f"{instr.name} depends on itself", location=instr.location, cause="cycle")
                        open_.add(instr)
                        stack.extend(reversed(waiting))
                        continue
                    done[instr] = None
                stack.pop()
        self._instrs, self._sorted = done, True


class Module:
    """A program: an entry computation, and all that it calls."""

    def __init__(self, name: str, entry: Computation) -> None:
        self.name = name
        self.id = next(_module_ids)  # tells apart the dumps and records of modules that share a name
        self.entry = entry
        self.is_scheduled = False
        self.attributes: dict[str, str] = {}  # the rest of the `HloModule` line, as written
        self.preamble = ""  # the tables of files and stack frames that metadata refers to, as written
        self.uncalled: list[Computation] = []  # in the text, but not reachable from the entry
        self.pass_records: list[Any] = []

    def computations(self, threads: Collection[str] = ()) -> list[Computation]:
        """Callees before their callers, the entry last. `threads` selects by execution thread; empty means all."""
        order = called_from([*self.uncalled, self.entry])
        return [c for c in order if c.execution_thread in threads] if threads else order

    def instructions(self) -> Iterator[Instr]:
        for computation in self.computations():
            yield from computation.instructions

    def clone(self) -> "Module":
        twins: dict[Computation, Computation] = {}
        for computation in self.computations():
            twin = twins[computation] = computation.clone()
            for instr in twin.callers:
                twin.update(instr, op=instr.op.map_called(twins.__getitem__))
        module = Module(self.name, twins[self.entry])
        module.is_scheduled, module.attributes, module.preamble = (
            self.is_scheduled,
            dict(self.attributes),
            self.preamble,
        )
        module.uncalled = [twins[computation] for computation in self.uncalled]
        return module

    def make_names_unique(self) -> None:
        computations = self.computations()
        _rename_clashes(computations[::-1])
        for computation in computations:
            _rename_clashes(computation.instructions)

    def __str__(self) -> str:
        from thunkwright.ir.printer import print_module  # which imports this module

        return print_module(self)


def called_from(roots: Sequence[Computation]) -> list[Computation]:
    """`roots` and all that they call, callees first."""
    done: dict[Computation, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        computation, expanded = stack.pop()
        if expanded:
            done[computation] = None
        elif computation not in done:
            stack.append((computation, True))
            stack.extend((c, False) for instr in reversed(computation.callers) for c in reversed(instr.op.called))
    return list(done)


def _rename_clashes(items: Sequence[Instr] | Sequence[Computation]) -> None:
    taken, seen, suffix = {item.name for item in items}, set[str](), 0
    for item in items:
        if item.name in seen:
            stem, _, number = item.name.rpartition(".")
            stem = stem if number.isdigit() and stem else item.name
            while (name := f"{stem}.{(suffix := suffix + 1)}") in taken:
                pass
            item.name = name
            taken.add(name)
        seen.add(item.name)
