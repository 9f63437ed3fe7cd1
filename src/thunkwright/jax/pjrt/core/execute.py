"""The client's request to run an executable: checks, donations, and the choice between running it now and later."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.jax.pjrt.api import ONE_BIT_CODES, ExecuteArgs, ExecuteOptions, Status
from thunkwright.jax.pjrt.core import buffers, events, queue, running
from thunkwright.jax.pjrt.core.handles import (
    Call,
    Device,
    DeviceBuffer,
    Loaded,
    Outcome,
    Result,
    locked,
    new,
    outcome,
    plugin,
)
from thunkwright.runtime.core.language import Procedure, call, leave_if, memory

# A program whose last run was shorter runs on the calling thread, since handing it over and back costs about 50 µs.
# Ctrl-C during such a run loses what was donated to it, so a program that takes donations is handed over sooner.
LONGEST_INLINE_NS = 500_000
_LONGEST_INLINE_WITH_DONATION_NS = 100_000


def _item(lists: Value, device: Value, number: Value) -> Value:
    return memory(memory(lists)[device])[number]


def _device(args: ExecuteArgs, position: Value) -> Device:
    return Device(select(args.device.ne(0), args.device, memory(Loaded(args.executable).devices)[position]))


@Procedure
def take_arguments(fn: Function, address: Value, call_address: Value) -> Value:
    """Make the call a user of each, or else of none and give an error."""
    args, this = ExecuteArgs(address), Call(call_address)
    loaded = Loaded(args.executable)
    misfit = outcome(fn, Status.INVALID_ARGUMENT, "an argument does not have the size or layout of its parameter")
    one_bit = outcome(fn, Status.INVALID_ARGUMENT, "a program cannot take int1 or uint1, which JAX lowers as bool")
    with fn.loop(0, args.device_count) as device, fn.loop(0, args.argument_count) as number:
        buffer = DeviceBuffer(_item(args.arguments, device, number))
        size, order = memory(loaded.parameter_bytes)[number], memory(loaded.parameter_orders)[number]
        leave_if(buffer.bytes.ne(size) | buffer.order.ne(order), misfit)
        leave_if(buffer.type.eq(ONE_BIT_CODES[0]) | buffer.type.eq(ONE_BIT_CODES[1]), one_bit)
        this.set_buffer(device * args.argument_count + number, buffer.address)
    deleted = fn.variable(fn.index(0))
    with locked(fn):
        with fn.loop(0, this.argument_count) as number:
            deleted.set(deleted.get() | this.argument(number).is_deleted)
        with fn.when(deleted.get().eq(0)), fn.loop(0, this.argument_count) as number:
            this.argument(number).users.add(1)
    leave_if(deleted.get().ne(0), buffers.already_deleted(fn))
    this.holds_arguments = 1
    return fn.index(0)


@Procedure
def has_arguments_ready(fn: Function, address: Value) -> int:
    with fn.loop(0, Call(address).argument_count) as number:
        leave_if(~events.has_happened(Call(address).argument(number).event))
    return 1


@Procedure
def wait_for_arguments(fn: Function, address: Value) -> None:
    """Gives an error if a signal's handler raises."""
    events.wait_until(fn, lambda: has_arguments_ready(fn, address).ne(0), polls_signals=True)


@Procedure
def is_kept(fn: Function, options: Value, number: Value) -> None:
    with fn.loop(0, ExecuteOptions(options).kept_count) as position:
        leave_if(memory(ExecuteOptions(options).kept)[position].eq(number), 1)


@Procedure
def delete_donated(fn: Function, address: Value) -> None:
    args = ExecuteArgs(address)
    loaded = Loaded(args.executable)
    with fn.loop(0, args.device_count) as device, fn.loop(0, loaded.donated_count) as position:
        number = memory(loaded.donated)[position]
        with fn.when(is_kept(fn, args.options, number).eq(0)):
            buffers.delete(fn, _item(args.arguments, device, number))


