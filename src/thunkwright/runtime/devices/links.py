"""What native code knows of a device and of a collective, and how a kernel finds the device that it runs on."""

import ctypes
from enum import IntEnum

from thunkwright.codegen.function import Function
from thunkwright.codegen.native import symbols
from thunkwright.codegen.values import Value
from thunkwright.runtime.core.language import AtomicField, Field, Struct, call, memory, symbol

MOST_DEVICES = 1024  # in one process
THIS_PROCESS = -1  # in place of a rank
WHOLE_GROUP = -1  # in place of a peer
WATCH_SECONDS = 0.02


class Fault(IntEnum):
    NONE = 0
    MISMATCH = 1
    MPI = 2
    MEMORY = 3
    NOT_SHARED = 4  # a reduction that needs shared memory has a member in another process


class Pattern(IntEnum):
    """Who sends what to whom within a group."""

    GATHER = 0
    ALL_TO_ALL = 1
    BROADCAST = 2
    PERMUTE = 3
    ALL_REDUCE = 4  # these two are only for shared memory
    REDUCE_SCATTER = 5


class Exchange(Struct):
    """A constant that describes one collective. Its `Flow`s follow it."""

    tag = Field()
    label = Field()  # the position of a C string, in bytes from the start
    pattern = Field()
    flow_count = Field()


class Flow(Struct):
    """One operand and its result. Source j fills piece j of the result. With no source, the result is zeros."""

    operand = Field()  # these two number the kernel's arguments
    result = Field()
    piece_bytes = Field()
    stride = Field()  # between what goes to one target and to the next


class Role(Struct):
    """A device's part in a collective. A table has one for each device, and after them the members of each group."""

    members = Field()  # their position, in bytes from the start of the table
    member_count = Field()  # zero in a permute, which has no groups
    group_key = Field()  # a hash of the members
    position = Field()  # of the device among them
    first_target = Field()  # it sends to one run of the members, and receives from another
    target_count = Field()
    first_source = Field()
    source_count = Field()


class Place(Struct):
    """Where a device is."""

    rank = Field()
    slot = Field()  # its position among the devices that the program has in that process


class Link(Struct, alignment=128):
    """One device's end of things."""

    number = Field()
    replica = Field()
    partition = Field()
    devices = Field()
    places = Field()  # of each device
    slot_count = Field()  # the most devices that the program has in one process
    pairs = Field()  # a `Pair` for each source and target in this process
    mpi = Field()  # null unless messages may leave the process
    groups = Field()  # the first that the device has joined
    largest_message = Field()
    first = Field()  # of the unfinished messages, in order
    last = Field()
    watch = Field()  # Python: called now and then during a wait, which it can end by raising or by setting `stopped`
    join = Field()  # Python, likewise: puts the group for `role` first among `groups`
    stopped = AtomicField()
    busy = AtomicField()  # not zero while messages may move, which they do not begin to once `stopped` is set
    has_finished = Field()  # from here on, they are for Python to read
    idle_since = Field()
    awaited = Field()
    fault = Field()
    other_exchange = Field()  # that the peer has posted, in a mismatch
    exchange = Field()  # these three are for `join`
    roles = Field()
    role = Field()

    def place_of(self, device: Value) -> Place:
        return Place.item(self.places, device)


class Message(Struct):
    """To or from one peer, or else one of MPI's collectives."""

    next = Field()
    exchange = Field()
    is_send = Field()
    peer = Field()
    data = Field()
    bytes = Field()
    pair = Field()  # null if MPI carries it
    turn = Field()  # its number among the messages of its pair
    request = Field()  # MPI's
    advance = Field()  # the procedure that does what can be done without waiting. It gives zero until all is done
    result = Field()  # the rest is for reductions in shared memory: where the share goes
    fold = Field()
    member_count = Field()


_KEY_SYMBOL = "current_link.key"
_libc = ctypes.CDLL(None)
_libc.pthread_setspecific.argtypes = ctypes.c_ulong, ctypes.c_void_p
thread_key = ctypes.c_ulong()  # as wide as macOS has it
_libc.pthread_key_create(ctypes.byref(thread_key), None)


def current_link(fn: Function) -> Value:
    """The link that `bind` gave to the running thread, or null."""
    return call(fn, "pthread_getspecific", memory(symbol(fn, _KEY_SYMBOL))[0])


def bind(link_address: int) -> None:
    """Make the kernels that this thread runs use a link."""
    _libc.pthread_setspecific(thread_key, link_address)


symbols.provide(_KEY_SYMBOL, lambda name: ctypes.addressof(thread_key))
