"""What a stage costs, given the layouts of its arrays and the loop that fills the vector lanes."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from thunkwright.fusion import costs
from thunkwright.fusion.layouts.places import Place
from thunkwright.fusion.loops import storage
from thunkwright.fusion.loops.index import ZERO, Affine, Guarded, Index, Quotient, Remainder, Var
from thunkwright.fusion.stages import Stage
from thunkwright.ir import Instr, ops

CACHED_BYTES = 256 << 10

_LINE_BYTES = 64
_SHUFFLED_STRIDE = 7  # up to here, whole vectors are loaded and shuffled
_REPEATING = 2  # the stride that costs as much
_SHORTEST_TRANSPOSE = 4
_SUMMING_LANES = 5  # cycles for each result of a reduction whose lanes hold its parts
_SCALAR = 0.6  # of a vector instruction's cost
_LEFT_ACROSS_DEPTH = 0.3  # cycles per element, for a matmul's left operand that is not contiguous along the depth

Strides = dict[Var, int | None]


class Access(NamedTuple):
    array: Instr
    at: Index
    elements: float
    is_store: bool


class StageCost:
    def __init__(self, stage: Stage, places: Mapping[Instr, Place], vector_bytes: int) -> None:
        self.stage, self._places = stage, places
        self.loops = [var for var in stage.variables if var.extent > 1]
        self.accesses = [access for access in _accesses(stage) if any(i.variables for i in access.at)]
        self._lanes = vector_bytes // min(8, max(4, *(root.shape.dtype.real.size for root in stage.roots)))
        self._strides: dict[tuple[int, int | None], Strides] = {}
        self._cycles: dict[tuple[int | None, ...], float] = {}
        self._runs = {var: var.extent for var in self.loops}  # the steps between the edges of pads and pieces
        for guard in (a for x in self.accesses for i in x.at for a in i.terms if isinstance(a, Guarded)):
            for var in guard.variables & self._runs.keys():
                self._runs[var] = min(self._runs[var], guard.limit)

    def cycles(self) -> float:
        """With the layouts as they are now, and the best loop in the lanes."""
        lasts = tuple([place.last if (place := self._places.get(x.array)) else None for x in self.accesses])
        if lasts not in self._cycles:
            strides = [self._strides_of(*numbered) for numbered in enumerate(lasts)]
            if self.stage.kind == "matmul":
                self._cycles[lasts] = self._as_matmul(strides)
            else:
                scalar = _SCALAR * (self.stage.cycles * self._lanes + sum(x.elements for x in self.accesses))
                self._cycles[lasts] = min([scalar, *(self._along(var, strides) for var in self.loops)])
        return self._cycles[lasts]

    def least_cycles(self, var: Var) -> float:
        """Were every array contiguous along this loop."""
        moving = sum(x.elements for x in self.accesses) / self._lanes
        return 0 if self.stage.kind == "matmul" else (self.stage.cycles + moving) / self._filled(self._runs[var])

    def _strides_of(self, number: int, last: int | None) -> Strides:
        if (number, last) not in self._strides:
            array, index, _, _ = self.accesses[number]
            layout = self._places[array].layout if last is not None else array.shape.layout
            offset = storage.stored_offset(index, array.shape.dims, layout).unguarded()
            self._strides[number, last] = {var: _stride(offset, var) for var in self.loops}
        return self._strides[number, last]

    def _as_matmul(self, strides: list[Strides]) -> float:
        depth = self.stage.variables[len(self.stage.dims) :]
        return sum(
            access.array.shape.size * _LEFT_ACROSS_DEPTH
            for access, steps in zip(self.accesses, strides, strict=True)
            if access.array in self._places and not any(steps.get(x) == 1 and not _slides(x, access.at) for x in depth)
        )

    def _filled(self, run: int) -> float:
        return run / (-(-run // self._lanes) * self._lanes)

    def _along(self, var: Var, strides: list[Strides]) -> float:
        pairs = zip(self.accesses, strides, strict=True)
        moving = sum(access.elements * self._per_vector(var, steps, access) for access, steps in pairs)
        cycles = (self.stage.cycles + moving / self._lanes) / self._filled(self._merged_run(var, strides))
        is_reduced = self.stage.variables.index(var) >= len(self.stage.dims)
        return cycles + is_reduced * _SUMMING_LANES * math.prod(self.stage.dims)

    def _merged_run(self, var: Var, strides: list[Strides]) -> int:
        """The steps of this loop and of those that continue it in every array."""
        run, others = self._runs[var], [x for x in self.loops if x is not var and self._runs[x] == x.extent]
        while run % var.extent == 0 and run < 4 * self._lanes:
            outer = next((x for x in others if all(_continues(steps[x], steps[var], run) for steps in strides)), None)
            if outer is None:
                break
            others.remove(outer)
            run *= outer.extent
        return run

    def _per_vector(self, var: Var, steps: Strides, access: Access) -> float:
        stride, lanes = steps[var], min(self._lanes, var.extent)
        if stride is None:
            return 2.5 * lanes
        if abs(stride) <= 1:
            return 1 if stride else 0.5
        if abs(stride) <= _SHUFFLED_STRIDE:
            return 1 + abs(stride)
        across = max((x.extent for x in self.loops if steps[x] == 1), default=0)
        if across >= _SHORTEST_TRANSPOSE and not access.is_store:
            return 2 + 2 * lanes / min(across, lanes)
        # Each lane has a cache line to itself, which a large array has lost again before its neighbours are wanted.
        shape = access.array.shape
        fetched = min(abs(stride) * shape.dtype.size, _LINE_BYTES) * (shape.bytes > CACHED_BYTES)
        return lanes * (2 + fetched * costs.SHARED_LEVEL)


def _stride(offset: Affine, var: Var) -> int | None:
    """Elements that repeat, as by an interior pad or for each group of channels, cost a shuffle at most."""
    moving = [(atom, factor) for atom, factor in offset.terms.items() if var in atom.variables]
    match moving:
        case [(Quotient() | Remainder() as atom, 1)] if atom.inner.unguarded().stride(var) == 1:
            return _REPEATING
    return offset.stride(var)


def _slides(var: Var, index: Index) -> bool:
    """Whether another loop steps within this one's range, as a convolution's window and its position do."""
    walked = (i.unguarded() for i in index if var in i.variables)
    return any(0 < abs(i.stride(other) or 0) < var.extent for i in walked for other in i.variables - {var})


def _continues(outer_stride: int | None, stride: int | None, run: int) -> bool:
    return stride is not None and outer_stride == stride * run


def _accesses(stage: Stage) -> Iterator[Access]:
    for source, indices in stage.reads.items():
        for index, count in indices.items():
            yield Access(source, index, count, is_store=False)
    for root in stage.roots:
        yield Access(root, _written_index(stage, root), math.prod(stage.dims), is_store=True)


def _written_index(stage: Stage, root: Instr) -> Index:
    """For a scatter, only what its windows add."""
    op = stage.main.op
    if not isinstance(op, ops.Scatter):
        return stage.index
    kept = [d for d in range(root.shape.rank) if d not in op.inserted_window_dims + op.input_batching_dims]
    window = dict(zip(kept, op.update_window_dims, strict=True))
    return tuple(stage.index[window[d]] if d in window else ZERO for d in range(root.shape.rank))
