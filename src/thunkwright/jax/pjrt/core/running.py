"""Running a call whose arguments are ready, on the thread that asks.

The call's scratch block has a part for each device, which holds the address of each argument, each packed weight and
each result. The call owns a share of the blocks of the last two, and of each argument's that the program may write.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import S64
from thunkwright.jax.pjrt.core import buffers, clusters, events, forms, python
from thunkwright.jax.pjrt.core.handles import Call, DeviceBuffer, Loaded, cancellation, locked, out_of_memory, plugin
from thunkwright.runtime.core import blocks, driver, system
from thunkwright.runtime.core.entry import LEAVES_OFFSET, CallPlan, Leaf, prepare_run
from thunkwright.runtime.core.language import WORD, Procedure, call, leave_if, memory
from thunkwright.runtime.devices import starting


def _leaves(this: Call, scratch: Value, device: Value) -> Pointer:
    return memory(scratch + device * Loaded(this.loaded).scratch_bytes + LEAVES_OFFSET)


@contextmanager
def _each_result(this: Call, scratch: Value) -> Iterator[tuple[DeviceBuffer, Pointer]]:
    """Loops over those of all devices, with the word that holds the block of each."""
    fn, loaded = scratch.fn, Loaded(this.loaded)
    with fn.loop(0, loaded.device_count) as device, fn.loop(0, loaded.result_count) as number:
        place = _leaves(this, scratch, device) + (_input_count(loaded) + number)
        yield this.result(device * loaded.result_count + number), place


def _input_count(loaded: Loaded) -> Value:
    return loaded.parameter_count + loaded.packing_count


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
def bind_arguments_of(fn: Function, address: Value, scratch: Value, device: Value, owned_blocks: Value) -> None:
    """Note the address of each of a device's, and in `owned_blocks` too if the call has a share of it."""
    this, loaded = Call(address), Loaded(Call(address).loaded)
    first = device * loaded.parameter_count
    leaves, owned = _leaves(this, scratch, device), memory(owned_blocks) + first

    def own(number: Value, is_written: int) -> None:
        leaves[number] = owned[number] = own_block(fn, this.argument(first + number).address, is_written)
        leave_if(leaves[number].eq(0), out_of_memory(fn))

    with fn.loop(0, loaded.parameter_count) as number:
        error = events.error_of(this.argument(first + number).event)
        leave_if(error.ne(0), error)
        leaves[number] = this.argument(first + number).data
    with fn.loop(0, loaded.donated_count) as position:
        own(memory(loaded.donated)[position], is_written=1)
    with fn.when(loaded.plan.eq(0)), fn.loop(0, loaded.parameter_count) as number, fn.when(owned[number].eq(0)):
        own(number, is_written=0)  # Python wraps it in an array
    with fn.loop(0, loaded.packing_count) as number:  # only a program on one device has any
        packing, place = forms.Packing.item(loaded.packings, number), loaded.parameter_count + number
        form = forms.share_form(fn, packing.address, this.argument(packing.source).address)
        leaves[place] = owned[place] = form
        leave_if(form.eq(0), out_of_memory(fn))


@Procedure
def place_results(fn: Function, address: Value, scratch: Value, device: Value) -> None:
    """A queued call tells its buffers at once, since the client asks for a result's address before it waits."""
    this, loaded = Call(address), Loaded(Call(address).loaded)
    leaves = _leaves(this, scratch, device)
    with fn.loop(0, loaded.result_count) as number:
        result, leaf = Leaf.item(CallPlan(loaded.plan).results, number), leaves + (_input_count(loaded) + number)
        with fn.when(result.donor >= 0):
            leaf[0] = leaves[result.donor]
            blocks.retain(fn, leaf[0])
        with fn.when(result.donor < 0):
            leaf[0] = blocks.acquire(fn, result.bytes)
            leave_if(leaf[0].eq(0), out_of_memory(fn))
        with fn.when(this.lane.ne(0)):
            promised = buffers.offer_block(fn, this.result(device * loaded.result_count + number).address, leaf[0])
            with fn.when(promised.ne(0)):
                blocks.release(fn, select(result.donor < 0, leaf[0], promised))
                leaf[0] = select(result.donor < 0, promised, leaf[0])


