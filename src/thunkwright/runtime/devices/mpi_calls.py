"""Native code for messages between processes. It calls the MPI library that mpi4py has loaded."""

from enum import IntEnum

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import S32, S64
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import AtomicField, Field, Procedure, Struct, Word, as_int, call, leave_if
from thunkwright.runtime.devices.links import Exchange, Fault, Link, Message, Pattern
from thunkwright.runtime.devices.rings import pair_number

FUNCTIONS = ("isend", "irecv", "iallgather", "ialltoall", "ibcast", "test", "iprobe", "cancel")

_MOVER_NAP_MICROSECONDS = 500  # each time that it wakes, it takes some 20 from a core that computes
_STATUS_WORDS = 8  # room for any MPI_Status


class Tag(IntEnum):
    UNUSED = 0
    PARCEL = 1  # of Python's
    GREETING = 2  # before a group makes its communicator
    FIRST_OF_EXCHANGES = 3


class Mpi(Struct):
    """The process's one connection. It ends with the address of each of `FUNCTIONS`."""

    communicator = Field()
    byte_type = Field()
    any_source = Field()
    tag_count = Field()  # that exchanges can have
    is_claimed = AtomicField()  # by a run
    is_out_of_step = AtomicField()  # a run has failed, and the other ranks cannot know how far it came
    is_closing = AtomicField()
    is_moving = AtomicField()  # the thread in `keep_moving` may be within MPI
    in_flight = AtomicField()  # collectives between their start and their done
    isend = Field()
    irecv = Field()
    iallgather = Field()
    ialltoall = Field()
    ibcast = Field()
    test = Field()
    iprobe = Field()
    cancel = Field()


class Group(Struct):
    """One that a device has joined."""

    next = Field()
    group_key = Field()
    has_communicator = Field()  # which needs each member in a process of its own
    communicator = Field()


def _call_mpi(link: Link, function: Value, *arguments: Word) -> None:
    fn = function.fn
    with fn.when(as_int(call(fn, function, *arguments)).ne(0), rare=True):
        link.fault = Fault.MPI


def post(link: Link, message: Message) -> None:
    """A tag names the exchange as well as it can, and the two devices exactly."""
    mpi, pairs = Mpi(link.mpi), link.slot_count * link.slot_count
    tag = Exchange(message.exchange).tag % (mpi.tag_count / pairs) * pairs + pair_number(link, message)
    envelope = link.place_of(message.peer).rank, tag + int(Tag.FIRST_OF_EXCHANGES), mpi.communicator
    message.advance = advance_in_mpi.address(link.address.fn)
    function = select(message.is_send.ne(0), mpi.isend, mpi.irecv)
    _call_mpi(link, function, message.data, message.bytes, mpi.byte_type, *envelope, message.address_of("request"))


def post_collective(link: Link, message: Message, group: Group, operand: Value, is_root: Value) -> None:
    """The message has the result and the size of a piece. MPI only moves the bytes, so it never reorders a sum."""
    fn, mpi, pattern = operand.fn, Mpi(link.mpi), Exchange(message.exchange).pattern
    result, ending = (message.data, message.bytes, mpi.byte_type), (group.communicator, message.address_of("request"))
    message.advance = advance_in_mpi.address(fn)
    with fn.when(pattern.ne(Pattern.BROADCAST)):
        function = select(pattern.eq(Pattern.GATHER), mpi.iallgather, mpi.ialltoall)
        _call_mpi(link, function, operand, message.bytes, mpi.byte_type, *result, *ending)
    with fn.when(pattern.eq(Pattern.BROADCAST)):
        with fn.when(is_root):
            call(fn, "memcpy", message.data, operand, message.bytes)
        root = 0
        _call_mpi(link, mpi.ibcast, *result, root, *ending)


@Procedure
def advance_in_mpi(fn: Function, address: Value, message: Value) -> Value:
    """Not zero once the message is finished."""
    link, flag, status = Link(address), fn.stack(S32, 1), fn.stack(S64, _STATUS_WORDS)
    flag[0] = 0
    _call_mpi(link, Mpi(link.mpi).test, Message(message).address_of("request"), flag.address, status.address)
    return (flag[0].ne(0) & link.fault.eq(0)).to(S64)


@Procedure
def claim(fn: Function, address: Value) -> Value:
    """Not zero if a run may begin. It then has to clear `is_claimed` when it ends."""
    leave_if(Mpi(address).is_out_of_step.load().ne(0))
    return Mpi(address).is_claimed.swap_if(0, 1)


@Procedure
def keep_moving(fn: Function, address: Value) -> None:
    """A thread's whole life. MPI only moves data during its calls, and a kernel may run for long."""
    mpi, flag, status = Mpi(address), fn.stack(S32, 1), fn.stack(S64, _STATUS_WORDS)
    with fn.repeat():
        system.sleep_while(mpi.in_flight.address, fn.index(0))
        call(fn, "usleep", _MOVER_NAP_MICROSECONDS)
        mpi.is_moving.add(1)
        has_ended = mpi.is_out_of_step.load().ne(0) | mpi.is_closing.load().ne(0)
        with fn.when(~has_ended):  # a probe that finds nothing has looked at the network
            call(fn, mpi.iprobe, mpi.any_source, Tag.UNUSED, mpi.communicator, flag.address, status.address)
        mpi.is_moving.add(-1)
        leave_if(has_ended)
