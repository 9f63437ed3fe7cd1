"""Copies to, from and between buffers, and views of memory that is not ours."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import S64
from thunkwright.jax.pjrt.api import Args, FromHostArgs, Layout, Status, ToHostArgs, ViewArgs
from thunkwright.jax.pjrt.core import buffers, events, python
from thunkwright.jax.pjrt.core.handles import (
    Device,
    DeviceBuffer,
    Event,
    Order,
    allocate,
    new,
    out_of_memory,
    outcome,
    plugin,
)
from thunkwright.jax.pjrt.core.strided import copy_array, dimension_at
from thunkwright.runtime.core import blocks
from thunkwright.runtime.core.language import WORD, Field, Procedure, Struct, call, leave_if, memory

LEAST_ALIGNMENT = 16  # that FFI handlers may count on


class _Copy(Struct):
    """One that waits for its source."""

    source = Field()  # a buffer, of which it is a user
    to = Field()
    order = Field()
    target = Field()  # the buffer that holds `to`, of which it is a user too, or null
    event = Field()


@Procedure
def find_order(fn: Function, layout_address: Value, found: Value) -> Value:
    """Store the `Order` of one of the client's layouts, or null for row-major. Gives an error, or null."""
    layout = Layout(layout_address)
    memory(found)[0] = 0
    leave_if(layout_address.eq(0))
    refusal = outcome(fn, Status.UNIMPLEMENTED, "thunkwright has no tiled or strided layouts")
    leave_if(layout.is_strided.ne(0) | layout.tile_count.ne(0), refusal)
    with fn.loop(0, layout.rank) as d, fn.when(memory(layout.minor_to_major)[d].ne(layout.rank - 1 - d)):
        fn.leave(python.serve(fn, "find_order", layout_address, found))
    return fn.index(0)


@Procedure
def minor_to_major(fn: Function, order: Value) -> Value:
    leave_if(order.eq(0))
    return Order(order).minor_to_major


@Procedure
def copy_dense(fn: Function, to: Value, order: Value, source: Value, source_order: Value, like: Value) -> None:
    """An array with the shape of the buffer `like`, from one order to another."""
    buffer = DeviceBuffer(like)
    with fn.when(order.eq(source_order)):
        fn.leave(call(fn, "memcpy", to, source, buffer.bytes))
    element = buffers.element_bytes(buffer.type)
    strides, size = allocate(fn, buffer.rank * WORD), fn.variable(element)
    with fn.loop(0, buffer.rank) as position:
        dimension = dimension_at(minor_to_major(fn, source_order), position, buffer.rank)
        memory(strides)[dimension] = size.get()
        size.set(size.get() * memory(buffer.dims)[dimension])
    copy_array(fn, to, minor_to_major(fn, order), source, strides, buffer.dims, buffer.rank, element)
    call(fn, "free", strides)


def buffer_for(args: FromHostArgs | ViewArgs) -> DeviceBuffer:
    """It has no data yet. Leaves the procedure with an error if we have no such arrays."""
    fn, element = args.address.fn, buffers.element_bytes(args.type)
    unknown = outcome(fn, Status.UNIMPLEMENTED, "thunkwright has no arrays of this element type")
    leave_if(element.eq(buffers.UNKNOWN_TYPE), unknown)
    order, size, home = fn.stack(S64, 1), fn.variable(element), fn.variable(args.memory)
    refusal = find_order(fn, args.layout, order.address)
    leave_if(refusal.ne(0), refusal)
    with fn.loop(0, args.rank) as d:
        size.set(size.get() * memory(args.dims)[d])
    with fn.when(args.memory.eq(0)):
        home.set(Device(args.device).default_memory)
    buffer = DeviceBuffer(buffers.new_buffer(fn, args.type, args.rank, args.dims, size.get(), home.get()))
    buffer.order = order[0]
    return buffer


def _give_block(buffer: DeviceBuffer) -> None:
    """Or else destroy it, and leave the procedure with an error."""
    fn = buffer.address.fn
    buffer.data = blocks.acquire(fn, buffer.bytes)
    with fn.when(buffer.data.eq(0), rare=True):
        buffers.destroy(fn, buffer.address)
        fn.leave(out_of_memory(fn))


