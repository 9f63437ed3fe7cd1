"""Native code that moves the bytes of collectives.

`start` posts a collective's messages, and `finish` waits for them. A group with each member in a process of its own
uses one of MPI's collectives. In any other, each member sends to each. The messages from one device to another match in
the order of posting, which is the same everywhere since all run one schedule. Reductions are ordinary kernels, so this
code knows no element types.
"""

import ctypes
import functools
from collections.abc import Callable

from thunkwright.codegen.function import Function
from thunkwright.codegen.native import jit, symbols
from thunkwright.codegen.native.linker import Library
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.runtime.core import driver, processor, system
from thunkwright.runtime.core.driver import DriverState
from thunkwright.runtime.core.language import Procedure, as_int, c_string, call, leave_if, memory
from thunkwright.runtime.devices import mpi_calls, rings, sums
from thunkwright.runtime.devices.links import (
    THIS_PROCESS,
    WATCH_SECONDS,
    WHOLE_GROUP,
    Exchange,
    Fault,
    Flow,
    Link,
    Message,
    Pattern,
    Role,
)
from thunkwright.runtime.devices.mpi_calls import Group, Mpi
from thunkwright.target import find_target

SYMBOL_PREFIX = "devices."
LARGEST_MESSAGE = 1 << 30  # MPI counts in an `int`
EXCHANGE_ARGUMENT, ROLES_ARGUMENT, FIRST_OPERAND = range(3)  # of a collective's kernel

_SPIN_NS = 20_000  # before a waiting device lets others have its core
_YIELD_NS = 1_000_000  # before it naps
_NAP_MICROSECONDS = 50


@Procedure
def new_message(fn: Function, address: Value, exchange: Value, peer: Value, data: Value, size: Value) -> Value:
    """It is the link's last. Null without memory."""
    link, message = Link(address), Message(call(fn, "calloc", 1, Message.size))
    with fn.when(message.address.eq(0), rare=True):
        link.fault = Fault.MEMORY
        fn.leave(fn.index(0))
    message.exchange, message.peer, message.data, message.bytes = exchange, peer, data, size
    memory(select(link.first.eq(0), link.address_of("first"), link.last))[0] = message.address
    link.last = message.address
    return message.address


@Procedure
def post(fn: Function, address: Value, exchange: Value, is_send: Value, peer: Value, data: Value, size: Value) -> Value:
    """Gives the message, or null."""
    link, message = Link(address), Message(new_message(fn, address, exchange, peer, data, size))
    leave_if(message.address.eq(0))
    message.is_send = is_send
    is_near = link.place_of(peer).rank.eq(THIS_PROCESS)
    with fn.when(is_near):
        rings.post(link, message)
    with fn.when(~is_near):
        mpi_calls.post(link, message)
    return message.address


@Procedure
def post_between_peers(fn: Function, address: Value, arguments: Value, flow_address: Value) -> None:
    link, buffers, flow = Link(address), memory(arguments), Flow(flow_address)
    role, size = _role(link, arguments), flow.piece_bytes
    members = memory(buffers[ROLES_ARGUMENT] + role.members)
    with fn.when(role.source_count.eq(0)):
        call(fn, "memset", buffers[flow.result], 0, size)
    receives = 0, role.first_source, role.source_count, buffers[flow.result], size
    sends = 1, role.first_target, role.target_count, buffers[flow.operand], flow.stride
    for is_send, first, count, data, stride in receives, sends:
        with fn.loop(0, count) as turn, fn.loop(0, size, link.largest_message) as offset:
            j = (turn + role.position) % count  # so that not all begin with the same device
            part = data + j * stride + offset, intrinsic("smin", size - offset, link.largest_message)
            post(fn, address, buffers[EXCHANGE_ARGUMENT], is_send, members[first + j], *part)


@Procedure
def post_to_group(fn: Function, address: Value, arguments: Value, flow_address: Value, group: Value) -> None:
    link, buffers, flow = Link(address), memory(arguments), Flow(flow_address)
    what = buffers[EXCHANGE_ARGUMENT], WHOLE_GROUP, buffers[flow.result], flow.piece_bytes
    message = Message(new_message(fn, address, *what))
    leave_if(message.address.eq(0))
    mpi_calls.post_collective(link, message, Group(group), buffers[flow.operand], _role(link, arguments).position.eq(0))


