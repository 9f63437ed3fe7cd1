"""An order of instructions that keeps memory low and spares copies."""

import heapq

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.scheduling.buffers.values import Value, Values, leaf_shapes, only_forwards


def schedule(module: Module) -> bool:
    known: dict[Computation, Values] = {}
    computations = control_flow_computations(module)
    bodies = {i.op.body for c in computations for i in c.callers if isinstance(i.op, ops.While)}
    for computation in computations:
        computation.reorder(_Scheduler(Values.cached(computation, known), computation in bodies).order())
    module.is_scheduled = True
    return True


def _depth_first(computation: Computation) -> dict[Instr, int]:
    """Longest chains first, so that what depends on little is made just before it is needed."""
    depth: dict[Instr, int] = {}
    for instr in computation.instructions:
        depth[instr] = 1 + max([depth[x] for x in instr.operands + instr.control_predecessors], default=0)
    done: dict[Instr, int] = {}
    stack = [(instr, False) for instr in reversed(depth) if not instr.users]
    while stack:
        instr, expanded = stack.pop()
        if expanded:
            done.setdefault(instr, len(done))
        elif instr not in done:
            stack.append((instr, True))
            stack += [(x, False) for x in sorted(instr.operands + instr.control_predecessors, key=depth.__getitem__)]
    return done


class _Scheduler:
    """Of the instructions that are ready, takes one that frees memory, or else the first in depth-first order.

    One that overwrites a value waits for that value's other readers, as long as anything else can run.
    """

    def __init__(self, values: Values, is_loop_body: bool) -> None:
        self._position = _depth_first(values.computation)
        running = [instr for instr in self._position if not only_forwards(instr)]
        self._reads = {instr: dict.fromkeys(values.operands(instr)) for instr in running}
        self._sizes: dict[Value, int] = {}
        self._made: dict[Instr, int] = {}
        self._readers: dict[Value, dict[Instr, None]] = {}
        self._overwrites: dict[Instr, list[Value]] = {}
        self._writers: dict[Value, list[Instr]] = {}
        for instr in running:
            operands, shapes = values.operands(instr), leaf_shapes(instr.shape)
            own = {
                value: shape.bytes for value, shape in zip(values.of[instr], shapes, strict=True) if value[0] is instr
            }
            self._sizes |= own
            self._made[instr] = sum(own.values())
            self._overwrites[instr] = [operands[operand] for _, operand in values.overwrites(instr)]
            for value in operands:
                self._readers.setdefault(value, {})[instr] = None
        if is_loop_body:
            for before, after in zip(values.of[values.computation.parameters[0]], values.results, strict=True):
                if after != before:
                    self._overwrites[after[0]].append(before)
        for instr, overwritten in self._overwrites.items():
            for value in overwritten:
                self._writers.setdefault(value, []).append(instr)
        self._kept = set(values.results)

    def _priority(self, instr: Instr) -> tuple[int, int, int]:
        if instr not in self._reads:
            return 0, 0, self._position[instr]
        waiting = [v for v in self._overwrites[instr] if len(self._readers.get(v, ())) > (v in self._reads[instr])]
        if waiting:
            return 3, sum(self._sizes[value] for value in waiting), self._position[instr]
        freed = sum(self._sizes[v] for v in self._reads[instr] if len(self._readers[v]) == 1 and self._is_scratch(v))
        return (1 if freed and freed >= self._made[instr] else 2), 0, self._position[instr]

    def _is_scratch(self, value: Value) -> bool:
        return value not in self._kept and not isinstance(value[0].op, ops.Parameter | ops.Constant)

    def order(self) -> list[Instr]:
        by_position = list(self._position)
        blockers = {instr: len({*instr.operands, *instr.control_predecessors}) for instr in by_position}
        ready = [self._priority(instr) for instr in by_position if not blockers[instr]]
        heapq.heapify(ready)
        done: dict[Instr, None] = {}
        while ready:
            instr = by_position[heapq.heappop(ready)[2]]
            if instr in done:
                continue
            done[instr] = None
            affected = list(dict.fromkeys([*instr.users, *instr.control_successors]))
            for follower in affected:
                blockers[follower] -= 1
            for value in self._reads.get(instr, ()):
                del self._readers[value][instr]
                if len(self._readers[value]) <= 1:
                    affected += [*self._readers[value], *self._writers.get(value, ())]
            for other in affected:
                if not blockers[other] and other not in done:
                    heapq.heappush(ready, self._priority(other))
        return list(done)
