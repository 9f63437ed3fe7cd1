"""Arguments and results that are not row-major. The compiler sees each as it lies in memory, with a transpose."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from thunkwright.ir import Builder, Instr, Layout, Module, Shape, ops
from thunkwright.jax.boundaries import AUTO_LAYOUT, DEFAULT_LAYOUT, Boundary

Order = tuple[int, ...]  # from minor to major


class LaidOut(NamedTuple):
    parameter_orders: Sequence[Order]
    result_orders: Sequence[Order]
    header: str  # of an HLO module whose signature has the layouts


def lay_out(module: Module, boundary: Boundary) -> LaidOut:
    """Edit the module to take and give arrays as they lie in memory."""
    entry, root = module.entry, module.entry.root
    b = Builder(entry)
    logical_parameters, results = [x.shape for x in entry.parameters], b.unpack(root) if root.shape.is_tuple else [root]
    parameter_modes = boundary.parameter_layouts or [DEFAULT_LAYOUT] * len(entry.parameters)
    result_modes = boundary.result_layouts or [DEFAULT_LAYOUT] * len(results)
    parameter_orders = [_order(mode, x.shape) for mode, x in zip(parameter_modes, entry.parameters, strict=True)]
    result_orders = [
        _order_without_movement(x, parameter_orders) if mode == AUTO_LAYOUT else _order(mode, x.shape)
        for mode, x in zip(result_modes, results, strict=True)
    ]
    parameters = ", ".join(map(_with_layout, logical_parameters, parameter_orders, parameter_modes))
    leaves = ", ".join(map(_with_layout, (x.shape for x in results), result_orders, result_modes))
    signature = f"({parameters})->{f'({leaves})' if root.shape.is_tuple else leaves}"

    in_memory = [b.transpose(x, order[::-1]) for x, order in zip(results, result_orders, strict=True)]
    entry.root = b.pack(in_memory) if root.shape.is_tuple else in_memory[0]
    for parameter, order in zip(entry.parameters, parameter_orders, strict=True):
        _read_through_transpose(b, parameter, order[::-1])
    for name in "entry_computation_layout", "input_output_alias", "buffer_donor":
        module.attributes.pop(name, None)
    return LaidOut(
        parameter_orders, result_orders, f"HloModule {module.name}, entry_computation_layout={{{signature}}}"
    )


def _order(mode: str, shape: Shape) -> Order:
    if mode in (DEFAULT_LAYOUT, AUTO_LAYOUT):
        return Layout.row_major(shape.rank).minor_to_major
    return tuple(map(int, re.findall(r"\d+", mode.partition(":")[0])))  # tiles mean nothing on a CPU


def _order_without_movement(value: Instr, parameter_orders: Sequence[Order]) -> Order:
    """The layout in which a transpose leaves its operand's elements where they are."""
    match value.op:
        case ops.Transpose(dimensions):
            return tuple(dimensions.index(d) for d in _order_without_movement(value.operands[0], parameter_orders))
        case ops.Parameter(number):
            return parameter_orders[number]
        case ops.Copy() | ops.Reshape() if value.shape.dims == value.operands[0].shape.dims:
            return _order_without_movement(value.operands[0], parameter_orders)
    return _order(DEFAULT_LAYOUT, value.shape)


def _with_layout(shape: Shape, order: Order, mode: str) -> str:
    if not shape.is_array:
        return str(shape)
    return f"{shape._replace(layout=None)}{mode if mode.startswith('{') else Layout(order)}"


def _read_through_transpose(b: Builder, parameter: Instr, major_to_minor: Order) -> None:
    if major_to_minor != tuple(sorted(major_to_minor)):
        shape = parameter.shape
        b.computation.update(parameter, shape=shape.with_dims(shape.dims[d] for d in major_to_minor))
        b.computation.replace_uses(parameter, b.transpose(parameter, map(major_to_minor.index, range(shape.rank))))
