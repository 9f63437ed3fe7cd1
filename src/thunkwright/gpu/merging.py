"""Small launches cost far more than their work. A run of them, or a whole loop, becomes one kernel of one block."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from thunkwright.codegen.values import Value, intrinsic
from thunkwright.gpu.kernels.device import VECTOR_BYTES, WARP, DeviceFrame, DeviceKernel, DevicePointer, GuestFrame
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import PRED, S32, S64, U8, U32, DType
from thunkwright.target import Target
from thunkwright.thunks.passes import Context
from thunkwright.thunks.tree import Conditional, Copy, Launch, Program, Sequential, Slice, Thunk, While

_THREADS = 512  # unless a guest's blocks are larger
_MOST_PASSES = 3  # over the block, each of which waits for memory
_MOST_LINES = 6000  # of LLVM text in one kernel
_MOST_THUNKS = 48


class _Guest(NamedTuple):
    lines: int
    cooperates: bool  # whether its blocks have barriers or shared memory, so that they must take turns


def merge_small_thunks(program: Program, context: Context) -> bool:
    return _Merger(context.target).merge(program.root)


def _word(copy: Copy) -> int:
    return math.gcd(copy.source.size, VECTOR_BYTES)


class _Merger:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._guests: dict[DeviceKernel, _Guest] = {}

    def merge(self, sequence: Sequential) -> bool:
        runs: list[list[Thunk]] = []
        changed, used, large = False, math.inf, set[Thunk]()
        for thunk in sequence.thunks:
            share = math.inf if isinstance(thunk, Conditional) else sum(map(self._share, thunk.walk()))
            if (used := used + share) > 1:
                runs.append([])
                used = share
            runs[-1].append(thunk)
            if share > 1:
                large.add(thunk)
                for child in (thunk,) if isinstance(thunk, Sequential) else thunk.children:
                    changed |= self.merge(child)
        before, sequence.thunks = sequence.thunks, []
        for run in runs:
            is_worthwhile = len(run) > 1 or (isinstance(run[0], While) and run[0] not in large)
            sequence.thunks.append(self._launch(run) if is_worthwhile else run[0])
        return changed or sequence.thunks != before

    def _share(self, thunk: Thunk) -> float:
        """How much of one kernel it would take, its children aside."""
        if isinstance(thunk, Sequential):
            return 0
        if isinstance(thunk, Copy) and thunk.source.size > _word(thunk) * _THREADS * _MOST_PASSES:
            return math.inf
        if isinstance(thunk, While | Conditional | Copy):
            return 1 / _MOST_THUNKS
        if not isinstance(thunk, Launch) or not isinstance(kernel := thunk.kernel, DeviceKernel):
            return math.inf
        if kernel.tasks > 1 and kernel.tasks * kernel.threads > _THREADS * _MOST_PASSES:
            return math.inf
        if kernel not in self._guests:
            frame = kernel.define(kernel.name, self._target)
            self._guests[kernel] = _Guest(frame.fn.text().count("\n"), frame.cooperates)
        guest = self._guests[kernel]
        if guest.cooperates and kernel.tasks > _MOST_PASSES:
            return math.inf
        return max(guest.lines / _MOST_LINES, 1 / _MOST_THUNKS)

    def _launch(self, run: list[Thunk]) -> Launch:
        thunks = [inner for thunk in run for inner in thunk.walk()]
        written = {_key(x): x for thunk in thunks for x in thunk.writes}
        read = {_key(x): x for thunk in thunks for x in thunk.reads if _key(x) not in written}
        kernels = [x.kernel for x in thunks if isinstance(x, Launch) and isinstance(x.kernel, DeviceKernel)]
        wanted = [x.tasks * x.threads for x in kernels if not self._guests[x].cooperates]
        wanted += [-(-x.source.size // (_word(x) * WARP)) * WARP for x in thunks if isinstance(x, Copy)]
        threads = max([WARP, min(max(wanted, default=0), _THREADS), *(x.threads for x in kernels)])
        numbers = {key: number for number, key in enumerate(itertools.chain(read, written))}
        kernel = DeviceKernel(
            "loop" if any(isinstance(x, While) for x in run) else "sequence",
            lambda frame: _Host(frame, threads, numbers, self._guests).run(run),
            threads=threads,
            repeatable=all(x.repeatable for x in kernels),
        )
        names = ", ".join(dict.fromkeys(filter(None, (thunk.annotation for thunk in run))))
        return Launch(kernel, list(read.values()), list(written.values()), annotation=names)


_Key = tuple[int, int, int]


def _key(where: Slice) -> _Key:
    return where.allocation.index, where.offset, where.size


class _Host(NamedTuple):
    """Emits thunks in turn, each followed by a barrier."""

    frame: DeviceFrame
    threads: int
    numbers: dict[_Key, int]
    guests: dict[DeviceKernel, _Guest]

    def run(self, thunks: Sequence[Thunk]) -> None:
        for thunk in thunks:
            if isinstance(thunk, Sequential):
                self.run(thunk.thunks)
            elif isinstance(thunk, While):
                self._loop(thunk)
            elif isinstance(thunk, Conditional):
                self._branch(thunk)
            elif isinstance(thunk, Copy):
                self._copy(thunk)
                self.frame.barrier()
            else:
                assert isinstance(thunk, Launch)
                self._launch(thunk)
                self.frame.barrier()

    def _pointer(self, where: Slice, dtype: DType = U8) -> DevicePointer:
        return self.frame.argument(self.numbers[_key(where)], dtype)

    def _decide(self, where: Slice) -> Value:
        """What follows may write over the value, so all must have read it."""
        value = self._pointer(where, where.shape.dtype)[0]
        self.frame.barrier()
        return value

    def _loop(self, loop: While) -> None:
        if loop.trip_count is not None:
            with self.frame.fn.loop(0, loop.trip_count):
                self.run([loop.body])
            return
        assert loop.predicate
        with self.frame.fn.repeat() as stop_if:
            self.run([loop.condition])
            stop_if(~self._decide(loop.predicate))
            self.run([loop.body])

    def _branch(self, choice: Conditional) -> None:
        selector = self._decide(choice.selector)
        taken = (~selector).to(U32) if selector.dtype is PRED else selector.to(U32)
        taken = intrinsic("umin", taken, len(choice.branches) - 1)
        for number, branch in enumerate(choice.branches):
            with self.frame.fn.when(taken.eq(number)):
                self.run([branch])

    def _copy(self, copy: Copy) -> None:
        unit = dtypes.unsigned(8 * min(_word(copy), 4))
        count = _word(copy) // unit.size
        with self.frame.fn.loop(self.frame.thread.to(S64), copy.source.size // _word(copy), self.threads) as word:
            source, destination = (self._pointer(x, unit) + word * count for x in (copy.source, copy.destination))
            destination.store_run(source.load_run(count))

    def _launch(self, launch: Launch) -> None:
        frame, fn, kernel = self.frame, self.frame.fn, launch.kernel
        assert isinstance(kernel, DeviceKernel)
        arguments = [self._pointer(where) for where in (*launch.inputs, *launch.outputs)]
        if self.guests[kernel].cooperates:
            with fn.when(frame.thread < kernel.threads), fn.loop(0, kernel.tasks) as block:
                guest = GuestFrame(frame, arguments, frame.thread, block.to(S32), kernel.threads)
                kernel.body(guest)
                if kernel.tasks > 1:
                    guest.barrier()
        else:
            with fn.loop(frame.thread.to(S64), kernel.tasks * kernel.threads, self.threads) as number:
                thread, block = number.to(U32) % kernel.threads, number.to(U32) / kernel.threads
                kernel.body(GuestFrame(frame, arguments, thread.to(S32), block.to(S32), kernel.threads))
