"""oneDNN 3, through its graph API."""

import contextlib
import ctypes
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from thunkwright.codegen.kernel import Frame
from thunkwright.codegen.values import Value
from thunkwright.fusion.loops import sums
from thunkwright.ir import Instr, ops
from thunkwright.ir.dtypes import BF16, F32, S64, U8
from thunkwright.libraries.base import Refusal
from thunkwright.libraries.graphs import Api, Graph, GraphLibrary, on_stack, size_in_bytes, words
from thunkwright.libraries.tiles import Node
from thunkwright.runtime.core.language import WORD, memory

# The numbers of oneDNN's enumerations.
_ELEMENTWISE = {"abs": 0, "add": 2, "divide": 20, "multiply": 46, "sqrt": 68, "subtract": 74, "tanh": 75}
_OPS = _ELEMENTWISE | {"convolution": 13, "leaky_relu": 35, "dot": 39}
_TYPES = {"bf16": 2, "f32": 3}
_ATTRIBUTES = {
    "alpha": 0x1, "groups": 0x32, "dilations": 0x41, "pads_begin": 0x46, "pads_end": 0x47, "strides": 0x4B,
    "transpose_a": 0x65, "transpose_b": 0x66, "data_format": 0x83, "weights_format": 0x87,
}  # fmt: skip
_CPU, _IN_ORDER, _FUSE, _STRICT_MATH, _VARIABLE, _STRIDED = 1, 1, 1, 0, 1, 2
_SEQUENTIAL, _OPENMP = 1, 2
_AVX512_BF16 = 0xE7
_MOST_DIMS = 12


class OneDnn(GraphLibrary):
    name = "onednn"
    how_to_install = "run `pip install onednn-cpu-gomp==2023.2.0` and install your system's libgomp"
    fusion_types: Sequence[str] = ("dot", "convolution")
    grows_up = False
    merges = False
    most_absorbed = 4
    longest_sum = sums.MOST_IN_A_ROW  # its kernels add a whole depth into one register

    def open(self) -> Api:
        return _open(self.path)

    def supports(self, instr: Instr) -> bool:
        op, types = instr.op, {x.shape.dtype for x in instr.operands}
        if not all(1 <= x.shape.rank <= _MOST_DIMS and x.shape.size < 2**31 for x in (instr, *instr.operands)):
            return False
        if isinstance(op, ops.Elementwise):  # in bf16 it would not round between ops
            return op.opcode in _ELEMENTWISE and types == {F32}
        narrow = types == {BF16} and instr.shape.dtype in (BF16, F32) and "avx512bf16" in self.target.features
        if not (narrow or types == {F32} == {instr.shape.dtype}):
            return False
        if isinstance(op, ops.Convolution):
            if narrow and instr.operands[1].shape.dims[op.dim_labels.kernel[1]] % 2:
                return False  # it would pair the last feature with a neighbour's, whose NaN then spreads
            return 1 <= len(op.window) <= 3 and op.batch_group_count == 1 and not any(w.reversed for w in op.window)
        return isinstance(op, ops.Dot) and is_matrix_product(instr)

    def starts(self, instr: Instr) -> bool:
        return not isinstance(instr.op, ops.Elementwise) and super().starts(instr)

    def absorbs(self, instr: Instr, members: Sequence[Instr]) -> bool:
        """Only what can be part of the product's own kernel. Version 3.2 gets some separate steps wrong."""
        inside = [x in members for x in instr.operands]
        chained = sum(inside) == 1 and (inside[0] or isinstance(instr.op, ops.Add | ops.Multiply))
        if isinstance(op := members[0].op, ops.Convolution):
            batch, features, *places = op.dim_labels.output
            chained &= batch == 0 and features in (1, len(places) + 1) and places == sorted(places)
        elif isinstance(instr.op, ops.Add) and "avx512f" not in self.target.features:
            # Adding a whole array would send the dot to a reference kernel, which is very slow.
            chained &= any(
                isinstance(x.op, ops.Broadcast) and self.takes_broadcast(x, members[0]) for x in instr.operands
            )
        return chained and isinstance(instr.op, ops.Elementwise)

    def takes_broadcast(self, broadcast: Instr, starter: Instr) -> bool:
        """Only a scalar or one value for each feature. Version 3.2 gives wrong results for some other forms."""
        assert isinstance(broadcast.op, ops.Broadcast)
        op = starter.op
        features = op.dim_labels.output[1] if isinstance(op, ops.Convolution) else starter.shape.rank - 1
        return broadcast.op.dimensions in ((), (features,))


