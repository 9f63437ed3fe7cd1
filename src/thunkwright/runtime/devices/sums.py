"""Native code for a reduction among threads that copies nothing.

Each member offers every other a share of its operand. A member then reduces its share of all the operands where they
lie, in the order of the group, and writes it straight into the results.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64
from thunkwright.runtime.core.language import Procedure, Word, call, leave_if
from thunkwright.runtime.devices import rings
from thunkwright.runtime.devices.links import MOST_DEVICES, Message
from thunkwright.runtime.devices.rings import Pair


@Procedure
def advance_sum(fn: Function, address: Value, first_address: Value) -> Word:
    """For the first of the receives of a reduction, which follow each other. It takes the offers of all at once."""
    first = Message(first_address)
    sources, targets, receive = fn.stack(S64, MOST_DEVICES), fn.stack(S64, MOST_DEVICES), fn.variable(first_address)
    with fn.loop(0, first.member_count) as member:
        sent = Message(rings.offer_for(fn, address, receive.get()))
        leave_if(sent.address.eq(0))
        sources[member], targets[member] = sent.data, sent.result
        receive.set(Message(receive.get()).next)
    target_count = fn.variable(first.member_count)
    with fn.when(first.result.ne(0)):
        targets[0] = first.result
        target_count.set(1)
    call(fn, first.fold, sources.address, first.member_count, targets.address, target_count.get(), first.bytes)
    receive.set(first_address)
    with fn.loop(0, first.member_count):
        Pair(Message(receive.get()).pair).taken.store(Message(receive.get()).turn + 1)
        receive.set(Message(receive.get()).next)
    return 1
