"""Native code for messages between threads. The sender offers its data, and the receiver copies it."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import S64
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
    message.pair = Pair.item(link.pairs, pair_number(link, message)).address
    counters = memory(message.pair)
    position = select(message.is_send.ne(0), message.pair.like(Pair.words["sends"]), Pair.words["receives"])
    message.turn = counters[position]
    counters[position] = message.turn + 1


@Procedure
def advance_in_ring(fn: Function, address: Value, message_address: Value) -> Word:
    """Do what can be done for a message without waiting. Not zero once it is finished."""
    link, message = Link(address), Message(message_address)
    pair, turn = Pair(message.pair), message.turn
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
