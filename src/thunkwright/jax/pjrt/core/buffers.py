"""The life of a buffer, and the cancelling of calls whose buffers nobody wants."""

import numpy as np

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import U8
from thunkwright.jax.pjrt.api import ONE_BIT_CODES, TYPE_CODES, Status
from thunkwright.jax.pjrt.core import events, forms
from thunkwright.jax.pjrt.core.handles import (
    Call,
    DeviceBuffer,
    Event,
    Loaded,
    allocate,
    locked,
    new,
    out_of_memory,
    outcome,
    plugin,
)
from thunkwright.runtime.core import blocks, driver
from thunkwright.runtime.core.language import WORD, Procedure, call, leave_if, memory

UNKNOWN_TYPE = 255


def element_bytes(type_code: Value) -> Value:
    sizes = np.full(max(TYPE_CODES.values()) + 1, UNKNOWN_TYPE, np.uint8)
    sizes[list(TYPE_CODES.values())] = [dtype.size for dtype in TYPE_CODES]
    sizes[list(ONE_BIT_CODES)] = 1
    return type_code.fn.table(sizes).cast(U8)[select(type_code < len(sizes), type_code, 0)].to(type_code.dtype)


def already_deleted(fn: Function) -> Value:
    return outcome(fn, Status.INVALID_ARGUMENT, "Buffer has been deleted or donated")


@Procedure
def new_buffer(fn: Function, type_code: Value, rank: Value, dims: Value, size: Value, home: Value) -> Value:
    """For the client. It is row-major and ready, and has no data yet."""
    buffer = new(fn, DeviceBuffer, rank)
    buffer.type, buffer.rank, buffer.bytes, buffer.memory, buffer.event = type_code, rank, size, home, plugin(fn).ready
    buffer.users.store(1)
    buffer.owners.store(2)
    call(fn, "memcpy", buffer.dims, dims, rank * WORD)
    return buffer.address


@Procedure
def release_record(fn: Function, address: Value) -> None:
    leave_if(DeviceBuffer(address).owners.add(-1).ne(0))
    events.release_event(fn, DeviceBuffer(address).event)
    call(fn, "free", address)


@Procedure
def use(fn: Function, address: Value) -> Value:
    """Become a user, so that the data outlasts a deletion on another thread. Or else give an error."""
    buffer = DeviceBuffer(address)
    with locked(fn):
        is_deleted = buffer.is_deleted.ne(0)
        with fn.when(~is_deleted):
            buffer.users.add(1)
    return select(is_deleted, already_deleted(fn), 0)


@Procedure
def stop_using(fn: Function, address: Value) -> None:
    buffer = DeviceBuffer(address)
    leave_if(buffer.users.add(-1).ne(0))
    with fn.when(~events.has_happened(buffer.event)):
        _stop_wanting(buffer)
    with fn.when(buffer.forms.ne(0), rare=True), locked(fn):
        forms.drop_forms(fn, address)
    with fn.when(buffer.is_borrowed.eq(0) & buffer.data.ne(0)):
        blocks.release(fn, buffer.data)
    with fn.when(buffer.give_back.ne(0)):
        call(fn, buffer.give_back, buffer.data, buffer.lender)
    release_record(fn, address)


def _stop_wanting(buffer: DeviceBuffer) -> None:
    """The producer only stores `data` under the lock, and only while there are users. So it is settled after this."""
    fn = buffer.address.fn
    with locked(fn):
        Event(buffer.event).wanted -= 1
    cancel_if_abandoned(fn, buffer.event)


@Procedure
def cancel_if_abandoned(fn: Function, address: Value) -> None:
    """A call is abandoned if the client began to wait for it and then dropped its results, as after Ctrl-C.

    One that was never waited for runs to its end, so that a loop that times calls still times them.
    """
    event, inputs, count = Event(address), fn.variable(fn.index(0)), fn.variable(fn.index(0))
    with locked(fn), fn.when(event.call.ne(0) & event.is_awaited.ne(0) & event.wanted.eq(0)):
        queued = Call(event.call)
        cancel(queued)
        with fn.when(queued.has_started.eq(0) & queued.holds_arguments.ne(0)):
            size = queued.argument_count * WORD
            inputs.set(call(fn, "memcpy", allocate(fn, size + WORD), queued.address + Call.size, size))
            count.set(queued.argument_count)
            queued.holds_arguments = 0
    with fn.loop(0, count.get()) as number:  # the wait was for their producers too
        argument = DeviceBuffer(memory(inputs.get())[number])
        Event(argument.event).is_awaited = 1
        stop_using(fn, argument.address)
    call(fn, "free", inputs.get())


def cancel(queued: Call) -> None:
    """Under the lock."""
    fn, loaded = queued.address.fn, Loaded(queued.loaded)
    queued.is_cancelled = 1
    with fn.when(queued.run.ne(0)), fn.loop(0, loaded.device_count) as device:
        driver.DriverState(queued.run + device * loaded.scratch_bytes).stopped = 1


@Procedure
def delete(fn: Function, address: Value) -> None:
    buffer = DeviceBuffer(address)
    with locked(fn):
        was_deleted, buffer.is_deleted = buffer.is_deleted, 1
    with fn.when(was_deleted.eq(0)):
        stop_using(fn, address)


@Procedure
def destroy(fn: Function, address: Value) -> None:
    """The client drops its handle, so no other thread of its can be deleting the buffer."""
    leave_if(address.eq(0))
    with fn.when(DeviceBuffer(address).is_deleted.eq(0)):
        stop_using(fn, address)
    release_record(fn, address)


@Procedure
def settle_address(fn: Function, address: Value) -> Value:
    """For a user: give the buffer its data's place now, even if its call has not begun. Gives an error, or null."""
    buffer = DeviceBuffer(address)
    with fn.when(buffer.data.eq(0) & buffer.is_borrowed.eq(0), rare=True):
        with locked(fn), fn.when(buffer.data.eq(0)):
            buffer.data = blocks.acquire(fn, buffer.bytes)
        leave_if(buffer.data.eq(0), out_of_memory(fn))
    return fn.index(0)


@Procedure
def offer_block(fn: Function, address: Value, block: Value) -> Value:
    """From the producer: the buffer takes a share if it needs one. Gives a share of the other block that it has."""
    buffer, other = DeviceBuffer(address), fn.variable(fn.index(0))
    with locked(fn), fn.when(buffer.users.load().ne(0) & buffer.data.ne(block)):
        other.set(buffer.data)
        buffer.data = select(other.get().eq(0), block, other.get())
        with fn.when(buffer.data.ne(0)):
            blocks.retain(fn, buffer.data)
    return other.get()


@Procedure
def ready_event(fn: Function, address: Value) -> Value:
    buffer = DeviceBuffer(address)
    with fn.when(buffer.is_deleted.ne(0), rare=True):
        event = events.new_event(fn)
        events.finish(fn, event, already_deleted(fn))
        fn.leave(event)
    with fn.when(~events.has_happened(buffer.event)):
        Event(buffer.event).is_awaited = 1
    return events.share_event(fn, buffer.event)
