"""Calling a handler from a kernel. A call's structs are on its own stack, so several threads may share a site."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import ADDRESS, Value, select
from thunkwright.ir.dtypes import S64, U8, U32
from thunkwright.jax.ffi import api
from thunkwright.jax.ffi.structs import (
    Buffers,
    CallFrame,
    Code,
    Context,
    Failure,
    FfiBuffer,
    Future,
    HandlerStage,
    Site,
    State,
)
from thunkwright.runtime.core import driver, system
from thunkwright.runtime.core.language import WORD, Procedure, Word, c_string, call, leave_if, memory, symbol
from thunkwright.runtime.devices.links import current_link

MESSAGE_KEY_SYMBOL = "thunkwright_ffi_message_key"  # a pthread key for the message of the thread's last failure

_STAGES_WITH_A_STATE_PER_CALL = (HandlerStage.PREPARE, HandlerStage.INITIALIZE)
# An untyped handler's status is a std::optional<std::string>. In libstdc++ a pointer to the text comes first.
_STATUS_WORDS, _STATUS_HAS_TEXT_AT = 8, 32


def _on_stack(fn: Function, size: Word) -> Value:
    return fn.effect(ADDRESS, 1, f"alloca i8, {fn.index(size)}, align 16").to(S64)


def _zeros_on_stack(fn: Function, size: int) -> Value:
    return call(fn, "memset", fn.stack(U8, size).address, 0, size)


@Procedure
def ffi_end_run(fn: Function, site_address: Value, run: Value, code: Value, text: Value) -> None:
    """The message is the thread's own until its next failure, which is long enough for the run's caller to read it."""
    prefix, key = Site(site_address).failure_prefix, memory(symbol(fn, MESSAGE_KEY_SYMBOL), U32)[0]
    size = driver.STATUS_BYTES + call(fn, "strlen", prefix) + call(fn, "strlen", text) + 1
    message = call(fn, "malloc", size)
    with fn.when(message.eq(0), rare=True):
        driver.fail(run, c_string(fn, "there is no memory for the error of a foreign function"))
        fn.leave(fn.index(0))
    call(fn, "free", call(fn, "pthread_getspecific", key))
    call(fn, "pthread_setspecific", key, message)
    call(fn, "strcat", call(fn, "strcpy", message + driver.STATUS_BYTES, prefix), text)
    driver.fail_with_status(run, message, code)


@Procedure
def ffi_run_stage(fn: Function, address: Value, stage: Value) -> Value:
    """An error or null, once any future that the handler gives is ready."""
    frame = CallFrame(address)
    function = memory(Site(Context(frame.context).site).stages)[stage]
    leave_if(function.eq(0))
    frame.stage, frame.future = stage, 0
    error = call(fn, function, address)
    future = Future(frame.future)
    leave_if(error.ne(0) | future.address.eq(0), error)
    with fn.repeat() as stop_if:
        stop_if(future.is_ready.load().ne(0))
        system.sleep_while(future.is_ready.address, fn.index(0))
    error = future.error
    call(fn, "free", future.address)
    return error


def _new_frame(site: Site, arguments: Value, context: Context) -> CallFrame:
    fn, count = site.address.fn, site.buffer_count
    buffers, pointers = _on_stack(fn, count * FfiBuffer.size), _on_stack(fn, count * WORD)
    call(fn, "memcpy", buffers, site.buffers, count * FfiBuffer.size)
    with fn.loop(0, count) as number:
        buffer = FfiBuffer.item(buffers, number)
        buffer.data, memory(pointers)[number] = memory(arguments)[memory(site.sources)[number]], buffer.address
    frame = CallFrame.on_stack(fn)
    call(fn, "memcpy", frame.address, site.frame, CallFrame.size)
    frame.context = context.address
    Buffers(frame.address_of("operands")).items = pointers
    Buffers(frame.address_of("results")).items = pointers + site.operand_count * WORD
    return frame


@Procedure
def ffi_run_stages(fn: Function, site: Value, arguments: Value, run: Value, first: Value, last: Value) -> None:
    context = Context(_zeros_on_stack(fn, Context.size + len(_STAGES_WITH_A_STATE_PER_CALL) * State.size))
    context.site, context.run, context.link = site, run, current_link(fn)
    frame = _new_frame(Site(site), arguments, context)
    with fn.loop(first, last + 1) as stage, fn.when(~driver.has_failed(run)):
        error = ffi_run_stage(fn, frame.address, stage)
        with fn.when(error.ne(0), rare=True):
            ffi_end_run(fn, site, run, Failure(error).code, error + Failure.size)
            api.ffi_free_error(fn, error)
    for stage_of_call in reversed(_STAGES_WITH_A_STATE_PER_CALL):
        api.ffi_free_state(fn, api.state_of(context, int(stage_of_call)).address)


@Procedure
def ffi_instantiate(fn: Function, site: Value, arguments: Value, run: Value) -> None:
    ffi_run_stages(fn, site, arguments, run, int(HandlerStage.INSTANTIATE), int(HandlerStage.INSTANTIATE))


@Procedure
def ffi_call_typed(fn: Function, site: Value, arguments: Value, run: Value) -> None:
    ffi_run_stages(fn, site, arguments, run, int(HandlerStage.PREPARE), int(HandlerStage.EXECUTE))


@Procedure
def ffi_call_untyped(fn: Function, site_address: Value, arguments: Value, run: Value) -> None:
    """`handler(results, operands, [config, its size,] status)`. The oldest kind takes no status, and ignores it."""
    site = Site(site_address)
    operands = _on_stack(fn, (site.buffer_count + 1) * WORD)
    with fn.loop(0, site.buffer_count) as number:
        memory(operands)[number] = memory(arguments)[memory(site.sources)[number]]
    results, status = operands + site.operand_count * WORD, _zeros_on_stack(fn, _STATUS_WORDS * WORD)
    output = select(site.gives_tuple.ne(0), results, memory(results)[0])
    third = select(site.config.ne(0), site.config, status)
    call(fn, memory(site.stages)[int(HandlerStage.EXECUTE)], output, operands, third, site.config_size, status)
    with fn.loop(0, _STATUS_WORDS) as word, fn.when(memory(status)[word].ne(0), rare=True):
        has_text = memory(status, U8)[_STATUS_HAS_TEXT_AT].eq(1)
        text = select(has_text, memory(status)[0], c_string(fn, "its status is not success"))
        ffi_end_run(fn, site_address, run, int(Code.INTERNAL), text)
        fn.leave(fn.index(0))
