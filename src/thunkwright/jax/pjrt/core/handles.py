"""What the client's handles point to. Python fills in those that last, and native code the buffers and events."""

from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64
from thunkwright.jax.pjrt.api import Status
from thunkwright.runtime.core.language import (
    WORD,
    AtomicField,
    Field,
    Procedure,
    Struct,
    Word,
    call,
    leave_if,
    memory,
    symbol,
)
from thunkwright.runtime.core.mutexes import holding

PLUGIN_SYMBOL = "thunkwright_plugin"
LANES = 64

_Record = TypeVar("_Record", bound=Struct)


class Plugin(Struct):
    """It is the client too. It starts with the one mutex, under which nothing may call the client or Python."""

    mutex = Field()
    serve = Field()  # Python: from a name and two words to a packed error, or no bytes
    dropped = Field()  # the first executable that waits for Python to free it
    attributes = Field()
    attribute_count = Field()
    name = Field()
    name_size = Field()
    version = Field()
    version_size = Field()
    process = Field()
    devices = Field()  # of all processes, by id
    device_count = Field()
    own_devices = Field()
    own_device_count = Field()
    memories = Field()
    memory_count = Field()
    row_major = Field()  # the `Order` for each of the usual ranks
    row_major_count = Field()
    ready = Field()  # an event that has succeeded, and lasts for ever
    lanes = Field()
    first_runnable = Field()  # of the queued calls whose arguments are ready
    last_runnable = Field()
    idle_executors = Field()  # less those that a runnable call has been promised to
    promises = AtomicField()  # idle executors sleep on this
    completions = AtomicField()  # callers that wait for an event sleep on this
    sleeping_callers = AtomicField()
    is_closing = Field()
    first_running = Field()  # of the queued calls that have started
    room_for_forms = Field()  # the bytes of packed weights that may still be kept


def plugin(fn: Function) -> Plugin:
    return Plugin(symbol(fn, PLUGIN_SYMBOL))


def locked(fn: Function) -> AbstractContextManager[None]:
    return holding(plugin(fn).address)


@Procedure
def allocate(fn: Function, size: Value) -> Value:
    """Zeros, for a small record. The client's own fail at the same moment, and end the process as this does."""
    address = call(fn, "calloc", size, 1)
    with fn.when(address.eq(0), rare=True):
        call(fn, "abort")
    return address


def new(fn: Function, kind: type[_Record], extra_words: Word = 0) -> _Record:
    return kind(allocate(fn, kind.size + extra_words * WORD))


class Device(Struct):
    """It is its own description."""

    id = Field()
    process = Field()
    local_id = Field()  # its position among the devices of its process
    label = Field()
    label_size = Field()
    text = Field()
    text_size = Field()
    memories = Field()
    memory_count = Field()
    default_memory = Field()


class Memory(Struct):
    functions = Field()  # the client looks here for a table of them
    id = Field()
    kind = Field()
    kind_size = Field()
    kind_id = Field()
    label = Field()
    label_size = Field()
    text = Field()
    text_size = Field()
    device = Field()


class Order(Struct):
    """A layout. Python makes one of each, and they last for ever."""

    text = Field()
    text_size = Field()
    minor_to_major = Field()


class Event(Struct):
    owners = AtomicField()
    outcome = AtomicField()  # null until it has happened
    waiters = Field()
    call = Field()  # the queued call that it is the end of, until then
    is_awaited = Field()  # the client has asked for it, through a buffer
    wanted = Field()  # how many of its buffers have users


class DeviceBuffer(Struct):
    """Its dimensions follow it.

    Its users are those that need its data: the client until it deletes or donates the buffer, views, and the calls
    and copies that have yet to read it. Its owners need the record: the client's handle, its producer, and the users
    as one.
    """

    type = Field()
    rank = Field()
    bytes = Field()
    memory = Field()
    order = Field()  # null for row-major
    data = Field()  # a share of a block of the pool, unless it is borrowed. A queued call leaves it null until it runs
    event = Field()  # after which the data is there, or never will be
    is_deleted = Field()
    users = AtomicField()
    owners = AtomicField()
    is_borrowed = Field()
    give_back = Field()  # null, or the lender's `give_back(data, lender)`
    lender = Field()
    forms = Field()  # the first of its packed forms
    views = Field()  # how many outsiders have the data's address
    exposures = Field()  # how many have ever had it

    @property
    def dims(self) -> Value:
        return self.address + DeviceBuffer.size


