"""Running a call whose arguments are ready, on the thread that asks.

The call's scratch block holds the address of each argument on each device, and after them those of the results. The
call owns a share of each result's block, and of each argument's that the program may write or keep.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, select
from thunkwright.jax.pjrt.core import buffers, events, python
from thunkwright.jax.pjrt.core.handles import Call, DeviceBuffer, Loaded, cancellation, locked, out_of_memory, plugin
from thunkwright.runtime.core import blocks, driver, system
from thunkwright.runtime.core.entry import LEAVES_OFFSET, CallPlan, Leaf, prepare_run
from thunkwright.runtime.core.language import WORD, Procedure, as_int, call, leave_if, memory


def _leaves(scratch: Value) -> Pointer:
    return memory(scratch + LEAVES_OFFSET)


@Procedure
def own_block(fn: Function, address: Value, is_written: Value) -> Value:
    """A share of a block with a buffer's data, which is a copy if others could see a write. Null without memory."""
    buffer = DeviceBuffer(address)
    with fn.when(buffer.is_borrowed.eq(0)):
        is_unseen = buffer.users.load().eq(1) & ~blocks.is_shared(buffer.data)
        with fn.when(is_written.eq(0) | is_unseen):
            blocks.retain(fn, buffer.data)
            fn.leave(buffer.data)
    copy = blocks.acquire(fn, buffer.bytes)
    with fn.when(copy.ne(0)):
        call(fn, "memcpy", copy, buffer.data, buffer.bytes)
    return copy


@Procedure
def bind_arguments_of(fn: Function, address: Value, scratch: Value, owned: Value) -> None:
    """Note the address of each, and in `owned` too if the call has a share of it."""
    this, leaves = Call(address), _leaves(scratch)
    loaded = Loaded(this.loaded)

    def own(number: Value, is_written: int) -> None:
        leaves[number] = memory(owned)[number] = own_block(fn, this.argument(number).address, is_written)
        leave_if(leaves[number].eq(0), out_of_memory(fn))

    with fn.loop(0, this.argument_count) as number:
        error = events.error_of(this.argument(number).event)
        leave_if(error.ne(0), error)
        leaves[number] = this.argument(number).data
    with fn.loop(0, loaded.device_count) as device, fn.loop(0, loaded.donated_count) as position:
        own(device * loaded.parameter_count + memory(loaded.donated)[position], is_written=1)
    with fn.when(loaded.plan.eq(0)), fn.loop(0, this.argument_count) as number, fn.when(memory(owned)[number].eq(0)):
        own(number, is_written=0)  # Python wraps it in an array


@Procedure
def place_results(fn: Function, address: Value, scratch: Value) -> None:
    """A queued call tells its buffers at once, since the client asks for a result's address before it waits."""
    this, leaves = Call(address), _leaves(scratch)
    with fn.loop(0, this.result_count) as number:
        result, leaf = (
            Leaf.item(CallPlan(Loaded(this.loaded).plan).results, number),
            leaves + (this.argument_count + number),
        )
        with fn.when(result.donor >= 0):
            leaf[0] = leaves[result.donor]
            blocks.retain(fn, leaf[0])
        with fn.when(result.donor < 0):
            leaf[0] = blocks.acquire(fn, result.bytes)
            leave_if(leaf[0].eq(0), out_of_memory(fn))
        with fn.when(this.lane.ne(0)):
            promised = buffers.offer_block(fn, this.result(number).address, leaf[0])
            with fn.when(promised.ne(0)):
                blocks.release(fn, select(result.donor < 0, leaf[0], promised))
                leaf[0] = select(result.donor < 0, promised, leaf[0])


@Procedure
def drive_queued(fn: Function, address: Value, scratch: Value, commands: Value) -> Value:
    this, run = Call(address), driver.DriverState(scratch)
    run.python_thread = 0
    with locked(fn):
        this.run, run.stopped = scratch, this.is_cancelled
    driver.drive(fn, scratch, commands)
    with locked(fn):
        this.run = 0
    leave_if(run.stopped.eq(0))
    leave_if(~driver.has_failed(scratch) | plugin(fn).is_closing.ne(0), cancellation(fn))
    return python.serve(fn, "fail", run.failure.load())


