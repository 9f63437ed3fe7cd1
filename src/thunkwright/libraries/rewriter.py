"""Finds the subgraphs that libraries can run, and makes each a custom fusion.

Growth only gathers instructions. Nothing is edited until every group is settled, so a refusal has nothing to undo.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from thunkwright.ir import Builder, Computation, Instr, Layout, Module, Shape, ops
from thunkwright.libraries.base import Library, fusion_type
from thunkwright.libraries.catalogue import backend_config

_MOST_MEMBERS = 100


class _Source(NamedTuple):
    """What one parameter of a fusion is given."""

    instr: Instr
    padding: ops.Pad | None = None


@dataclasses.dataclass(eq=False)
class Group:
    """Instructions, of which only `root` is used by any other."""

    library: Library
    starter: Instr
    root: Instr
    members: dict[Instr, None]

    @cached_property
    def body(self) -> "_Body":
        return _Body(self)


class _Body:
    """The computation of a group's fusion."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._b = Builder(Computation(f"fused_{group.starter.name}"))
        self._copies: dict[Instr, Instr] = {}
        self.parameters: dict[_Source, Instr] = {}
        self.computation = self._b.computation
        pending = [group.root]
        while pending:
            waiting = [x for x in pending[-1].operands if x in group.members and x not in self._copies]
            if waiting:
                pending.append(waiting[0])
            else:
                instr = pending.pop()
                self._copies[instr] = self._copy(instr)
        self.computation.root = self._copies[group.root]

    def _copy(self, instr: Instr) -> Instr:
        op, library = instr.op, self._group.library
        operands = []
        for number, x in enumerate(instr.operands):
            if x in self._copies:
                operands.append(self._copies[x])
            elif isinstance(op, ops.Reduce) and isinstance(x.op, ops.Constant) and number == 1:
                operands.append(self.computation.add(x.op, [], x.shape, like=x))
            elif x is _broadcast_operand(instr) and library.takes_broadcast(x, self._group.starter):
                operands.append(self.computation.add(x.op, [self._parameter(x.operands[0])], x.shape, like=x))
            elif isinstance(op, ops.Convolution) and number == 0:
                operands.append(self._parameter(x, _padding(op)))
                window = tuple(w._replace(low=0, high=0, base_dilation=1) for w in op.window)
                op = dataclasses.replace(op, window=window)
            else:
                operands.append(self._parameter(x))
        dtype = library.result_type(instr)
        copy = self.computation.add(op, operands, instr.shape._replace(dtype=dtype), like=instr)
        return self._b.convert(copy, instr.shape.dtype)

    def _parameter(self, x: Instr, padding: ops.Pad | None = None) -> Instr:
        if (source := _Source(x, padding)) not in self.parameters:
            shape = padding.infer([x.shape, Shape(x.shape.dtype)], None) if padding else x.shape
            self.parameters[source] = self._b.parameter(shape, x.name)
        return self.parameters[source]


def _broadcast_operand(instr: Instr) -> Instr | None:
    """The operand of a binary op that NumPy's rules could broadcast against the other."""
    if isinstance(instr.op, ops.Binary) and instr.operands[0] is not instr.operands[1]:
        for x in reversed(instr.operands):
            if isinstance(x.op, ops.Broadcast) and list(x.op.dimensions) == sorted(x.op.dimensions):
                return x if _is_plain(x.operands[0].shape) and not x.control_predecessors else None
    return None


def _padding(op: ops.Convolution) -> ops.Pad | None:
    """Libraries skip padding, and so lose the NaN of zero times infinity. We pad for them."""
    padding = [(0, 0, 0)] * len(op.dim_labels.input)
    for d, w in zip(op.dim_labels.input[2:], op.window, strict=True):
        padding[d] = w.low, w.high, w.base_dilation - 1
    return ops.Pad(tuple(padding)) if any(map(any, padding)) else None


