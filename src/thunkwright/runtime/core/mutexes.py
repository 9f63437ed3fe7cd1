"""A mutex that is one word, and unlocked when that is zero. Those of POSIX need setting up, and again after a fork."""

from collections.abc import Iterator
from contextlib import contextmanager

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import Atomic, Procedure, leave_if

_FREE, _HELD, _AWAITED = range(3)


@Procedure
def lock(fn: Function, mutex: Value) -> None:
    leave_if(Atomic(mutex).swap_if(_FREE, _HELD))
    with fn.repeat() as stop_if:
        stop_if(Atomic(mutex).swap(_AWAITED).eq(_FREE))
        system.sleep_while(mutex, fn.index(_AWAITED))


@Procedure
def unlock(fn: Function, mutex: Value) -> None:
    with fn.when(Atomic(mutex).swap(_FREE).eq(_AWAITED), rare=True):
        system.wake_one(mutex)


@contextmanager
def holding(mutex: Value) -> Iterator[None]:
    """The body must not leave the procedure."""
    lock(mutex.fn, mutex)
    yield
    unlock(mutex.fn, mutex)
