"""The entries of the API that differ on a GPU. They keep the records of buffers and events, and Python does the work.

A call is put on its stream at once and in order, so nothing here waits for an argument. Every buffer borrows its
data from a `memory.Holder`.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64, U8
from thunkwright.jax.pjrt.api import Args, ExecuteArgs, ExecuteOptions, FromHostArgs, Status, ToHostArgs, ViewArgs
from thunkwright.jax.pjrt.core import buffers, events, execute, python, running, table, transfers
from thunkwright.jax.pjrt.core.handles import DeviceBuffer, outcome, plugin
from thunkwright.runtime.core.language import Field, Procedure, Struct, call, leave_if, memory

STREAM_EXTENSION = 3


class StreamArgs(Struct):
    device = Field(at=8)  # these two functions have no list of extensions
    stream = Field()


@Procedure
def give_back(fn: Function, data: Value, holder: Value) -> None:
    python.release_executable(fn, holder)


@Procedure
def conclude_event(fn: Function, event: Value, error: Value) -> None:
    """For the thread that watches the GPUs, which has a share of the event."""
    events.finish(fn, event, error)
    events.release_event(fn, event)


@Procedure
def known_error(fn: Function, buffer: Value) -> Value:
    """That of the call which was to fill it, if that has failed by now."""
    leave_if(~events.has_happened(DeviceBuffer(buffer).event))
    return events.error_of(DeviceBuffer(buffer).event)


@Procedure
def execute_on_gpus(fn: Function, address: Value) -> Value:
    this, error = execute.accept_call(ExecuteArgs(address)), fn.variable(fn.index(0))
    with fn.loop(0, this.argument_count) as number, fn.when(error.get().eq(0)):
        error.set(known_error(fn, this.argument(number).address))
    event = this.event = events.new_event(fn)
    with fn.when(error.get().eq(0)):
        execute.delete_donated(fn, address)
        this.context = ExecuteOptions(ExecuteArgs(address).options).context
        error.set(python.serve(fn, "enqueue", this.address))
    with fn.when(error.get().ne(0), rare=True):
        events.release_event(fn, event)
        fn.leave(execute.end_inline(fn, address, this.address, error.get()))
    running.release_arguments(fn, this.address)
    execute.announce(fn, address, this.address, event)
    events.release_event(fn, event)
    call(fn, "free", this.address)
    return fn.index(0)


def _fill_or_destroy(buffer: DeviceBuffer, error: Value) -> None:
    """With an error, it leaves the procedure."""
    with error.fn.when(error.ne(0), rare=True):
        buffers.destroy(error.fn, buffer.address)
        error.fn.leave(error)


def _reading(source: DeviceBuffer, request: str, word: Value) -> Value:
    """Have Python read a buffer that another thread may be deleting. Gives an error, or null."""
    fn = word.fn
    error = fn.variable(buffers.use(fn, source.address))
    with fn.when(error.get().eq(0)):
        error.set(known_error(fn, source.address))
        with fn.when(error.get().eq(0)):
            error.set(python.serve(fn, request, source.address, word))
        buffers.stop_using(fn, source.address)
    return error.get()


@Procedure
def upload_to_gpu(fn: Function, address: Value) -> None:
    args = FromHostArgs(address)
    buffer = transfers.buffer_for(args)
    _fill_or_destroy(buffer, python.serve(fn, "upload", buffer.address, address))
    args.buffer, args.done = buffer.address, plugin(fn).ready


@Procedure
def borrow_on_gpu(fn: Function, address: Value) -> None:
    args = ViewArgs(address)
    buffer = transfers.buffer_for(args)
    _fill_or_destroy(buffer, python.serve(fn, "borrow", buffer.address, address))
    args.buffer = buffer.address


@Procedure
def download_from_gpu(fn: Function, address: Value) -> Value:
    args = ToHostArgs(address)
    buffer, target = DeviceBuffer(args.buffer), fn.stack(S64, 2)
    with fn.when(args.destination.eq(0)):
        args.room, args.done = buffer.bytes, 0
        fn.leave(fn.index(0))
    leave_if(args.room < buffer.bytes, outcome(fn, Status.INVALID_ARGUMENT, "the array on the host is too small"))
    target[0], target[1] = args.destination, buffer.order
    with fn.when(args.layout.ne(0)):
        refusal = transfers.find_order(fn, args.layout, (target + 1).address)
        leave_if(refusal.ne(0), refusal)
    args.done = plugin(fn).ready
    return _reading(buffer, "download", target.address.to(S64))


@Procedure
def copy_on_gpus(fn: Function, address: Value) -> None:
    args = Args(address)
    source = DeviceBuffer(args.handle)
    copy = DeviceBuffer(buffers.new_buffer(fn, source.type, source.rank, source.dims, source.bytes, args.first))
    copy.order = source.order
    _fill_or_destroy(copy, _reading(source, "copy", copy.address))
    args.second = copy.address


@Procedure
def lend_from_gpu(fn: Function, address: Value) -> Value:
    buffer = DeviceBuffer(Args(address).handle)
    error = _reading(buffer, "lend", fn.index(0))
    leave_if(error.ne(0), error)
    return buffers.use(fn, buffer.address)


@Procedure
def is_not_on_cpu(fn: Function, address: Value) -> None:
    memory(Args(address).address_of("first"), U8)[0] = fn.constant(U8, 0)


def _in_python(request: str) -> Procedure:
    return Procedure(lambda fn, args: python.serve(fn, request, args), f"gpu_{request}")


STREAM_FUNCTIONS = ["Device_StreamForLenders", "Buffer_WaitOnStream"]
ENTRIES = table.ENTRIES | {
    "Client_BufferFromHostBuffer": upload_to_gpu,
    "Client_CreateViewOfDeviceBuffer": borrow_on_gpu,
    "DeviceDescription_Kind": _in_python("name_model"),
    "DeviceDescription_Attributes": _in_python("list_attributes_of_description"),
    "Device_GetAttributes": _in_python("list_attributes"),
    "Device_StreamForLenders": _in_python("name_stream"),
    "LoadedExecutable_Execute": execute_on_gpus,
    "Buffer_IsOnCpu": is_not_on_cpu,
    "Buffer_ToHostBuffer": download_from_gpu,
    "Buffer_CopyToMemory": copy_on_gpus,
    "Buffer_IncreaseExternalReferenceCount": lend_from_gpu,
    "Buffer_DecreaseExternalReferenceCount": Procedure(
        lambda fn, args: buffers.stop_using(fn, Args(args).handle), "take_back_from_borrower"
    ),
    "Buffer_WaitOnStream": table.nothing,  # lending has waited for the device
}
OTHER_EXPORTS = *table.OTHER_EXPORTS, give_back, conclude_event, events.share_event
