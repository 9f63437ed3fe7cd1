"""What native code needs from the operating system, as the target's `System` describes it."""

import mmap
from collections.abc import Collection

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import ADDRESS, Value, intrinsic, select
from thunkwright.ir.dtypes import PRED, S64
from thunkwright.runtime.core import futexes, parking
from thunkwright.runtime.core.language import WORD, Word, as_int, c_string, call

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20
EVERY_WAITER = 0xFFFFFFFF

_AS_MANY_AS_THERE_ARE = 0x7FFFFFFF
_READ_AND_WRITE = 3
_AFFINITY_WORDS = 128  # a bit for each of the most cores that Linux can have

# Time and sleep


def nanoseconds(fn: Function, coarse: bool = False) -> Value:
    """A monotonic clock. The coarse one ticks every few milliseconds, and costs a few nanoseconds to read."""
    system, time = fn.target.system, fn.stack(S64, 2)
    call(fn, "clock_gettime", system.coarse_clock if coarse else system.clock, time.address)
    return time[0] * 1_000_000_000 + time[1]


def sleep_while(address: Value, value: Value, group: Word = EVERY_WAITER) -> None:
    """Sleep if the low half of the word at `address` is that of `value`. It may end early."""
    sleep = futexes.sleep_while if address.fn.target.system.futex_calls else parking.sleep_while
    sleep(address, value, group)


def doze_while(address: Value, value: Value, milliseconds: int) -> None:
    """As `sleep_while`, for less than a second."""
    doze = futexes.doze_while if address.fn.target.system.futex_calls else parking.doze_while
    doze(address, value, milliseconds * 1_000_000)


def wake(address: Value, groups: Word = EVERY_WAITER, most: int = _AS_MANY_AS_THERE_ARE) -> None:
    """Wake the sleepers on `address` whose group has a bit in common with the 32 of `groups`. It is not read."""
    wake_sleepers = futexes.wake if address.fn.target.system.futex_calls else parking.wake
    wake_sleepers(address, groups, most)


def wake_one(address: Value) -> None:
    wake(address, most=1)


# Processes and cores


def at_fork(before: Value, in_parent: Value, in_child: Value) -> None:
    no_library = 0  # glibc's function also asks which library's unloading removes the handlers
    call(before.fn, before.fn.target.system.at_fork_function, before, in_parent, in_child, no_library)


def yield_core(fn: Function) -> None:
    call(fn, "sched_yield")


def allowed_cores(fn: Function) -> Value:
    """How many cores the process may run on."""
    if not fn.target.system.has_affinity:
        return intrinsic("smax", call(fn, "sysconf", fn.target.system.online_cores_setting), 1)
    mask, count = fn.stack(S64, _AFFINITY_WORDS), fn.variable(fn.index(0))
    answer = call(fn, "sched_getaffinity", call(fn, "getpid"), _AFFINITY_WORDS * WORD, mask.address)
    with fn.when(as_int(answer).eq(0)), fn.loop(0, _AFFINITY_WORDS) as word:
        count.set(count.get() + intrinsic("ctpop", mask[word]))
    return intrinsic("smax", count.get(), 1)


def has_arm_features(fn: Function, needed: Collection[str]) -> Value:
    """Whether the processor has all of those that the system can report."""
    has_all = fn.constant(PRED, True)
    for entry, bits in fn.target.system.arm_feature_bits.items():
        mask = sum(1 << bit for feature, bit in bits.items() if feature in needed)
        has_all &= (call(fn, "getauxval", entry) & mask).eq(mask)
    for feature, setting in fn.target.system.arm_feature_settings.items():
        if feature in needed:
            answer, size = fn.stack(S64, 1), fn.stack(S64, 1)
            answer[0], size[0] = 0, WORD
            call(fn, "sysctlbyname", c_string(fn, setting), answer.address, size.address, 0, 0)
            has_all &= answer[0].ne(0)
    return has_all


# Memory


def map_pages(size: Value) -> Value:
    """Null if there is no memory."""
    start = call(size.fn, "mmap", 0, size, _READ_AND_WRITE, size.fn.target.system.private_anonymous_map, -1, 0)
    return select(start.eq(-1), 0, start)


def unmap_pages(start: Value, size: Value) -> None:
    call(start.fn, "munmap", start, size)


def prefer_huge_pages(start: Value, size: Value) -> None:
    if advice := start.fn.target.system.huge_page_advice:
        call(start.fn, "madvise", start, size, advice)


def trim_heap(fn: Function) -> None:
    """Have the C library give its free pages back. Only glibc needs to be asked, and only it has the function."""
    if fn.target.system.may_have_malloc_trim:
        fn.declare("malloc_trim", "declare extern_weak i32 @malloc_trim(i64)")
        trim = Value(fn, ADDRESS, 1, "@malloc_trim").to(S64)
        with fn.when(trim.ne(0)):
            call(fn, trim, 0)
