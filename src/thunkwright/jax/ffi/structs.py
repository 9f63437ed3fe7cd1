"""The structs that a handler sees, as `xla/ffi/api/c_api.h` lays them out, and those that are ours alone."""

from enum import IntEnum

from thunkwright.ir.dtypes import S32
from thunkwright.runtime.core.language import WORD, AtomicField, Field, Struct

VERSION = 0 | 6 << 32  # major and minor, as one word
HEADER = 2 * WORD  # most structs start with their size and a list of extensions
BUFFER_KIND = 1

# The FFI numbers types as XLA does, and PJRT does not.
TYPE_CODES = {
    "pred": 1, "s8": 2, "s16": 3, "s32": 4, "s64": 5, "u8": 6, "u16": 7, "u32": 8, "u64": 9, "f16": 10, "f32": 11,
    "f64": 12, "c64": 15, "bf16": 16, "token": 17, "c128": 18, "f8e5m2": 19, "f8e4m3fn": 20, "f8e4m3b11fnuz": 23,
    "f8e5m2fnuz": 24, "f8e4m3fnuz": 25, "f8e4m3": 28, "f8e3m4": 29, "f8e8m0fnu": 33,
}  # fmt: skip


class HandlerStage(IntEnum):
    INSTANTIATE = 0
    PREPARE = 1
    INITIALIZE = 2
    EXECUTE = 3


class AttributeKind(IntEnum):
    ARRAY = 1
    DICTIONARY = 2
    SCALAR = 3
    STRING = 4


class Code(IntEnum):
    """Those that we give ourselves."""

    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13


class FfiBuffer(Struct):
    own_size = Field()
    dtype = Field(at=HEADER)
    data = Field()
    rank = Field()
    dims = Field()


class Buffers(Struct):
    own_size = Field()
    count = Field(at=HEADER)
    kinds = Field()
    items = Field()


class Attributes(Struct):
    """In the order of their names."""

    own_size = Field()
    count = Field(at=HEADER)
    kinds = Field()
    names = Field()
    items = Field()


class CallFrame(Struct):
    own_size = Field()  # up to `future`
    api = Field(at=HEADER)
    context = Field()
    stage = Field()
    operands = Field()  # these three lie in place
    results = Field(at=5 * WORD + Buffers.size)
    attributes = Field(at=5 * WORD + 2 * Buffers.size)
    future = Field(at=5 * WORD + 2 * Buffers.size + Attributes.size)


# The arguments of what a handler calls


class CreateErrorArgs(Struct):
    message = Field(at=HEADER)
    code = Field(dtype=S32)


class ErrorArgs(Struct):
    own_size = Field()
    error = Field(at=HEADER)
    message = Field()
    code = Field(dtype=S32)  # from version 0.4


class StateArgs(Struct):
    own_size = Field()
    context = Field(at=HEADER)
    stage = Field(dtype=S32)  # from version 0.3. Without it, the rest moves up
    type_id = Field()
    state = Field()


class FutureArgs(Struct):
    future = Field(at=HEADER)
    error = Field()


class ScheduleArgs(Struct):
    context = Field(at=HEADER)
    function = Field()
    data = Field()


class QueryArgs(Struct):
    context = Field(at=HEADER)
    answer = Field()


class ExtensionArgs(Struct):
    extension = Field(at=HEADER + 2 * WORD)


# Ours


class Failure(Struct):
    """A handler's error. Its message follows it."""

    code = Field()
    is_allocated = Field()


class Future(Struct):
    is_ready = AtomicField()
    error = Field()


class State(Struct):
    type_number = Field()
    pointer = Field()
    deleter = Field()


class Site(Struct):
    """One call in one loaded program."""

    run = Field()  # kernels call this
    stages = Field()  # the handler's function for each, or null
    frame = Field()  # each call starts from a copy of this
    buffers = Field()  # and of these: the operands, then the results
    sources = Field()  # for each buffer, which of the kernel's arguments holds its data
    operand_count = Field()
    buffer_count = Field()
    state = Field()  # the address of the one that `instantiate` makes
    deleters = Field()  # pairs of a type's number and its deleter
    deleter_count = Field()
    no_attributes = Field()
    threads = Field()
    replicas = Field()
    partitions = Field()
    failure_prefix = Field()
    gives_tuple = Field()  # the rest is for an untyped handler
    config = Field()  # null if it takes none
    config_size = Field()


class Context(Struct):
    """One call. The states of `prepare` and `initialize` follow it."""

    site = Field()
    run = Field()
    link = Field()  # of the device, since a task of the handler runs on another thread
