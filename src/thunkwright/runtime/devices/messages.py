"""Native code that moves the bytes of collectives, between threads or through MPI.

Every collective is a set of messages between pairs of devices. `start` posts them and `finish` waits for them. The
messages from one device to another match in the order of posting, which is the same everywhere since all run one
schedule. Reductions are ordinary kernels, so this code knows no element types.
"""

import ctypes
import functools
from collections.abc import Callable
from enum import IntEnum

from thunkwright.codegen.function import Function
from thunkwright.codegen.native import jit, symbols
from thunkwright.codegen.native.linker import Library
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir.dtypes import S32, S64, U32
from thunkwright.runtime.core import processor, system
from thunkwright.runtime.core.driver import DriverState
from thunkwright.runtime.core.language import (
    WORD,
    AtomicField,
    Field,
    Procedure,
    Struct,
    Word,
    as_int,
    call,
    leave_if,
    memory,
    symbol,
)
from thunkwright.target import find_target

SYMBOL_PREFIX = "devices."
TAGS = 32767  # MPI promises no more. This one itself is left to Python
LARGEST_MESSAGE = 1 << 30  # MPI counts in an `int`
WATCH_SECONDS = 0.02

_RING = 64
_SPIN_NS = 20_000  # before a waiting device lets others have its core
_YIELD_NS = 1_000_000  # before it naps
_NAP_MICROSECONDS = 50
_MOVER_NAP_MICROSECONDS = 500  # each time that it wakes, it takes some 20 from a core that computes
_STATUS_WORDS = 8  # room for any MPI_Status


class Fault(IntEnum):
    NONE = 0
    MISMATCH = 1
    MPI = 2
    MEMORY = 3


class Exchange(Struct):
    """A constant that describes one collective. Positions in it are counted in bytes from its start."""

    tag = Field()
    label = Field()  # the position of a C string
    flows = Field()
    flow_count = Field()
    peers = Field()  # the position of two `Peers` for each device: its targets and its sources


class Peers(Struct):
    members = Field()
    count = Field()


class Flow(Struct):
    """One operand and its result. Source j fills piece j of the result. With no source, the result is zeros."""

    operand = Field()  # these two number the kernel's arguments
    result = Field()
    piece_bytes = Field()
    stride = Field()  # between what goes to one target and to the next


class Link(Struct, alignment=128):
    """One device's end of things."""

    number = Field()
    replica = Field()
    partition = Field()
    devices = Field()
    pairs = Field()  # in one process: a `Pair` for each source and target
    largest_message = Field()
    first = Field()  # of the unfinished messages, in order
    last = Field()
    watch = Field()  # Python: called now and then during a wait, which it can end by raising
    stopped = AtomicField()
    busy = AtomicField()  # not zero while messages may move, which they do not begin to once `stopped` is set
    in_flight = AtomicField()  # collectives between their start and their done
    idle_since = Field()  # these four are for `watch`
    awaited = Field()
    fault = Field()
    other_exchange = Field()  # that the peer has posted, in a mismatch
    communicator = Field()  # the rest is MPI's
    byte_type = Field()
    any_source = Field()
    isend = Field()
    irecv = Field()
    test = Field()
    iprobe = Field()
    cancel = Field()


class Message(Struct):
    next = Field()
    exchange = Field()
    is_send = Field()
    peer = Field()
    data = Field()
    bytes = Field()
    turn = Field()  # its number among the messages of its pair, or else its MPI_Request


class Pair(Struct, alignment=128):
    """A ring of the sends that one thread offers to another, which copies from them."""

    offered = AtomicField()
    sends = Field()
    taken = AtomicField(at=128)
    receives = Field()
    ring = Field(at=256)
    ring_end = Field(at=256 + (_RING - 1) * WORD)

    def place(self, turn: Value) -> Value:
        return self.address + (Pair.words["ring"] + (turn & (_RING - 1))) * WORD


def _pair(link: Link, message: Message) -> Pair:
    me, peer, is_send = link.number, message.peer, message.is_send.ne(0)
    return Pair.item(link.pairs, select(is_send, me * link.devices + peer, peer * link.devices + me))


def _request(message: Message) -> Value:
    return message.address + Message.words["turn"] * WORD


def _call_mpi(link: Link, function: Value, *arguments: Word) -> None:
    fn = function.fn
    with fn.when(as_int(call(fn, function, *arguments)).ne(0), rare=True):
        link.fault = Fault.MPI


