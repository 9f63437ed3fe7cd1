"""XNNPACK, through its subgraph API."""

import functools
from ctypes import byref, c_float, c_uint32, c_void_p

from thunkwright.codegen.kernel import Frame
from thunkwright.codegen.native import installed
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64, U8
from thunkwright.libraries.graphs import Api, on_stack, size_in_bytes, words
from thunkwright.libraries.subgraphs import Runtimes, SubgraphLibrary, external_nodes, free_with, try_ops
from thunkwright.libraries.tiles import Node
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import memory

# Unary ops go by the names of their functions, since builds number them differently.
_UNARY = {"abs": "abs", "ceil": "ceiling", "convert": "convert", "floor": "floor"}
_UNARY |= {"round-nearest-even": "bankers_rounding"}
_BINARY = {"add": 0, "subtract": 1, "multiply": 2, "divide": 3}
_TYPES = {"f32": 1, "bf16": 14}
_SUM, _INPUT, _OUTPUT, _INTERNAL, _TRANSPOSE_RIGHT, _NO_FUSION = 0, 1, 2, 0xFFFFFFFF, 1, 0x80000000
_READS_PAST = 16  # bytes
_DEPTH_STEP = 4  # the most elements of a contraction that a kernel takes at once


class Xnnpack(SubgraphLibrary):
    name = "xnnpack"
    how_to_install = "run `pip install --no-deps executorch==1.6.0`"
    elementwise = (*_UNARY, *_BINARY)
    most_dims = 6

    def prefix(self) -> str:
        """It stands in for YNNPACK, and has its name, unless that may be used too."""
        return "xnn_fusion" if "ynnpack" in installed.candidates(self.options) else super().prefix()

    def open(self) -> Api:
        return _open(self.path)


def _runtimes(api: Api, nodes: list[Node], count: int, owner: object) -> list[int]:
    """They are freed with `owner`."""
    external = external_nodes(nodes)
    api("xnn_create_subgraph", len(external), 0, byref(subgraph := c_void_p()))
    try:
        values: list[int] = []
        for number, node in enumerate(nodes):
            role = (
                (external.index(number), _OUTPUT if node.inputs else _INPUT) if number in external else (_INTERNAL, 0)
            )
            values.append(_tensor(api, subgraph, node.dtype, node.dims, role))
            if node.inputs:
                _define(api, subgraph, node, nodes, [values[x] for x in (*node.inputs, number)])
        runtimes = []
        for _ in range(count):
            api("xnn_create_runtime_v2", subgraph, None, _NO_FUSION, byref(runtime := c_void_p()))
            free_with(owner, api, "xnn_delete_runtime", runtime)
            api("xnn_reshape_runtime", runtime)
            runtimes.append(runtime.value or 0)
        return runtimes
    finally:
        api.function("xnn_delete_subgraph")(subgraph)


def _tensor(api: Api, subgraph: c_void_p, dtype: str, dims: list[int], role: tuple[int, int]) -> int:
    shape = _TYPES[dtype], len(dims), words(dims)
    api("xnn_define_tensor_value", subgraph, *shape, None, *role, byref(value := c_uint32()))
    return value.value


def _in_whole_steps(api: Api, subgraph: c_void_p, operand: Node, value: int, axis: int) -> int:
    """Pads with zeros. In a partial step some kernels skip each zero weight, and so lose 0 times NaN or infinity."""
    after = [-size % _DEPTH_STEP * (d == axis) for d, size in enumerate(operand.dims)]
    if not any(after):
        return value
    dims = [size + extra for size, extra in zip(operand.dims, after, strict=True)]
    padded = _tensor(api, subgraph, operand.dtype, dims, (_INTERNAL, 0))
    api("xnn_define_static_constant_pad", subgraph, words([0] * len(dims)), words(after), c_float(0), value, padded, 0)
    return padded


def _define(api: Api, subgraph: c_void_p, node: Node, nodes: list[Node], values: list[int]) -> None:
    if node.opcode == "dot":
        (lhs, rhs), [rhs_axis] = (nodes[x] for x in node.inputs), node.fields["rhs_contracting_dims"]
        left = _in_whole_steps(api, subgraph, lhs, values[0], len(lhs.dims) - 1)
        right = _in_whole_steps(api, subgraph, rhs, values[1], rhs_axis)
        flags = _TRANSPOSE_RIGHT * (rhs_axis == len(rhs.dims) - 1)
        api("xnn_define_batch_matrix_multiply", subgraph, left, right, values[2], flags)
    elif node.opcode == "reduce":
        axes = sorted(node.fields["dimensions"])
        api("xnn_define_static_reduce", subgraph, _SUM, len(axes), words(axes), *values, 0)
    elif node.opcode in _BINARY:
        api("xnn_define_binary", subgraph, _BINARY[node.opcode], None, *values, 0)
    else:
        api(f"xnn_define_{_UNARY[node.opcode]}", subgraph, *values, 0)


@functools.cache
def _open(path: str) -> Api:
    api = Api(path)
    api("xnn_initialize", None)

    def run(nodes: list[Node], addresses: list[int]) -> None:
        [runtime] = _runtimes(api, nodes, 1, owner=run)
        bindings = [word for pair in enumerate(addresses) for word in pair]
        api("xnn_setup_runtime_v2", runtime, len(addresses), words(bindings))
        api("xnn_invoke_runtime", runtime)

    try_ops(path, dict.fromkeys(_BINARY, 2) | {"reduce": 1}, run)
    return api


class _Graph(Runtimes):
    functions = ("xnn_setup_runtime_v2", "xnn_invoke_runtime")

    def __init__(self, path: str, nodes: list[Node], tasks: int) -> None:
        super().__init__(path, nodes, tasks)
        self.keep(api := _open(path), _runtimes(api, nodes, tasks, self))

    def emit(self, frame: Frame, table: Value, addresses: list[Value]) -> None:
        sizes = [size_in_bytes(node) for node in self.nodes if not node.inputs]
        safe = [_with_slack(frame, address, size) for address, size in zip(addresses, sizes, strict=False)]
        bindings = on_stack(frame.fn, [word for pair in enumerate([*safe, addresses[-1]]) for word in pair])
        with self.claiming(frame, table) as runtime:
            self.attempt(frame, table, "xnn_setup_runtime_v2", runtime, len(addresses), bindings)
            self.attempt(frame, table, "xnn_invoke_runtime", runtime)


def _with_slack(frame: Frame, address: Value, size: int) -> Value:
    """The same bytes, where reading past them cannot fault: a copy, if they end too near the end of a page."""
    fn, last = frame.fn, address + (size - 1)
    safe, copy = fn.variable(address), frame.local(U8, size + _READS_PAST)
    with fn.when((last & (system.PAGE - 1)) >= system.PAGE - _READS_PAST, rare=True):
        copy.copy_from(memory(address, U8), size)
        safe.set(copy.address.to(S64))
    return safe.get()


GRAPH = _Graph