def is_matrix_product(dot: Instr) -> bool:
    """Of matrices, with the same batch dimensions in front of both, or with more rows in front of the left one."""
    op, (lhs, rhs) = dot.op, (x.shape.rank for x in dot.operands)
    assert isinstance(op, ops.Dot)
    if not op.lhs_batch_dims == op.rhs_batch_dims == tuple(range(rhs - 2)) or rhs < 2:
        return False
    if lhs == rhs:
        return len(op.lhs_contracting_dims) == 1
    return rhs == 2 < lhs and op.lhs_contracting_dims == (lhs - 1,)


class _Version(ctypes.Structure):
    _fields_ = (("numbers", c_int * 3), ("hash", c_void_p), ("threading", c_int))


class _Tensor(ctypes.Structure):
    """A logical tensor."""

    _fields_ = (
        ("id", c_size_t), ("rank", c_int), ("dims", c_int64 * _MOST_DIMS), ("type", c_int), ("property", c_int),
        ("layout", c_int), ("strides", c_int64 * _MOST_DIMS),
    )  # fmt: skip


class _Api(Api):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.function("dnnl_version").restype = ctypes.POINTER(_Version)
        version = self.function("dnnl_version")().contents
        if version.numbers[0] != 3:
            raise Refusal(f"{path} is version {version.numbers[0]}, not 3")
        if version.threading not in (_SEQUENTIAL, _OPENMP):
            raise Refusal(f"{path} is not an OpenMP or a sequential build, so its threads would compete with ours")
        self.has_threads = version.threading == _OPENMP
        self.has_bf16 = self.function("dnnl_get_effective_cpu_isa")() & _AVX512_BF16 == _AVX512_BF16
        self.function("dnnl_graph_graph_create")
        self.engine = c_void_p()
        self("dnnl_engine_create", byref(self.engine), _CPU, 0)

    @contextlib.contextmanager
    def one_thread(self) -> Iterator[None]:
        """OpenMP keeps this count for each calling thread."""
        with contextlib.ExitStack() as stack:
            if self.has_threads:
                stack.callback(self.function("omp_set_num_threads"), self.function("omp_get_max_threads")())
                self.function("omp_set_num_threads")(1)
            yield

    def make(self, owner: contextlib.ExitStack, kind: str, *arguments: Any, suffix: str = "") -> c_void_p:
        made = c_void_p()
        self(f"dnnl_graph_{kind}_create{suffix}", byref(made), *arguments)
        owner.callback(self.function(f"dnnl_graph_{kind}_destroy"), made)
        return made


_open = functools.cache(_Api)


class _Step(NamedTuple):
    """One of the partitions into which oneDNN cuts a graph, with the nodes that it reads and writes."""

    compiled: int
    inputs: list[int]
    outputs: list[int]


