"""Calls that return early. Each waits for its arguments and for the call before it, and then an executor runs it.

Executors are threads that start when none is idle. Only pure programs come here, so none waits for the user's code.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.jax.pjrt.api import Status
from thunkwright.jax.pjrt.core import buffers, events, python, running
from thunkwright.jax.pjrt.core.handles import (
    LANES,
    Call,
    Device,
    Event,
    Lane,
    Loaded,
    cancellation,
    locked,
    outcome,
    plugin,
    release_error,
)
from thunkwright.runtime.core import mutexes, system
from thunkwright.runtime.core.language import Procedure, call, leave_if, memory, start_thread

_MOST_QUEUED = 32  # in a lane, since each holds its arguments
_SPREADER = 0x1E3779B97F4A7C15  # odd, so that a product's high bits depend on all of a thread's id
_CLOSING_MILLISECONDS = 1000


@Procedure
def lane_of(fn: Function, device: Value) -> Value:
    thread = (call(fn, "pthread_self") * _SPREADER) >> 48
    return Lane.item(plugin(fn).lanes, (thread + Device(device).id) & (LANES - 1)).address


@Procedure
def wait_for_room(fn: Function, lane: Value) -> None:
    """Gives an error if a signal's handler raises."""
    events.wait_until(fn, lambda: Lane(lane).length.load() < _MOST_QUEUED, polls_signals=True)


@Procedure
def conclude(fn: Function, address: Value, error: Value) -> None:
    this = Call(address)
    running.release_arguments(fn, address)
    Lane(this.lane).length.add(-1)
    events.finish(fn, this.event, error)
    with fn.loop(0, this.result_count) as number:
        buffers.release_record(fn, this.result(number).address)
    events.release_event(fn, this.event)
    python.release_executable(fn, this.loaded)
    call(fn, "free", address)


@Procedure
def take_runnable(fn: Function) -> Value:
    """The oldest, which the caller has been promised."""
    state = plugin(fn)
    with locked(fn):
        this = Call(state.first_runnable)
        state.first_runnable, this.has_started = this.next, 1
        this.next, state.first_running = state.first_running, this.address
    return this.address


@Procedure
def run_next(fn: Function) -> None:
    """The executor counts as idle before the call's end wakes others, so that it takes the next one itself."""
    state, this = plugin(fn), Call(take_runnable(fn))
    error = fn.variable(cancellation(fn))
    with fn.when(this.is_cancelled.eq(0) & state.is_closing.eq(0)):
        error.set(running.run_call(fn, this.address))
    with locked(fn):
        link = fn.variable(state.address_of("first_running"))
        with fn.repeat() as stop_if:
            stop_if(memory(link.get())[0].eq(this.address))
            link.set(Call(memory(link.get())[0]).address_of("next"))
        memory(link.get())[0] = this.next
        state.idle_executors += 1
    with fn.when(state.is_closing.eq(0)):  # the client may be gone
        conclude(fn, this.address, error.get())


@Procedure
def executor(fn: Function, unused: Value) -> None:
    promises = plugin(fn).promises
    with fn.repeat():
        count = promises.load()
        with fn.when(count.eq(0)):
            system.sleep_while(promises.address, count)
        with fn.when(count.ne(0)), fn.when(promises.swap_if(count, count - 1)):
            run_next(fn)


@Procedure
def unblock(fn: Function, error: Value, address: Value) -> None:
    """One event fewer holds the call back. It finds an argument's error for itself."""
    state, this = plugin(fn), Call(address)
    release_error(fn, error)
    leave_if(this.blockers.add(-1).ne(0))
    with locked(fn):
        is_first = state.first_runnable.eq(0)
        with fn.when(is_first):
            state.first_runnable = address
        with fn.when(~is_first):
            Call(state.last_runnable).next = address
        state.last_runnable, has_executor = address, state.idle_executors > 0
        state.idle_executors -= 1
    state.promises.add(1)
    with fn.when(has_executor):
        system.wake_one(state.promises.address)
    with fn.when(~has_executor), fn.when(start_thread(executor.address(fn), 0)), locked(fn):
        state.idle_executors += 1


