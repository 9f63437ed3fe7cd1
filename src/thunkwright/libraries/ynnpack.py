"""YNNPACK, from the user's own shared build.

Its optimiser is never called: that fuses products with sums, and divides by multiplying with reciprocal roots.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_void_p

from thunkwright.codegen.kernel import Frame
from thunkwright.codegen.values import Value
from thunkwright.ir import Instr, ops
from thunkwright.ir.dtypes import BF16
from thunkwright.libraries.graphs import Api, words
from thunkwright.libraries.subgraphs import Runtimes, SubgraphLibrary, external_nodes, free_with, try_ops
from thunkwright.libraries.tiles import Node

_UNARY = {"abs": 1, "ceil": 2, "floor": 9, "rsqrt": 14, "round-nearest-even": 15, "sqrt": 20}
_BINARY = {"add": 1, "divide": 3, "multiply": 7, "subtract": 10}
_TYPES = {"bf16": 8, "f32": 9}
_CONVERT, _SUM, _INPUT, _OUTPUT, _NO_VALUE, _NO_EXCESS_PRECISION = 3, 4, 1, 2, 0xFFFFFFFF, 4


class Ynnpack(SubgraphLibrary):
    name = "ynnpack"
    how_to_install = "build the ynnpack folder of google/XNNPACK as a shared library"
    elementwise = (*_UNARY, *_BINARY)
    most_dims = 6  # of its 8, since packing an operand adds two

    def open(self) -> Api:
        return _open(self.path)

    def supports(self, instr: Instr) -> bool:
        narrows = isinstance(instr.op, ops.Convert) and instr.shape.dtype is BF16  # which would flush subnormals
        return not narrows and super().supports(instr)


def _axes(numbers: Sequence[int]) -> "ctypes.Array[ctypes.c_int32]":
    return (ctypes.c_int32 * len(numbers))(*numbers)


def _define(api: Api, subgraph: c_void_p, kind: str, *arguments: object, result: int = _NO_VALUE) -> int:
    api(f"ynn_define_{kind}", subgraph, *arguments, byref(value := c_uint32(result)), 0)
    return value.value


def _apply(api: Api, subgraph: c_void_p, node: Node, nodes: list[Node], operands: list[int], result: int) -> None:
    define = functools.partial(_define, api, subgraph)
    if node.opcode == "dot":
        (left, right), last = operands, len(nodes[node.inputs[1]].dims) - 1
        if node.fields["rhs_contracting_dims"] == [last]:
            right = define("static_transpose", last + 1, _axes([*range(last - 1), last, last - 1]), right)
        define("dot", 1, left, right, _NO_VALUE, result=result)
    elif node.opcode == "reduce":
        axes = sorted(node.fields["dimensions"])
        define("reduce", _SUM, len(axes), _axes(axes), *operands, _NO_VALUE, result=result)
    elif node.opcode in _BINARY:
        define("binary", _BINARY[node.opcode], *operands, result=result)
    else:
        define("unary", _CONVERT if node.opcode == "convert" else _UNARY[node.opcode], *operands, result=result)


def _runtime(api: Api, nodes: list[Node], owner: object) -> int:
    """It is freed with `owner`. Runtimes of one subgraph share the addresses of their arrays, so each has its own."""
    external = {node: number for number, node in enumerate(external_nodes(nodes))}
    api("ynn_create_subgraph", len(external), _NO_EXCESS_PRECISION, byref(subgraph := c_void_p()))
    try:
        values: list[int] = []
        for number, node in enumerate(nodes):
            value = c_uint32(external.get(number, _NO_VALUE))
            role = (_OUTPUT if node.inputs else _INPUT) if number in external else 0
            shape = _TYPES[node.dtype], len(node.dims), words(node.dims)
            api("ynn_define_tensor", subgraph, *shape, None, role, byref(value))
            values.append(value.value)
            if node.inputs:
                _apply(api, subgraph, node, nodes, [values[x] for x in node.inputs], value.value)
        api("ynn_create_runtime", subgraph, None, 0, byref(runtime := c_void_p()))
        free_with(owner, api, "ynn_delete_runtime", runtime)
        api("ynn_reshape_runtime", runtime)
        return runtime.value or 0
    finally:
        api.function("ynn_delete_subgraph")(subgraph)


@functools.cache
def _open(path: str) -> Api:
    api = Api(path)

    def run(nodes: list[Node], addresses: list[int]) -> None:
        runtime = _runtime(api, nodes, owner=run)
        for number, address in enumerate(addresses):
            api("ynn_set_external_value_data", runtime, number, address)
        api("ynn_invoke_runtime", runtime)

    try_ops(path, dict.fromkeys(_BINARY, 2) | dict.fromkeys([*_UNARY, "reduce"], 1), run)
    return api


class _Graph(Runtimes):
    functions = ("ynn_set_external_value_data", "ynn_invoke_runtime")

    def __init__(self, path: str, nodes: list[Node], tasks: int) -> None:
        super().__init__(path, nodes, tasks)
        self.keep(api := _open(path), [_runtime(api, nodes, self) for _ in range(tasks)])

    def emit(self, frame: Frame, table: Value, addresses: list[Value]) -> None:
        with self.claiming(frame, table) as runtime:
            for number, address in enumerate(addresses):
                self.attempt(frame, table, "ynn_set_external_value_data", runtime, number, address)
            self.attempt(frame, table, "ynn_invoke_runtime", runtime)


GRAPH = _Graph