@Procedure
def make_results(fn: Function, address: Value, call_address: Value) -> None:
    args, this = ExecuteArgs(address), Call(call_address)
    loaded = Loaded(args.executable)
    with fn.loop(0, args.device_count) as position, fn.loop(0, loaded.result_count) as number:
        result = Result.item(loaded.results, number)
        home = memory(_device(args, position).memories)[result.memory_kind]
        buffer = DeviceBuffer(buffers.new_buffer(fn, result.type, result.rank, result.dims, result.bytes, home))
        buffer.order = result.order
        this.set_buffer(this.argument_count + position * loaded.result_count + number, buffer.address)
        memory(memory(args.results)[position])[number] = buffer.address


@Procedure
def announce(fn: Function, address: Value, call_address: Value, event: Value) -> None:
    """Make an event that of the results, and of the whole call."""
    args, this = ExecuteArgs(address), Call(call_address)
    with fn.when(event.ne(plugin(fn).ready)), fn.loop(0, this.result_count) as number:
        this.result(number).event = events.share_event(fn, event)
    with fn.when(args.done.ne(0)), fn.loop(0, args.device_count) as position:
        memory(args.done)[position] = events.share_event(fn, event)


@Procedure
def end_inline(fn: Function, address: Value, call_address: Value, error: Value) -> Value:
    """An interrupted call seems to succeed, so that the first exception that the user sees is the interrupt."""
    this, refusal = Call(call_address), fn.variable(error)
    running.release_arguments(fn, call_address)
    with fn.when(error.eq(0)):
        announce(fn, address, call_address, plugin(fn).ready)
    with fn.when(error.ne(0), rare=True), fn.when(Outcome(error).status.eq(Status.CANCELLED)):
        event = events.new_event(fn)
        events.finish(fn, event, error)
        announce(fn, address, call_address, event)
        events.release_event(fn, event)
        refusal.set(0)
    with fn.when(refusal.get().ne(0), rare=True), fn.loop(0, this.result_count) as number:
        buffers.destroy(fn, this.result(number).address)
    call(fn, "free", call_address)
    return refusal.get()


def _is_short(loaded: Loaded) -> Value:
    limit = select(loaded.donated_count.eq(0), loaded.plan.like(LONGEST_INLINE_NS), _LONGEST_INLINE_WITH_DONATION_NS)
    return loaded.last_nanoseconds < limit


def accept_call(args: ExecuteArgs) -> Call:
    """One that uses its arguments and has its results' buffers. Or else it leaves the procedure with an error."""
    fn, address, loaded = args.address.fn, args.address, Loaded(args.executable)
    has_other_count = args.device_count.ne(0) & args.argument_count.ne(loaded.parameter_count)
    miscounted = args.device_count.ne(loaded.device_count) | has_other_count
    leave_if(miscounted, outcome(fn, Status.INVALID_ARGUMENT, "the executable takes another number of arguments"))
    arguments, results = args.device_count * args.argument_count, args.device_count * loaded.result_count
    this = new(fn, Call, arguments + results)
    this.loaded, this.argument_count, this.result_count = loaded.address, arguments, results
    refusal = take_arguments(fn, address, this.address)
    with fn.when(refusal.ne(0), rare=True):
        call(fn, "free", this.address)
        fn.leave(refusal)
    make_results(fn, address, this.address)
    return this


@Procedure
def execute_loaded(fn: Function, address: Value) -> Value:
    args = ExecuteArgs(address)
    loaded, this = Loaded(args.executable), accept_call(args)

    # Any wait comes before the donations, so that Ctrl-C during it loses nothing.
    with fn.when(loaded.is_pure.eq(0) | (_is_short(loaded) & has_arguments_ready(fn, this.address).ne(0))):
        error = fn.variable(wait_for_arguments(fn, this.address))
        with fn.when(error.get().eq(0)):
            delete_donated(fn, address)
            this.context = ExecuteOptions(args.options).context
            error.set(running.run_call(fn, this.address))
        fn.leave(end_inline(fn, address, this.address, error.get()))
    lane = queue.lane_of(fn, _device(args, fn.index(0)).address)
    interruption = queue.wait_for_room(fn, lane)
    with fn.when(interruption.ne(0), rare=True):
        fn.leave(end_inline(fn, address, this.address, interruption))
    delete_donated(fn, address)
    this.lane, this.event = lane, events.new_event(fn)
    announce(fn, address, this.address, this.event)
    queue.enqueue(fn, this.address)
    return fn.index(0)
