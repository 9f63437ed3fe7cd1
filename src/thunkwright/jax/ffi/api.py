"""What a handler may call. Each function is given its arguments in a struct, and returns an error or null."""

import numpy as np

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import S32, S64
from thunkwright.jax.ffi import structs, tasks
from thunkwright.jax.ffi.structs import Code, Context, Failure, Future, HandlerStage, QueryArgs, Site, State, StateArgs
from thunkwright.runtime.core import driver, system
from thunkwright.runtime.core.language import (
    WORD,
    Atomic,
    Procedure,
    Word,
    c_string,
    call,
    leave_if,
    memory,
    symbol,
)
from thunkwright.runtime.devices.links import Link

RUN_COUNT_SYMBOL = "thunkwright_ffi_run_count"

_SPARE_FUNCTIONS = 32  # for a handler that was built against a later header


def _lack_of_memory(fn: Function) -> Value:
    """An error that needs none, and is never freed."""
    words = np.array(Failure.pack(code=Code.RESOURCE_EXHAUSTED), np.int64).tobytes()
    return fn.table(np.frombuffer(words + b"out of memory\0", np.uint8)).address.to(S64)


@Procedure
def ffi_new_error(fn: Function, code: Value, message: Value) -> Value:
    error = Failure(call(fn, "malloc", Failure.size + call(fn, "strlen", message) + 1))
    leave_if(error.address.eq(0), _lack_of_memory(fn))
    error.code, error.is_allocated = code, 1
    call(fn, "strcpy", error.address + Failure.size, message)
    return error.address


@Procedure
def ffi_free_error(fn: Function, error: Value) -> None:
    with fn.when(Failure(error).is_allocated.ne(0)):
        call(fn, "free", error)


def _fail_if(condition: Value, code: Code, message: str) -> None:
    fn = condition.fn
    with fn.when(condition, rare=True):
        fn.leave(ffi_new_error(fn, code, c_string(fn, message)))


@Procedure
def ffi_refuse(fn: Function, args: Value) -> Value:
    message = "thunkwright has no streams, allocator or user data for handlers, and they cannot register anything"
    return ffi_new_error(fn, Code.UNIMPLEMENTED, c_string(fn, message))


@Procedure
def ffi_create_error(fn: Function, address: Value) -> Value:
    args = structs.CreateErrorArgs(address)
    return ffi_new_error(fn, args.code, select(args.message.ne(0), args.message, c_string(fn, "")))


@Procedure
def ffi_read_error(fn: Function, address: Value) -> None:
    args = structs.ErrorArgs(address)
    args.message = args.error + Failure.size
    with fn.when(args.own_size > args.address_of("code") - address):
        args.code = Failure(args.error).code


@Procedure
def ffi_destroy_error(fn: Function, address: Value) -> None:
    ffi_free_error(fn, structs.ErrorArgs(address).error)


def state_of(context: Context, stage: Word) -> State:
    """That of `instantiate` lasts as long as the program, and the others for one call."""
    stage = context.address.fn.index(stage)
    of_call = State.item(context.address + Context.size, stage - int(HandlerStage.PREPARE))
    return State(select(stage.eq(int(HandlerStage.INSTANTIATE)), Site(context.site).state, of_call.address))


def _state_arguments(address: Value) -> tuple[Context, State, StateArgs]:
    """The last gives `type_id` and `state`. A handler from before stages were named means that of `instantiate`."""
    args = StateArgs(address)
    _fail_if(args.own_size < StateArgs.size - WORD, Code.INVALID_ARGUMENT, "the arguments for a state are too short")
    names_stage = args.own_size >= StateArgs.size
    stage = select(names_stage, args.stage, int(HandlerStage.INSTANTIATE))
    _fail_if((stage < 0) | (stage >= int(HandlerStage.EXECUTE)), Code.INVALID_ARGUMENT, "that stage has no state")
    context = Context(args.context)
    return context, state_of(context, stage), StateArgs(select(names_stage, address, address - WORD))


@Procedure
def ffi_set_state(fn: Function, address: Value) -> None:
    context, state, args = _state_arguments(address)
    _fail_if(state.pointer.ne(0), Code.FAILED_PRECONDITION, "the state is already set")
    state.type_number, state.pointer = memory(args.type_id)[0], args.state
    site = Site(context.site)
    with fn.loop(0, site.deleter_count) as number:
        pair = memory(site.deleters) + 2 * number
        with fn.when(pair[0].eq(state.type_number)):
            state.deleter = pair[1]


