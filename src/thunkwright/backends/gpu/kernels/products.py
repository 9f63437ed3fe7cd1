"""Dots and convolutions that no library takes. A block makes a tile of the result from slabs in shared memory.

Each side is any expression, so a convolution's window, a conversion or a broadcast is computed as its slab is filled.
The stages after the product see their elements in registers.
"""

import itertools
from collections.abc import Iterator, Sequence

from thunkwright.backends.gpu.kernels.device import DeviceFrame
from thunkwright.backends.gpu.kernels.points import Batch, Evaluator, Loops, both, cost, indices_of, size_of, step
from thunkwright.backends.gpu.kernels.rows import SLOT, RowStage, shared_folds
from thunkwright.backends.gpu.kernels.teams import PROCESSORS
from thunkwright.codegen.function import Variable
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.nests.expressions import Point, combined
from thunkwright.codegen.nests.totals import Totals
from thunkwright.codegen.values import Value, select
from thunkwright.fusion.loops import sums
from thunkwright.fusion.loops.index import ZERO, Affine, Var
from thunkwright.fusion.loops.nodes import Expr, Fold, Load, Nest, in_order
from thunkwright.ir import Computation

SHORTEST_SIDE = 16
_SIDE = 16  # threads along each side of a tile
_RUN = 4  # neighbouring rows, or columns, of one thread
_LARGEST_EPILOGUE = 40  # instructions, for which a thread may hold 64 results


_Cell = tuple[Affine, Affine]  # in a slab: along the depth, and along the tile


def _assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, x in zip(variables, values, strict=True):
        variable.set(x)


class _Side:
    """One factor, and the loops that only it depends on."""

    def __init__(self, value: Expr, own: Sequence[Var], indices: Sequence[Affine]) -> None:
        self.value, self.loops = value, Loops(own, indices)
        loads = [x for x in in_order([value]) if isinstance(x, Load)]
        self.lies_along_depth = not any(step(x.offset, own[-1]) == 1 for x in loads)


