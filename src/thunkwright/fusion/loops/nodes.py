"""The loop IR. A kernel is a grid of blocks; a block is a list of stages over buffers; a stage stores expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from thunkwright.fusion.loops.index import NO_VARIABLES, Affine, Lookup, Var
from thunkwright.ir import Computation, DType, dtypes, ops


@dataclass(eq=False)
class KernelBuffer:
    """`size` elements: an argument of the kernel, part of its workspace, or local to a block.

    Local buffers with one name are one piece of memory.
    """

    name: str
    dtype: DType
    size: int
    space: Literal["argument", "local"]
    number: int = 0  # which argument
    start: int = 0  # bytes into it

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.size


class Expr:
    """One element. Expressions form a graph, and are equal only to themselves."""

    __slots__ = ("dtype", "indices", "inputs", "variables")
    variables: frozenset[Var]

    def __init__(self, dtype: DType, inputs: tuple[Expr, ...] = (), indices: tuple[Affine, ...] = ()) -> None:
        self.dtype = dtype
        self.indices = indices
        self.inputs = inputs + lookups(indices) if indices else inputs
        self.variables = NO_VARIABLES.union(*[x.variables for x in inputs], *[i.variables for i in indices])


def lookups(indices: Iterable[Affine]) -> tuple[Expr, ...]:
    return tuple(atom.source for index in indices for atom in index.atoms() if type(atom) is Lookup)


class Const(Expr):
    __slots__ = ("value",)

    def __init__(self, value: NDArray[Any]) -> None:
        super().__init__(dtypes.from_numpy(value.dtype))
        self.value = value


class Position(Expr):
    """An index as a number."""

    __slots__ = ()

    def __init__(self, dtype: DType, index: Affine) -> None:
        super().__init__(dtype, (), (index,))


class Load(Expr):
    __slots__ = ("buffer", "offset")

    def __init__(self, buffer: KernelBuffer, offset: Affine) -> None:
        super().__init__(buffer.dtype, (), (offset,))
        self.buffer, self.offset = buffer, offset


class Apply(Expr):
    __slots__ = ("op",)

    def __init__(self, op: ops.Op, dtype: DType, *inputs: Expr) -> None:
        super().__init__(dtype, inputs)
        self.op = op


class Where(Expr):
    """`inside` where each index is from 0 up to its limit, and `outside` elsewhere."""

    __slots__ = ("inside", "limits", "outside")

    def __init__(self, ranges: Sequence[tuple[Affine, int]], inside: Expr, outside: Expr) -> None:
        super().__init__(inside.dtype, (inside, outside), tuple(index for index, _ in ranges))
        self.limits, self.inside, self.outside = tuple(limit for _, limit in ranges), inside, outside


class Fold(Expr):
    """Combines `values`, over every point of `loops`, into `initial`. `Pick` gives the results.

    An op as `combine` may be applied in any order; with two values and one accumulator, it sums their products.
    A computation is applied in order; a value beyond its accumulators says whether the point counts.
    `longest_run` is for a sum that must be more accurate than most, since its terms are sums themselves.
    """

    __slots__ = ("combine", "initial", "longest_run", "loops", "values")

    def __init__(
        self,
        loops: Sequence[Var],
        combine: ops.Op | Computation,
        initial: Sequence[Expr],
        values: Sequence[Expr],
        longest_run: int | None = None,
    ) -> None:
        super().__init__(initial[0].dtype, (*initial, *values))
        self.loops, self.combine, self.initial, self.values = tuple(loops), combine, tuple(initial), tuple(values)
        self.variables -= frozenset(loops)
        self.longest_run = longest_run


class Pick(Expr):
    __slots__ = ("number",)

    def __init__(self, fold: Fold, number: int) -> None:
        super().__init__(fold.initial[number].dtype, (fold,))
        self.number = number


def in_order(roots: Iterable[Expr], inputs: Callable[[Expr], Sequence[Expr]] = lambda x: x.inputs) -> list[Expr]:
    """`roots` and all that they are computed from, inputs first."""
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [(x, False) for x in reversed(inputs(node)) if x not in done]
    return list(done)


@dataclass(frozen=True)
class Store:
    buffer: KernelBuffer
    offset: Affine
    value: Expr


@dataclass(frozen=True)
class Nest:
    """Does its stores at every point of `loops` where `condition` holds, all loads of a point before its stores.

    Points may run in any order, except along the `ordered` loops, which come first and on which `condition` alone
    may depend: there a point may read what an earlier one wrote.
    """

    loops: tuple[Var, ...]
    stores: tuple[Store, ...]
    ordered: frozenset[Var] = NO_VARIABLES
    condition: Expr | None = None

    @property
    def roots(self) -> list[Expr]:
        offsets = lookups(store.offset for store in self.stores)
        return [*offsets, *(store.value for store in self.stores), *filter(None, [self.condition])]


@dataclass(frozen=True)
class Prefix:
    """Stores the running combination of a value along the last of `loops`, which is contiguous in the store."""

    loops: tuple[Var, ...]
    store: Store
    combine: ops.Op
    initial: Expr


@dataclass(frozen=True)
class Matmul:
    """result = sum over `depth` of left * right, with plain strides; `column` is contiguous in right and result.

    `right` may lie in panels of columns, and then in `group`s of steps along the last depth loop.
    """

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    column: Var
    depth: tuple[Var, ...]
    left: Load
    right: Load
    result: Load
    accumulate: bool  # add to what the result holds
    panel_width: int | None = None
    group: int = 1


@dataclass(frozen=True)
class Repeat:
    """Runs its stages for each value of `var`, in order."""

    var: Var
    stages: tuple[BlockStage, ...]


BlockStage = Nest | Prefix | Matmul | Repeat


@dataclass(frozen=True)
class Region:
    """Blocks of one size."""

    grid: tuple[Var, ...]
    stages: tuple[BlockStage, ...]
    origins: tuple[tuple[Var, Affine], ...] = ()  # of halos: each variable is its index, clamped to its own range

    @property
    def blocks(self) -> int:
        return math.prod(var.extent for var in self.grid)


@dataclass(frozen=True)
class Grid:
    """A kernel. Its blocks are shared evenly among the values of `task`; each task first runs `prologue`."""

    task: Var
    regions: tuple[Region, ...]
    prologue: tuple[BlockStage, ...] = ()
