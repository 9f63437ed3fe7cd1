"""Values that come from nowhere, tuples, calls and control flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import PRED, S32, TOKEN
from thunkwright.ir.ops.base import Dims, Op, op
from thunkwright.ir.shapes import Shape

if TYPE_CHECKING:
    from thunkwright.ir.graph import Computation


class Literal:
    """A read-only array that compares by its bits, so NaN equals NaN and -0 differs from 0."""

    __slots__ = ("_hash", "array")
    __match_args__ = ("array",)

    def __init__(self, value: Any) -> None:
        self.array: NDArray[Any] = np.asarray(value, order="C").view()
        self.array.flags.writeable = False
        self._hash = hash((self.array.shape, self.array.reshape(-1)[:64].tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Literal) or self._hash != other._hash or self.array.dtype != other.array.dtype:
            return False
        return self.array.shape == other.array.shape and self.array.tobytes() == other.array.tobytes()

    def __repr__(self) -> str:
        return repr(self.array)


@op("parameter", 0)
class Parameter(Op):
    number: int


@op("constant", 0)
class Constant(Op):
    """An array. The text's tuple constants are read as tuples of these."""

    literal: Literal

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        return Shape(dtypes.from_numpy(self.literal.array.dtype), self.literal.array.shape)


@op("elided-constant", 0)
class ElidedConstant(Op):
    """A constant whose values the text leaves out: `constant({...})`. Two of them are never known to be equal."""

    identity: int


@op("iota", 0)
class Iota(Op):
    iota_dimension: int

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays([shape := self.needs(declared)])
        self.require_dims([self.iota_dimension], shape.rank, "iota_dimension")
        return shape


@op("tuple")
class Tuple(Op):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        return Shape.tuple_of(operands)


@op("get-tuple-element", 1)
class GetTupleElement(Op):
    index: int

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        if not 0 <= self.index < len(operands[0].elements):
            self.require(False, f"finds no element {self.index} in {operands[0]}", "index")
        return operands[0].elements[self.index]


class Forwarding(Op):
    """The result has the first operand's value."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        return operands[0]


@op("copy", 1)
class Copy(Forwarding):
    """The same value in memory of its own, perhaps in another layout."""


@op("opt-barrier", 1)
class OptBarrier(Forwarding): ...


@op("add-dependency", 2)
class AddDependency(Forwarding): ...


@op("after-all")
class AfterAll(Op):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(all(x.dtype is TOKEN for x in operands), "takes only tokens")
        return Shape(TOKEN)


@op("call")
class Call(Op):
    to_apply: Computation

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_signature("to_apply", self.to_apply, operands, None)
        return self.to_apply.root.shape


@op("fusion")
class Fusion(Op):
    """A call that runs as one kernel."""

    calls: Computation
    kind: str

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_signature("calls", self.calls, operands, None)
        return self.calls.root.shape


@op("map")
class Map(Op):
    to_apply: Computation
    dimensions: Dims = ()

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        self.require(len({x.dims for x in operands}) == 1, "needs one or more operands with the same dimensions")
        whole = self.dimensions in ((), tuple(range(operands[0].rank)))
        self.require(whole, "applies to every dimension, in order", "dimensions")
        self.require_arrays([result := self.to_apply.root.shape])
        self.require_signature("to_apply", self.to_apply, [Shape(x.dtype) for x in operands], Shape(result.dtype))
        return operands[0].with_dtype(result.dtype)


@op("while", 1)
class While(Op):
    condition: Computation
    body: Computation

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_signature("condition", self.condition, operands, Shape(PRED))
        self.require_signature("body", self.body, operands, operands[0])
        return operands[0]


@op("conditional")
class Conditional(Op):
    """Branch i takes operand i + 1. True selects branch 0; an index out of range selects the last."""

    branch_computations: tuple[Computation, ...]

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        branches = self.branch_computations
        self.require(branches and len(operands) == len(branches) + 1, "needs a selector and one operand per branch")
        by_pred = operands[0].compatible(Shape(PRED)) and len(branches) == 2
        self.require(by_pred or operands[0].compatible(Shape(S32)), f"cannot select a branch by {operands[0]}")
        for branch, operand in zip(branches, operands[1:], strict=True):
            self.require_signature("branch_computations", branch, [operand], branches[0].root.shape)
        return branches[0].root.shape


@op("custom-call")
class CustomCall(Op):
    """Its `backend_config`, layout constraints and aliases are among the instruction's attributes."""

    custom_call_target: str
    custom_call_has_side_effect: bool = False
    called_computations: tuple[Computation, ...] = ()

    @property
    def has_side_effect(self) -> bool:
        return self.custom_call_has_side_effect


UNDEFINED = CustomCall("AllocateBuffer")  # memory that nothing has written


@op("uninterpreted")
class Uninterpreted(Op):
    """An op that is read and printed but never run, such as `domain`. `callees[i]` is attribute `roles[i]`."""

    name: str
    roles: tuple[str, ...] = ()
    callees: tuple[Computation, ...] = ()

    @property
    def has_side_effect(self) -> bool:
        return True


@op("scan")
class Scan(Op):
    """Operands are inputs, then carries. `to_apply` takes a slice of each input and the carries, and gives a slice of
    each output and the next carries. The results are the outputs, then the last carries."""

    dimensions: Dims  # exactly one
    num_carries: int
    to_apply: Computation
    is_reverse: bool = False

    def length(self, operands: Sequence[Shape], declared: Shape | None) -> int:
        """The number of steps, which only the outputs tell if there is no input."""
        stacked = operands[0] if len(operands) > self.num_carries else next(self.needs(declared).leaves())[1]
        self.require_dims(self.dimensions, stacked.rank, "dimensions")
        return stacked.dims[self.dimensions[0]]

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(len(self.dimensions) == 1, "needs one dimension", "dimensions")
        root, carried, axis = self.to_apply.root.shape, self.num_carries, self.dimensions[0]
        gives = root.elements if root.is_tuple else (root,)
        counted = gives and 0 <= carried <= min(len(operands), len(gives))
        self.require(counted, f"cannot carry {carried} values", "num_carries")
        inputs, carries = operands[: len(operands) - carried], operands[len(operands) - carried :]
        outputs = gives[: len(gives) - carried]
        self.require(inputs or outputs and any(self.needs(declared).leaves()), "needs an input or an output")
        self.require_arrays([*inputs, *outputs])
        length = self.length(operands, declared)
        self.require(all(x.dims[axis : axis + 1] == (length,) for x in inputs), "has inputs of different lengths")
        self.require(all(axis <= x.rank for x in outputs), f"cannot stack its outputs along {axis}", "dimensions")
        slices = [x.with_dims(x.dims[:axis] + x.dims[axis + 1 :]) for x in inputs]
        expected = Shape.tuple_of([*outputs, *carries]) if root.is_tuple else [*outputs, *carries][0]
        self.require_signature("to_apply", self.to_apply, [*slices, *carries], expected)
        results = [x.with_dims((*x.dims[:axis], length, *x.dims[axis:])) for x in outputs] + list(carries)
        return Shape.tuple_of(results) if root.is_tuple else results[0]