class Product:
    threads = _SIDE * _SIDE

    def __init__(self, rows: Sequence[Var], nests: Sequence[Nest], fold: Fold, sides: Sequence[list[Var]]) -> None:
        self._nests, self._fold = nests, fold
        indices = [index for nest in nests for index in indices_of(nest.roots, nest.stores)]
        self._batch = Loops([var for var in rows if var not in sides[0] + sides[1]], indices)
        self._depth = Loops(fold.loops, indices)
        pairs = sorted(zip(fold.values, sides, strict=True), key=lambda pair: rows.index(pair[1][-1]))
        self._sides = [_Side(value, own, indices) for value, own in pairs]
        sizes = [side.loops.size for side in self._sides]
        fills = self._batch.size * (sizes[0] // 128) * (sizes[1] // 128) >= PROCESSORS
        is_light = fold.dtype.size <= 4 and sum(cost(nest.roots) for nest in nests) <= _LARGEST_EPILOGUE
        self._runs = 2 if fills and is_light else 1  # per thread and side
        self._tile = _SIDE * _RUN * self._runs
        self._slab = 16 if self._runs == 1 and fold.dtype.size <= 8 else 8
        self._counts = [-(-size // self._tile) for size in sizes]
        self.blocks = self._batch.size * self._counts[0] * self._counts[1]
        # One block computes while one waits, unless the totals of a long sum need their registers.
        is_long = self._depth.size > sums.RUN and sums.rounds(fold.combine, fold.dtype)
        self.resident = 1 if is_long and self._runs**2 * fold.dtype.size > 8 else 2

    @staticmethod
    def of(rows: Sequence[Var], stages: Sequence[RowStage]) -> "Product | None":
        nests = [stage for stage in stages if isinstance(stage, Nest) and not stage.loops]
        folds = [(nest, fold) for nest in nests for fold in shared_folds(nest)]
        if len(nests) < len(stages) or len(folds) != 1 or folds[0][0] is not stages[0]:
            return None
        fold = folds[0][1]
        if len(fold.values) != 2 or len(fold.initial) != 1 or isinstance(fold.combine, Computation):
            return None
        left, right = (x.variables for x in fold.values)
        sides = [[var for var in rows if var in own] for own in (left - right, right - left)]
        return Product(rows, nests, fold, sides) if min(map(size_of, sides)) >= SHORTEST_SIDE else None

    def emit(self, frame: DeviceFrame, block: Value) -> None:
        fn, fold, tile, slab = frame.fn, self._fold, self._tile, self._slab
        at = Evaluator(frame, [store.buffer for nest in self._nests for store in nest.stores])
        at.begin(fold.values)
        number, thread = at.addressing.counter(block, self.blocks), at.addressing.counter(frame.thread, self.threads)
        batch = self._batch.point(number // (self._counts[0] * self._counts[1]))
        corners = number // self._counts[1] % self._counts[0] * tile, number % self._counts[1] * tile
        slabs = [frame.shared(fold.dtype, slab * self._pitch) for _ in self._sides]
        filled = [self._cells_to_fill(side, thread) for side in self._sides]
        owned = [self._owned_places(own) for own in (thread // _SIDE, thread % _SIDE)]

        def fetch(turn: Affine) -> list[Value]:
            return [
                self._element(at, side, batch, turn * slab + down, corner + along)
                for side, corner, cells in zip(self._sides, corners, filled, strict=True)
                for down, along in cells
            ]

        results = [[fn.variable(fn.constant(fold.dtype, 0)) for _ in owned[1]] for _ in owned[0]]
        totals = Totals(list(itertools.chain(*results)), fold.combine, self._depth.size)
        coming = list(map(fn.variable, fetch(ZERO)))
        with at.loop(-(-self._depth.size // slab)) as turn:
            self._fill_slabs(at, slabs, filled, iter(coming))
            frame.barrier()
            _assign(coming, fetch(turn + 1))  # on their way while this slab is used
            self._multiply_slabs(at, slabs, owned, results)
            totals.count(slab)
            frame.barrier()
        placed = [[corner + x for x in xs] for corner, xs in zip(corners, owned, strict=True)]
        self._finish(at, batch, placed, [list(map(totals.get, row)) for row in results])

    @property
    def _pitch(self) -> int:
        """Of a slab's rows. It spreads the banks, and keeps runs aligned."""
        return self._tile + _RUN

    def _cells_to_fill(self, side: _Side, thread: Affine) -> list[_Cell]:
        """Neighbouring threads read neighbouring elements of the side."""
        tile, slab = self._tile, self._slab
        cells = [thread + turn * self.threads for turn in range(tile * slab // self.threads)]
        return [(x % slab, x // slab) if side.lies_along_depth else (x // tile, x % tile) for x in cells]

    def _owned_places(self, thread: Affine) -> list[Affine]:
        """The rows or the columns of the tile that a thread computes."""
        return [thread * _RUN + run * _SIDE * _RUN + k for run in range(self._runs) for k in range(_RUN)]

    def _element(self, at: Evaluator, side: _Side, batch: Point, depth: Affine, along: Affine) -> Value:
        """Zero beyond the depth."""
        point = side.loops.point(along.guarded(side.loops.size))
        point |= batch | self._depth.point(depth.guarded(self._depth.size))
        [[x]] = at.values([side.value], [point])
        valid = at.addressing.if_within(depth, self._depth.size) if self._depth.size % self._slab else None
        return x if valid is None else select(valid, x, 0)

    def _fill_slabs(
        self, at: Evaluator, slabs: Sequence[Pointer], filled: Sequence[list[_Cell]], fetched: Iterator[Variable]
    ) -> None:
        for memory, cells in zip(slabs, filled, strict=True):
            for down, along in cells:
                at.addressing.at(memory, down * self._pitch + along)[0] = next(fetched).get()

    def _multiply_slabs(
        self, at: Evaluator, slabs: Sequence[Pointer], owned: Sequence[list[Affine]], results: list[list[Variable]]
    ) -> None:
        so_far = [[x.get() for x in row] for row in results]
        for k in range(self._slab):
            left, right = (
                at.addressing.load_all(memory, self._slab * self._pitch, [x + k * self._pitch for x in places])
                for memory, places in zip(slabs, owned, strict=True)
            )
            for row, a in zip(so_far, left, strict=True):
                row[:] = [combined(self._fold.combine, [x], [a, b])[0] for x, b in zip(row, right, strict=True)]
        for variables, row in zip(results, so_far, strict=True):
            _assign(variables, row)

    def _finish(self, at: Evaluator, batch: Point, places: list[list[Affine]], totals: list[list[Value]]) -> None:
        rows, columns = (side.loops for side in self._sides)
        run = _RUN if columns.size % _RUN == 0 else 1
        for row, line in zip(places[0], totals, strict=True):
            for first in range(0, len(line), run):
                column = places[1][first] // run
                start = batch | rows.point(row.guarded(rows.size))
                column_start = column.guarded(columns.size // run) * run
                points = [start | columns.point(column_start + k) | {SLOT: ZERO + k} for k in range(run)]
                valid = at.addressing.if_within(row, rows.size), at.addressing.if_within(column, columns.size // run)
                with at.apart():
                    for point, total in zip(points, line[first:], strict=False):
                        at.assume(self._fold, point, [total])
                    for nest in self._nests:
                        at.begin(nest.roots)
                        at.evaluate(nest.roots, points)
                        at.store(nest.stores, Batch(points, both(*valid)))
