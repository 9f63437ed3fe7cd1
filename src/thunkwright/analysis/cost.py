"""How much arithmetic and memory traffic an instruction stands for."""

import math
from typing import NamedTuple

from thunkwright.analysis.loops import known_trip_count, trip_count
from thunkwright.ir import Computation, Instr, ops
from thunkwright.ir.graph import called_from

_FREE = (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.Bitcast, ops.OptBarrier, ops.AfterAll)


class Cost(NamedTuple):
    """Any elementwise op is one flop per element, and a multiply-add is two. Bytes are those read and written."""

    flops: int = 0
    bytes: int = 0


def instr_cost(instr: Instr) -> Cost:
    """A loop whose trip count is unknown counts once, and a conditional as its dearest branch."""
    return _cost(instr, _costs(instr.op.called))


def computation_cost(computation: Computation) -> Cost:
    return _costs((computation,))[computation]


def _costs(roots: tuple[Computation, ...]) -> dict[Computation, Cost]:
    costs: dict[Computation, Cost] = {}
    for computation in called_from(roots):
        each = [_cost(instr, costs) for instr in computation.instructions]
        costs[computation] = Cost(sum(cost.flops for cost in each), sum(cost.bytes for cost in each))
    return costs


def _cost(instr: Instr, costs: dict[Computation, Cost]) -> Cost:
    called = [costs[callee] for callee in instr.op.called]
    match instr.op:
        case ops.While():
            trips = next((n for n in (known_trip_count(instr), trip_count(instr)) if n is not None), 1)
            test, step = called
            return Cost((trips + 1) * test.flops + trips * step.flops, (trips + 1) * test.bytes + trips * step.bytes)
        case ops.Conditional() | ops.Call():
            return max(called)
    return Cost(_flops(instr, sum(cost.flops for cost in called)), _bytes(instr))


def _flops(instr: Instr, per_call: int) -> int:
    shapes = [operand.shape for operand in instr.operands]
    size = next((leaf.size for _, leaf in instr.shape.leaves()), 0)
    match instr.op:
        case ops.Fma():
            return 2 * size
        case ops.Elementwise():
            return size
        case ops.Dot(contracted):
            return 2 * size * math.prod(shapes[0].dims[d] for d in contracted)
        case ops.Convolution(labels):
            return 2 * size * math.prod(shapes[1].dims[d] for d in labels.kernel[1:])
        case ops.Reduce() | ops.Map():
            return per_call * shapes[0].size
        case ops.ReduceWindow(window=window):
            return per_call * size * math.prod(map(_new_elements, window, shapes[0].dims))
        case ops.SelectAndScatter(window=window):
            return per_call * shapes[1].size * math.prod(w.size for w in window)
        case ops.Scatter():
            return per_call * shapes[-1].size
        case ops.Sort((axis,)):
            return per_call * size * shapes[0].dims[axis].bit_length()
        case ops.TopK(k):
            return shapes[0].size * k.bit_length()
        case ops.Fft(fft_length=length):
            return 5 * max(size, shapes[0].size) * (math.prod(length) - 1).bit_length()
        case ops.Cholesky():
            return size * shapes[0].dims[-1] // 3
        case ops.TriangularSolve():
            return size * shapes[0].dims[-1]
    return per_call


def _new_elements(window: ops.WindowDim, extent: int) -> int:
    """What each window adds along a dimension. A cumulative one carries on from its neighbour."""
    is_cumulative = window in (ops.WindowDim(extent, low=extent - 1), ops.WindowDim(extent, high=extent - 1))
    return 1 if is_cumulative else window.size


def _bytes(instr: Instr) -> int:
    sizes = [operand.shape.bytes for operand in instr.operands]
    if isinstance(instr.op, _FREE):
        return 0
    if isinstance(instr.op, ops.Slice | ops.DynamicSlice | ops.Gather):
        return 2 * instr.shape.bytes + sum(sizes[1:])
    if isinstance(instr.op, ops.DynamicUpdateSlice):  # in place
        return sizes[1] + sum(sizes[1:])
    return instr.shape.bytes + sum(sizes)