@Procedure
def from_host(fn: Function, address: Value) -> None:
    """Always a copy, since the caller may change its array as soon as this returns."""
    args = FromHostArgs(address)
    buffer = buffer_for(args)
    _give_block(buffer)
    with fn.when(args.stride_count.eq(0)):
        copy_dense(fn, buffer.data, buffer.order, args.data, 0, buffer.address)
    with fn.when(args.stride_count.ne(0)):
        order, element = minor_to_major(fn, buffer.order), buffers.element_bytes(args.type)
        copy_array(fn, buffer.data, order, args.data, args.strides, args.dims, args.rank, element)
    args.buffer, args.done = buffer.address, plugin(fn).ready


@Procedure
def borrow(fn: Function, address: Value) -> None:
    """A buffer over memory that DLPack lends. Memory that is not aligned is copied."""
    args = ViewArgs(address)
    buffer = buffer_for(args)
    args.buffer = buffer.address
    with fn.when((args.data & (LEAST_ALIGNMENT - 1)).eq(0)):
        buffer.data, buffer.is_borrowed, buffer.give_back, buffer.lender = args.data, 1, args.give_back, args.lender
        fn.leave(fn.index(0))
    _give_block(buffer)
    call(fn, "memcpy", buffer.data, args.data, buffer.bytes)
    with fn.when(args.give_back.ne(0)):
        call(fn, args.give_back, args.data, args.lender)


@Procedure
def make_copy(fn: Function, error: Value, address: Value) -> None:
    copy = _Copy(address)
    source = DeviceBuffer(copy.source)
    with fn.when(error.eq(0)):
        copy_dense(fn, copy.to, copy.order, source.data, source.order, source.address)
    buffers.stop_using(fn, source.address)
    events.finish(fn, copy.event, error)
    events.release_event(fn, copy.event)
    with fn.when(copy.target.ne(0)):
        buffers.stop_using(fn, copy.target)
    call(fn, "free", address)


@Procedure
def start_copy(fn: Function, source: Value, to: Value, order: Value, target: Value) -> Value:
    """From a buffer of which the caller has become a user. Gives the event of its end."""
    copy, event = new(fn, _Copy), events.new_event(fn)
    copy.source, copy.to, copy.order, copy.target = source, to, order, target
    copy.event = events.share_event(fn, event)
    with fn.when(target.ne(0)):
        DeviceBuffer(target).event, Event(event).wanted = event, 1
        DeviceBuffer(target).users.add(1)
    events.when_ready(fn, DeviceBuffer(source).event, make_copy.address(fn), copy.address)
    return event


@Procedure
def to_host(fn: Function, address: Value) -> None:
    args = ToHostArgs(address)
    buffer, order = DeviceBuffer(args.buffer), fn.stack(S64, 1)
    with fn.when(args.destination.eq(0)):
        args.room, args.done = buffer.bytes, 0
        fn.leave(fn.index(0))
    leave_if(args.room < buffer.bytes, outcome(fn, Status.INVALID_ARGUMENT, "the array on the host is too small"))
    refusal = find_order(fn, args.layout, order.address)
    leave_if(refusal.ne(0), refusal)
    refusal = buffers.use(fn, buffer.address)
    leave_if(refusal.ne(0), refusal)
    args.done = start_copy(fn, buffer.address, args.destination, select(args.layout.eq(0), buffer.order, order[0]), 0)


@Procedure
def copy_to_memory(fn: Function, address: Value) -> None:
    args = Args(address)
    source = DeviceBuffer(args.handle)
    copy = DeviceBuffer(buffers.new_buffer(fn, source.type, source.rank, source.dims, source.bytes, args.first))
    copy.order = source.order
    _give_block(copy)
    refusal = buffers.use(fn, source.address)
    with fn.when(refusal.ne(0), rare=True):
        buffers.destroy(fn, copy.address)
        fn.leave(refusal)
    start_copy(fn, source.address, copy.data, copy.order, copy.address)
    args.second = copy.address
