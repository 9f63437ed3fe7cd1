"""The arrays of a computation, seen through the instructions that only pass them on."""

from functools import cached_property

from thunkwright.custom_calls import foreign_call
from thunkwright.fusion.loops.plan import has_plan, is_unfused, plan_of
from thunkwright.ir import Computation, Instr, Shape, ops

Value = tuple[Instr, int]  # the instruction that defines it, and which leaf of its shape
_SAME_LEAVES = (ops.Bitcast, ops.OptBarrier, ops.AddDependency, ops.Copy)


def leaf_shapes(shape: Shape) -> list[Shape]:
    return [leaf for _, leaf in shape.leaves()] if shape.is_tuple else [shape]


def only_forwards(instr: Instr) -> bool:
    return isinstance(instr.op, (ops.Tuple, ops.GetTupleElement, *_SAME_LEAVES))


class Values:
    """`of[instr]` lists the value in each leaf of the instruction's shape. `known` caches those of loop bodies."""

    def __init__(self, computation: Computation, known: dict[Computation, "Values"]) -> None:
        self.computation, self._known = computation, known
        self.of: dict[Instr, list[Value]] = {}
        self._starts: dict[Instr, list[int]] = {}
        self._carried: dict[Instr, dict[int, int]] = {}
        for instr in computation.instructions:
            self.of[instr] = self._leaves(instr)
        self.results = self.of[computation.root]

    @staticmethod
    def cached(computation: Computation, known: dict[Computation, "Values"]) -> "Values":
        missing = [] if computation in known else [computation]
        for outer in missing:  # inner loops are done first, since they may nest deeper than constructors can
            missing += [x.op.body for x in outer.callers if isinstance(x.op, ops.While) and x.op.body not in known]
        for each in reversed(missing):
            known[each] = Values(each, known)
        return known[computation]

    def _leaves(self, instr: Instr) -> list[Value]:
        op = instr.op
        if isinstance(op, ops.Tuple):
            return self.operands(instr)
        if isinstance(op, _SAME_LEAVES):
            return self.of[instr.operands[0]]
        if isinstance(op, ops.GetTupleElement):
            [whole] = instr.operands
            if whole not in self._starts:
                starts = self._starts[whole] = [0]
                for element in whole.shape.elements:
                    starts.append(starts[-1] + len(leaf_shapes(element)))
            return self.of[whole][self._starts[whole][op.index] : self._starts[whole][op.index + 1]]
        if isinstance(op, ops.While):
            unchanged = Values.cached(op.body, self._known).unchanged
            return [value if unchanged[n] else (instr, n) for n, value in enumerate(self.of[instr.operands[0]])]
        own = [(instr, number) for number in range(len(leaf_shapes(instr.shape)))]
        return self._in_flight(instr, own) if isinstance(op, ops.DeviceOp) else own

    def _in_flight(self, instr: Instr, own: list[Value]) -> list[Value]:
        """A start's tuple holds its operands, so its done reads them and they stay intact. A done makes no array."""
        op = instr.op
        if isinstance(op, ops.Done) and op.started != "send":
            started = self.of[instr.operands[0]]
            return [*started[:-2], started[-1]] if op.started == "recv" else started[len(started) - len(own) :]
        if isinstance(op, ops.Send):
            return [*self.of[instr.operands[0]], *own[-2:]]
        if isinstance(op, ops.Start) and not isinstance(op.wrapped, ops.AllReduce):
            return [*(operands := self.operands(instr)), *own[len(operands) :]]
        return own

    def operands(self, instr: Instr) -> list[Value]:
        return [value for operand in instr.operands for value in self.of[operand]]

    @cached_property
    def unchanged(self) -> list[bool]:
        """For a loop body: the leaves that it hands on as they came."""
        return [
            after == before for after, before in zip(self.results, self.of[self.computation.parameters[0]], strict=True)
        ]

    def overwrites(self, instr: Instr) -> list[tuple[int, int]]:
        """(result leaf, operand leaf) where the result starts as the operand and is changed in place."""
        if has_plan(instr):
            return list(plan_of(instr).updates)
        if isinstance(instr.op, ops.Scatter) and is_unfused(instr):
            return [(0, 0)]
        if isinstance(instr.op, ops.While):
            return [(number, number) for number, value in enumerate(self.of[instr]) if value[0] is instr]
        if isinstance(instr.op, ops.CustomCall) and (call := foreign_call(instr)):
            return list(call.aliases)
        if not isinstance(instr.op, ops.Conditional):
            return []
        if instr not in self._carried:  # or each level of nesting would ask the next once for each of its results
            self._carried[instr] = self._carried_through(instr, instr.op)
        return list(self._carried[instr].items())

    def _carried_through(self, instr: Instr, op: ops.Conditional) -> dict[int, int]:
        """The result leaves that some branch makes by handing on or updating an operand leaf, with that leaf."""
        carried: dict[int, int] = {}
        first = 1
        for branch in op.branch_computations:
            inner = Values.cached(branch, self._known)
            for result, value in enumerate(inner.results):
                while (operand := dict(inner.overwrites(value[0])).get(value[1])) is not None:
                    value = inner.operands(value[0])[operand]
                if isinstance(value[0].op, ops.Parameter):
                    carried.setdefault(result, first + value[1])
            first += len(inner.of[branch.parameters[0]])
        return carried