@Procedure
def drive_inline(fn: Function, scratch: Value, commands: Value) -> Value:
    run = driver.DriverState(scratch)
    run.python_thread = call(fn, "PyGILState_GetThisThreadState")
    # JAX calls from a thread of Python's that has let go of the GIL, and taking it back can cost milliseconds.
    is_released = run.python_thread.ne(0) & as_int(call(fn, "PyGILState_Check")).eq(0)
    with fn.when(is_released):
        leave_if(driver.drive(fn, scratch, commands).eq(0))
    gil, error = call(fn, "PyGILState_Ensure"), fn.variable(fn.index(0))
    with fn.when(~is_released):
        driver.execute(fn, scratch, commands)
    with fn.when(run.stopped.ne(0)):
        error.set(python.report_stop(fn, scratch))
    call(fn, "PyGILState_Release", gil)
    return error.get()


@Procedure
def compute(fn: Function, address: Value, scratch: Value) -> Value:
    """With the arguments bound. Gives an error, or null."""
    this = Call(address)
    plan = CallPlan(Loaded(this.loaded).plan)
    with fn.when(plan.address.eq(0)):
        fn.leave(python.serve(fn, "execute", address, _leaves(scratch).address))
    refusal = place_results(fn, address, scratch)
    leave_if(refusal.ne(0), refusal)
    prepare_run(fn, plan.address, scratch)
    with fn.when(this.lane.ne(0)):
        fn.leave(drive_queued(fn, address, scratch, plan.commands))
    return drive_inline(fn, scratch, plan.commands)


@Procedure
def deliver(fn: Function, address: Value, number: Value, block: Value) -> None:
    """Give a result its block, and with it the call's share."""
    this = Call(address)
    buffer = this.result(number)
    with fn.when(this.lane.eq(0)):
        buffer.data = block
        fn.leave(fn.index(0))
    promised = buffers.offer_block(fn, buffer.address, block)
    with fn.when(promised.ne(0)):
        call(fn, "memcpy", promised, block, buffer.bytes)
        blocks.release(fn, promised)
    blocks.release(fn, block)


@Procedure
def run_call(fn: Function, address: Value) -> Value:
    """Gives an error, or null."""
    this = Call(address)
    loaded, started = Loaded(this.loaded), system.nanoseconds(fn)
    scratch = blocks.acquire(fn, loaded.scratch_bytes + this.argument_count * WORD)
    leave_if(scratch.eq(0), out_of_memory(fn))
    results, owned = _leaves(scratch) + this.argument_count, memory(scratch + loaded.scratch_bytes)
    call(fn, "memset", results.address, 0, this.result_count * WORD)
    call(fn, "memset", owned.address, 0, this.argument_count * WORD)
    error = fn.variable(bind_arguments_of(fn, address, scratch, owned.address))
    with fn.when(error.get().eq(0)):
        error.set(compute(fn, address, scratch))
    with fn.loop(0, this.argument_count) as number, fn.when(owned[number].ne(0)):
        blocks.release(fn, owned[number])
    with fn.loop(0, this.result_count) as number, fn.when(results[number].ne(0)):
        with fn.when(error.get().eq(0)):
            deliver(fn, address, number, results[number])
        with fn.when(error.get().ne(0)):
            blocks.release(fn, results[number])
    blocks.release(fn, scratch)
    loaded.last_nanoseconds = system.nanoseconds(fn) - started
    return error.get()


@Procedure
def release_arguments(fn: Function, address: Value) -> None:
    this = Call(address)
    with fn.when(this.holds_arguments.ne(0)), fn.loop(0, this.argument_count) as number:
        buffers.stop_using(fn, this.argument(number).address)
    this.holds_arguments = 0
