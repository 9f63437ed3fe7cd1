"""Loops that read along one dimension and write along another. Tiles turn in shared memory, so both coalesce."""

import copy
from collections.abc import Sequence

from thunkwright.backends.gpu.kernels.device import DeviceFrame
from thunkwright.backends.gpu.kernels.points import (
    CODE_BUDGET,
    Batch,
    Evaluator,
    Loops,
    both,
    cost,
    indices_of,
    size_of,
    step,
)
from thunkwright.backends.gpu.kernels.teams import BLOCK
from thunkwright.codegen.nests.expressions import Point
from thunkwright.codegen.nests.levels import Level
from thunkwright.codegen.values import Value
from thunkwright.fusion.loops.index import ZERO, Affine
from thunkwright.fusion.loops.nodes import Load, Nest, in_order

_TILE = 32
_PITCH = _TILE + 1  # so that a column lies in different banks
_SHORTEST = 8  # side that is worth a tile
_TURNS = _TILE * _TILE // BLOCK


class Transpose:
    threads = BLOCK

    def __init__(self, nest: Nest, loops: Loops, read_along: Level, loads: Sequence[Load]) -> None:
        self._nest, self._loads = nest, loads
        self._sides = read_along, loops.levels[-1]
        self._tiles = copy.copy(loops)
        self._tiles.levels = [
            Level(x.var, -(-x.extent // _TILE), x.absorbed) if x in self._sides else x for x in loops.levels
        ]
        self.blocks = self._tiles.size

    @staticmethod
    def of(nest: Nest, shared_bytes: int) -> "Transpose | None":
        loops = Loops(nest.loops, indices_of(nest.roots, nest.stores))
        if loops.minor < _SHORTEST:
            return None
        *outer, last = loops.levels
        whole = [
            x
            for x in in_order(nest.roots)
            if isinstance(x, Load) and x.variables <= set(nest.loops) and step(x.offset, last.var) > 1
        ]
        for level in (level for level in reversed(outer) if level.extent >= _SHORTEST):
            loads, room = [], shared_bytes
            for load in whole:
                if step(load.offset, level.var) == 1 and 4 * size_of(list(load.variables)) > loops.size:
                    room -= _TILE * _PITCH * load.dtype.size
                    loads += [load] * (room >= 0)
            if loads:
                return Transpose(nest, loops, level, loads)
        return None

    def emit(self, frame: DeviceFrame, block: Value) -> None:
        nest = self._nest
        at = Evaluator(frame, [store.buffer for store in nest.stores])
        at.begin(nest.roots)
        corner = self._tiles.point(at.addressing.counter(block, self.blocks))
        thread = at.addressing.counter(frame.thread, BLOCK)
        tiles = [frame.shared(load.dtype, _TILE * _PITCH) for load in self._loads]

        def place(*offsets: Affine) -> tuple[Point, Value | None]:
            point, valid = dict(corner), None
            for level, offset in zip(self._sides, offsets, strict=True):
                index = corner[level.var] * _TILE + offset
                point[level.var] = index.guarded(level.extent)
                valid = both(valid, at.addressing.if_within(index, level.extent))
            return point, valid

        lane, line = thread % _TILE, thread // _TILE
        lines = [line + turn * (BLOCK // _TILE) for turn in range(_TURNS)]
        with at.apart():
            loaded = at.values(self._loads, [place(lane, row)[0] for row in lines])
        for row, values in zip(lines, loaded, strict=True):
            for tile, x in zip(tiles, values, strict=True):
                at.addressing.at(tile, row * _PITCH + lane)[0] = x
        frame.barrier()

        def write(turn: Affine) -> None:
            column = line + turn * (BLOCK // _TILE)
            point, valid = place(column, lane)
            with at.apart():
                for load, tile in zip(self._loads, tiles, strict=True):
                    at.assume(load, point, [at.addressing.at(tile, lane * _PITCH + column)[0]])
                at.evaluate(nest.roots, [point])
                at.store(nest.stores, Batch([point], valid))

        if cost(nest.roots) * _TURNS > CODE_BUDGET // 2:
            with at.loop(_TURNS) as number:
                write(number)
        else:
            for turn in range(_TURNS):
                write(ZERO + turn)
