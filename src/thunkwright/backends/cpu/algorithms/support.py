"""What the library's kernels share: sharing out work, calling routines, and a few vector idioms."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.kernel import MAX_TASKS, Frame
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import ADDRESS, Operand, Value, intrinsic, type_suffix
from thunkwright.fusion import costs
from thunkwright.ir.dtypes import PRED, S32, S64, U8, U64, DType
from thunkwright.target import Target

_TASK_NANOSECONDS = 10_000  # less work than this is not worth waking a thread for
_SHORT_TASK_NANOSECONDS = 2000  # but once a launch is paid for, one more thread costs little
_TASKS_PER_THREAD = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def task_count(target: Target, items: int, nanoseconds: float) -> int:
    """How many tasks to make of `items` independent items, which together take about that long."""
    if target.threads == 1 or nanoseconds < _TASK_NANOSECONDS:
        return 1
    shortest = _TASK_NANOSECONDS if target.threads < costs.MANY_THREADS else _SHORT_TASK_NANOSECONDS
    return max(1, min(items, int(nanoseconds / shortest), _TASKS_PER_THREAD * target.threads, MAX_TASKS))


def pieces_per_row(target: Target, rows: int, row_nanoseconds: float) -> int:
    """Into how many pieces to cut each row, so that every thread has work."""
    return max(1, min(target.threads // rows, int(row_nanoseconds / (2 * _TASK_NANOSECONDS)), MAX_TASKS // rows))


@contextmanager
def share(frame: Frame, items: int, tasks: int) -> Iterator[Value]:
    """Loops over this task's part of `items`."""
    if items == tasks:
        yield frame.task
    else:
        with frame.fn.loop(frame.task * items / tasks, (frame.task + 1) * items / tasks) as item:
            yield item


def invoke(fn: Function, routine: Routine, *arguments: Pointer | Operand) -> None:
    values = [
        x.address if isinstance(x, Pointer) else x if isinstance(x, Value) else fn.constant(dtype, x)
        for x, dtype in zip(arguments, routine.parameters, strict=True)
    ]
    fn.call(fn.use(routine), None, *values)


def call_vector_routine(build: Callable[..., None], *arguments: Pointer | Operand, radix: int = 0) -> None:
    """Run `build(fn, lanes, *arguments)` as a shared routine. The first argument points at reals."""
    first = arguments[0]
    assert isinstance(first, Pointer)
    real = first.dtype
    pointees = [x.dtype if isinstance(x, Pointer) else None for x in arguments]
    types = [ADDRESS if isinstance(x, Pointer) else real if isinstance(x, float) else S64 for x in arguments]

    def define(fn: Function) -> None:
        typed = [Pointer(x, dtype) if dtype else x for x, dtype in zip(fn.parameters, pointees, strict=True)]
        build(fn, fn.target.vector_bytes // real.size, *typed, *[radix] * bool(radix))

    name = f"{build.__module__.rpartition('.')[2]}_{build.__name__}{radix or ''}_{real}"
    invoke(first.fn, Routine(name, tuple(types), define), *arguments)


def vector_routine(build: Callable[..., None]) -> Callable[..., None]:
    """Callers leave out `fn` and `lanes`."""
    return functools.partial(call_vector_routine, build)


def word_range(word: DType) -> tuple[int, int]:
    return -(1 << word.bits - 1), (1 << word.bits - 1) - 1


def smaller(a: Value, b: Operand) -> Value:
    return intrinsic("smin", a, b)


def larger(a: Value, b: Operand) -> Value:
    return intrinsic("smax", a, b)


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of the first `count` lanes. `count` fits in 32 bits, and may be negative."""
    return count.fn.vector(S32, range(lanes)) < count.to(S32)


def each_vector(fn: Function, count: int | Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """The offset and mask for a loop over whole vectors, then for what is left. The caller's body serves both."""
    whole = count & -lanes
    if not isinstance(whole, int) or whole:
        with fn.loop(0, whole, lanes) as offset:
            yield offset, None
    if isinstance(count, Value):
        with fn.when(count > whole):
            yield fn.index(whole), first_lanes(count - whole, lanes)
    elif count % lanes:
        yield fn.index(whole), fn.vector(PRED, [lane < count % lanes for lane in range(lanes)])


def mask_bits(mask: Value) -> Value:
    """A u64 whose bit i is lane i."""
    fn, bits = mask.fn, f"i{mask.lanes}"
    packed = fn.pure(U64, 1, f"bitcast {mask} to {bits}", mask)
    return packed if mask.lanes == 64 else fn.pure(U64, 1, f"zext {bits} {packed.ref} to i64", packed)


def count_lanes(mask: Value) -> Value:
    return intrinsic("ctpop", mask_bits(mask)).to(S64)


def compress(words: Value, mask: Value) -> Value:
    """A full vector of s32 or s64 whose first lanes are those that `mask` chooses, in order."""
    if words.lanes < 16:
        return split(words, mask)
    name = f"llvm.experimental.vector.compress.{type_suffix(words.dtype, words.lanes)}"
    return words.fn.call(name, words.dtype, words, mask, words, lanes=words.lanes, pure=True)


def split(words: Value, mask: Value) -> Value:
    """A full vector of s32 or s64 rearranged: the lanes that `mask` chooses come first, in order."""
    fn, dtype, lanes = words.fn, words.dtype, words.lanes
    if lanes == 16:  # too many masks for a table
        compress = f"llvm.experimental.vector.compress.{type_suffix(dtype, lanes)}"
        others = fn.call(compress, dtype, words, ~mask, words, lanes=lanes, pure=True)
        return fn.call(compress, dtype, words, mask, others.shuffle(range(lanes)[::-1]), lanes=lanes, pure=True)
    return permute(words, _split_orders(lanes), mask_bits(mask).to(S64))


@functools.cache
def _split_orders(lanes: int) -> NDArray[Any]:
    chosen = np.arange(1 << lanes)[:, None] >> np.arange(lanes) & 1
    return np.argsort(1 - chosen, axis=1, kind="stable")


def permute(words: Value, orders: NDArray[Any], which: Value) -> Value:
    """A full vector of s32 or s64, shuffled by the row of `orders` that is chosen at run time."""
    fn, size = words.fn, words.lanes * words.dtype.size
    if size == 64:
        unit, name = words.dtype, f"x86.avx512.permvar.{'si' if words.dtype is S32 else 'di'}.512"
    elif size == 32:
        unit, name = S32, "x86.avx2.permd"
    else:
        unit, name = U8, "aarch64.neon.tbl1.v16i8" if "neon" in fn.target.features else "x86.ssse3.pshuf.b.128"
    units, per_word = words.bitcast(unit), words.dtype.size // unit.size
    table = fn.table((orders[..., None] * per_word + np.arange(per_word)).astype(np.uint8))
    order = (table + which * units.lanes).load(units.lanes).to(unit)
    return fn.call(f"llvm.{name}", unit, units, order, lanes=units.lanes, pure=True).bitcast(words.dtype)
