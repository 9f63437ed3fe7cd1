"""How an instruction's elements lie in memory, if it only views another's."""

from collections.abc import Sequence

from thunkwright.fusion.loops import definitions
from thunkwright.fusion.loops.index import ZERO, Index, Var
from thunkwright.fusion.loops.nodes import Expr
from thunkwright.fusion.loops.storage import stored_offset
from thunkwright.ir import Instr, ops

STRIDED_VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.DynamicSlice)


class _LastRead:
    instr: Instr
    index: Index

    def read(self, instr: Instr, index: Index) -> Expr:
        self.instr, self.index = instr, index
        return Expr(instr.shape.dtype)

    def loops(self, instr: Instr, index: Index, extents: Sequence[int]) -> tuple[Sequence[Var], Index]:
        return (), (ZERO,) * len(extents)


def stays_strided(instr: Instr, index: Index) -> bool:
    """Whether reading `instr` at `index` can be done on its operand, by strides alone."""
    return isinstance(instr.op, ops.Reshape) or (
        isinstance(instr.op, STRIDED_VIEWS) and all(i.is_linear for i in index)
    )


def strides(instr: Instr) -> list[int]:
    """The elements between steps of each dimension, in the array that has memory. 0 where there is only one step."""
    variables = [Var("i", size) for size in instr.shape.dims]
    found = _LastRead()
    found.read(instr, tuple(var.index for var in variables))
    while stays_strided(found.instr, found.index):
        definitions.define(found.instr, found.index, found)
    offset = stored_offset(found.index, found.instr.shape.dims, found.instr.shape.layout)
    return [offset.stride(var) or 0 for var in variables]
