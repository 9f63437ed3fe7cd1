"""Native code for messages between threads. The sender offers its data, and the receiver copies it."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.runtime.core.language import WORD, AtomicField, Field, Procedure, Struct, Word, call, leave_if, memory
from thunkwright.runtime.devices.links import Fault, Link, Message

_RING = 64


class Pair(Struct, alignment=128):
    """A ring of the sends that one thread offers to another."""

    offered = AtomicField()
    sends = Field()
    taken = AtomicField(at=128)
    receives = Field()
    ring = Field(at=256)
    ring_end = Field(at=256 + (_RING - 1) * WORD)

    def place(self, turn: Value) -> Value:
        return self.address + (Pair.words["ring"] + (turn & (_RING - 1))) * WORD


def pair_number(link: Link, message: Message) -> Value:
    """Tells a message's two devices from all others in their processes."""
    own, other = link.place_of(link.number).slot, link.place_of(message.peer).slot
    return select(message.is_send.ne(0), own * link.slot_count + other, other * link.slot_count + own)


def post(link: Link, message: Message) -> None:
    fn, is_send = link.address.fn, message.is_send.ne(0)
    message.pair = Pair.item(link.pairs, pair_number(link, message)).address
    message.advance = select(is_send, advance_send.address(fn), advance_receive.address(fn))
    counters, position = memory(message.pair), select(is_send, fn.index(Pair.words["sends"]), Pair.words["receives"])
    message.turn = counters[position]
    counters[position] = message.turn + 1


@Procedure
def is_taken(fn: Function, address: Value, message: Value) -> Value:
    return Pair(Message(message).pair).taken.load() > Message(message).turn


@Procedure
def advance_send(fn: Function, address: Value, message: Value) -> Value:
    pair, turn = Pair(Message(message).pair), Message(message).turn
    with fn.when(pair.offered.load().eq(turn) & (turn - pair.taken.load() < _RING)):
        memory(pair.place(turn))[0] = message
        pair.offered.store(turn + 1)
        Link(address).idle_since = 0
    return is_taken(fn, address, message)


@Procedure
def offer_for(fn: Function, address: Value, receive_address: Value) -> Value:
    """The send that a receive can now take, or null."""
    link, receive = Link(address), Message(receive_address)
    pair, turn = Pair(receive.pair), receive.turn
    leave_if(pair.taken.load().ne(turn) | (pair.offered.load() <= turn))
    sent = Message(memory(pair.place(turn))[0])
    with fn.when(sent.exchange.ne(receive.exchange), rare=True):
        link.fault, link.awaited, link.other_exchange = Fault.MISMATCH, receive_address, sent.exchange
        fn.leave(fn.index(0))
    return sent.address


@Procedure
def advance_receive(fn: Function, address: Value, receive_address: Value) -> Word:
    receive, sent = Message(receive_address), Message(offer_for(fn, address, receive_address))
    leave_if(sent.address.eq(0))
    call(fn, "memcpy", receive.data, sent.data, receive.bytes)
    Pair(receive.pair).taken.store(receive.turn + 1)
    return 1
