"""Sleeping on an address, with nothing but POSIX threads.

Addresses hash to buckets, each with a mutex and a list of sleepers. A sleeper looks at its word under that mutex, so a
thread that changes the word and then wakes it either is seen, or finds the sleeper in the list.

All zeros is a table with no sleepers, which is what a forked child needs. On macOS zeros are not a mutex, so the first
thread to use a bucket sets it up.
"""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

from thunkwright.codegen.function import Function
from thunkwright.codegen.native import symbols
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64
from thunkwright.runtime.core.language import (
    PTHREAD_OBJECT_BYTES,
    WORD,
    AtomicField,
    Field,
    Procedure,
    Struct,
    Word,
    call,
    memory,
    symbol,
)

TABLE_SYMBOL = "thunkwright_parking_table"

_BUCKETS = 61  # a prime, since addresses have strides in common
_UNUSED, _BEING_SET_UP, _READY = range(3)
_CLOCK_REALTIME = 0
_SECOND = 1_000_000_000
_LOW_HALF = 0xFFFFFFFF


class _Bucket(Struct, alignment=128):
    mutex = Field()
    state = AtomicField(at=PTHREAD_OBJECT_BYTES)
    first = Field()


class _Sleeper(Struct):
    """It is on the stack of its thread, which takes it out of the list."""

    condition = Field()
    word = Field(at=PTHREAD_OBJECT_BYTES)  # its address
    group = Field()  # zero once it has been woken
    next = Field()


TABLE_BYTES = _BUCKETS * _Bucket.size


@contextmanager
def _locked_bucket(address: Value) -> Iterator[_Bucket]:
    fn = address.fn
    bucket = _Bucket.item(symbol(fn, TABLE_SYMBOL), address % _BUCKETS)
    with fn.repeat() as stop_if:
        stop_if(bucket.state.load().eq(_READY))
        with fn.when(bucket.state.swap_if(_UNUSED, _BEING_SET_UP)):
            call(fn, "pthread_mutex_init", bucket.address_of("mutex"), 0)
            bucket.state.store(_READY)
        call(fn, "sched_yield")
    call(fn, "pthread_mutex_lock", bucket.address_of("mutex"))
    yield bucket
    call(fn, "pthread_mutex_unlock", bucket.address_of("mutex"))


def _remove(bucket: _Bucket, sleeper: _Sleeper) -> None:
    fn = bucket.address.fn
    link = fn.variable(bucket.address_of("first"))
    with fn.repeat() as stop_if:
        other = _Sleeper(memory(link.get())[0])
        stop_if(other.address.eq(sleeper.address))
        link.set(other.address_of("next"))
    memory(link.get())[0] = sleeper.next


@Procedure
def park(fn: Function, address: Value, value: Value, group: Value, deadline: Value) -> None:
    """`deadline` points to a time of day, or is null."""
    sleeper = _Sleeper.on_stack(fn)
    with _locked_bucket(address) as bucket, fn.when(((memory(address)[0] ^ value) & _LOW_HALF).eq(0)):
        condition, mutex = sleeper.address_of("condition"), bucket.address_of("mutex")
        call(fn, "pthread_cond_init", condition, 0)
        sleeper.word, sleeper.group, sleeper.next = address, group & _LOW_HALF, bucket.first
        bucket.first = sleeper.address
        with fn.when(deadline.eq(0)):
            call(fn, "pthread_cond_wait", condition, mutex)
        with fn.when(deadline.ne(0)):
            call(fn, "pthread_cond_timedwait", condition, mutex, deadline)
        _remove(bucket, sleeper)
        call(fn, "pthread_cond_destroy", condition)


@Procedure
def unpark(fn: Function, address: Value, groups: Value, most: Value) -> None:
    with _locked_bucket(address) as bucket:
        remaining, woken = fn.variable(bucket.first), fn.variable(fn.index(0))
        with fn.repeat() as stop_if:
            sleeper = _Sleeper(remaining.get())
            stop_if(sleeper.address.eq(0) | woken.get().eq(most))
            with fn.when(sleeper.word.eq(address) & (sleeper.group & groups).ne(0)):
                sleeper.group = 0
                call(fn, "pthread_cond_signal", sleeper.address_of("condition"))
                woken.set(woken.get() + 1)
            remaining.set(sleeper.next)


def sleep_while(address: Value, value: Value, group: Word) -> None:
    park(address.fn, address, value, group, 0)


def doze_while(address: Value, value: Value, nanoseconds: int) -> None:
    fn, time = address.fn, address.fn.stack(S64, 2)
    call(fn, "clock_gettime", _CLOCK_REALTIME, time.address)
    later = time[1] + nanoseconds
    time[0], time[1] = time[0] + later / _SECOND, later % _SECOND
    park(fn, address, value, _LOW_HALF, time.address)


def wake(address: Value, groups: Word, most: int) -> None:
    unpark(address.fn, address, groups, most)


@functools.cache
def _table_of_this_process(name: str) -> int:
    """It is never freed, since threads still sleep in it when Python exits."""
    calloc = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
    table = int(calloc(TABLE_BYTES // WORD, WORD))
    os.register_at_fork(after_in_child=lambda: ctypes.memset(table, 0, TABLE_BYTES))
    return table


symbols.provide(TABLE_SYMBOL, _table_of_this_process)
