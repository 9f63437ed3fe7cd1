"""A group with its neighbours, as a program of its own that can be timed."""

from collections import deque

import numpy as np

from thunkwright.ir import Builder, Computation, Instr, Module, ops
from thunkwright.libraries.rewriter import Group, outline
from thunkwright.runtime.arguments import Array

_VIEWS = (ops.Broadcast, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse)
_PRODUCTS = (ops.Dot, ops.Convolution)
_FUSIBLE = (
    *_VIEWS, *_PRODUCTS, ops.Elementwise, ops.Pad, ops.Concatenate, ops.Reduce, ops.ReduceWindow, ops.Iota,
    ops.DynamicSlice, ops.Gather,
)  # fmt: skip


def _neighbourhood(members: dict[Instr, None], most: int) -> dict[Instr, None]:
    """What our own fusion could have joined to `members`: producers and consumers, as far as the next product."""
    found = dict(members)
    queue = deque((instr, above) for above in (True, False) for instr in members)
    while queue and len(found) < len(members) + most:
        instr, above = queue.popleft()
        for other in instr.operands if above else instr.users:
            if other not in found and isinstance(other.op, _FUSIBLE) and other.shape.is_array:
                found[other] = None
                if not isinstance(other.op, _PRODUCTS):
                    queue.append((other, above))
    pending = list(found)
    while pending:  # these cost nothing in the program, and would as parameters
        for x in pending.pop().operands:
            is_free = isinstance(x.op, _VIEWS) or (isinstance(x.op, ops.Constant) and x.shape.size == 1)
            if is_free and x not in found:
                found[x] = None
                pending.append(x)
    return found


class Sample:
    """It has no names or metadata, so the samples of a model's equal layers print alike."""

    def __init__(self, groups: list[Group], order: dict[Instr, int], most_neighbours: int) -> None:
        members = {instr: None for group in groups for instr in group.members}
        self._instrs = sorted(_neighbourhood(members, most_neighbours), key=order.__getitem__)

    def build(self, group: Group | None) -> Module:
        """A new module, in which `group` is a fusion."""
        b, copies = Builder(Computation("sample")), dict[Instr, Instr]()
        for instr in self._instrs:
            for x in instr.operands:
                if x not in copies:
                    copies[x] = b.parameter(x.shape)
            op = instr.op.map_called(Computation.clone) if instr.op.called else instr.op
            copies[instr] = b.add(op, *(copies[x] for x in instr.operands), shape=instr.shape)
        inside = set(self._instrs)
        results = [x for x in self._instrs if x is x.parent.root or not x.users or not inside.issuperset(x.users)]
        b.computation.root = b.pack(copies[x] for x in results if not _is_free_elsewhere(x, inside))
        if group:
            members = dict.fromkeys(copies[x] for x in group.members)
            outline(Group(group.library, copies[group.starter], copies[group.root], members))
        return Module("sample", b.computation)


def _is_free_elsewhere(instr: Instr, inside: set[Instr]) -> bool:
    """A view that the sample reads, and that other users would read through too."""
    return isinstance(instr.op, (*_VIEWS, ops.Constant)) and not inside.isdisjoint(instr.users)


def arguments(module: Module) -> list[Array]:
    """Ordinary numbers: no zeros, subnormals or infinities, on which speeds can differ."""
    pattern = np.random.default_rng(0).uniform(0.25, 1, 4099)
    return [np.resize(pattern.astype(x.shape.dtype.numpy), x.shape.dims) for x in module.entry.parameters]


def views_loop_invariant(x: Instr) -> bool:
    """Whether `x` only views or converts what a loop hands on unchanged."""
    while isinstance(x.op, (*_VIEWS, ops.Convert)):
        x = x.operands[0]
    root = x.parent.root
    is_state = isinstance(x.op, ops.GetTupleElement) and isinstance(x.operands[0].op, ops.Parameter)
    return is_state and isinstance(root.op, ops.Tuple) and x in root.operands
