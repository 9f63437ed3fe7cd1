"""Checks of a compiled program's schedule and memory that share no code with the planners."""

import math

from thunkwright.ir import ops
from thunkwright.thunks import tree


def check_schedule(module):
    for computation in module.computations():
        seen = set()
        for instr in computation.instructions:
            assert seen.issuperset(instr.operands + instr.control_predecessors), f"{instr.name} runs too early"
            seen.add(instr)


class _Memory:
    """Remembers which value each stretch of bytes holds."""

    def __init__(self):
        self.held = {}

    def write(self, where, value):
        key = (where.allocation.index, where.offset, where.offset + where.size)
        for other in [k for k in self.held if k[0] == key[0] and k[1] < key[2] and key[1] < k[2]]:
            del self.held[other]
        self.held[key] = value

    def read(self, where):
        if where.allocation.kind == "constant":
            return "constant"
        return self.held.get((where.allocation.index, where.offset, where.offset + where.size))


def _leaves(value):
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list) else [value]


def _flatten(sequence):
    for thunk in sequence.thunks:
        yield from _flatten(thunk.commands) if isinstance(thunk, tree.CommandBuffer) else [thunk]


class _Replay:
    """Walks the module and its thunks side by side, with names in place of values. Loops turn twice."""

    def __init__(self, memory):
        self.memory, self.count = memory, 0

    def fresh(self, shape):
        if shape.is_tuple:
            return [self.fresh(element) for element in shape.elements]
        self.count += 1
        return self.count

    def run(self, computation, arguments, sequence):
        values, thunks = {}, list(_flatten(sequence))

        def copies():
            while thunks and isinstance(thunks[0], tree.Copy):
                copy = thunks.pop(0)
                self.memory.write(copy.destination, self.memory.read(copy.source))

        for instr in computation.instructions:
            op, operands = instr.op, [values[x] for x in instr.operands]
            if isinstance(op, ops.Parameter):
                values[instr] = arguments[op.number]
            elif isinstance(op, ops.Constant):
                values[instr] = "constant"
            elif isinstance(op, ops.Tuple):
                values[instr] = operands
            elif isinstance(op, ops.GetTupleElement):
                values[instr] = operands[0][op.index]
            elif isinstance(op, ops.Bitcast | ops.OptBarrier | ops.Copy):
                values[instr] = operands[0]
            else:
                copies()
                values[instr] = self.step(instr, operands, thunks)
        copies()
        assert not thunks
        return values[computation.root]

    def step(self, instr, operands, thunks):
        thunk = thunks.pop(0)
        if isinstance(thunk, tree.While):
            state = operands[0]
            for _ in range(2):
                if thunk.predicate:
                    assert self.run(instr.op.condition, [state], thunk.condition) == self.memory.read(thunk.predicate)
                state = self.run(instr.op.body, [state], thunk.body)
            return state
        if isinstance(thunk, tree.Conditional):
            assert self.memory.read(thunk.selector) == operands[0]
            return self.run(instr.op.branch_computations[0], [operands[1]], thunk.branches[0])
        assert not isinstance(instr.op, ops.While), "give this check loops that are too large to become one kernel"
        result = self.fresh(instr.shape)
        has_workspace = len(thunk.outputs) > len(_leaves(result))
        while has_workspace and thunks and list(map(str, thunks[0].writes)) == list(map(str, thunk.writes)):
            thunks.pop(0)  # a later kernel of the same instruction
        for where, expected in zip(thunk.inputs, _leaves(operands), strict=True):
            assert self.memory.read(where) == expected, f"{instr.name} reads {where}, which has been overwritten"
        for number, where in enumerate(thunk.outputs):
            assert where.size >= math.prod(where.shape.dims) * where.shape.dtype.size
            assert where.offset + where.size <= where.allocation.size
            self.memory.write(where, (_leaves(result) + ["workspace"])[number])
        assert [self.memory.read(where) for where in thunk.outputs][: len(_leaves(result))] == _leaves(result)
        return result


def check_buffers(module, program, donated=()):
    """Every thunk finds in its slices the values that the module says it reads, and the caller gets the root's."""
    memory = _Memory()
    replay = _Replay(memory)
    arguments = [replay.fresh(parameter.shape) for parameter in module.entry.parameters]

    def whole(allocation):
        return tree.Slice(allocation, 0, None, allocation.size)

    for allocation, value in zip(program.parameters, _leaves(arguments), strict=True):
        memory.write(whole(allocation), value)
    result = replay.run(module.entry, arguments, program.root)
    assert [memory.read(whole(allocation)) for allocation in program.results] == _leaves(result)
    for number, (allocation, value) in enumerate(zip(program.parameters, _leaves(arguments), strict=True)):
        assert number in donated or memory.read(whole(allocation)) == value, f"argument {number} is overwritten"
