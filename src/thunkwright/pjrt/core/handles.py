"""What the client's handles point to. Python fills in all of these but buffers."""

import numpy as np

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64
from thunkwright.pjrt.api import Status
from thunkwright.runtime.core.language import MUTEX_BYTES, AtomicField, Field, Struct, symbol

PLUGIN_SYMBOL = "thunkwright_plugin"


class Plugin(Struct):
    """It is the client too. It starts with a mutex, which guards `dropped` and each buffer's `outcome`."""

    serve = Field(at=MUTEX_BYTES)  # Python: from a name and two words to a packed error, or no bytes
    dropped = Field()  # the first executable that waits for Python to free it
    attributes = Field()
    attribute_count = Field()
    name = Field()
    name_size = Field()
    version = Field()
    version_size = Field()
    devices = Field()
    device_count = Field()
    memories = Field()
    memory_count = Field()


def plugin(fn: Function) -> Plugin:
    return Plugin(symbol(fn, PLUGIN_SYMBOL))


class Device(Struct):
    """It is its own description."""

    id = Field()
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
    text = Field()
    text_size = Field()
    device = Field()


class Buffer(Struct):
    """Its dimensions follow it. It owns a share of a block of the pool while its outcome is a success."""

    type = Field()
    rank = Field()
    bytes = Field()
    memory = Field()
    block = Field()
    outcome = Field()
    is_deleted = Field()


class Result(Struct):
    """What an executable knows of one of its results."""

    type = Field()
    rank = Field()
    dims = Field()
    bytes = Field()
    memory_kind = Field()


class Loaded(Struct):
    """An executable, whether the client sees it as loaded or not."""

    python_object = Field()  # which holds this, and all that it points to
    owners = AtomicField()
    next_dropped = Field()
    is_deleted = Field()
    plan = Field()  # the runtime's, or null if Python has to run the program
    scratch_bytes = Field()
    parameter_bytes = Field()
    parameter_count = Field()
    donated = Field()
    donated_count = Field()
    results = Field()
    result_count = Field()
    name = Field()
    name_size = Field()
    replicas = Field()
    partitions = Field()
    devices = Field()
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
    """An error, or an event: all work is done before its call returns. The message follows it."""

    status = Field()
    message_size = Field()
    is_allocated = Field()


def pack_outcome(status: int, message: str, is_allocated: bool) -> bytes:
    text = message.encode(errors="replace")
    words = Outcome.pack(status=status, message_size=len(text), is_allocated=is_allocated)
    return np.array(words, np.int64).tobytes() + text


def outcome(fn: Function, status: Status = Status.OK, message: str = "") -> Value:
    """One that is part of the code, and so lasts for ever."""
    return fn.table(np.frombuffer(pack_outcome(status, message, False), np.uint8)).address.to(S64)


def failed(result: Value) -> Value:
    return Outcome(result).status.ne(Status.OK)


def out_of_memory(fn: Function) -> Value:
    return outcome(fn, Status.RESOURCE_EXHAUSTED, "Out of memory: use smaller arrays, or donate arguments")
