"""Puts each large dot and convolution in the form that the micro-kernels take.

The result's last dimension is the right operand's, and contiguous in it. Packing that operand into panels is a `copy`
with a tiled layout, so it is shared, hoisted out of loops, and fused with what makes the operand, like any other op.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.cpu.matmul import microkernel
from thunkwright.ir import Builder, DType, Instr, Module, Shape, dtypes, ops
from thunkwright.loops import definitions, storage
from thunkwright.loops.views import strides
from thunkwright.target import Target

_MARK = '"matmul"'
_FEW_ROWS = 256  # with no more, packing as the micro-kernels go beats a pass of its own over the right operand
_FEWEST_PRODUCTS = 1500  # below this, plain loops beat a call


def is_matmul(instr: Instr) -> bool:
    return instr.attributes.get("backend_config") == _MARK


def _is_worthwhile(rows: int, columns: int, depth: int) -> bool:
    return rows >= 3 and columns >= 4 and depth >= 4 and rows * columns * depth >= _FEWEST_PRODUCTS


def _size(x: Instr, dimensions: Sequence[int]) -> int:
    return math.prod(x.shape.dims[d] for d in dimensions)


def _is_loop_invariant(x: Instr) -> bool:
    """Whether `x` only views state that a loop hands on unchanged, so that its packing would be hoisted."""
    while isinstance(x.op, ops.Reshape | ops.Transpose | ops.Slice | ops.Reverse):
        x = x.operands[0]
    root = x.parent.root
    is_state = isinstance(x.op, ops.GetTupleElement) and isinstance(x.operands[0].op, ops.Parameter)
    return is_state and isinstance(root.op, ops.Tuple) and x in root.operands


@dataclass
class PrepareMatmuls:
    target: Target

    def __call__(self, module: Module) -> bool:
        changed = False
        for computation in control_flow_computations(module):
            for instr in computation.instructions:
                if isinstance(instr.op, ops.Dot | ops.Convolution) and instr.shape.size:
                    new = self._rewrite(Builder(computation, instr), instr)
                    if new is not None:
                        computation.replace(instr, new)
                        changed = True
        return changed

    def _rewrite(self, b: Builder, instr: Instr) -> Instr | None:
        build = self._dot(b, instr) if isinstance(instr.op, ops.Dot) else self._convolution(b, instr)
        total = definitions.product_type(instr)
        if build is None or total is dtypes.PRED:
            return None
        if not total.is_complex:
            total = dtypes.S32 if total.is_integer and total.bits < 32 else total
            return b.convert(build(instr.operands[0], instr.operands[1], total), instr.shape.dtype)
        wide = [b.convert(x, total) for x in instr.operands]
        (lr, li), (rr, ri) = ([b.add(part, x) for part in (ops.Real(), ops.Imag())] for x in wide)
        real = b.add(ops.Subtract(), build(lr, rr, total.real), build(li, ri, total.real))
        imaginary = b.add(ops.Add(), build(lr, ri, total.real), build(li, rr, total.real))
        return b.convert(b.add(ops.Complex(), real, imaginary), instr.shape.dtype)

    def _operand_type(self, left: Instr, right: Instr, total: DType, pairs_up: bool) -> DType:
        paired = {microkernel.paired_type(x.shape.dtype, total, self.target) for x in (left, right)}
        return (paired.pop() if pairs_up and len(paired) == 1 else None) or total

    def _packed(self, b: Builder, right: Instr, depth_rank: int, rows: int, total: DType) -> Instr:
        dims, group, steps = right.shape.dims, total.size // right.shape.dtype.size, strides(right)
        width = microkernel.panel_width(dims[-1], total, self.target)
        if group == 1 and steps[-1] == 1:
            span = max(
                abs(step or 0) * size
                for step, size in zip(steps[-1 - depth_rank : -1], dims[-1 - depth_rank : -1], strict=True)
            )
            dense = dims[-1] <= width and span <= 2 * math.prod(dims[-1 - depth_rank :])
            if dense or (rows <= _FEW_ROWS and not _is_loop_invariant(right)):
                return right
        layout = storage.panel_layout(dims, depth_rank, width, group)
        return b.add(ops.Copy(), right, shape=Shape(right.shape.dtype, dims, layout))

    def _marked(self, b: Builder, op: ops.Op, left: Instr, right: Instr, total: DType) -> Instr:
        instr = b.add(op, left, right, shape=op.infer([left.shape, right.shape], Shape(total)))
        instr.attributes = {**instr.attributes, "backend_config": _MARK}
        return instr

    def _dot(self, b: Builder, instr: Instr) -> Callable[[Instr, Instr, DType], Instr] | None:
        op, (lhs, rhs) = instr.op, instr.operands
        assert isinstance(op, ops.Dot)
        swapped = ops.Dot(op.rhs_contracting_dims, op.lhs_contracting_dims, op.rhs_batch_dims, op.lhs_batch_dims)
        batch, split = len(op.lhs_batch_dims), lhs.shape.rank - len(op.lhs_contracting_dims)
        minor = max((d for d, size in enumerate(instr.shape.dims) if size > 1), default=0)
        if len(instr.users) == 1 and isinstance(user := next(iter(instr.users)).op, ops.Transpose):
            minor = [d for d in user.dimensions if instr.shape.dims[d] > 1 or d == minor][-1]
        straight = self._dot_cost(op, lhs, rhs, transposed=minor < split)
        turned = self._dot_cost(swapped, rhs, lhs, transposed=not batch <= minor < split)
        if straight == turned == math.inf:
            return None
        if straight <= turned:
            return lambda left, right, total: self._product(b, op, left, right, total)
        middle = batch + instr.shape.rank - split
        order = [*range(batch), *range(middle, instr.shape.rank), *range(batch, middle)]
        return lambda left, right, total: b.transpose(self._product(b, swapped, right, left, total), order)

    def _dot_cost(self, op: ops.Dot, left: Instr, right: Instr, transposed: bool) -> float:
        """Cycles per batch entry. `transposed` says that users want the result the other way round."""
        free = op.rhs_free(right.shape.rank)
        rows, columns = _size(left, op.lhs_free(left.shape.rank)), _size(right, free)
        depth = _size(left, op.lhs_contracting_dims)
        if not _is_worthwhile(rows, columns, depth):
            return math.inf
        vectors = -(-columns * max(left.shape.dtype.real.size, 4) // self.target.vector_bytes)
        left_steps, right_steps = strides(left), strides(right)
        cycles = rows * depth * (vectors + 0.3)
        cycles += depth * columns * (0.3 if any(right_steps[d] == 1 for d in free) else 0.6)
        cycles += rows * depth * (0 if any(left_steps[d] == 1 for d in op.lhs_contracting_dims) else 0.3)
        return cycles + rows * columns * 0.5 * transposed

    def _product(self, b: Builder, op: ops.Dot, left: Instr, right: Instr, total: DType) -> Instr:
        dims = op.infer([left.shape, right.shape], None).dims
        left_steps = strides(left)
        pairs = sorted(
            zip(op.lhs_contracting_dims, op.rhs_contracting_dims, strict=True),
            key=lambda pair: left_steps[pair[0]] == 1,
        )
        summed, right_summed = (tuple(side) for side in zip(*pairs, strict=True))
        dtype = self._operand_type(left, right, total, left.shape.dims[summed[-1]] % 2 == 0)
        left_batch, free = op.lhs_batch_dims, op.lhs_free(left.shape.rank)
        rows = _size(left, free)
        if dtype is not total and left_steps[summed[-1]] != 1:
            left = b.add(ops.Copy(), b.convert(b.transpose(left, left_batch + free + summed), dtype))
            left_batch, summed = tuple(range(len(left_batch))), tuple(range(left.shape.rank)[-len(summed) :])

        *others, last = op.rhs_free(right.shape.rank)
        if others and right.shape.dims[last] * total.size % (4 * self.target.vector_bytes):
            right = b.transpose(right, [*op.rhs_batch_dims, *right_summed, *others, last])
            right = b.reshape(
                right, [*right.shape.dims[: -1 - len(others)], math.prod(right.shape.dims[-1 - len(others) :])]
            )
        else:
            right = b.transpose(right, [*op.rhs_batch_dims, *others, *right_summed, last])
        right = self._packed(b, b.convert(right, dtype), len(summed), rows, total)
        depth = tuple(range(right.shape.rank)[-1 - len(summed) : -1])
        product = ops.Dot(summed, depth, left_batch, tuple(range(len(left_batch))))
        return b.reshape(self._marked(b, product, b.convert(left, dtype), right, total), dims)

    def _convolution(self, b: Builder, instr: Instr) -> Callable[[Instr, Instr, DType], Instr] | None:
        op = instr.op
        assert isinstance(op, ops.Convolution)
        labels, rank, groups = op.dim_labels, instr.shape.rank, op.feature_group_count * op.batch_group_count
        features = instr.shape.dims[labels.output[1]]
        rows = instr.shape.size // features
        if not _is_worthwhile(rows, features // groups, definitions.reduction_size(instr)):
            return None
        kernel_order = sorted(range(rank), key=lambda d: d == labels.kernel[0])
        output_order = sorted(range(rank), key=lambda d: d == labels.output[1])
        new_labels = ops.ConvLabels(
            labels.input, tuple(map(kernel_order.index, labels.kernel)), tuple(map(output_order.index, labels.output))
        )
        window = tuple(w._replace(low=0, high=0, base_dilation=1) for w in op.window)
        padding = [(0, 0, 0)] * rank
        for d, w in zip(labels.input[2:], op.window, strict=True):
            padding[d] = w.low, w.high, w.base_dilation - 1

        def build(x: Instr, kernel: Instr, total: DType) -> Instr:
            channels_last = labels.input[1] == rank - 1 and new_labels.kernel[1] == rank - 2 and groups == 1
            dtype = self._operand_type(x, kernel, total, channels_last and x.shape.dims[-1] % 2 == 0)
            x = b.convert(x, dtype)
            if any(map(any, padding)):
                x = b.add(ops.Pad(tuple(padding)), x, b.constant(0, dtype))
            elif dtype is not total and strides(x)[-1] != 1:
                x = b.add(ops.Copy(), x)
            kernel = b.convert(b.transpose(kernel, kernel_order), dtype)
            if groups == 1:
                kernel = self._packed(b, kernel, rank - 1, rows, total)
            elif strides(kernel)[-1] != 1:
                kernel = b.add(ops.Copy(), kernel)
            product = self._marked(b, dataclasses.replace(op, dim_labels=new_labels, window=window), x, kernel, total)
            return b.transpose(product, map(output_order.index, range(rank)))

        return build
