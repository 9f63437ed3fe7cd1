"""What XNNPACK and its successor YNNPACK share: the subgraphs that they take, and a runtime for each task."""

import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_void_p
from typing import Any, ClassVar

import numpy as np

from thunkwright.codegen.kernel import Frame
from thunkwright.codegen.values import Value
from thunkwright.fusion.loops import idioms, sums
from thunkwright.ir import DType, Instr, ops
from thunkwright.ir.dtypes import BF16, F32
from thunkwright.libraries.base import Refusal
from thunkwright.libraries.graphs import Api, Graph, GraphLibrary, words
from thunkwright.libraries.onednn import is_matrix_product
from thunkwright.libraries.tiles import Node
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import WORD, Atomic, memory

_SHORTEST_SIDE, _FEWEST_MAPPED, _FEWEST_REDUCED = 8, 64, 32768
_TRIAL_ARRAYS = [2.5, -3.75, 7.25, 0.75], [2, 5, -3, 9], [0, 0, 0, 0]
_TRIAL_LENGTH = len(_TRIAL_ARRAYS[0])
_TRIALS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "abs": np.abs,
    "ceil": np.ceil,
    "floor": np.floor,
    "round-nearest-even": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reduce": np.sum,
}


class SubgraphLibrary(GraphLibrary):
    fusion_types: Sequence[str] = ("dot", "reduce", "eltwise")
    longest_sum = sums.MOST_IN_A_ROW  # their dots add long runs into one register
    elementwise: ClassVar[Collection[str]]  # the opcodes that keep our numerical rules in f32
    most_dims: ClassVar[int]

    def prefix(self) -> str:
        return "ynn_fusion"

    def supports(self, instr: Instr) -> bool:
        op, types = instr.op, {x.shape.dtype for x in instr.operands}
        if any(x.shape.rank > self.most_dims for x in (instr, *instr.operands)):
            return False
        if isinstance(op, ops.Dot):
            typed = types in ({F32}, {BF16}) and instr.shape.dtype in (F32, *types)
            return typed and is_matrix_product(instr) and _suits_dot(instr, op)
        if isinstance(op, ops.Reduce):
            return types == {F32} and _is_large_sum(instr, op)
        if isinstance(op, ops.Convert):
            return {*types, instr.shape.dtype} == {F32, BF16} and instr.shape.size >= _FEWEST_MAPPED
        return op.opcode in self.elementwise and types == {F32} and instr.shape.size >= _FEWEST_MAPPED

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


def external_nodes(nodes: Sequence[Node]) -> list[int]:
    """The parameters and then the result, in the order of the addresses that a kernel gives."""
    return [number for number, node in enumerate(nodes) if not node.inputs] + [len(nodes) - 1]


def try_ops(path: str, opcodes: dict[str, int], run: Callable[[list[Node], list[int]], None]) -> None:
    """No build promises to number its ops as we do, so each is tried once.

    `opcodes` gives the number of operands of each. `run` takes a graph and the addresses of its arrays.
    """
    x, y, result = np.tile(np.array(_TRIAL_ARRAYS, np.float32), 4)  # with room to be read past
    parameter = Node("parameter", "f32", [_TRIAL_LENGTH], [], {})
    for opcode, arity in opcodes.items():
        with np.errstate(invalid="ignore"):
            expected = _TRIALS[opcode](*(operand[:_TRIAL_LENGTH] for operand in (x, y)[:arity]))
        node = Node(opcode, "f32", list(expected.shape), list(range(arity)), {"dimensions": [0]})
        run([parameter] * arity + [node], [array.ctypes.data for array in (*(x, y)[:arity], result)])
        if not np.allclose(result[: expected.size], expected, equal_nan=True):
            raise Refusal(f"{path} gives a wrong {opcode}")


def free_with(owner: object, api: Api, deleter: str, handle: c_void_p) -> None:
    weakref.finalize(owner, api.function(deleter), handle).atexit = False


class Runtimes(Graph):
    """A runtime runs its graph on one thread at a time, so there is one for each task.

    The table has the functions, the runtimes, and a word for each runtime that says it is in use.
    """

    def keep(self, api: Api, runtimes: Sequence[int]) -> None:
        self._count = len(runtimes)
        self.table = words([*map(api.address, self.functions), *runtimes, *[0] * self._count])
        _live_graphs.add(self)

    def release_all(self) -> None:
        self.table[-self._count :] = [0] * self._count

    @contextmanager
    def claiming(self, frame: Frame, table: Value) -> Iterator[Value]:
        """Emits code that holds a runtime round the body."""
        fn, runtimes = frame.fn, table + WORD * len(self.functions)
        turn = fn.variable(frame.task % self._count)
        with fn.repeat() as stop_if:  # only another caller of the same graph can make a task wait
            stop_if(Atomic(runtimes + WORD * (self._count + turn.get())).swap_if(0, 1))
            turn.set((turn.get() + 1) % self._count)
            system.yield_core(fn)
        yield memory(runtimes)[turn.get()]
        Atomic(runtimes + WORD * (self._count + turn.get())).store(0)


_live_graphs: "weakref.WeakSet[Runtimes]" = weakref.WeakSet()


def _forget_other_threads() -> None:
    for graph in _live_graphs:
        graph.release_all()


os.register_at_fork(after_in_child=_forget_other_threads)