@Procedure
def post(fn: Function, address: Value, exchange: Value, is_send: Value, peer: Value, data: Value, size: Value) -> None:
    link = Link(address)
    with fn.loop(0, size, link.largest_message) as offset:
        message = Message(call(fn, "calloc", 1, Message.size))
        with fn.when(message.address.eq(0), rare=True):
            link.fault = Fault.MEMORY
            fn.leave(fn.index(0))
        message.exchange, message.is_send, message.peer = exchange, is_send, peer
        message.data, message.bytes = data + offset, intrinsic("smin", size - offset, link.largest_message)
        memory(select(link.first.eq(0), address + Link.words["first"] * WORD, link.last))[0] = message.address
        link.last = message.address
        with fn.when(link.pairs.ne(0)):
            counter = memory(_pair(link, message).address)
            position = select(is_send.ne(0), fn.index(Pair.words["sends"]), Pair.words["receives"])
            message.turn = counter[position]
            counter[position] = message.turn + 1
        with fn.when(link.pairs.eq(0)):
            what = message.data, message.bytes, link.byte_type, peer, Exchange(exchange).tag, link.communicator
            _call_mpi(link, select(is_send.ne(0), link.isend, link.irecv), *what, _request(message))


@Procedure
def advance(fn: Function, address: Value, message_address: Value) -> Word:
    """Do what can be done for a message without waiting. Not zero once it is finished."""
    link, message = Link(address), Message(message_address)
    with fn.when(link.pairs.eq(0)):
        flag, status = fn.stack(S32, 1), fn.stack(S64, _STATUS_WORDS)
        flag[0] = 0
        _call_mpi(link, link.test, _request(message), flag.address, status.address)
        fn.leave((flag[0].ne(0) & link.fault.eq(0)).to(S64))
    pair, turn = _pair(link, message), message.turn
    with fn.when(message.is_send.ne(0)):
        with fn.when(pair.offered.load().eq(turn) & (turn - pair.taken.load() < _RING)):
            memory(pair.place(turn))[0] = message_address
            pair.offered.store(turn + 1)
            link.idle_since = 0
        fn.leave((pair.taken.load() > turn).to(S64))
    leave_if(pair.taken.load().ne(turn) | (pair.offered.load() <= turn))
    sent = Message(memory(pair.place(turn))[0])
    with fn.when(sent.exchange.ne(message.exchange), rare=True):
        link.fault, link.awaited, link.other_exchange = Fault.MISMATCH, message_address, sent.exchange
        fn.leave(fn.index(0))
    call(fn, "memcpy", message.data, sent.data, message.bytes)
    pair.taken.store(turn + 1)
    return 1


@Procedure
def progress(fn: Function, address: Value, exchange: Value) -> Value:
    """Advance every message. Returns one of `exchange` that is still unfinished, or null."""
    link = Link(address)
    place, unfinished = fn.variable(address + Link.words["first"] * WORD), fn.variable(fn.index(0))
    link.busy.add(1)
    with fn.repeat() as stop_if:
        message, finished = Message(memory(place.get())[0]), fn.variable(fn.index(0))
        stop_if(message.address.eq(0))
        with fn.when(link.stopped.load().eq(0) & link.fault.eq(0)):
            finished.set(advance(fn, address, message.address))
        with fn.when(finished.get().eq(0)):
            is_first = unfinished.get().eq(0) & message.exchange.eq(exchange)
            unfinished.set(select(is_first, message.address, unfinished.get()))
            place.set(message.address)
        with fn.when(finished.get().ne(0)):
            memory(place.get())[0] = message.next
            call(fn, "free", message.address)
            link.idle_since = 0
    link.last = place.get()
    link.busy.add(-1)
    return unfinished.get()


@Procedure
def start(fn: Function, address: Value, arguments: Value, overlaps: Value) -> None:
    """Argument 0 is an `Exchange`. With `overlaps`, kernels will run before `finish` does."""
    link, buffers = Link(address), memory(arguments)
    exchange = Exchange(buffers[0])
    targets, sources = (Peers.item(exchange.address + exchange.peers, 2 * link.number + side) for side in (0, 1))
    with fn.loop(0, exchange.flow_count) as number:
        flow = Flow.item(exchange.address + exchange.flows, number)
        size, operand, result = flow.piece_bytes, buffers[flow.operand], buffers[flow.result]
        with fn.when(sources.count.eq(0)):
            call(fn, "memset", result, 0, size)
        for is_send, peers, data, stride in ((0, sources, result, size), (1, targets, operand, flow.stride)):
            with fn.loop(0, peers.count) as turn:
                j = (turn + link.number) % peers.count  # so that not all begin with the same device
                peer = memory(exchange.address + peers.members)[j]
                post(fn, address, exchange.address, is_send, peer, data + j * stride, size)
    with fn.when(overlaps.ne(0)):
        progress(fn, address, 0)
        with fn.when(link.in_flight.add(1).eq(1) & link.pairs.eq(0)):
            system.wake(link.in_flight.address)