@Procedure
def block_on(fn: Function, address: Value, event: Value) -> None:
    with fn.when(~events.has_happened(event)):
        Call(address).blockers.add(1)
        events.when_ready(fn, event, unblock.address(fn), address)


@Procedure
def enqueue(fn: Function, address: Value) -> None:
    """The call has its lane, its event and its buffers. It may be gone when this returns."""
    this = Call(address)
    lane, event = Lane(this.lane), Event(this.event)
    Loaded(this.loaded).owners.add(1)
    lane.length.add(1)
    this.blockers.store(1)
    with fn.loop(0, this.result_count) as number:
        this.result(number).owners.add(1)
    with fn.loop(0, this.argument_count) as number:
        block_on(fn, address, this.argument(number).event)
    with locked(fn):
        event.call, event.wanted = address, this.result_count
        previous, lane.latest = lane.latest, events.share_event(fn, event.address)
    # A caller that goes on after it has asked for a result has given that wait up, and the call may never end.
    with fn.when(previous.ne(0)), fn.when(Event(previous).is_awaited.eq(0)):
        block_on(fn, address, previous)
    events.release_event(fn, previous)
    unblock(fn, 0, address)


@Procedure
def before_fork(fn: Function) -> None:
    """Wait for the calls of this thread, so that the child has their results."""
    state = plugin(fn)
    with fn.loop(0, state.own_device_count) as number:
        lane, latest = Lane(lane_of(fn, memory(state.own_devices)[number])), fn.variable(state.ready)
        with locked(fn), fn.when(lane.latest.ne(0)), fn.when(Event(lane.latest).is_awaited.eq(0)):
            latest.set(events.share_event(fn, lane.latest))
        events.wait_for(fn, latest.get())
        events.release_event(fn, latest.get())


@Procedure
def lock_for_fork(fn: Function) -> None:
    mutexes.lock(fn, plugin(fn).address)


@Procedure
def unlock_after_fork(fn: Function) -> None:
    mutexes.unlock(fn, plugin(fn).address)


@Procedure
def unlock_in_child(fn: Function) -> None:
    plugin(fn).mutex = 0  # those who waited for it are gone


@Procedure
def in_forked_child(fn: Function) -> None:
    """There are no executors, so the calls that were theirs fail."""
    state = plugin(fn)
    lost = outcome(fn, Status.CANCELLED, "the process forked while another thread's call was running")
    orphans = [fn.variable(state.first_running), fn.variable(state.first_runnable)]
    state.first_running, state.first_runnable, state.idle_executors = 0, 0, 0
    state.promises.store(0)
    for remaining in orphans:
        with fn.repeat() as stop_if:
            this = Call(remaining.get())
            stop_if(this.address.eq(0))
            remaining.set(this.next)
            conclude(fn, this.address, lost)


@Procedure
def close(fn: Function) -> None:
    """Once Python has ended: stop the native runs, since libraries are about to be torn down under them."""
    state = plugin(fn)
    state.is_closing = 1
    with fn.loop(0, _CLOSING_MILLISECONDS):
        any_runs, remaining = fn.variable(fn.index(0)), fn.variable(fn.index(0))
        with locked(fn):
            remaining.set(state.first_running)
            with fn.repeat() as stop_if:
                this = Call(remaining.get())
                stop_if(this.address.eq(0))
                buffers.cancel(this)
                any_runs.set(any_runs.get() | this.run)
                remaining.set(this.next)
        leave_if(any_runs.get().eq(0))
        call(fn, "usleep", 1000)


@Procedure
def install_handlers(fn: Function) -> None:
    system.at_fork(lock_for_fork.address(fn), unlock_after_fork.address(fn), unlock_in_child.address(fn))
    call(fn, "Py_AtExit", close.address(fn))