@Procedure
def post_sum(fn: Function, address: Value, arguments: Value, flow_address: Value, fold: Value) -> None:
    """Member j reduces `stride` bytes of every operand, or what is left of them."""
    link, buffers, flow = Link(address), memory(arguments), Flow(flow_address)
    role, exchange, result = _role(link, arguments), buffers[EXCHANGE_ARGUMENT], buffers[flow.result]
    members = memory(buffers[ROLES_ARGUMENT] + role.members)

    def share(j: Value) -> tuple[Value, Value]:
        first, end = (intrinsic("smin", n * flow.stride, flow.piece_bytes) for n in (j, j + 1))
        return first, end - first

    for is_send in 1, 0:
        with fn.loop(0, role.member_count) as j:
            with fn.when(link.place_of(members[j]).rank.ne(THIS_PROCESS), rare=True):
                link.fault = Fault.NOT_SHARED
                fn.leave(fn.index(0))
            first, size = share(j if is_send else role.position)
            message = Message(post(fn, address, exchange, is_send, members[j], buffers[flow.operand] + first, size))
            leave_if(message.address.eq(0))
            if is_send:
                message.result = result + first
            else:
                message.advance = select(j.eq(0), sums.advance_sum.address(fn), rings.is_taken.address(fn))
                message.result = select(Exchange(exchange).pattern.eq(Pattern.REDUCE_SCATTER), result, 0)
                message.fold, message.member_count = fold, role.member_count


def _role(link: Link, arguments: Value) -> Role:
    return Role.item(memory(arguments)[ROLES_ARGUMENT], link.number)


def _post_checks(link: Link, arguments: Value) -> None:
    """MPI would match any two collectives. So each member also sends the next an empty message with this one's tag."""
    buffers, role = memory(arguments), _role(link, arguments)
    members, count = memory(buffers[ROLES_ARGUMENT] + role.members), role.member_count
    for is_send, step in (0, count - 1), (1, 1):
        neighbour = members[(role.position + step) % count]
        post(arguments.fn, link.address, buffers[EXCHANGE_ARGUMENT], is_send, neighbour, 0, 0)


@Procedure
def find_group(fn: Function, address: Value, arguments: Value, run: Value) -> Value:
    """Null if the collective has no communicator of its own."""
    link, buffers, role = Link(address), memory(arguments), _role(Link(address), arguments)
    leave_if(link.mpi.eq(0) | (role.member_count < 2))
    group = fn.variable(link.groups)
    with fn.repeat() as stop_if:
        with fn.when(group.get().eq(0), rare=True):
            link.exchange, link.roles, link.role = buffers[EXCHANGE_ARGUMENT], buffers[ROLES_ARGUMENT], role.address
            call_python(fn, address, run, link.join)
            leave_if(DriverState(run).stopped.ne(0))
            group.set(link.groups)
        stop_if(Group(group.get()).group_key.eq(role.group_key))
        group.set(Group(group.get()).next)
    return select(Group(group.get()).has_communicator.ne(0), group.get(), 0)


@Procedure
def progress(fn: Function, address: Value, exchange: Value) -> Value:
    """Advance every message. Returns one of `exchange` that is still unfinished, or null."""
    link = Link(address)
    place, unfinished = fn.variable(link.address_of("first")), fn.variable(fn.index(0))
    link.busy.add(1)
    with fn.repeat() as stop_if:
        message, finished = Message(memory(place.get())[0]), fn.variable(fn.index(0))
        stop_if(message.address.eq(0))
        with fn.when(link.stopped.load().eq(0) & link.fault.eq(0)):
            finished.set(call(fn, message.advance, address, message.address))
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
def start(fn: Function, address: Value, arguments: Value, overlaps: Value, run: Value) -> None:
    """With `overlaps`, kernels will run before `finish` does."""
    link, exchange = Link(address), Exchange(memory(arguments)[EXCHANGE_ARGUMENT])
    group = find_group(fn, address, arguments, run)
    leave_if(DriverState(run).stopped.ne(0))
    with fn.when(group.ne(0)):
        _post_checks(link, arguments)
    with fn.loop(0, exchange.flow_count) as number:
        flow = Flow.item(exchange.address + Exchange.size, number)
        suits_group = group.ne(0) & (flow.piece_bytes > 0) & (flow.piece_bytes <= link.largest_message)
        with fn.when(suits_group):
            post_to_group(fn, address, arguments, flow.address, group)
        with fn.when(~suits_group):
            post_between_peers(fn, address, arguments, flow.address)
    with fn.when(overlaps.ne(0)):
        progress(fn, address, 0)
        with fn.when(link.mpi.ne(0)), fn.when(Mpi(link.mpi).in_flight.add(1).eq(1)):
            system.wake(Mpi(link.mpi).in_flight.address)


