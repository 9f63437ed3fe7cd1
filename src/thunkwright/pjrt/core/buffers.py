"""Buffers, and copies to, from and between them. Their memory is row-major, and comes from the runtime's pool."""

import numpy as np

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import U8, unsigned
from thunkwright.pjrt.api import TYPE_CODES, Args, FromHostArgs, Layout, Status, ToHostArgs
from thunkwright.pjrt.core.handles import Buffer, Device, failed, out_of_memory, outcome, plugin
from thunkwright.runtime.core import blocks
from thunkwright.runtime.core.language import WORD, Procedure, call, holding, leave_if, memory


@Procedure
def new_buffer(fn: Function, type_code: Value, rank: Value, dims: Value, size: Value, home: Value) -> Value:
    """It has no block yet, and its outcome is that there was no memory for one. Null if there is none for itself."""
    buffer = Buffer(call(fn, "malloc", rank * WORD + Buffer.size))
    leave_if(buffer.address.eq(0))
    buffer.type, buffer.rank, buffer.bytes, buffer.memory = type_code, rank, size, home
    buffer.block, buffer.outcome, buffer.is_deleted = 0, out_of_memory(fn), 0
    call(fn, "memcpy", buffer.address + Buffer.size, dims, rank * WORD)
    return buffer.address


@Procedure
def allocate_buffer(fn: Function, type_code: Value, rank: Value, dims: Value, size: Value, home: Value) -> Value:
    """With a block of its own, or null."""
    buffer = Buffer(new_buffer(fn, type_code, rank, dims, size, home))
    leave_if(buffer.address.eq(0))
    buffer.block, buffer.outcome = blocks.acquire(fn, size), outcome(fn)
    leave_if(buffer.block.ne(0), buffer.address)
    call(fn, "free", buffer.address)
    return fn.index(0)


@Procedure
def pin(fn: Function, address: Value) -> Value:
    """Become an owner of the block, so that it outlasts a deletion on another thread. Or else give an error."""
    buffer = Buffer(address)
    with holding(plugin(fn).address):
        result = buffer.outcome
        with fn.when(~failed(result)):
            blocks.retain(fn, buffer.block)
    return select(failed(result), result, 0)


@Procedure
def delete(fn: Function, address: Value) -> None:
    buffer = Buffer(address)
    with holding(plugin(fn).address):
        before = buffer.outcome
        buffer.outcome = outcome(fn, Status.INVALID_ARGUMENT, "Buffer has been deleted or donated")
        buffer.is_deleted = 1
    with fn.when(~failed(before)):
        blocks.release(fn, buffer.block)


@Procedure
def discard(fn: Function, address: Value) -> None:
    leave_if(address.eq(0))
    with fn.when(~failed(Buffer(address).outcome)):
        blocks.release(fn, Buffer(address).block)
    call(fn, "free", address)


@Procedure
def gather(fn: Function, to: Value, source: Value, dims: Value, strides: Value, rank: Value, run: Value) -> Value:
    """Copy a strided array of runs of `run` bytes. Gives the end of what it wrote."""
    with fn.when(rank.eq(0)):
        fn.leave(call(fn, "memcpy", to, source, run) + run)
    count, stride = memory(dims)[0], memory(strides)[0]
    for size in (1, 2, 4, 8):
        with fn.when(rank.eq(1) & run.eq(size)):
            with fn.loop(0, count) as i:
                memory(to, unsigned(8 * size))[i] = memory(source + i * stride, unsigned(8 * size))[0]
            fn.leave(to + count * size)
    end = fn.variable(to)
    with fn.loop(0, count) as i:
        end.set(gather(fn, end.get(), source + i * stride, dims + WORD, strides + WORD, rank - 1, run))
    return end.get()


def _element_bytes(type_code: Value) -> Value:
    """255 for a type that we do not have."""
    sizes = np.full(max(TYPE_CODES.values()) + 1, 255, np.uint8)
    sizes[list(TYPE_CODES.values())] = [dtype.size for dtype in TYPE_CODES]
    return type_code.fn.table(sizes).cast(U8)[select(type_code < len(sizes), type_code, 0)].to(type_code.dtype)


@Procedure
def from_host(fn: Function, address: Value) -> None:
    args = FromHostArgs(address)
    element, dims, strides = _element_bytes(args.type), memory(args.dims), memory(args.strides)
    leave_if(element.eq(255), outcome(fn, Status.UNIMPLEMENTED, "thunkwright has no arrays of this element type"))
    size, run, strided_rank = fn.variable(element), fn.variable(element), fn.variable(fn.index(0))
    with fn.loop(0, args.rank) as from_last:
        d = args.rank - 1 - from_last
        with fn.when(args.stride_count.ne(0) & strided_rank.get().eq(0) & dims[d].ne(1)):
            strided_rank.set(select(strides[d].eq(size.get()), fn.index(0), d + 1))
        size.set(size.get() * dims[d])
        run.set(select(strided_rank.get().eq(0), size.get(), run.get()))
    home = fn.variable(args.memory)
    with fn.when(args.memory.eq(0)):
        home.set(Device(args.device).default_memory)
    buffer = Buffer(allocate_buffer(fn, args.type, args.rank, args.dims, size.get(), home.get()))
    leave_if(buffer.address.eq(0), out_of_memory(fn))
    with fn.when(size.get().ne(0)):
        gather(fn, buffer.block, args.data, args.dims, args.strides, strided_rank.get(), run.get())
    args.buffer, args.done = buffer.address, outcome(fn)


def _refuse_unless_row_major(layout: Layout) -> None:
    fn = layout.address.fn
    refusal = outcome(fn, Status.UNIMPLEMENTED, "thunkwright only copies to row-major arrays on the host")
    leave_if(layout.is_strided.ne(0), refusal)
    leave_if(layout.tile_count.ne(0), refusal)
    with fn.loop(0, layout.rank) as d:
        leave_if(memory(layout.minor_to_major)[d].ne(layout.rank - 1 - d), refusal)


@Procedure
def to_host(fn: Function, address: Value) -> None:
    args = ToHostArgs(address)
    buffer = Buffer(args.buffer)
    with fn.when(args.destination.eq(0)):
        args.room, args.done = buffer.bytes, 0
        fn.leave(fn.index(0))
    with fn.when(args.layout.ne(0)):
        _refuse_unless_row_major(Layout(args.layout))
    leave_if(args.room < buffer.bytes, outcome(fn, Status.INVALID_ARGUMENT, "the array on the host is too small"))
    error = pin(fn, buffer.address)
    leave_if(error.ne(0), error)
    call(fn, "memcpy", args.destination, buffer.block, buffer.bytes)
    blocks.release(fn, buffer.block)
    args.done = outcome(fn)


@Procedure
def copy_to_memory(fn: Function, address: Value) -> Value:
    args = Args(address)
    buffer = Buffer(args.handle)
    error = pin(fn, buffer.address)
    leave_if(error.ne(0), error)
    copy = allocate_buffer(fn, buffer.type, buffer.rank, buffer.address + Buffer.size, buffer.bytes, args.first)
    with fn.when(copy.ne(0)):
        call(fn, "memcpy", Buffer(copy).block, buffer.block, buffer.bytes)
    blocks.release(fn, buffer.block)
    args.second = copy
    return select(copy.eq(0), out_of_memory(fn), 0)
