"""Divides the measured time of a thunk among the ops in it, and counts their arithmetic and memory traffic."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from thunkwright.analysis import instr_cost, known_trip_count
from thunkwright.debugging.callers import Callers
from thunkwright.debugging.profile import Share, Work
from thunkwright.debugging.wording import op_label
from thunkwright.fusion import costs
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.ir.dtypes import F32
from thunkwright.scheduling.buffers.values import only_forwards
from thunkwright.target import find_target
from thunkwright.text.sources import SourceLines
from thunkwright.thunks.tree import Copy, Thunk

_PARTIAL_READERS = (ops.Slice, ops.DynamicSlice, ops.Gather)
_VECTOR_OPS_PER_CYCLE = 2


class _Part(NamedTuple):
    """What one op does in one run of its thunk."""

    instr: Instr
    step: Instr  # its fusion, or itself
    cycles: float  # a guess, which only counts beside those of the others
    flops: float = 0
    bytes: float = 0
    is_counted: bool = True  # whether it is known how often it runs

    def repeated(self, times: float) -> "_Part":
        return self._replace(cycles=self.cycles * times, flops=self.flops * times, bytes=self.bytes * times)

    def uncounted(self) -> "_Part":
        return self._replace(flops=0, bytes=0, is_counted=False)


class Accountant:
    def __init__(self, module: Module) -> None:
        self._sources, self._target = SourceLines(module), find_target()
        self._callers = Callers(self._sources)

    def divide(self, times: Mapping[Thunk, tuple[float, float]]) -> Iterator[tuple[Thunk, tuple[Share, ...]]]:
        """`times` holds the runs and the seconds of each thunk. The kernels of one instruction share its work."""
        together: dict[Instr | None, float] = collections.defaultdict(float)
        for thunk, (_, seconds) in times.items():
            together[thunk.instr] += seconds * (not isinstance(thunk, Copy))
        for thunk, (runs, seconds) in times.items():
            instr = thunk.instr
            if isinstance(thunk, Copy) or instr is None:
                name, size = ("copy", 2 * thunk.source.size) if isinstance(thunk, Copy) else (type(thunk).__name__, 0)
                work = Work(seconds, 0, size * runs)
                yield thunk, (self._placed(name, instr, instr, work) if instr else Share(name, None, None, work),)
                continue
            parts = self._parts(instr) or [_Part(instr, instr, 1)]
            per_cycle = seconds / sum(part.cycles for part in parts)
            count = runs * (seconds / together[instr] if together[instr] else 1)
            shares = [self._share(part, per_cycle, count) for part in parts]
            yield thunk, tuple(sorted(shares, key=lambda share: -share.work.seconds))

    def _share(self, part: _Part, seconds_per_cycle: float, count: float) -> Share:
        instr, flops, seconds = part.instr, part.flops * count, part.cycles * seconds_per_cycle
        work = Work(seconds, flops, part.bytes * count, flops * _width(instr), 0 if part.is_counted else seconds)
        return self._placed(op_label(instr), instr, part.step, work)

    def _placed(self, op: str, instr: Instr, step: Instr, work: Work) -> Share:
        stack, scope = self._callers.stack(instr), self._callers.scope(instr)
        return Share(op, instr, self._sources.of(instr), work, step, stack, scope)

    def _parts(self, instr: Instr) -> list[_Part]:
        op = instr.op
        if isinstance(op, ops.While):  # one that runs as a single kernel
            if (trips := known_trip_count(instr)) is None:
                parts = [part.uncounted() for part in self._inside(op.body) + self._inside(op.condition)]
            else:
                parts = [part.repeated(trips) for part in self._inside(op.body)]
        elif isinstance(op, ops.Conditional):
            parts = [part.repeated(1 / len(op.called)).uncounted() for each in op.called for part in self._inside(each)]
        elif isinstance(op, ops.Fusion):
            traffic = _traffic(op.calls)
            members = [x for x in op.calls.instructions if not _is_plumbing(x) or _packs(x)]
            parts = [self._part(x, instr, traffic.get(x, 0)) for x in members]
        elif isinstance(op, ops.Start | ops.Done):  # the data moves at some time between the two
            parts = []
        else:
            parts = [self._part(instr, instr, instr_cost(instr).bytes)]
        return [part for part in parts if part.cycles]

    def _inside(self, computation: Computation) -> list[_Part]:
        return [part for x in computation.instructions if not _is_plumbing(x) for part in self._parts(x)]

    def _part(self, instr: Instr, step: Instr, size: float) -> _Part:
        flops, lanes = instr_cost(instr).flops, self._target.vector_bytes // F32.size
        vectors = -(-flops * _width(instr) // lanes)
        if isinstance(instr.op, ops.Dot | ops.Convolution):
            vectors /= 2  # a multiply-add is one instruction
        elif isinstance(instr.op, ops.Elementwise):
            vectors *= costs.vector_cost(instr)
        per_byte = costs.SECOND_LEVEL if size < self._target.cache_bytes else costs.SHARED_LEVEL
        counted = 0 if isinstance(instr.op, ops.Sort | ops.TopK) else flops  # their comparisons depend on the data
        return _Part(instr, step, vectors / _VECTOR_OPS_PER_CYCLE + size * per_byte, counted, size)


def _is_plumbing(instr: Instr) -> bool:
    return only_forwards(instr) or isinstance(instr.op, ops.Parameter | ops.Constant)


def _packs(instr: Instr) -> bool:
    """In a fusion, a copy lays an operand out for a matmul."""
    return isinstance(instr.op, ops.Copy)


def _width(instr: Instr) -> float:
    """How many f32 lanes one element takes."""
    leaves = [leaf for x in (instr, *instr.operands[:1]) for _, leaf in x.shape.leaves()]
    return max([F32.size, *(leaf.dtype.size for leaf in leaves)]) / F32.size


def _traffic(body: Computation) -> dict[Instr, float]:
    """The bytes that each op of a fusion reads from its parameters and writes to its results."""
    traffic: dict[Instr, float] = collections.defaultdict(float)
    for parameter in body.parameters:
        reads = {user: _bytes_read(user, parameter) for user in parameter.users}
        once = min(1, parameter.shape.bytes / max(sum(reads.values()), 1))  # later reads find it in cache
        for user, size in reads.items():
            traffic[user] += size * once
    for result in body.root.operands if isinstance(body.root.op, ops.Tuple) else [body.root]:
        writer = result.operands[0] if isinstance(result.op, ops.GetTupleElement) else result
        traffic[writer] += min(result.shape.bytes, _updated_bytes(writer) or result.shape.bytes)
    return traffic


def _bytes_read(user: Instr, operand: Instr) -> int:
    if operand is user.operands[0] and operand not in user.operands[1:]:
        if isinstance(user.op, _PARTIAL_READERS):
            return user.shape.bytes
        if isinstance(user.op, ops.DynamicUpdateSlice | ops.Scatter):
            return _updated_bytes(user) * isinstance(user.op, ops.Scatter)
    return operand.shape.bytes


def _updated_bytes(instr: Instr) -> int:
    """Of an op that works in place, or else 0."""
    if isinstance(instr.op, ops.DynamicUpdateSlice):
        return instr.operands[1].shape.bytes
    return instr.operands[-1].shape.bytes if isinstance(instr.op, ops.Scatter) else 0
