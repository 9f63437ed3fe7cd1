"""Events: what happens once, with an outcome, and who waits for it."""

from collections.abc import Callable

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.jax.pjrt.core import python
from thunkwright.jax.pjrt.core.handles import Event, locked, new, outcome, plugin, release_error, share_error
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import Field, Procedure, Struct, call, leave_if

_POLL_MILLISECONDS = 50


class _Waiter(Struct):
    function = Field()  # it is given an error of its own, or null, and then the argument
    argument = Field()
    next = Field()


def has_happened(event: Value) -> Value:
    return Event(event).outcome.load().ne(0)


def error_of(event: Value) -> Value:
    """Of an event that has happened: null, or an error that the caller has to release."""
    return share_error(event.fn, Event(event).outcome.load())


@Procedure
def new_event(fn: Function) -> Value:
    event = new(fn, Event)
    event.owners.store(1)
    return event.address


@Procedure
def share_event(fn: Function, event: Value) -> Value:
    with fn.when(event.ne(plugin(fn).ready)):
        Event(event).owners.add(1)
    return event


@Procedure
def release_event(fn: Function, event: Value) -> None:
    leave_if(event.eq(0) | event.eq(plugin(fn).ready))
    leave_if(Event(event).owners.add(-1).ne(0))
    release_error(fn, Event(event).outcome.load())
    call(fn, "free", event)


@Procedure
def when_ready(fn: Function, event: Value, function: Value, argument: Value) -> None:
    """Call `function(error, argument)`: at once if the event has happened, or else on the thread that finishes it."""
    with fn.when(~has_happened(event)):
        waiter = new(fn, _Waiter)
        with locked(fn):
            is_pending = ~has_happened(event)
            with fn.when(is_pending):
                waiter.function, waiter.argument, waiter.next = function, argument, Event(event).waiters
                Event(event).waiters = waiter.address
        leave_if(is_pending)
        call(fn, "free", waiter.address)
    call(fn, function, error_of(event), argument)


@Procedure
def finish(fn: Function, address: Value, error: Value) -> None:
    """Make the event happen. It takes over the error, which may be null. The caller has to be one of its owners."""
    event, state = Event(address), plugin(fn)
    with locked(fn):
        event.outcome.store(select(error.eq(0), outcome(fn), error))
        event.call, waiting = 0, fn.variable(event.waiters)
    with fn.repeat() as stop_if:
        waiter = _Waiter(waiting.get())
        stop_if(waiter.address.eq(0))
        waiting.set(waiter.next)
        call(fn, waiter.function, error_of(address), waiter.argument)
        call(fn, "free", waiter.address)
    state.completions.add(1)
    with fn.when(state.sleeping_callers.load().ne(0)):
        system.wake(state.completions.address)


def wait_until(fn: Function, condition: Callable[[], Value], polls_signals: bool) -> None:
    """Sleep until finished events make the condition true. If a signal's handler raises, leave with an error."""
    state = plugin(fn)
    with fn.repeat() as stop_if:
        seen = state.completions.load()
        stop_if(condition())
        state.sleeping_callers.add(1)
        with python.without_gil(fn):  # a program on several devices needs it
            system.doze_while(state.completions.address, seen, _POLL_MILLISECONDS)
        state.sleeping_callers.add(-1)
        if polls_signals:
            error = python.check_signals(fn)
            leave_if(error.ne(0), error)


@Procedure
def wait_for(fn: Function, event: Value) -> None:
    wait_until(fn, lambda: has_happened(event), polls_signals=False)