@Procedure
def ffi_get_state(fn: Function, address: Value) -> None:
    _, state, args = _state_arguments(address)
    unset = "the state is not set: give the stage that makes it to jax.ffi.register_ffi_target"
    _fail_if(state.pointer.eq(0), Code.NOT_FOUND, unset)
    _fail_if(state.type_number.ne(memory(args.type_id)[0]), Code.INVALID_ARGUMENT, "the state has another type")
    args.state = state.pointer


@Procedure
def ffi_free_state(fn: Function, address: Value) -> None:
    state = State(address)
    with fn.when(state.pointer.ne(0) & state.deleter.ne(0)):
        call(fn, state.deleter, state.pointer)


@Procedure
def ffi_schedule(fn: Function, address: Value) -> None:
    args = structs.ScheduleArgs(address)
    queued = tasks.ffi_enqueue(fn, args.function, args.data, Site(Context(args.context).site).threads)
    with fn.when(queued.eq(0), rare=True):
        call(fn, args.function, args.data)


@Procedure
def ffi_count_threads(fn: Function, address: Value) -> None:
    args = QueryArgs(address)
    memory(args.answer)[0] = Site(Context(args.context).site).threads


@Procedure
def ffi_create_future(fn: Function, address: Value) -> Value:
    future = structs.FutureArgs(address).future = call(fn, "calloc", 1, Future.size)
    return select(future.eq(0), _lack_of_memory(fn), 0)


def _complete(future: Future, error: Word) -> None:
    future.error = error
    future.is_ready.store(1)
    system.wake(future.is_ready.address)  # which does not touch the memory, so the waiter may have freed it


@Procedure
def ffi_succeed(fn: Function, address: Value) -> None:
    _complete(Future(structs.FutureArgs(address).future), 0)


@Procedure
def ffi_fail(fn: Function, address: Value) -> None:
    args = structs.FutureArgs(address)
    _complete(Future(args.future), args.error)


@Procedure
def ffi_run_id(fn: Function, address: Value) -> None:
    args = QueryArgs(address)
    number = driver.DriverState(Context(args.context).run).number
    with fn.when(number.load().eq(0)):
        number.swap_if(0, Atomic(symbol(fn, RUN_COUNT_SYMBOL)).add(1))
    args.answer = number.load()


def _of_device(context: Context, field: str) -> Value:
    """A program that runs alone has no link, and is device 0."""
    fn, link = context.address.fn, Link(context.link)
    number = fn.variable(fn.index(0))
    with fn.when(link.address.ne(0)):
        number.set(getattr(link, field))
    return number.get()


def _answer_with_ints(args: QueryArgs, *numbers: Value) -> None:
    for position, number in enumerate(numbers):
        memory(args.address_of("answer"), S32)[position] = number.to(S32)


@Procedure
def ffi_device_ordinal(fn: Function, address: Value) -> None:
    args = QueryArgs(address)
    _answer_with_ints(args, _of_device(Context(args.context), "number"))


@Procedure
def ffi_place_in_grid(fn: Function, address: Value) -> None:
    args = QueryArgs(address)
    context = Context(args.context)
    site = Site(context.site)
    _answer_with_ints(
        args, _of_device(context, "replica"), _of_device(context, "partition"), site.replicas, site.partitions
    )


@Procedure
def ffi_find_extension(fn: Function, address: Value) -> None:
    structs.ExtensionArgs(address).extension = 0


@Procedure
def ffi_custom_options(fn: Function, address: Value) -> None:
    args = QueryArgs(address)
    args.answer = Site(Context(args.context).site).no_attributes


# In the order of XLA_FFI_Api.
TABLE = (
    ffi_create_error, ffi_read_error, ffi_destroy_error,
    *[ffi_refuse] * 4,  # registering a handler, the stream, registering a type, user data
    ffi_set_state, ffi_get_state,
    *[ffi_refuse] * 2,  # the allocator
    ffi_schedule, ffi_count_threads, ffi_create_future, ffi_succeed, ffi_fail, ffi_run_id, ffi_device_ordinal,
    ffi_find_extension, ffi_custom_options, ffi_place_in_grid,
    *[ffi_refuse] * _SPARE_FUNCTIONS,
)  # fmt: skip