class _Graph(Graph):
    """Its table: the functions, the engine, each node's logical tensor, and each step's compiled partition."""

    functions = (
        "omp_get_max_threads", "omp_set_num_threads", "dnnl_stream_create", "dnnl_stream_wait", "dnnl_stream_destroy",
        "dnnl_graph_tensor_create", "dnnl_graph_tensor_destroy", "dnnl_graph_compiled_partition_execute",
    )  # fmt: skip

    def __init__(self, path: str, nodes: list[Node], tasks: int) -> None:
        super().__init__(path, nodes := _rounded_before_add(nodes), tasks)
        self._api = api = _open(path)
        if not api.has_bf16 and any(node.dtype == "bf16" for node in nodes):
            raise Refusal("oneDNN is limited to instructions without bf16")  # it would end the process
        self._tensors = _logical_tensors(nodes)
        self._kept = contextlib.ExitStack()
        weakref.finalize(self, self._kept.close).atexit = False
        with api.one_thread(), contextlib.ExitStack() as scratch:
            graph = api.make(scratch, "graph", _CPU, _STRICT_MATH, suffix="_with_fpmath_mode")
            for number, node in enumerate(nodes):
                if node.inputs:
                    api("dnnl_graph_add_op", graph, self._op(scratch, number, node))
            api("dnnl_graph_graph_finalize", graph)
            api("dnnl_graph_graph_filter", graph, _FUSE)
            api("dnnl_graph_graph_get_partition_num", graph, byref(count := c_size_t()))
            api("dnnl_graph_graph_get_partitions", graph, count, partitions := words([0] * count.value))
            for partition in partitions:
                self._kept.callback(api.function("dnnl_graph_partition_destroy"), c_void_p(partition))
            self._steps = sorted(map(self._compile, partitions), key=lambda step: max(step.outputs))
        functions = [api.address(name) if api.has_threads or "dnnl" in name else 0 for name in self.functions]
        tensors, steps = map(ctypes.addressof, self._tensors), (step.compiled for step in self._steps)
        self.table = words([*functions, api.engine.value or 0, *tensors, *steps])

    def _op(self, owner: contextlib.ExitStack, number: int, node: Node) -> c_void_p:
        api = self._api
        op = api.make(owner, "op", number, _OPS[node.opcode], node.opcode.encode())
        for operand in node.inputs:
            api("dnnl_graph_op_add_input", op, byref(self._tensors[operand]))
        api("dnnl_graph_op_add_output", op, byref(self._tensors[number]))
        for name, value in _attributes(node, self.nodes).items():
            setting: tuple[str, Any, int]
            if isinstance(value, bool):
                setting = "bool", byref(ctypes.c_uint8(value)), 1
            elif isinstance(value, int):
                setting = "s64", words([value]), 1
            elif isinstance(value, float):
                setting = "f32", byref(ctypes.c_float(value)), 1
            elif isinstance(value, bytes):
                setting = "str", value, len(value)
            else:
                setting = "s64", words(value), len(value)
            api(f"dnnl_graph_op_set_attr_{setting[0]}", op, _ATTRIBUTES[name], *setting[1:])
        return op

    def _compile(self, partition: int) -> _Step:
        api = self._api
        api("dnnl_graph_partition_is_supported", partition, byref(supported := ctypes.c_uint8()))
        if not supported:
            raise Refusal("oneDNN has no kernel for it")
        ports, arguments = [], list[Any]()
        for side in ("input", "output"):
            api(f"dnnl_graph_partition_get_{side}_ports_num", partition, byref(count := c_size_t()))
            api(f"dnnl_graph_partition_get_{side}_ports", partition, count, found := (_Tensor * count.value)())
            ports.append([tensor.id for tensor in found])
            arguments += [count, words([ctypes.addressof(self._tensors[number]) for number in ports[-1]])]
        compiled = api.make(self._kept, "compiled_partition", partition)
        api("dnnl_graph_partition_compile", partition, compiled, *arguments, api.engine)
        return _Step(compiled.value or 0, *ports)

    def emit(self, frame: Frame, table: Value, addresses: list[Value]) -> None:
        fn, handles = frame.fn, memory(table) + len(self.functions)
        external = [number for number, node in enumerate(self.nodes) if not node.inputs] + [len(self.nodes) - 1]
        places = dict(zip(external, addresses, strict=True))
        if self._api.has_threads:
            threads = self.call(table, "omp_get_max_threads")
            self.call(table, "omp_set_num_threads", 1)
        stream = on_stack(fn, [0])
        self.attempt(frame, table, "dnnl_stream_create", stream, handles[0], _IN_ORDER)
        for position, step in enumerate(self._steps, 1 + len(self.nodes)):
            ports = step.inputs + step.outputs
            tensors = on_stack(fn, [0] * len(ports))
            for slot, number in enumerate(ports):
                if number not in places:
                    places[number] = frame.local(U8, size_in_bytes(self.nodes[number])).address.to(S64)
                described = handles[1 + number], handles[0], places[number]
                self.attempt(frame, table, "dnnl_graph_tensor_create", tensors + WORD * slot, *described)
            sides = len(step.inputs), tensors, len(step.outputs), tensors + WORD * len(step.inputs)
            self.attempt(
                frame, table, "dnnl_graph_compiled_partition_execute", handles[position], memory(stream)[0], *sides
            )
            self.attempt(frame, table, "dnnl_stream_wait", memory(stream)[0])
            for slot in range(len(ports)):
                self._destroy(table, "dnnl_graph_tensor_destroy", memory(tensors)[slot])
        self._destroy(table, "dnnl_stream_destroy", memory(stream)[0])
        if self._api.has_threads:
            self.call(table, "omp_set_num_threads", threads)

    def _destroy(self, table: Value, name: str, handle: Value) -> None:
        """After a failure, some handles were never made."""
        with table.fn.when(handle.ne(0)):
            self.call(table, name, handle)