@Procedure
def finish(fn: Function, address: Value, arguments: Value, overlaps: Value, run_address: Value) -> None:
    link, run, next_watch = Link(address), DriverState(run_address), fn.variable(fn.index(0))
    with fn.when(overlaps.ne(0)):
        link.in_flight.add(-1)
    link.idle_since = 0
    with fn.repeat():
        awaited = progress(fn, address, memory(arguments)[0])
        leave_if(awaited.eq(0) & link.fault.eq(0))
        now = system.nanoseconds(fn)
        with fn.when(link.idle_since.eq(0)):
            link.idle_since = now
            next_watch.set(now + int(WATCH_SECONDS * 1e9))
        with fn.when((now > next_watch.get()) | link.fault.ne(0) | link.stopped.load().ne(0), rare=True):
            link.awaited = select(link.fault.eq(Fault.MISMATCH), link.awaited, awaited)
            _call_python(run, link.watch)
            leave_if(run.stopped.ne(0))
            next_watch.set(system.nanoseconds(fn) + int(WATCH_SECONDS * 1e9))
        idle = now - link.idle_since
        processor.relax(fn)
        with fn.when((idle > _SPIN_NS) & (idle <= _YIELD_NS)):
            system.yield_core(fn)
        with fn.when(idle > _YIELD_NS):
            call(fn, "usleep", _NAP_MICROSECONDS)


def _call_python(run: DriverState, function: Value) -> None:
    """If it raises, the run ends with that exception."""
    fn = function.fn
    processor.swap_float_mode(run.callers_float_mode)
    call(fn, "PyEval_RestoreThread", run.python_thread)
    result = call(fn, "PyObject_CallNoArgs", function)
    run.stopped = result.eq(0)
    call(fn, "Py_DecRef", result)
    run.python_thread = call(fn, "PyEval_SaveThread")
    processor.swap_float_mode(run.float_mode)


@Procedure
def keep_moving(fn: Function, address: Value) -> None:
    """A thread's whole life. MPI only moves data during its calls, and a kernel may run for long."""
    link, flag, status = Link(address), fn.stack(S32, 1), fn.stack(S64, _STATUS_WORDS)
    with fn.repeat():
        system.sleep_while(link.in_flight.address, fn.index(0))
        call(fn, "usleep", _MOVER_NAP_MICROSECONDS)
        link.busy.add(1)
        with fn.when(link.stopped.load().eq(0)):  # nothing has tag 0, so the probe always looks at the network
            call(fn, link.iprobe, link.any_source, 0, link.communicator, flag.address, status.address)
        link.busy.add(-1)
        leave_if(link.stopped.load().ne(0))


@Procedure
def abandon(fn: Function, address: Value) -> None:
    """After a failure, forget the unfinished messages, since their buffers are about to go."""
    link = Link(address)
    with fn.repeat() as stop_if:
        message = Message(link.first)
        stop_if(message.address.eq(0))
        with fn.when(link.pairs.eq(0) & message.is_send.eq(0) & link.fault.eq(0)):
            call(fn, link.cancel, _request(message))
        link.first = message.next
        call(fn, "free", message.address)


_EXPORTS = (start, finish, keep_moving, abandon)
_libc = ctypes.CDLL(None)
_libc.pthread_setspecific.argtypes = ctypes.c_ulong, ctypes.c_void_p
_link_key = ctypes.c_ulong()  # as wide as macOS has it
_libc.pthread_key_create(ctypes.byref(_link_key), None)
LINK_KEY_SYMBOL = SYMBOL_PREFIX + "link_key"


def current_link(fn: Function) -> Value:
    """The link that `bind` gave to the running thread, or null."""
    return call(fn, "pthread_getspecific", memory(symbol(fn, LINK_KEY_SYMBOL), U32)[0])


def bind(link_address: int) -> None:
    """Make the kernels that this thread runs use a link."""
    _libc.pthread_setspecific(_link_key, link_address)


@functools.cache
def _library() -> Library:
    anchor = Function("thunkwright_messages", [], find_target())
    names = [anchor.use(procedure.routine) for procedure in _EXPORTS]
    library = Library(jit.build([anchor], anchor.target, shares_routines=False), names, {})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # threads may still be in it when Python exits
    return library


def from_python(procedure: Procedure) -> Callable[[int], object]:
    """It runs without the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(_library()[procedure.routine.name])


def _resolve(name: str) -> int:
    return ctypes.addressof(_link_key) if name == LINK_KEY_SYMBOL else _library()[name.removeprefix(SYMBOL_PREFIX)]


symbols.provide(SYMBOL_PREFIX, _resolve)
