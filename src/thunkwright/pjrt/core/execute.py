"""Running an executable.

A call's scratch block holds the block of each argument on each device, and after them those of the results. The call
is an owner of every one.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.pjrt.api import ExecuteArgs, ExecuteOptions, Status
from thunkwright.pjrt.core import buffers, python
from thunkwright.pjrt.core.handles import Buffer, Device, Loaded, Outcome, Result, out_of_memory, outcome
from thunkwright.runtime.core import blocks, driver
from thunkwright.runtime.core.entry import LEAVES_OFFSET, Leaf, Plan, prepare_run
from thunkwright.runtime.core.language import WORD, Procedure, as_int, call, leave_if, memory


def _list(lists: Value, device: Value) -> Value:
    return memory(lists)[device]


@Procedure
def pin_arguments(fn: Function, address: Value, leaves: Value) -> None:
    args = ExecuteArgs(address)
    count, sizes = args.argument_count, memory(Loaded(args.executable).parameter_bytes)
    misfit = outcome(fn, Status.INVALID_ARGUMENT, "an argument does not have the size of its parameter")
    with fn.loop(0, args.device_count) as device, fn.loop(0, count) as number:
        buffer = Buffer(memory(_list(args.arguments, device))[number])
        leave_if(buffer.bytes.ne(sizes[number]), misfit)
        error = buffers.pin(fn, buffer.address)
        leave_if(error.ne(0), error)
        memory(leaves)[device * count + number] = buffer.block


@Procedure
def is_kept(fn: Function, options: Value, number: Value) -> None:
    with fn.loop(0, ExecuteOptions(options).kept_count) as position:
        leave_if(memory(ExecuteOptions(options).kept)[position].eq(number), 1)


@Procedure
def take_donations(fn: Function, address: Value, leaves: Value) -> None:
    """Delete the donated buffers. The program gets a copy of any block that somebody else can still see."""
    args = ExecuteArgs(address)
    loaded = Loaded(args.executable)
    with fn.loop(0, args.device_count) as device, fn.loop(0, loaded.donated_count) as position:
        number = memory(loaded.donated)[position]
        leaf, size = memory(leaves) + (device * args.argument_count + number), memory(loaded.parameter_bytes)[number]
        with fn.when(is_kept(fn, args.options, number).eq(0)):
            buffers.delete(fn, memory(_list(args.arguments, device))[number])
        with fn.when(blocks.is_shared(leaf[0]), rare=True):
            copy = blocks.acquire(fn, size)
            leave_if(copy.eq(0), out_of_memory(fn))
            call(fn, "memcpy", copy, leaf[0], size)
            blocks.release(fn, leaf[0])
            leaf[0] = copy


@Procedure
def run_natively(fn: Function, plan_address: Value, scratch: Value) -> Value:
    plan, run, leaves = Plan(plan_address), driver.Run(scratch), memory(scratch + LEAVES_OFFSET)
    with fn.loop(0, plan.result_count) as number:
        result, leaf = Leaf.item(plan.results, number), leaves + (plan.parameter_count + number)
        with fn.when(result.donor >= 0):
            leaf[0] = leaves[result.donor]
            blocks.retain(fn, leaf[0])
        with fn.when(result.donor < 0):
            leaf[0] = blocks.acquire(fn, result.bytes)
            leave_if(leaf[0].eq(0), out_of_memory(fn))
    prepare_run(fn, plan_address, scratch)
    run.python_thread = call(fn, "PyGILState_GetThisThreadState")
    # JAX calls from a thread of Python's that has let go of the GIL, and taking it back can cost milliseconds.
    is_released = run.python_thread.ne(0) & as_int(call(fn, "PyGILState_Check")).eq(0)
    with fn.when(is_released):
        driver.drive(fn, scratch, plan.commands)
        leave_if(run.stopped.eq(0))
    gil, error = call(fn, "PyGILState_Ensure"), fn.variable(fn.index(0))
    with fn.when(~is_released):
        driver.execute(fn, scratch, plan.commands)
    with fn.when(run.stopped.ne(0)):
        error.set(python.report_stop(fn, scratch))
    call(fn, "PyGILState_Release", gil)
    return error.get()


@Procedure
def give_results(fn: Function, address: Value, leaves: Value, ending: Value) -> None:
    """After a success, each block passes from `leaves` to a buffer. Otherwise the buffers only hold the error."""
    args = ExecuteArgs(address)
    loaded, succeeded = Loaded(args.executable), Outcome(ending).status.eq(Status.OK)
    with fn.loop(0, args.device_count) as position:
        device = Device(select(args.device.ne(0), args.device, memory(loaded.devices)[position]))
        with fn.loop(0, loaded.result_count) as number:
            result, leaf = Result.item(loaded.results, number), memory(leaves) + position * loaded.result_count + number
            home = memory(device.memories)[result.memory_kind]
            buffer = Buffer(buffers.new_buffer(fn, result.type, result.rank, result.dims, result.bytes, home))
            leave_if(buffer.address.eq(0), out_of_memory(fn))
            buffer.outcome = ending
            with fn.when(succeeded):
                buffer.block, leaf[0] = leaf[0], 0
            memory(_list(args.results, position))[number] = buffer.address
        with fn.when(args.done.ne(0)):
            memory(args.done)[position] = ending


@Procedure
def execute_in(fn: Function, address: Value, scratch: Value) -> Value:
    args, leaves = ExecuteArgs(address), scratch + LEAVES_OFFSET
    loaded = Loaded(args.executable)
    for step in (pin_arguments, take_donations):
        refusal = step(fn, address, leaves)
        leave_if(refusal.ne(0), refusal)
    error = fn.variable(fn.index(0))
    with fn.when(loaded.plan.ne(0)):
        error.set(run_natively(fn, loaded.plan, scratch))
    with fn.when(loaded.plan.eq(0)):
        error.set(python.serve(fn, "execute", loaded.address, leaves))
    ending = select(error.get().eq(0), outcome(fn), error.get())
    # An interrupted call seems to succeed, so that the first exception that the user sees is the interrupt.
    leave_if(Outcome(ending).status > Status.CANCELLED, ending)
    return give_results(fn, address, leaves + args.device_count * args.argument_count * WORD, ending)


@Procedure
def execute_loaded(fn: Function, address: Value) -> Value:
    args = ExecuteArgs(address)
    loaded = Loaded(args.executable)
    miscounted = args.device_count.ne(loaded.device_count) | args.argument_count.ne(loaded.parameter_count)
    leave_if(miscounted, outcome(fn, Status.INVALID_ARGUMENT, "the executable takes another number of arguments"))
    scratch = blocks.acquire(fn, loaded.scratch_bytes)
    leave_if(scratch.eq(0), out_of_memory(fn))
    leaves, count = scratch + LEAVES_OFFSET, loaded.device_count * (loaded.parameter_count + loaded.result_count)
    call(fn, "memset", leaves, 0, count * WORD)
    error = execute_in(fn, address, scratch)
    with fn.loop(0, count) as number, fn.when(memory(leaves)[number].ne(0)):
        blocks.release(fn, memory(leaves)[number])
    blocks.release(fn, scratch)
    return error
