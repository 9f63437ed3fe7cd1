"""Gives a foreign handler its buffers in the layouts that its call declares."""

import re
from collections.abc import Iterator, Sequence

from thunkwright.custom_calls import foreign_call
from thunkwright.errors import ShapeError
from thunkwright.ir import Builder, Instr, Layout, Module, Shape, ops

_CONSTRAINTS = "operand_layout_constraints"
_LEAF = re.compile(r"\w+\[[^]]*\](?:\{([\d, ]*))?")

Order = Sequence[int]  # of dimensions, from major to minor


def expand_foreign_layouts(module: Module) -> bool:
    """Transposes move the elements. Reshapes then restore the dimensions, which are what the handler is told."""
    calls = [x for x in module.instructions() if isinstance(x.op, ops.CustomCall) and foreign_call(x)]
    changed = False
    for call in calls:
        changed |= _lay_out(call)
    return changed


def _lay_out(call: Instr) -> bool:
    operand_orders = _operand_orders(call)
    layouts = [leaf.layout or Layout.row_major(leaf.rank) for _, leaf in call.shape.leaves()]
    result_orders = [layout.minor_to_major[::-1] for layout in layouts]
    if all(list(order) == sorted(order) for order in (*operand_orders, *result_orders)):
        return False
    b, remaining = Builder(call.parent, call), iter(operand_orders)
    operands = [_converted(b, x, remaining, is_result=False) for x in call.operands]
    plain = b.add(call.op, *operands, shape=call.shape.map_leaves(lambda x: Shape(x.dtype, x.dims)), name=call.name)
    plain.attributes = {key: text for key, text in call.attributes.items() if key != _CONSTRAINTS}
    call.parent.replace(call, _converted(b, plain, iter(result_orders), is_result=True))
    return True


def _operand_orders(call: Instr) -> list[Order]:
    ranks = [leaf.rank for x in call.operands for _, leaf in x.shape.leaves()]
    layouts = _LEAF.findall(call.attributes.get(_CONSTRAINTS, "")) or [""] * len(ranks)
    given = [[int(d) for d in reversed(re.findall(r"\d+", layout))] for layout in layouts]
    orders: list[Order] = [order or range(rank) for order, rank in zip(given, ranks, strict=False)]
    if len(given) != len(ranks) or [sorted(order) for order in orders] != [list(range(rank)) for rank in ranks]:
        raise ShapeError(f"the {_CONSTRAINTS} of {call.name} do not fit its operands", location=call.location)
    return orders


def _converted(b: Builder, x: Instr, orders: Iterator[Order], is_result: bool) -> Instr:
    """To the handler's layouts, or for a result from them. It takes one of `orders` for each leaf."""
    if x.shape.is_tuple:
        return b.pack([_converted(b, element, orders, is_result) for element in b.unpack(x)])
    order, dims = list(next(orders)), x.shape.dims
    if order == sorted(order):
        return x
    if is_result:
        return b.transpose(b.reshape(x, [dims[d] for d in order]), [order.index(d) for d in range(len(dims))])
    return b.reshape(b.transpose(x, order), dims)
