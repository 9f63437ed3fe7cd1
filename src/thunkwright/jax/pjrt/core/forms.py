"""Packed forms of weights. Each stays with its buffer for as long as that lives and nobody can write to it.

A form is only kept for a buffer that comes twice in a row, or in a program's first call. So data that a program was
wrongly expected to see again costs no memory.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.jax.pjrt.core.handles import DeviceBuffer, locked, new, plugin
from thunkwright.runtime.core import blocks, driver
from thunkwright.runtime.core.entry import LEAVES_OFFSET, CallPlan, prepare_run
from thunkwright.runtime.core.language import Field, Procedure, Struct, call, leave_if, memory


class Packing(Struct):
    """How an executable makes one form."""

    source = Field()  # the number of the parameter
    plan = Field()
    key = Field()  # equal for equal forms, which executables then share
    bytes = Field()
    last_buffer = Field()  # only ever compared


class _Form(Struct):
    key = Field()
    block = Field()
    bytes = Field()
    next = Field()


@Procedure
def find_form(fn: Function, buffer: Value, key: Value) -> Value:
    """Under the lock. Null if the buffer has none with this key."""
    form = fn.variable(DeviceBuffer(buffer).forms)
    with fn.repeat() as stop_if:
        stop_if(form.get().eq(0))
        stop_if(_Form(form.get()).key.eq(key))
        form.set(_Form(form.get()).next)
    return form.get()


@Procedure
def make_form(fn: Function, packing_address: Value, data: Value) -> Value:
    packing = Packing(packing_address)
    plan, block = CallPlan(packing.plan), blocks.acquire(fn, packing.bytes)
    leave_if(block.eq(0))
    scratch = blocks.acquire(fn, plan.scratch_bytes)
    with fn.when(scratch.eq(0), rare=True):
        blocks.release(fn, block)
        fn.leave(fn.index(0))
    leaves = memory(scratch + LEAVES_OFFSET)
    leaves[0], leaves[1] = data, block
    prepare_run(fn, plan.address, scratch)
    driver.DriverState(scratch).python_thread = 0
    driver.drive(fn, scratch, plan.commands)
    blocks.release(fn, scratch)
    return block


@Procedure
def share_form(fn: Function, packing_address: Value, buffer_address: Value) -> Value:
    """A share of the block that holds this form of a buffer. Null if there is no memory."""
    packing, buffer, found = Packing(packing_address), DeviceBuffer(buffer_address), fn.variable(fn.index(0))
    with locked(fn):
        is_repeated = packing.last_buffer.eq(0) | packing.last_buffer.eq(buffer_address)
        packing.last_buffer, exposures = buffer_address, buffer.exposures
        is_unseen = buffer.is_borrowed.eq(0) & buffer.views.eq(0)
        form = find_form(fn, buffer_address, packing.key)
        with fn.when(form.ne(0)):
            found.set(_Form(form).block)
            blocks.retain(fn, found.get())
    leave_if(found.get().ne(0), found.get())
    block = make_form(fn, packing_address, buffer.data)
    with fn.when(block.ne(0) & is_repeated & is_unseen), locked(fn):
        is_new = find_form(fn, buffer_address, packing.key).eq(0) & buffer.exposures.eq(exposures)
        with fn.when(is_new & (packing.bytes <= plugin(fn).room_for_forms)):
            kept = new(fn, _Form)
            kept.key, kept.block, kept.bytes, kept.next = packing.key, block, packing.bytes, buffer.forms
            buffer.forms = kept.address
            blocks.retain(fn, block)
            plugin(fn).room_for_forms -= packing.bytes
    return block


@Procedure
def drop_forms(fn: Function, buffer_address: Value) -> None:
    """Under the lock."""
    buffer = DeviceBuffer(buffer_address)
    with fn.repeat() as stop_if:
        form = _Form(buffer.forms)
        stop_if(form.address.eq(0))
        buffer.forms = form.next
        plugin(fn).room_for_forms += form.bytes
        blocks.release(fn, form.block)
        call(fn, "free", form.address)


@Procedure
def expose(fn: Function, buffer_address: Value) -> None:
    """Someone is given the data's address, and might write there."""
    buffer = DeviceBuffer(buffer_address)
    with locked(fn):
        buffer.views += 1
        buffer.exposures += 1
        drop_forms(fn, buffer_address)


@Procedure
def conceal(fn: Function, buffer_address: Value) -> None:
    with locked(fn):
        DeviceBuffer(buffer_address).views -= 1