GRAPH = _Graph


def _rounded_before_add(nodes: list[Node]) -> list[Node]:
    """Some kernels start a product's sum from what is added to it. An identity between the two stops that."""
    product = next(number for number, node in enumerate(nodes) if node.opcode in ("dot", "convolution"))
    if not any(node.opcode == "add" and product in node.inputs for node in nodes):
        return nodes
    identity = nodes[product]._replace(opcode="leaky_relu", inputs=[product], fields={"alpha": 1.0})
    later = [node._replace(inputs=[x + (x >= product) for x in node.inputs]) for node in nodes[product + 1 :]]
    return [*nodes[: product + 1], identity, *later]


def _logical_tensors(nodes: list[Node]) -> list[_Tensor]:
    """A convolution's are listed by role, with strides that say where each role lies."""
    orders = {}
    for node in nodes:
        if node.opcode == "convolution":
            of_input, of_kernel, of_output = node.fields["dim_labels"]
            orders = dict.fromkeys(range(len(nodes)), of_output)
            orders |= {node.inputs[0]: of_input, node.inputs[1]: of_kernel}
            readers = [x for other in nodes for x in other.inputs]
            if any(readers.count(x) > 1 for x in node.inputs):
                raise Refusal("an operand of the convolution has a second role")
    tensors = []
    for number, node in enumerate(nodes):
        order = orders.get(number, range(len(node.dims)))
        tensor = _Tensor(number, len(order), type=_TYPES[node.dtype], property=_VARIABLE, layout=_STRIDED)
        for role, d in enumerate(order):
            tensor.dims[role], tensor.strides[role] = node.dims[d], math.prod(node.dims[d + 1 :])
        tensors.append(tensor)
    return tensors


def _attributes(node: Node, nodes: list[Node]) -> dict[str, Any]:
    fields = node.fields
    if node.opcode == "dot":
        lhs, rhs = (len(nodes[x].dims) for x in node.inputs)
        return {
            "transpose_a": fields["lhs_contracting_dims"] != [lhs - 1],
            "transpose_b": fields["rhs_contracting_dims"] == [rhs - 1],
        }
    if node.opcode == "convolution":
        window = [ops.WindowDim(*w) for w in fields["window"]]
        return {
            "strides": [w.stride for w in window],
            "dilations": [w.window_dilation for w in window],
            "pads_begin": [w.low for w in window],
            "pads_end": [w.high for w in window],
            "groups": fields["feature_group_count"],
            "data_format": b"NCX",
            "weights_format": b"OIX",
        }
    return fields
