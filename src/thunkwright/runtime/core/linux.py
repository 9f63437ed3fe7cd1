"""All that the runtime needs from the operating system. A port to another one replaces this file."""

import contextlib
import ctypes
import functools
import mmap
import os
import resource
from pathlib import Path

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import ADDRESS, Value, intrinsic, select
from thunkwright.ir.dtypes import S64
from thunkwright.runtime.core.language import WORD, Word, as_int, call

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20
EVERY_WAITER = 0xFFFFFFFF

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT_PRIVATE, _FUTEX_WAIT_BITSET_PRIVATE, _FUTEX_WAKE_BITSET_PRIVATE = 128, 137, 138
_CLOCK_MONOTONIC, _CLOCK_MONOTONIC_COARSE = 1, 6
_MADV_HUGEPAGE = 14
_AFFINITY_WORDS = 128  # a bit for each of the most cores that Linux can have

# For native code


def nanoseconds(fn: Function, coarse: bool = False) -> Value:
    """A monotonic clock. The coarse one ticks every few milliseconds, and costs a few nanoseconds to read."""
    time = fn.stack(S64, 2)
    call(fn, "clock_gettime", _CLOCK_MONOTONIC_COARSE if coarse else _CLOCK_MONOTONIC, time.address)
    return time[0] * 1_000_000_000 + time[1]


def sleep_while(address: Value, value: Value, group: Word = EVERY_WAITER) -> None:
    """Sleep if the low half of the word at `address` is that of `value`. It may end early."""
    fn = address.fn
    call(fn, "syscall", _SYS_FUTEX[fn.target.architecture], address, _FUTEX_WAIT_BITSET_PRIVATE, value, 0, 0, group)


def doze_while(address: Value, value: Value, milliseconds: int) -> None:
    """As `sleep_while`, for less than a second."""
    fn, time = address.fn, address.fn.stack(S64, 2)
    time[0], time[1] = 0, milliseconds * 1_000_000
    call(fn, "syscall", _SYS_FUTEX[fn.target.architecture], address, _FUTEX_WAIT_PRIVATE, value, time.address, 0, 0)


def wake(address: Value, groups: Word = EVERY_WAITER) -> None:
    """Wake the sleepers on `address` whose group has a bit in common with the 32 of `groups`."""
    fn, everyone = address.fn, 0x7FFFFFFF
    call(fn, "syscall", _SYS_FUTEX[fn.target.architecture], address, _FUTEX_WAKE_BITSET_PRIVATE, everyone, 0, 0, groups)


def wake_one(address: Value) -> None:
    fn = address.fn
    call(fn, "syscall", _SYS_FUTEX[fn.target.architecture], address, _FUTEX_WAKE_BITSET_PRIVATE, 1, 0, 0, EVERY_WAITER)


def at_fork(before: Value, in_parent: Value, in_child: Value) -> None:
    """`pthread_atfork` itself is in the static part of glibc, where loaded code cannot find it."""
    call(before.fn, "__register_atfork", before, in_parent, in_child, 0)


def yield_core(fn: Function) -> None:
    call(fn, "sched_yield")


def allowed_cores(fn: Function) -> Value:
    """How many cores the process may run on."""
    mask, count = fn.stack(S64, _AFFINITY_WORDS), fn.variable(fn.index(0))
    answer = call(fn, "sched_getaffinity", call(fn, "getpid"), _AFFINITY_WORDS * WORD, mask.address)
    with fn.when(as_int(answer).eq(0)), fn.loop(0, _AFFINITY_WORDS) as word:
        count.set(count.get() + intrinsic("ctpop", mask[word]))
    return intrinsic("smax", count.get(), 1)


def map_pages(size: Value) -> Value:
    """Null if there is no memory."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = call(size.fn, "mmap", 0, size, protection, flags, -1, 0)
    return select(start.eq(-1), 0, start)


def unmap_pages(start: Value, size: Value) -> None:
    call(start.fn, "munmap", start, size)


def prefer_huge_pages(start: Value, size: Value) -> None:
    call(start.fn, "madvise", start, size, _MADV_HUGEPAGE)


def trim_heap(fn: Function) -> None:
    """Have the C library give its free pages back. Only glibc needs to be asked, and only it has the function."""
    fn.declare("malloc_trim", "declare extern_weak i32 @malloc_trim(i64)")
    trim = Value(fn, ADDRESS, 1, "@malloc_trim").to(S64)
    with fn.when(trim.ne(0)):
        call(fn, trim, 0)


# For Python


def memory_bytes() -> int:
    """The most memory that this process can have: the machine's, within the limits of its container and its own."""
    limits = [os.sysconf("SC_PHYS_PAGES") * PAGE, resource.getrlimit(resource.RLIMIT_AS)[0], *_container_limits()]
    return min(limit for limit in limits if limit > 0)


@functools.cache
def _container_limits() -> list[int]:
    limits = []
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or the limit is "max"
            limits.append(int(Path(path).read_text()))
    return limits


def private_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def protect(address: int, size: int, readable: bool = False) -> None:
    """Make whole pages read-only or inaccessible."""
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ if readable else 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


_libc = ctypes.CDLL(None, use_errno=True)
