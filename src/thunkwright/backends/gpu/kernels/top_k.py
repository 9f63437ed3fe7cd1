"""Top-k by a knockout of sorted runs. Each block keeps the best of a tile, until one tile holds a row's candidates."""

from thunkwright.backends.gpu.kernels.device import DeviceFrame, DeviceKernel, DevicePointer
from thunkwright.backends.gpu.kernels.sorts import LARGEST_TILE, Element, Tile, log2, lower_of, threads_for
from thunkwright.backends.gpu.kernels.teams import power_of_two
from thunkwright.codegen.kernel import Implementation
from thunkwright.codegen.orders import Encoding
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir import Instr, ops
from thunkwright.ir.dtypes import S32, S64

LARGEST_K = 256
_LAST = (1 << 63) - 1


def _precedes(a: Element, b: Element) -> Value:
    return a[0] < b[0] if len(a) == 1 else select(a[0].eq(b[0]), a[1] < b[1], a[0] < b[0])


class _TopK:
    """A candidate is a word that sorts as its element does, then its position. Both share an s64 where they fit."""

    def __init__(self, instr: Instr) -> None:
        assert isinstance(instr.op, ops.TopK)
        shape = instr.operands[0].shape
        self._k, self._run, self._length = instr.op.k, power_of_two(instr.op.k), shape.dims[-1]
        self._rows, self._encoding = shape.size // self._length, Encoding(shape.dtype, instr.op.largest)
        self._words = 1 if self._encoding.word is S32 else 2
        self._counts = [self._length]  # of a row's candidates, before each round
        while self._counts[-1] > LARGEST_TILE:
            self._counts.append(-(-self._counts[-1] // LARGEST_TILE) * self._run)

    def implementation(self) -> Implementation:
        workspace_bytes = self._rows * sum(self._counts[1:]) * self._words * S64.size
        return Implementation([self._round(number) for number in range(len(self._counts))], workspace_bytes)

    def _candidate(self, frame: DeviceFrame, round_: int, row: Value, column: Value) -> DevicePointer:
        earlier = self._rows * sum(self._counts[1:round_])
        return frame.argument(3, S64) + (row * self._counts[round_] + column + earlier) * self._words

    def _read(self, frame: DeviceFrame, round_: int, row: Value, column: Value) -> Element:
        if round_:
            return self._candidate(frame, round_, row, column).load_run(self._words)
        word = self._encoding.encode(frame.argument(0, self._encoding.storage)[row * self._length + column])
        return [word, column] if self._words == 2 else [(word.to(S64) << 32) | column]

    def _round(self, number: int) -> DeviceKernel:
        count, run = self._counts[number], self._run
        size = min(LARGEST_TILE, power_of_two(count))
        tiles = -(-count // size)

        def body(frame: DeviceFrame) -> None:
            fn, tile = frame.fn, Tile(frame, [S64] * self._words, size, _precedes)
            row, piece = (frame.block / tiles).to(S64), (frame.block % tiles).to(S64)
            with tile.each(size) as cell:
                column = piece * size + cell.to(S64)
                candidate = self._read(frame, number, row, intrinsic("smin", column, count - 1))
                tile[cell] = [select(column < count, x, _LAST) for x in candidate]
            tile.sort(run)
            with fn.loop(log2(run), log2(size)) as level:
                _knock_out(tile, run, size, level.to(S32))
            with tile.each(run if tiles > 1 else self._k) as cell:
                if tiles > 1:
                    self._candidate(frame, number + 1, row, piece * run + cell.to(S64)).store_run(tile[cell])
                else:
                    position, at, storage = tile[cell][-1].to(S32), row * self._k + cell.to(S64), self._encoding.storage
                    frame.argument(1, storage)[at] = frame.argument(0, storage)[row * self._length + position.to(S64)]
                    frame.argument(2, S32)[at] = position

        return DeviceKernel("top_k", body, self._rows * tiles, threads_for(size))


def _knock_out(tile: Tile, run: int, size: int, level: Value) -> None:
    """Sorted runs lie 2**`level` apart. The first of each two becomes the better half of both."""
    matches = (level.like(size // 2) >> level).to(S64)

    def place(job: Value) -> Value:
        return ((job >> log2(run)) << (level + 1)) + (job & (run - 1))

    with tile.each(matches * run) as job:
        tile.exchange(place(job), place(job ^ (run - 1)) + (level.like(1) << level))
    with level.fn.loop(0, log2(run)) as done, tile.each(matches * (run // 2)) as job:
        half = job.like(run // 2) >> done.to(S32)
        tile.exchange(low := place(lower_of(job, half)), low + half)


def implement_top_k(instr: Instr) -> Implementation:
    """For a type that `Encoding` covers, and at most `LARGEST_K`."""
    return _TopK(instr).implementation()
