"""Adding instructions to a computation without spelling out shapes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from thunkwright.ir import dtypes, ops
from thunkwright.ir.dtypes import DType
from thunkwright.ir.graph import Computation, Instr
from thunkwright.ir.shapes import Shape


class Builder:
    """New instructions take the location, metadata, scheduling group and stream of `origin`, their source."""

    def __init__(self, computation: Computation, origin: Instr | None = None) -> None:
        self.computation = computation
        self.origin = origin
        self.added: list[Instr] = []

    def add(self, op: ops.Op, *operands: Instr, shape: Shape | None = None, name: str = "") -> Instr:
        if shape is None:
            shape = op.infer([operand.shape for operand in operands], None)
        instr = self.computation.add(op, operands, shape, name)
        if origin := self.origin:
            instr.location = origin.location
            if "metadata" in origin.attributes:
                instr.attributes = {"metadata": origin.attributes["metadata"]}
            frontend = origin.attributes.get("frontend_attributes", "")
            if operands and ("_scheduling_group_id" in frontend or "_xla_stream_annotation" in frontend):
                instr.attributes = {**instr.attributes, "frontend_attributes": frontend}
        self.added.append(instr)
        return instr

    def inline(self, callee: Computation, bound: dict[Instr, Instr]) -> dict[Instr, Instr]:
        """Copy `callee` here, with `bound` standing in for its parameters. Returns each instruction's copy."""
        copies = self.computation.copy_from(callee, dict(bound))
        self.added += [copy for instr, copy in copies.items() if instr not in bound]
        return copies

    def parameter(self, shape: Shape, name: str = "") -> Instr:
        return self.add(ops.Parameter(len(self.computation.parameters)), shape=shape, name=name)

    def constant(self, value: Any, dtype: DType | None = None) -> Instr:
        array = np.array(value) if dtype is None else np.asarray(value).astype(dtype.numpy)
        return self.add(ops.Constant(ops.Literal(array)), shape=Shape(dtypes.from_numpy(array.dtype), array.shape))

    def full(self, shape: Shape, value: Any) -> Instr:
        return self.broadcast(self.constant(value, shape.dtype), shape.dims, ())

    def iota(self, shape: Shape, dimension: int) -> Instr:
        return self.add(ops.Iota(dimension), shape=shape)

    def broadcast(self, x: Instr, dims: Iterable[int], dimensions: Iterable[int] = ()) -> Instr:
        shape, placed = x.shape.with_dims(dims), tuple(dimensions)
        if shape.dims == x.shape.dims and placed == tuple(range(shape.rank)):
            return x
        return self.add(ops.Broadcast(placed), x, shape=shape)

    def reshape(self, x: Instr, dims: Iterable[int]) -> Instr:
        shape = x.shape.with_dims(dims)
        return x if shape.dims == x.shape.dims else self.add(ops.Reshape(), x, shape=shape)

    def transpose(self, x: Instr, order: Iterable[int]) -> Instr:
        order = tuple(order)
        return x if order == tuple(range(len(order))) else self.add(ops.Transpose(order), x)

    def convert(self, x: Instr, dtype: DType) -> Instr:
        return x if x.shape.dtype is dtype else self.add(ops.Convert(), x, shape=x.shape.with_dtype(dtype))

    def slice(self, x: Instr, dimension: int, start: int, limit: int, stride: int = 1) -> Instr:
        """A slice along one dimension."""
        bounds = [(start, limit, stride) if d == dimension else (0, size, 1) for d, size in enumerate(x.shape.dims)]
        return self.add(ops.Slice(tuple(bounds)), x)

    def pack(self, elements: Iterable[Instr]) -> Instr:
        return self.add(ops.Tuple(), *elements)

    def element(self, x: Instr, index: int) -> Instr:
        if isinstance(x.op, ops.Tuple):
            return x.operands[index]
        return self.add(ops.GetTupleElement(index), x, shape=x.shape.elements[index])

    def unpack(self, x: Instr) -> list[Instr]:
        """The elements of a tuple, or an array alone."""
        return [self.element(x, i) for i in range(len(x.shape.elements))] if x.shape.is_tuple else [x]

    def reduce(self, x: Instr, combine: ops.Op, initial: Any, dimensions: Iterable[int]) -> Instr:
        op = ops.Reduce(tuple(dimensions), reducer(combine, x.shape.dtype))
        return self.add(op, x, self.constant(initial, x.shape.dtype))


def define(name: str, parameters: Sequence[Shape], body: Callable[..., Instr]) -> Computation:
    """A computation whose root is `body(builder, *parameters)`."""
    b = Builder(Computation(name))
    inputs = [b.add(ops.Parameter(number), shape=shape) for number, shape in enumerate(parameters)]
    b.computation.root = body(b, *inputs)
    return b.computation


def reducer(combine: ops.Op, dtype: DType) -> Computation:
    """One binary op on scalars, as a computation."""
    return define(combine.opcode, [Shape(dtype)] * 2, lambda b, x, y: b.add(combine, x, y))
