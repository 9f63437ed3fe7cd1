"""Sleeping on an address, with Linux's system call for that."""

from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64
from thunkwright.runtime.core.language import Word, call_variadic

_WAIT_PRIVATE, _WAIT_BITSET_PRIVATE, _WAKE_BITSET_PRIVATE = 128, 137, 138


def _futex(address: Value, operation: int, value: Word, timeout: Word, groups: Word) -> None:
    fn = address.fn
    number = fn.target.system.futex_calls[fn.target.architecture]
    call_variadic(fn, "syscall", [number], [address, operation, value, timeout, 0, groups])


def sleep_while(address: Value, value: Value, group: Word) -> None:
    _futex(address, _WAIT_BITSET_PRIVATE, value, 0, group)


def doze_while(address: Value, value: Value, nanoseconds: int) -> None:
    time = address.fn.stack(S64, 2)
    time[0], time[1] = 0, nanoseconds
    _futex(address, _WAIT_PRIVATE, value, time.address, 0)


def wake(address: Value, groups: Word, most: int) -> None:
    _futex(address, _WAKE_BITSET_PRIVATE, most, 0, groups)
