"""XNNPACK, through its subgraph API. It stands in for YNNPACK, whose name its fusions carry."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_uint32, c_void_p
from typing import Any

import numpy as np

from thunkwright.codegen.kernel import Frame
from thunkwright.codegen.values import Value
from thunkwright.fusion.loops import idioms, sums
from thunkwright.ir import DType, Instr, ops
from thunkwright.ir.dtypes import BF16, F32, S64, U8
from thunkwright.libraries.base import Refusal
from thunkwright.libraries.graphs import Api, Graph, GraphLibrary, on_stack, size_in_bytes, words
from thunkwright.libraries.onednn import is_matrix_product
from thunkwright.libraries.tiles import Node
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import WORD, Atomic, memory

# Unary ops go by the names of their functions, since builds number them differently.
_UNARY = {"abs": "abs", "ceil": "ceiling", "convert": "convert", "floor": "floor"}
_UNARY |= {"round-nearest-even": "bankers_rounding"}
_BINARY = {"add": 0, "subtract": 1, "multiply": 2, "divide": 3}
_TYPES = {"f32": 1, "bf16": 14}
_SUM, _INPUT, _OUTPUT, _INTERNAL, _TRANSPOSE_RIGHT, _NO_FUSION = 0, 1, 2, 0xFFFFFFFF, 1, 0x80000000
_MOST_DIMS = 6
_READS_PAST = 16  # bytes
_DEPTH_STEP = 4  # the most elements of a contraction that a kernel takes at once
_SHORTEST_SIDE, _FEWEST_MAPPED, _FEWEST_REDUCED = 8, 64, 32768


class Xnnpack(GraphLibrary):
    name = "xnnpack"
    how_to_install = "run `pip install --no-deps executorch==1.6.0`"
    fusion_types: Sequence[str] = ("dot", "reduce", "eltwise")
    longest_sum = sums.MOST_IN_A_ROW  # its kernels add a whole depth into one register

    @classmethod
    def prefix(cls) -> str:
        return "ynn_fusion"

    def open(self) -> Api:
        return _open(self.path)

    def supports(self, instr: Instr) -> bool:
        op, types = instr.op, {x.shape.dtype for x in instr.operands}
        if any(x.shape.rank > _MOST_DIMS for x in (instr, *instr.operands)):
            return False
        if isinstance(op, ops.Dot):
            typed = types in ({F32}, {BF16}) and instr.shape.dtype in (F32, *types)
            return typed and is_matrix_product(instr) and _suits_dot(instr, op)
        if isinstance(op, ops.Reduce):
            return types == {F32} and _is_large_sum(instr, op)
        if isinstance(op, ops.Convert):
            return {*types, instr.shape.dtype} == {F32, BF16} and instr.shape.size >= _FEWEST_MAPPED
        return (op.opcode in _UNARY or op.opcode in _BINARY) and types == {F32} and instr.shape.size >= _FEWEST_MAPPED

    def takes_broadcast(self, broadcast: Instr, starter: Instr) -> bool:
        return True

    def result_type(self, instr: Instr) -> DType:
        return F32 if isinstance(instr.op, ops.Dot) else instr.shape.dtype


def _suits_dot(dot: Instr, op: ops.Dot) -> bool:
    lhs, (rows, columns) = dot.operands[0].shape, dot.shape.dims[-2:]
    batched_vectors = dot.shape.size > rows * columns and 1 in (rows, columns) and bool(op.lhs_batch_dims)
    large = max(rows, columns, lhs.dims[-1]) >= _SHORTEST_SIDE
    return op.lhs_contracting_dims == (lhs.rank - 1,) and large and not batched_vectors


def _is_large_sum(instr: Instr, op: ops.Reduce) -> bool:
    x, start = instr.operands[:2]
    from_zero = isinstance(start.op, ops.Constant) and not any(start.op.literal.array.tobytes())
    large = x.shape.size >= _FEWEST_REDUCED and x.shape.size > instr.shape.size
    return from_zero and large and isinstance(idioms.monoid(op.to_apply), ops.Add)


def _runtimes(api: Api, nodes: list[Node], count: int, owner: object) -> list[int]:
    """Each can run the graph on one thread at a time. They are freed with `owner`."""
    external = [number for number, node in enumerate(nodes) if not node.inputs] + [len(nodes) - 1]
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
            weakref.finalize(owner, api.function("xnn_delete_runtime"), runtime).atexit = False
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
    """No build promises to number its ops as we do, so those that go by number are tried once."""
    api = Api(path)
    api("xnn_initialize", None)
    x, y, result = np.arange(3, 51, dtype=np.float32).reshape(3, 16)  # with room to be read past
    parameter = Node("parameter", "f32", [2], [], {})
    binary: list[Callable[..., Any]] = [np.add, np.subtract, np.multiply, np.divide]
    trials = [(Node(name, "f32", [2], [0, 1], {}), f(x, y)[:2]) for name, f in zip(_BINARY, binary, strict=True)]
    for node, expected in [*trials, (Node("reduce", "f32", [], [0], {"dimensions": [0]}), x[:1] + x[1])]:
        arrays = [*(x, y)[: len(node.inputs)], result]
        [runtime] = _runtimes(api, [parameter] * len(node.inputs) + [node], 1, owner=result)
        bindings = [word for number, array in enumerate(arrays) for word in (number, array.ctypes.data)]
        api("xnn_setup_runtime_v2", runtime, len(arrays), words(bindings))
        api("xnn_invoke_runtime", runtime)
        if not np.array_equal(result[: expected.size], expected):
            raise Refusal(f"{path} gives a wrong {node.opcode}")
    return api


class _Graph(Graph):
    """Its table: the functions, a runtime for each task, and a word for each that says it is in use."""

    functions = ("xnn_setup_runtime_v2", "xnn_invoke_runtime")

    def __init__(self, path: str, nodes: list[Node], tasks: int) -> None:
        super().__init__(path, nodes, tasks)
        api, self._count = _open(path), tasks
        self.table = words([*map(api.address, self.functions), *_runtimes(api, nodes, tasks, self), *[0] * tasks])
        _live_graphs.add(self)

    def release_runtimes(self) -> None:
        self.table[-self._count :] = [0] * self._count

    def emit(self, frame: Frame, table: Value, addresses: list[Value]) -> None:
        fn, runtimes = frame.fn, table + WORD * len(self.functions)
        sizes = [size_in_bytes(node) for node in self.nodes if not node.inputs]
        safe = [_with_slack(frame, address, size) for address, size in zip(addresses, sizes, strict=False)]
        bindings = on_stack(fn, [word for pair in enumerate([*safe, addresses[-1]]) for word in pair])

        turn = fn.variable(frame.task % self._count)
        with fn.repeat() as stop_if:  # only another caller of the same graph can make a task wait
            stop_if(Atomic(runtimes + WORD * (self._count + turn.get())).swap_if(0, 1))
            turn.set((turn.get() + 1) % self._count)
            system.yield_core(fn)
        runtime = memory(runtimes)[turn.get()]
        self.attempt(frame, table, "xnn_setup_runtime_v2", runtime, len(addresses), bindings)
        self.attempt(frame, table, "xnn_invoke_runtime", runtime)
        Atomic(runtimes + WORD * (self._count + turn.get())).store(0)


def _with_slack(frame: Frame, address: Value, size: int) -> Value:
    """The same bytes, where reading past them cannot fault: a copy, if they end too near the end of a page."""
    fn, last = frame.fn, address + (size - 1)
    safe, copy = fn.variable(address), frame.local(U8, size + _READS_PAST)
    with fn.when((last & (system.PAGE - 1)) >= system.PAGE - _READS_PAST, rare=True):
        copy.copy_from(memory(address, U8), size)
        safe.set(copy.address.to(S64))
    return safe.get()


GRAPH = _Graph
_live_graphs: "weakref.WeakSet[_Graph]" = weakref.WeakSet()


def _forget_other_threads() -> None:
    for graph in _live_graphs:
        graph.release_runtimes()


os.register_at_fork(after_in_child=_forget_other_threads)
