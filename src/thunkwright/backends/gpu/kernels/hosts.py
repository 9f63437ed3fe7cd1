"""Kernels that run the bodies of other kernels: one after another in a single block, or side by side in a grid."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from thunkwright.backends.gpu.kernels.device import (
    VECTOR_BYTES,
    WARP,
    DeviceFrame,
    DeviceKernel,
    DevicePointer,
    GuestFrame,
)
from thunkwright.backends.gpu.kernels.teams import BLOCK
from thunkwright.codegen.values import Value
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import S32, S64, U8, U32, DType
from thunkwright.thunks.sequential import Choice, SequentialEmitter, Turns
from thunkwright.thunks.tree import Conditional, Copy, Launch, Sequential, Slice, Thunk, While

HOST_THREADS = 512  # unless a guest's blocks are larger

_Key = tuple[int, int, int]


def kernel_of(thunk: Thunk) -> DeviceKernel | None:
    """What would do the work of a launch or a copy, given what that reads and then what it writes."""
    if isinstance(thunk, Copy):
        return _copy_kernel(thunk.source.size) if thunk.source.size else None
    return thunk.kernel if isinstance(thunk, Launch) and isinstance(thunk.kernel, DeviceKernel) else None


@functools.lru_cache(maxsize=1024)
def _copy_kernel(size: int) -> DeviceKernel:
    step = math.gcd(size, VECTOR_BYTES)
    unit, steps = dtypes.unsigned(8 * min(step, 4)), size // step
    count, threads = step // unit.size, WARP if steps <= WARP else BLOCK

    def body(frame: DeviceFrame) -> None:
        number = frame.block.to(S64) * threads + frame.thread.to(S64)
        with frame.fn.when(number < steps):
            source, destination = (frame.argument(k, unit) + number * count for k in range(2))
            destination.store_run(source.load_run(count))

    return DeviceKernel("copy", body, -(-steps // threads), threads)


class _Host:
    """The guests of one kernel, and its arguments: each slice once, and those that are written last."""

    def __init__(self, thunks: Sequence[Thunk]) -> None:
        self._thunks = thunks
        inner = [each for thunk in thunks for each in thunk.walk()]
        self._written = {_key(x): x for thunk in inner for x in thunk.writes}
        self._read = {_key(x): x for thunk in inner for x in thunk.reads if _key(x) not in self._written}
        self._numbers = {key: number for number, key in enumerate(itertools.chain(self._read, self._written))}
        self.kernels = {thunk: kernel for thunk in inner if (kernel := kernel_of(thunk))}

    def pointer(self, frame: DeviceFrame, where: Slice, dtype: DType = U8) -> DevicePointer:
        return frame.argument(self._numbers[_key(where)], dtype)

    def arguments(self, frame: DeviceFrame) -> list[DevicePointer]:
        return [frame.argument(number, U8) for number in self._numbers.values()]

    def run(self, frame: DeviceFrame, thunk: Thunk, thread: Value, block: Value) -> GuestFrame:
        kernel, arguments = self.kernels[thunk], [self.pointer(frame, x) for x in (*thunk.reads, *thunk.writes)]
        kernel.body(guest := GuestFrame(frame, arguments, thread.to(S32), block.to(S32), kernel.threads))
        return guest

    def launch(self, name: str, body: Callable[[DeviceFrame], None], blocks: int, threads: int) -> Launch:
        kernel = DeviceKernel(name, body, blocks, threads, all(x.repeatable for x in self.kernels.values()))
        names = ", ".join(dict.fromkeys(filter(None, (thunk.annotation for thunk in self._thunks))))
        return Launch(
            kernel, list(self._read.values()), list(self._written.values()), parts=self._thunks, annotation=names
        )


def _key(where: Slice) -> _Key:
    return where.allocation.index, where.offset, where.size


def side_by_side(thunks: Sequence[Thunk]) -> Launch:
    """For launches and copies of which none writes what another touches."""
    host = _Host(thunks)
    firsts = list(itertools.accumulate((kernel.tasks for kernel in host.kernels.values()), initial=0))

    def body(frame: DeviceFrame) -> None:
        for (thunk, kernel), first in zip(host.kernels.items(), firsts, strict=False):
            block = frame.block - first
            with frame.fn.when((block.to(U32) < kernel.tasks) & (frame.thread < kernel.threads)):
                host.run(frame, thunk, frame.thread, block)

    return host.launch("several", body, firsts[-1], max(kernel.threads for kernel in host.kernels.values()))


def in_turn(thunks: Sequence[Thunk], cooperates: Callable[[DeviceKernel], bool]) -> Launch:
    """For launches, copies, and loops and branches of those. The blocks of a kernel that `cooperates` take turns."""
    host = _Host(thunks)
    threads = _threads_for(thunks, cooperates)
    name = "loop" if any(isinstance(thunk, While) for thunk in thunks) else "sequence"
    return host.launch(name, lambda frame: _Turns(host, frame, threads, cooperates).run(thunks), 1, threads)


def _threads_for(thunks: Sequence[Thunk], cooperates: Callable[[DeviceKernel], bool]) -> int:
    kernels = filter(None, (kernel_of(inner) for thunk in thunks for inner in thunk.walk()))
    wanted = (x.threads if cooperates(x) else max(x.threads, min(x.tasks * x.threads, HOST_THREADS)) for x in kernels)
    return max(wanted, default=WARP)


@dataclass
class _Turns(SequentialEmitter[Thunk, Slice]):
    host: _Host
    frame: DeviceFrame
    threads: int
    cooperates: Callable[[DeviceKernel], bool]

    def __post_init__(self) -> None:
        self.fn = self.frame.fn

    def control_flow(self, thunk: Thunk) -> Turns[Thunk, Slice] | Choice[Thunk, Slice] | None:
        if isinstance(thunk, While):
            return Turns(thunk.trip_count, [thunk.condition], thunk.predicate, [thunk.body])
        return Choice(thunk.selector, [[x] for x in thunk.branches]) if isinstance(thunk, Conditional) else None

    def run_plain(self, thunk: Thunk) -> None:
        if isinstance(thunk, Sequential):
            self.run(thunk.thunks)
        else:
            self._launch(thunk)
            self.frame.barrier()

    def decide(self, where: Slice) -> Value:
        """What follows may write over the value, so all must have read it."""
        value = self.host.pointer(self.frame, where, where.shape.dtype)[0]
        self.frame.barrier()
        return value

    @contextmanager
    def looping(self, loop: Thunk) -> Iterator[None]:
        """Warps that a loop does not need wait once, and not at each barrier of each turn."""
        frame, all_threads, threads = self.frame, self.threads, _threads_for([loop], self.cooperates)
        if threads >= all_threads:
            yield
            return
        with self.fn.when(frame.thread < threads):
            self.frame = GuestFrame(frame, self.host.arguments(frame), frame.thread, frame.block, threads)
            self.threads = threads
            yield
        self.frame, self.threads = frame, all_threads
        frame.barrier()

    def _launch(self, thunk: Thunk) -> None:
        frame, fn, kernel = self.frame, self.frame.fn, self.host.kernels[thunk]
        if self.cooperates(kernel):
            with fn.when(frame.thread < kernel.threads), fn.loop(0, kernel.tasks) as block:
                guest = self.host.run(frame, thunk, frame.thread, block)
                if kernel.tasks > 1:
                    guest.barrier()
        else:
            with fn.loop(frame.thread.to(S64), kernel.tasks * kernel.threads, self.threads) as number:
                self.host.run(frame, thunk, number.to(U32) % kernel.threads, number.to(U32) / kernel.threads)
