"""What the libraries with a graph API share: graphs are built when code is linked, and kernels call them.

A kernel names its graph by a symbol that spells out the graph, so compiled code can be stored and loaded again.
"""

import ctypes
import functools
import importlib
import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from thunkwright.codegen.function import Function
from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.native import installed, symbols
from thunkwright.codegen.values import Value
from thunkwright.ir import Computation, dtypes
from thunkwright.libraries.base import Library, Refusal, edited_types
from thunkwright.libraries.tiles import Node, cut
from thunkwright.options import Options
from thunkwright.runtime.core import driver
from thunkwright.runtime.core.language import Word, as_int, c_string, call, memory, symbol
from thunkwright.target import Target

_PREFIX = "library."


class Api:
    """A shared object whose functions take integers and pointers, and return 0 for success."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.handle = ctypes.CDLL(path)
        except OSError as error:
            raise Refusal(str(error)) from None

    def function(self, name: str) -> Any:
        try:
            return getattr(self.handle, name)
        except AttributeError:
            raise Refusal(f"{self.path} has no function {name}") from None

    def address(self, name: str) -> int:
        return ctypes.cast(self.function(name), ctypes.c_void_p).value or 0

    def __call__(self, name: str, *arguments: Any) -> None:
        if status := self.function(name)(*(ctypes.c_int64(x) if isinstance(x, int) else x for x in arguments)):
            raise Refusal(f"{name} gave status {status}")


def words(numbers: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(numbers))(*numbers)


def size_in_bytes(node: Node) -> int:
    return math.prod(node.dims) * dtypes.BY_NAME[node.dtype].size


class Graph:
    """A tile, built in a library. `table` holds the addresses that its kernel needs, the library's functions first."""

    functions: ClassVar[Sequence[str]]
    table: "ctypes.Array[ctypes.c_int64]"

    def __init__(self, path: str, nodes: list[Node], tasks: int) -> None:
        self.nodes = nodes

    def emit(self, frame: Frame, table: Value, addresses: list[Value]) -> None:
        """Code that runs the graph on its parameters and its result."""
        raise NotImplementedError

    def call(self, table: Value, name: str, *arguments: Word) -> Value:
        return as_int(call(table.fn, memory(table)[self.functions.index(name)], *arguments))

    def attempt(self, frame: Frame, table: Value, name: str, *arguments: Word) -> None:
        """Call a function unless the run has failed. A graph that was built only fails for lack of memory."""
        fn, run = frame.fn, frame.run.to(dtypes.S64)
        with fn.when(~driver.has_failed(run)), fn.when(self.call(table, name, *arguments).ne(0), rare=True):
            driver.fail(run, c_string(fn, f"{name} failed; memory may have run out"))


def on_stack(fn: Function, values: Sequence[Word]) -> Value:
    array = fn.stack(dtypes.S64, len(values))
    for number, value in enumerate(values):
        array[number] = value
    return array.address.to(dtypes.S64)


@functools.lru_cache(maxsize=32)  # so that the pass, the emitter and the linker share one build
def _graph(name: str) -> Graph:
    library, description = name.removeprefix(_PREFIX).split(".")
    path, nodes, tasks = json.loads(bytes.fromhex(description))
    build: type[Graph] = importlib.import_module(f"{__package__}.{library}").GRAPH
    return build(path, [Node(*node) for node in nodes], tasks)


class _Address(int):
    """Linked code keeps the addresses that it was given, and so keeps their graphs."""

    graph: Graph


def _resolve(name: str) -> int:
    graph = _graph(name)
    address = _Address(ctypes.addressof(graph.table))
    address.graph = graph
    return address


symbols.provide(_PREFIX, _resolve)


class GraphLibrary(Library):
    """A built-in library. The module of its name has its subclass of `Graph`, as `GRAPH`."""

    how_to_install: ClassVar[str]

    def __init__(self, target: Target, options: Options) -> None:
        super().__init__(target, options)
        self.path = installed.path(self.name, options)
        self.fusion_types = edited_types(self.fusion_types, getattr(options, f"{self.name}_fusions"))

    def open(self) -> Api:
        raise NotImplementedError

    def load(self) -> None:
        remedy = f"{self.how_to_install}, or set {self.name}_path to its file"
        if not self.path:
            raise Refusal(f"{self.name} is not installed", remedy=remedy)
        try:
            self.open()
        except Refusal as refusal:
            raise Refusal(f"{self.name} will not load: {refusal.message}", remedy=remedy) from None

    def implement(self, body: Computation) -> Implementation:
        tiles = cut(body, self.target.threads)
        descriptions = [json.dumps([self.path, tile.nodes, len(tile.tasks)], separators=(",", ":")) for tile in tiles]
        names = [f"{_PREFIX}{self.name}.{description.encode().hex()}" for description in descriptions]
        graphs = list(map(_graph, names))

        def emit(frame: Frame) -> None:
            for tile, name, graph in zip(tiles, names, graphs, strict=True):
                with frame.fn.when((frame.task >= tile.tasks.start) & (frame.task < tile.tasks.stop)):
                    starts = [frame.argument(buffer, dtypes.U8) + frame.task * stride for buffer, stride in tile.parts]
                    graph.emit(frame, symbol(frame.fn, name), [start.address.to(dtypes.S64) for start in starts])

        return Implementation([Kernel(self.name, emit, tiles[-1].tasks.stop)])
