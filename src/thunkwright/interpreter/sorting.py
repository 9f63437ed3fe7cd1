"""Rules for sort, which is always stable here, and top-k."""

from collections.abc import Callable, Iterator

import numpy as np

from thunkwright.interpreter.machine import Step, Value, one_or_tuple, rule
from thunkwright.interpreter.numbers import Array, total_order_key, widen
from thunkwright.ir import ops

_Precedes = Callable[[Array, Array], Array]  # on positions within each row


@rule(ops.Sort)
def _sort(op: ops.Sort, step: Step, *operands: Array) -> Value:
    rows = [np.moveaxis(x, op.dimensions[0], -1) for x in operands]

    def precedes(a: Array, b: Array) -> Array:
        """Of two elements, the later one goes first only if the comparator says so."""
        later, earlier = np.maximum(a, b), np.minimum(a, b)
        [swap] = step.machine.map(op.to_apply, [np.take_along_axis(x, i, -1) for x in rows for i in (later, earlier)])
        return np.asarray(swap == (a > b))

    for order in _likely_orders(rows[0]):
        if precedes(order[..., :-1], order[..., 1:]).all():
            break
    else:
        order = _bitonic_order(rows[0].shape, precedes)
    return one_or_tuple([np.moveaxis(np.take_along_axis(x, order, -1), -1, op.dimensions[0]) for x in rows])


def _likely_orders(keys: Array) -> Iterator[Array]:
    """Most comparators order by the first operand. Checking a guess takes one pass, so none has to be analysed."""
    yield np.argsort(widen(keys), kind="stable")
    if keys.dtype.kind != "c":
        yield np.argsort(~total_order_key(keys), kind="stable")
        yield np.argsort(total_order_key(keys), kind="stable")


def _bitonic_order(dims: tuple[int, ...], precedes: _Precedes) -> Array:
    """A sorting network, which gives a permutation whatever the comparator does."""
    positions = np.arange(dims[-1])
    order = np.broadcast_to(positions, dims).copy()
    for level in range((dims[-1] - 1).bit_length()):
        for flip in [2 ** (level + 1) - 1, *[2**bit for bit in reversed(range(level))]]:
            partners = positions ^ flip
            left = positions[(positions < partners) & (partners < dims[-1])]
            a, b = order[..., left], order[..., left ^ flip]
            stay = precedes(a, b)
            order[..., left], order[..., left ^ flip] = np.where(stay, a, b), np.where(stay, b, a)
    return order


@rule(ops.TopK)
def _top_k(op: ops.TopK, step: Step, x: Array) -> Value:
    keys = total_order_key(x)
    order = np.argsort(~keys if op.largest else keys, kind="stable")[..., : op.k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)
