"""Scatters and prefixes in forms that all threads can share."""

import math
from dataclasses import dataclass

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.analysis.parts import computations_within_parts
from thunkwright.backends.cpu.algorithms.scatter import scatter_by_destination
from thunkwright.backends.cpu.algorithms.support import ceil_div
from thunkwright.fusion import costs
from thunkwright.fusion.loops import idioms
from thunkwright.ir import Builder, Instr, Module, ops
from thunkwright.ir.arrays import Array
from thunkwright.passes import Context
from thunkwright.target import Target

_PIECE = 2048  # elements of a prefix, which stay in cache until their start is added
_FEWEST_PIECES = 64
_WORTH_TWO_PASSES = 4  # times as many threads
_LANES = 16  # columns that one thread sums down at the cost of one


@dataclass
class ShareSerialOps:
    target: Target
    name = "share_serial_ops"

    def __call__(self, module: Module, context: Context | None = None) -> bool:
        threads, changed = self.target.threads, False
        if threads < costs.MANY_THREADS:
            return False
        on_one_thread = computations_within_parts(module)
        for computation in (each for each in control_flow_computations(module) if each not in on_one_thread):
            for instr in [x for x in computation.callers if isinstance(x.op, ops.Scatter | ops.ReduceWindow)]:
                rewrite = scatter_by_destination if isinstance(instr.op, ops.Scatter) else _prefix_in_pieces
                if new := rewrite(Builder(computation, instr), instr, threads):
                    computation.replace(instr, new)
                    changed = True
        return changed


def _prefix_in_pieces(b: Builder, instr: Instr, threads: int) -> Instr | None:
    """Each piece starts from the totals of the pieces before it, which a first pass finds."""
    op, axis = instr.op, idioms.cumulative_dimension(instr)
    assert isinstance(op, ops.ReduceWindow)
    if axis is None or not instr.shape.size or (combine := idioms.monoid(op.to_apply)) is None:
        return None
    x, initial = Array(b, instr.operands[0]), Array(b, instr.operands[1])
    before, length, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    apart = math.prod(before) * ceil_div(math.prod(after), _LANES)  # how many threads it can use as it is
    longest = max(_PIECE // math.prod(after), 2 * idioms.SHORTEST_PREFIX)
    if threads < _WORTH_TWO_PASSES * apart or length < _FEWEST_PIECES * longest:
        return None
    size = next((size for size in range(longest, longest // 8, -1) if length % size == 0), longest)  # to spare a pad
    pieces = ceil_div(length, size)

    def running(y: Array, dimension: int, start: Array) -> Array:
        size = y.dims[dimension]
        along = ops.WindowDim(size, low=size - 1)
        window = tuple(along if d == dimension else ops.WindowDim(1) for d in range(y.rank))
        return y.build(ops.ReduceWindow(op.to_apply, window), start)

    neutral = Array(b, b.constant(idioms.identity(combine, x.dtype)))
    padded = (*before, pieces * size, *after)
    cut = x.pad_to(padded, neutral).reshape((*before, pieces, size, *after))
    totals = cut.build(ops.Reduce((axis + 1,), op.to_apply), neutral)
    earlier = totals.build(ops.Pad(tuple((1, -1, 0) if d == axis else (0, 0, 0) for d in range(x.rank))), neutral)
    starts = running(earlier, axis, initial).broadcast(cut.dims, [d for d in range(cut.rank) if d != axis + 1])
    return starts.apply(combine, running(cut, axis + 1, neutral)).reshape(padded).crop(x.dims).instr
