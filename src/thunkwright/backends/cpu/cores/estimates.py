"""About how many cycles a loop takes: with all threads in each of its kernels, or with each thread on its own rows."""

import math
from collections.abc import Iterator

from thunkwright.analysis.cost import instr_cost
from thunkwright.analysis.loops import known_trip_count
from thunkwright.backends.cpu.cores.axes import Axis
from thunkwright.backends.cpu.cores.dimensions import first_array
from thunkwright.backends.cpu.cores.narrowing import Narrowing
from thunkwright.fusion import costs
from thunkwright.ir import Instr, ops
from thunkwright.passes.loop_state import Loop
from thunkwright.target import Target

_UNKNOWN_TURNS = 10
_MOST_WORK = 4  # times that of one thread, in all parts. Other callers may have a use for the cores
_FLOPS_PER_LANE = 4  # in a cycle: two multiply-adds
_FREE = (*costs.VIEWS, ops.Parameter, ops.Tuple, ops.GetTupleElement)
_PRODUCTS = (ops.Dot, ops.Convolution)
_END_A_KERNEL = (*_PRODUCTS, ops.Reduce, ops.ReduceWindow, ops.Scatter, ops.Sort, ops.TopK, ops.Fft, ops.CustomCall)
_WHOLE = Axis(1)


def turns(loop: Instr) -> int:
    count = known_trip_count(loop)
    return _UNKNOWN_TURNS if count is None else count


class Estimates:
    def __init__(self, loop: Loop, target: Target) -> None:
        self._loop, self._target = loop, target
        self._runs = [(x, runs) for x, runs in _runs(loop.instr, 1) if not isinstance(x.op, _FREE)]
        self._kernels = turns(loop.instr) + sum(runs for x, runs in self._runs if isinstance(x.op, _END_A_KERNEL))
        self._alone = self._on_one_thread(_WHOLE, 1, costs.SECOND_LEVEL)

    def with_barriers(self) -> float:
        threads = self._target.threads
        made = ((first_array(x.shape).bytes, runs) for x, runs in self._runs if isinstance(x.op, _END_A_KERNEL))
        handed_over = sum(size * runs for size, runs in made if 8 * size <= self._target.cache_bytes)
        shared = (self._alone + 2 * handed_over * costs.BETWEEN_CORES) / threads
        return min(self._alone, shared + self._kernels * costs.launch(threads))

    def in_parts(self, axis: Axis, rows: int) -> float:
        """With that many rows in each. Every part reads all the weights in every turn, so they had better stay near."""
        count, threads = axis.rows // rows, self._target.threads
        busy = min(count, threads)
        factors = {x: None for instr, _ in self._runs if isinstance(instr.op, _PRODUCTS) for x in instr.operands}
        are_near = sum(_share(x, axis, rows) * x.shape.bytes for x in factors) <= self._target.cache_bytes
        far = costs.SHARED_LEVEL * busy / costs.memory_speedup(busy)
        part = self._on_one_thread(axis, rows, costs.SECOND_LEVEL if are_near else far)
        if count * part > _MOST_WORK * self._alone:
            return math.inf
        in_place = Narrowing(axis, rows, self._loop).in_place
        changing = (n for n in range(len(self._loop.initial)) if not self._loop.is_invariant(n) and n not in in_place)
        copying = 2 * sum(self._loop.initial[n].shape.bytes for n in changing)
        handing_over = min(copying, self._target.cache_bytes) * costs.BETWEEN_CORES  # from the caller's cache and back
        return math.ceil(count / threads) * part + (copying * far + handing_over) / busy + 2 * costs.launch(busy)

    def _on_one_thread(self, axis: Axis, rows: int, per_byte: float) -> float:
        work = sum(runs * self._cycles(instr, axis, rows, per_byte) for instr, runs in self._runs)
        return work + self._kernels * costs.SERIAL_LAUNCH

    def _cycles(self, instr: Instr, axis: Axis, rows: int, per_byte: float) -> float:
        share = 1 if instr in axis.made_whole else _share(instr, axis, rows)
        lanes = self._target.vector_bytes / max(first_array(instr.shape).dtype.size, 4)
        if isinstance(instr.op, _PRODUCTS):
            reading = per_byte * sum(_share(x, axis, rows) * x.shape.bytes for x in instr.operands)
            return max(share * instr_cost(instr).flops / lanes / _FLOPS_PER_LANE, reading)
        if isinstance(instr.op, ops.CustomCall):  # a factorisation or a solve
            return share * max(x.shape.size for x in instr.operands) * instr.operands[0].shape.dims[-1] / lanes
        if isinstance(instr.op, ops.Elementwise):
            return math.ceil(share * instr.shape.size / lanes) * costs.vector_cost(instr)
        written = instr.operands[1] if isinstance(instr.op, ops.DynamicUpdateSlice) else instr
        elements = share * max(instr_cost(instr).flops, first_array(written.shape).size)
        return elements if isinstance(instr.op, ops.Gather | ops.Scatter) else math.ceil(elements / lanes)


def _share(instr: Instr, axis: Axis, rows: int) -> float:
    return rows / axis.rows if (instr, 0) in axis.dimensions else 1


def _runs(loop: Instr, calls: int) -> Iterator[tuple[Instr, int]]:
    """Each instruction of a loop and of its inner loops, with how often it runs."""
    for instr in (x for computation in loop.op.called for x in computation.instructions):
        if isinstance(instr.op, ops.While):
            yield from _runs(instr, calls * turns(loop))
        else:
            yield instr, calls * turns(loop)