@Procedure
def finish(fn: Function, address: Value, arguments: Value, overlaps: Value, run_address: Value) -> None:
    link, run, next_watch = Link(address), DriverState(run_address), fn.variable(fn.index(0))
    with fn.when(overlaps.ne(0) & link.mpi.ne(0)):
        Mpi(link.mpi).in_flight.add(-1)
    link.idle_since = 0
    with fn.repeat():
        leave_if(run.stopped.ne(0))
        awaited = progress(fn, address, memory(arguments)[EXCHANGE_ARGUMENT])
        leave_if(awaited.eq(0) & link.fault.eq(0))
        now = system.nanoseconds(fn)
        with fn.when(link.idle_since.eq(0)):
            link.idle_since = now
            next_watch.set(now + int(WATCH_SECONDS * 1e9))
        with fn.when((now > next_watch.get()) | link.fault.ne(0) | link.stopped.load().ne(0), rare=True):
            link.awaited = select(link.fault.eq(Fault.MISMATCH), link.awaited, awaited)
            call_python(fn, address, run_address, link.watch)
            next_watch.set(system.nanoseconds(fn) + int(WATCH_SECONDS * 1e9))
        idle = now - link.idle_since
        processor.relax(fn)
        with fn.when((idle > _SPIN_NS) & (idle <= _YIELD_NS)):
            system.yield_core(fn)
        with fn.when(idle > _YIELD_NS):
            call(fn, "usleep", _NAP_MICROSECONDS)


@Procedure
def reduce_in_place(fn: Function, address: Value, arguments: Value, run: Value, fold: Value) -> None:
    """A whole all-reduce or reduce-scatter among threads. `fold` does its arithmetic."""
    exchange = Exchange(memory(arguments)[EXCHANGE_ARGUMENT])
    with fn.loop(0, exchange.flow_count) as number:
        post_sum(fn, address, arguments, Flow.item(exchange.address + Exchange.size, number).address, fold)
    finish(fn, address, arguments, 0, run)


@Procedure
def call_python(fn: Function, address: Value, run_address: Value, function: Value) -> None:
    """The run ends if the function raises or stops the link, and if Python itself has ended."""
    run = DriverState(run_address)
    with fn.when(as_int(call(fn, "Py_IsInitialized")).eq(0), rare=True):
        run.stopped = 1
        fn.leave(fn.index(0))
    processor.swap_float_mode(run.callers_float_mode)
    gil = call(fn, "PyGILState_Ensure")
    result = call(fn, "PyObject_CallNoArgs", function)
    with fn.when(result.eq(0)):
        run.stopped = 1
    with fn.when(result.ne(0) & Link(address).stopped.load().ne(0)):
        driver.fail(run_address, c_string(fn, "the device was stopped"))
    call(fn, "Py_DecRef", result)
    call(fn, "PyGILState_Release", gil)
    processor.swap_float_mode(run.float_mode)


@Procedure
def abandon(fn: Function, address: Value) -> None:
    """After a failure, forget the unfinished messages, since their buffers are about to go."""
    link = Link(address)
    with fn.repeat() as stop_if:
        message = Message(link.first)
        stop_if(message.address.eq(0))
        can_be_cancelled = message.pair.eq(0) & message.is_send.eq(0) & message.peer.ne(WHOLE_GROUP)
        with fn.when(can_be_cancelled & link.fault.eq(0)):
            call(fn, Mpi(link.mpi).cancel, message.address_of("request"))
        link.first = message.next
        call(fn, "free", message.address)


_EXPORTS = (start, finish, reduce_in_place, abandon, mpi_calls.claim, mpi_calls.keep_moving)


@functools.cache
def _library() -> Library:
    anchor = Function("thunkwright_messages", [], find_target())
    names = [anchor.use(procedure.routine) for procedure in _EXPORTS]
    library = Library(jit.build([anchor], anchor.target, shares_routines=False), names, {})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # threads may still be in it when Python exits
    return library


def from_python(procedure: Procedure) -> Callable[[int], int]:
    """It runs without the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(_library()[procedure.routine.name])


def _resolve(name: str) -> int:
    return _library()[name.removeprefix(SYMBOL_PREFIX)]


symbols.provide(SYMBOL_PREFIX, _resolve)
