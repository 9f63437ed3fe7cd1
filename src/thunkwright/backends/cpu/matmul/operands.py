"""What dots and convolutions share in getting ready for the micro-kernels.

The result's last dimension is one operand's, and contiguous in it. Packing that operand into panels is a `copy` with a
tiled layout, so it is shared, hoisted out of loops, and fused with what makes the operand, like any other op.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thunkwright.backends.cpu.matmul import microkernel
from thunkwright.backends.cpu.matmul.weights import Weights, mark_as_unchanging
from thunkwright.fusion.loops import definitions, storage
from thunkwright.fusion.loops.views import strides
from thunkwright.ir import Builder, DType, Instr, Layout, Shape, ops
from thunkwright.ir.dtypes import S8, S32, U8
from thunkwright.target import Target

_MARK = '"matmul"'
_FEW_ROWS = 256  # with no more, packing as the micro-kernels go beats a pass of its own over the right operand
_FEWEST_PRODUCTS = 1500  # below this, plain loops beat a call

TRANSPOSING = 0.5  # cycles per element
Product = Callable[[Instr, Instr, DType], Instr]  # builds the op on real operands, summing in the given type


def is_matmul(instr: Instr) -> bool:
    return instr.attributes.get("backend_config") == _MARK


def sum_type(instr: Instr) -> DType:
    """The type of the micro-kernels' accumulators. A complex product is four real ones."""
    total = definitions.product_type(instr).real
    return S32 if total.is_integer and total.bits < 32 else total


def is_worthwhile(rows: int, columns: int, depth: int) -> bool:
    return rows >= 3 and columns >= 4 and depth >= 4 and rows * columns * depth >= _FEWEST_PRODUCTS


def is_loop_invariant(x: Instr) -> bool:
    """Whether `x` only views state that a loop hands on unchanged, so that work on it alone would be hoisted."""
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice | ops.Reverse | ops.Convert):
        x = x.operands[0]
    root = x.parent.root
    is_state = isinstance(x.op, ops.GetTupleElement) and isinstance(x.operands[0].op, ops.Parameter)
    return is_state and isinstance(root.op, ops.Tuple) and x in root.operands


@dataclass
class Operands:
    b: Builder
    target: Target
    weights: Weights
    layers: int  # how many convolutions the computation has

    def is_packed_once(self, x: Instr) -> bool:
        return is_loop_invariant(x) or self.weights.holds(x)

    def copied(self, x: Instr, layout: Layout | None = None) -> Instr:
        copy = self.b.add(ops.Copy(), x, shape=Shape(x.shape.dtype, x.shape.dims, layout))
        if self.is_packed_once(x):
            mark_as_unchanging(copy)
        return copy

    def vectors(self, columns: int, like: Instr) -> int:
        return -(-columns * max(like.shape.dtype.real.size, 4) // self.target.vector_bytes)

    def steps_at_once(self, left: Instr, right: Instr, total: DType, length: int = 0) -> int:
        """How many steps of the depth one instruction can sum, given the `length` of its innermost dimension."""
        are_bytes = left.shape.dtype in (S8, U8) and right.shape.dtype is S8
        if are_bytes and total is S32 and length % 4 == 0 and microkernel.sums_four_bytes(self.target):
            return 4
        first, second = (microkernel.paired_type(x.shape.dtype, total, self.target) for x in (left, right))
        return 2 if first and first is second and length % 2 == 0 else 1

    def dtypes(self, left: Instr, total: DType, at_once: int) -> tuple[DType, DType]:
        """The types in which the micro-kernels take the operands."""
        if at_once == 4:
            return microkernel.left_byte_type(left.shape.dtype, self.target), S8
        paired = microkernel.paired_type(left.shape.dtype, total, self.target) if at_once == 2 else None
        return paired or total, paired or total

    def raised(self, left: Instr) -> Instr:
        """Signed bytes plus 128, where only the right operand may be signed. `lowered` then mends the product."""
        return self.b.add(ops.Xor(), self.b.convert(left, U8), self.b.full(left.shape.with_dtype(U8), 128))

    def lowered(self, product: Instr, right: Instr, summed: Sequence[int], places: Sequence[int]) -> Instr:
        """left . right = (left + 128) . right - 128 * sum(right), exactly, since integers wrap."""
        b = self.b
        sums = b.reduce(b.convert(right, S32), ops.Add(), 0, sorted(summed))
        excess = b.add(ops.Multiply(), sums, b.full(sums.shape, 128))
        return b.add(ops.Subtract(), product, b.broadcast(excess, product.shape.dims, places))

    def contiguous(self, x: Instr) -> Instr:
        return x if strides(x)[-1] == 1 else self.b.add(ops.Copy(), x)

    def packed(self, right: Instr, depth_rank: int, rows: int, total: DType) -> Instr:
        """The right operand, whose dimensions end with those of the depth and then the columns."""
        dims, group, steps = right.shape.dims, total.size // right.shape.dtype.size, strides(right)
        width = microkernel.panel_width(dims[-1], total, self.target)
        if group == 1 and steps[-1] == 1:
            span = max(abs(steps[d]) * dims[d] for d in range(-1 - depth_rank, -1))
            dense = dims[-1] <= width and span <= 2 * math.prod(dims[-1 - depth_rank :])
            if dense or (rows <= _FEW_ROWS and not self.is_packed_once(right)):
                return right
        return self.copied(right, storage.panel_layout(dims, depth_rank, width, group))

    def matmul(self, op: ops.Op, first: Instr, second: Instr, total: DType) -> Instr:
        instr = self.b.add(op, first, second, shape=op.infer([first.shape, second.shape], Shape(total)))
        instr.attributes = {**instr.attributes, "backend_config": _MARK}
        return instr