class Lane(Struct):
    """The queued calls of a thread to a device run in order. Several threads and devices may share a lane."""

    latest = Field()  # the event of the last call, or null
    length = AtomicField()


class Call(Struct):
    """The buffers of its arguments on each device follow it, and then those of its results."""

    loaded = Field()
    argument_count = Field()  # on all devices
    result_count = Field()
    context = Field()  # null, or a word that points to the client's `HostCallbacks`. A queued call has none
    event = Field()
    lane = Field()  # null if the call is not queued
    blockers = AtomicField()  # how many events it still waits for
    next = Field()  # among the runnable calls, and then among the running ones
    holds_arguments = Field()  # it is one of their users
    has_started = Field()
    is_cancelled = Field()
    run = Field()  # the first device's `DriverState`, while it runs natively

    def argument(self, number: Word) -> DeviceBuffer:
        return DeviceBuffer(memory(self.address + Call.size)[number])

    def result(self, number: Word) -> DeviceBuffer:
        return self.argument(self.argument_count + number)

    def set_buffer(self, position: Word, buffer: Value) -> None:
        memory(self.address + Call.size)[position] = buffer


class Result(Struct):
    """What an executable knows of one of its results."""

    type = Field()
    rank = Field()
    dims = Field()
    bytes = Field()
    memory_kind = Field()
    order = Field()


class Loaded(Struct):
    """An executable, whether the client sees it as loaded or not."""

    python_object = Field()  # which holds this, and all that it points to
    owners = AtomicField()
    next_dropped = Field()
    is_deleted = Field()
    plan = Field()  # the runtime's, or null if Python has to run the program
    is_pure = Field()  # it only gives results, so it may run late, on another thread, or not at all
    shelf = Field()  # of the clusters that run it, if it has a plan and is for several devices
    last_nanoseconds = Field()  # that a run took
    scratch_bytes = Field()  # for each device
    parameter_bytes = Field()
    parameter_orders = Field()
    parameter_count = Field()
    packings = Field()  # each makes one more parameter, after those of the client
    packing_count = Field()
    donated = Field()
    donated_count = Field()
    results = Field()
    result_count = Field()
    name = Field()
    name_size = Field()
    replicas = Field()
    partitions = Field()
    devices = Field()  # those of this process
    device_count = Field()
    logical_ids = Field()
    assignment = Field()
    assignment_size = Field()
    result_types = Field()
    result_dims = Field()
    result_ranks = Field()
    result_kinds = Field()
    result_kind_sizes = Field()


class Outcome(Struct):
    """A success, or an error. The message follows it."""

    status = Field()
    message_size = Field()
    owners = AtomicField()  # zero for one that lasts for ever


def pack_outcome(status: int, message: str, owners: int) -> bytes:
    text = message.encode(errors="replace")
    words = Outcome.pack(status=status, message_size=len(text), owners=owners)
    return np.array(words, np.int64).tobytes() + text


def outcome(fn: Function, status: Status = Status.OK, message: str = "") -> Value:
    """One that is part of the code."""
    return fn.table(np.frombuffer(pack_outcome(status, message, 0), np.uint8)).address.to(S64)


@Procedure
def share_error(fn: Function, result: Value) -> Value:
    """Null for a success. Otherwise the error, which the caller then has to release."""
    leave_if(Outcome(result).status.eq(Status.OK))
    with fn.when(Outcome(result).owners.load().ne(0)):
        Outcome(result).owners.add(1)
    return result


@Procedure
def release_error(fn: Function, error: Value) -> None:
    leave_if(error.eq(0))
    with fn.when(Outcome(error).owners.load().ne(0)), fn.when(Outcome(error).owners.add(-1).eq(0)):
        call(fn, "free", error)


def out_of_memory(fn: Function) -> Value:
    return outcome(fn, Status.RESOURCE_EXHAUSTED, "Out of memory: use smaller arrays, or donate arguments")


def cancellation(fn: Function) -> Value:
    return outcome(fn, Status.CANCELLED, "the computation was interrupted")
