"""Sums in disguise become plain ones, which every backend keeps accurate. Any other reducer is applied as written."""

import dataclasses

from thunkwright.ir import Builder, Instr, ops, reducer
from thunkwright.ir.dtypes import F32
from thunkwright.passes.algebra.table import holds_every_value, one_or_tuple
from thunkwright.passes.rewrite import Rules

expose_sums = Rules("expose_sums")


def _unwidened(x: Instr) -> Instr:
    is_widened = isinstance(x.op, ops.Convert) and holds_every_value(x.shape.dtype, x.operands[0].shape.dtype)
    return x.operands[0] if is_widened else x


def _commutative_op(result: Instr, total: Instr, term: Instr) -> ops.Op | None:
    """The one op that makes `result` of these two parameters. A float may be added in a wider type."""
    if isinstance(result.op, ops.Convert) and result.shape.dtype.is_float and result.operands[0].op == ops.Add():
        result = result.operands[0]
    commutes = isinstance(result.op, ops.Add | ops.Multiply | ops.Maximum | ops.Minimum | ops.And | ops.Or | ops.Xor)
    return result.op if commutes and set(map(_unwidened, result.operands)) == {total, term} else None


@expose_sums.rule(ops.Reduce, ops.ReduceWindow, ops.Scatter)
def separate_sums(b: Builder, instr: Instr) -> Instr | None:
    """A reducer whose results have nothing to do with each other is several, and so is the op that calls it."""
    op, operands, count = instr.op, instr.operands, len(instr.operands) // 2
    assert isinstance(op, ops.Reduce | ops.ReduceWindow | ops.Scatter)
    root, parameters = op.to_apply.root, op.to_apply.parameters
    if not isinstance(root.op, ops.Tuple | ops.Convert) or instr.shape.is_tuple != (count > 1):
        return None
    results = root.operands if isinstance(root.op, ops.Tuple) else (root,)
    combines = list(map(_commutative_op, results, parameters[:count], parameters[count:]))
    types = [x.shape.dtype for x in results]
    has_sum = any(c == ops.Add() and (t.is_float or t.is_complex) for c, t in zip(combines, types, strict=True))
    if not has_sum or op.to_apply.has_side_effect or None in combines:
        return None
    indices, parts = operands[count:-count], []
    for combine, dtype, first, last in zip(combines, types, operands[:count], operands[-count:], strict=True):
        assert combine is not None
        plain = dataclasses.replace(op, to_apply=reducer(combine, dtype))
        parts.append(b.add(plain, first, *indices, last))
    return one_or_tuple(b, parts)


@expose_sums.rule(ops.AllReduce, ops.ReduceScatter)
def sum_across_devices_in_f32(b: Builder, instr: Instr) -> Instr | None:
    """A collective accumulates in its reducer's type. What travels stays narrow."""
    op = instr.op
    assert isinstance(op, ops.AllReduce | ops.ReduceScatter)
    root, dtype = op.to_apply.root, op.to_apply.root.shape.dtype
    if not (dtype.is_float and dtype.bits < 32) or _commutative_op(root, *op.to_apply.parameters) != ops.Add():
        return None
    b.computation.update(instr, op=dataclasses.replace(op, to_apply=reducer(ops.Add(), F32)))
    return instr