@Procedure
def drive_devices(fn: Function, loaded_address: Value, scratch: Value, cluster: Value) -> Value:
    """Not zero if the run was stopped."""
    loaded = Loaded(loaded_address)
    commands = CallPlan(loaded.plan).commands
    with fn.when(cluster.eq(0)):
        fn.leave(driver.drive(fn, scratch, commands))
    return starting.drive_together(fn, cluster, scratch, loaded.scratch_bytes, commands)


@Procedure
def drive_queued(fn: Function, address: Value, scratch: Value, cluster: Value) -> Value:
    this, run = Call(address), driver.DriverState(scratch)
    run.python_thread = 0
    with locked(fn):
        this.run, run.stopped = scratch, this.is_cancelled
    drive_devices(fn, this.loaded, scratch, cluster)
    with locked(fn):
        this.run = 0
    leave_if(run.stopped.eq(0))
    leave_if(~driver.has_failed(scratch) | plugin(fn).is_closing.ne(0), cancellation(fn))
    return python.serve(fn, "fail", run.failure.load(), cluster)


@Procedure
def drive_inline(fn: Function, address: Value, scratch: Value, cluster: Value) -> Value:
    """JAX calls from a thread of Python's that has let go of the GIL, and taking it back can cost milliseconds."""
    driver.DriverState(scratch).python_thread = call(fn, "PyGILState_GetThisThreadState")
    with python.without_gil(fn):
        has_stopped = drive_devices(fn, Call(address).loaded, scratch, cluster)
    leave_if(has_stopped.eq(0))
    gil = call(fn, "PyGILState_Ensure")
    error = python.report_stop(fn, scratch, cluster)
    call(fn, "PyGILState_Release", gil)
    return error


@Procedure
def compute(fn: Function, address: Value, scratch: Value, owned: Value) -> Value:
    """Gives an error, or null."""
    this, loaded = Call(address), Loaded(Call(address).loaded)
    with fn.loop(0, loaded.device_count) as device:
        refusal = bind_arguments_of(fn, address, scratch, device, owned)
        leave_if(refusal.ne(0), refusal)
    with fn.when(loaded.plan.eq(0)):
        fn.leave(python.serve(fn, "execute", address, scratch))
    with fn.loop(0, loaded.device_count) as device:
        refusal = place_results(fn, address, scratch, device)
        leave_if(refusal.ne(0), refusal)
        prepare_run(fn, loaded.plan, scratch + device * loaded.scratch_bytes)
    cluster = fn.stack(S64, 1)
    cluster[0] = 0
    with fn.when(loaded.shelf.ne(0)):
        refusal = clusters.borrow_cluster(fn, loaded.address, cluster.address)
        leave_if(refusal.ne(0), refusal)
    drive = select(this.lane.ne(0), drive_queued.address(fn), drive_inline.address(fn))
    error = call(fn, drive, address, scratch, cluster[0])
    with fn.when(loaded.shelf.ne(0)):
        clusters.return_cluster(fn, loaded.address, cluster[0])
    return error


@Procedure
def deliver(fn: Function, address: Value, buffer_address: Value, block: Value) -> None:
    """Give a result its block, and with it the call's share."""
    buffer = DeviceBuffer(buffer_address)
    with fn.when(Call(address).lane.eq(0)):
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
    leave_if(loaded.device_count.eq(0))  # all its devices belong to other processes
    parts_end, inputs = loaded.device_count * loaded.scratch_bytes, this.argument_count + loaded.packing_count
    scratch = blocks.acquire(fn, parts_end + inputs * WORD)
    leave_if(scratch.eq(0), out_of_memory(fn))
    owned = memory(scratch + parts_end)
    call(fn, "memset", owned.address, 0, inputs * WORD)
    with _each_result(this, scratch) as (_, block):
        block[0] = 0
    error = compute(fn, address, scratch, owned.address)
    with fn.loop(0, inputs) as number, fn.when(owned[number].ne(0)):
        blocks.release(fn, owned[number])
    with _each_result(this, scratch) as (result, block), fn.when(block[0].ne(0)):
        with fn.when(error.eq(0)):
            deliver(fn, address, result.address, block[0])
        with fn.when(error.ne(0)):
            blocks.release(fn, block[0])
    blocks.release(fn, scratch)
    loaded.last_nanoseconds = system.nanoseconds(fn) - started
    return error


@Procedure
def release_arguments(fn: Function, address: Value) -> None:
    this = Call(address)
    with fn.when(this.holds_arguments.ne(0)), fn.loop(0, this.argument_count) as number:
        buffers.stop_using(fn, this.argument(number).address)
    this.holds_arguments = 0