def outline(group: Group) -> None:
    """Replace a group by its fusion. Groups that read its root must have been replaced before."""
    computation = group.root.parent
    b = Builder(computation, group.starter)
    operands = [
        b.add(padding, x, b.constant(0, x.shape.dtype)) if padding else x for x, padding in group.body.parameters
    ]
    op = ops.Fusion(group.body.computation, "kCustom")
    fusion = b.add(op, *operands, shape=group.root.shape, name=group.library.prefix())
    fusion.attributes = {**fusion.attributes, "backend_config": backend_config(group.library)}
    computation.replace(group.root, fusion)


def _is_plain(shape: Shape) -> bool:
    row_major = shape.layout is None or shape.layout == Layout.row_major(shape.rank)
    return shape.is_array and row_major and not shape.dynamic and shape.size > 0


def _supports(library: Library, instr: Instr) -> bool:
    if instr.control_predecessors or instr.control_successors or instr.has_side_effect:
        return False
    if isinstance(instr.op, ops.Parameter | ops.Fusion) or not (instr.users or instr is instr.parent.root):
        return False
    return all(_is_plain(x.shape) for x in (instr, *instr.operands)) and library.supports(instr)


def _may_be_inside(instr: Instr) -> bool:
    """Whether it need not be a fusion's result. What a convolution reads must be, since it is padded outside."""
    return instr is not instr.parent.root and not any(isinstance(user.op, ops.Convolution) for user in instr.users)


def grow(library: Library, starter: Instr, owners: dict[Instr, Group]) -> Group:
    """Breadth first. An absorbed op grows only the way that it was reached, so the group keeps one result."""
    group = Group(library, starter, starter, {starter: None})
    queue: deque[tuple[Instr, bool]] = deque()  # with whether it lies above
    absorbed = 0

    def look_up(instr: Instr) -> None:
        for x in instr.operands:
            if _may_be_inside(x) and all(user in group.members for user in x.users):
                queue.append((x, True))

    def look_down(instr: Instr) -> None:
        readers = {owners.get(user, user) for user in instr.users}
        if len(readers) == 1 and _may_be_inside(instr):
            queue.append((next(iter(instr.users)), False))

    if library.grows_up:
        look_up(starter)
    look_down(starter)
    while queue and len(group.members) < _MOST_MEMBERS:
        instr, above = queue.popleft()
        if instr in group.members:
            continue
        if other := owners.get(instr):
            if other.library is library and library.merges and len(other.members) < _MOST_MEMBERS:
                group.members |= other.members
                group.root = group.root if above else other.root
        elif absorbed == library.most_absorbed:
            break
        elif _supports(library, instr) and library.absorbs(instr, list(group.members)):
            group.members[instr] = None
            group.root = group.root if above else instr
            absorbed += 1
            (look_up if above else look_down)(instr)
    return group


Chooser = Callable[[Iterable[Group]], Group | None]  # among the groups that one starter gives, in order of priority


def rewrite(module: Module, libraries: Sequence[Library], choose: Chooser) -> bool:
    changed = False
    for computation in _computations(module):
        consumers_first = computation.instructions[::-1]
        starters = [instr for instr in consumers_first if fusion_type(instr)]
        owners: dict[Instr, Group] = {}
        for instr in sorted(starters, key=lambda instr: fusion_type(instr) == "eltwise"):
            willing = [x for x in libraries if instr not in owners and x.starts(instr) and _supports(x, instr)]
            if willing and (group := choose([grow(library, instr, owners) for library in willing])):
                owners |= dict.fromkeys(group.members, group)
        for instr in consumers_first:
            if instr in owners and instr is owners[instr].root:
                outline(owners[instr])
                changed = True
    return changed


def _computations(module: Module) -> list[Computation]:
    """All but reducers, comparators and the bodies of fusions, and what those call."""
    computations, scalar = module.computations(), set[Computation]()
    for computation in reversed(computations):
        for caller in computation.callers:
            if computation in scalar or not isinstance(caller.op, ops.While | ops.Conditional | ops.Call):
                scalar.update(caller.op.called)
    return [computation for computation in computations if computation not in scalar]
