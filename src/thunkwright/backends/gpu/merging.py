"""A launch costs more than the work of a small kernel, so small kernels share launches.

A run of tiny ones, or a whole loop of them, becomes one block. Independent ones become ranges of one grid.
"""

import math
from typing import NamedTuple

from thunkwright.backends.gpu.kernels import hosts
from thunkwright.backends.gpu.kernels.device import DeviceKernel
from thunkwright.backends.gpu.kernels.teams import BUSY
from thunkwright.target import Target
from thunkwright.thunks.passes import Context
from thunkwright.thunks.tree import Conditional, Copy, Launch, Program, Sequential, StreamCall, Thunk, While

_MOST_PASSES = 4  # over one block, each of which waits for memory
_MOST_LINES = 6000  # of LLVM text in one kernel
_MOST_THUNKS = 48
_MOST_ARRAYS = 512
_FURTHEST = 8  # launches that one may move past


class _Guest(NamedTuple):
    share: float  # of the room in one kernel
    cooperates: bool  # whether its blocks have barriers or shared memory
    loops: bool


def merge_small_thunks(program: Program, context: Context) -> bool:
    return _Merger(context.target).merge(program.root)


def _conflict(first: Thunk, second: Thunk) -> bool:
    return any(
        x.allocation is y.allocation and -y.size < y.offset - x.offset < x.size
        for writer, other in ((first, second), (second, first))
        for x in writer.writes
        for y in (*other.reads, *other.writes)
    )


class _Merger:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._guests: dict[DeviceKernel, _Guest] = {}

    def merge(self, sequence: Sequential) -> bool:
        runs: list[list[Thunk]] = []
        changed, used, large = False, math.inf, set[Thunk]()
        for thunk in sequence.thunks:
            share = math.inf if isinstance(thunk, Conditional) else sum(map(self._share_of_block, thunk.walk()))
            if (used := used + share) > 1:
                runs.append([])
                used = share
            runs[-1].append(thunk)
            if share > 1:
                large.add(thunk)
                for child in (thunk,) if isinstance(thunk, Sequential) else thunk.children:
                    changed |= self.merge(child)
        merged = [
            hosts.in_turn(run, lambda kernel: self._guest(kernel).cooperates)
            if len(run) > 1 or (isinstance(run[0], While) and run[0] not in large)
            else run[0]
            for run in runs
        ]
        before = sequence.thunks
        sequence.thunks = [hosts.side_by_side(x) if len(x) > 1 else x[0] for x in self._independent_groups(merged)]
        return changed or sequence.thunks != before

    def _guest(self, kernel: DeviceKernel) -> _Guest:
        if kernel not in self._guests:
            frame = kernel.define(kernel.name, self._target)
            text = frame.fn.text()
            share = max(text.count("\n") / _MOST_LINES, 1 / _MOST_THUNKS, len(frame.fn.parameters) / _MOST_ARRAYS)
            self._guests[kernel] = _Guest(share, frame.cooperates, " = phi " in text)
        return self._guests[kernel]

    def _share_of_block(self, thunk: Thunk) -> float:
        """How much room it would take in a kernel of one block, its children aside."""
        if isinstance(thunk, Sequential | While | Conditional):
            return 0 if isinstance(thunk, Sequential) else 1 / _MOST_THUNKS
        kernel = hosts.kernel_of(thunk)
        if kernel is None or kernel.tasks * kernel.threads > hosts.HOST_THREADS * _MOST_PASSES:
            return math.inf
        guest = self._guest(kernel)
        needs_its_blocks = (guest.loops and kernel.tasks > 1) or (guest.cooperates and kernel.tasks > _MOST_PASSES)
        return math.inf if needs_its_blocks else guest.share

    def _share_of_grid(self, thunk: Thunk) -> float:
        kernel = hosts.kernel_of(thunk)
        if kernel is None or kernel.tasks * kernel.threads > BUSY or kernel.threads > hosts.HOST_THREADS:
            return math.inf
        return self._guest(kernel).share

    def _independent_groups(self, thunks: list[Thunk]) -> list[list[Thunk]]:
        """Each small thunk moves up to the nearest group with room, if it has no business with any on its way."""
        groups: list[list[Thunk]] = []
        for thunk in thunks:
            for group in groups[: -_FURTHEST - 1 : -1] if self._share_of_grid(thunk) < 1 else ():
                if any(not isinstance(x, Launch | Copy | StreamCall) or _conflict(x, thunk) for x in group):
                    groups.append([thunk])
                    break
                if sum(map(self._share_of_grid, (*group, thunk))) <= 1:
                    group.append(thunk)
                    break
            else:
                groups.append([thunk])
        return groups
