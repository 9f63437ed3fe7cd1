"""Ops that are a few simpler ones: batch norm, stochastic rounding, and bitcasts between widths."""

import functools
import operator

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Builder, Instr, dtypes, ops
from thunkwright.ir.arrays import Array, arrays, pack, stack, where
from thunkwright.ir.dtypes import F32, F64


class _Features:
    """Statistics along one dimension of an array."""

    def __init__(self, x: Array, dimension: int) -> None:
        self.dims, self.dimension = x.dims, dimension
        self.others = [d for d in range(x.rank) if d != dimension]
        self.count = x.shape.size // max(x.dims[dimension], 1)

    def spread(self, figure: Array) -> Array:
        return figure.broadcast(self.dims, [self.dimension])

    def sum(self, x: Array) -> Array:
        return x.sum(self.others)


def expand_batch_norm(b: Builder, instr: Instr) -> Instr:
    op = instr.op
    assert isinstance(op, ops.BatchNormInference | ops.BatchNormTraining | ops.BatchNormGrad)
    wide = F64 if instr.operands[0].shape.dtype is F64 else F32
    x, scale, *rest = (operand.to(wide) for operand in arrays(b, instr.operands))
    features = _Features(x, op.feature_index)
    if isinstance(op, ops.BatchNormTraining):
        mean = features.sum(x) / features.count
        centred = x - features.spread(mean)
        variance = features.sum(centred * centred) / features.count
    else:
        mean, variance = rest[:2] if isinstance(op, ops.BatchNormGrad) else rest[1:]
        centred = x - features.spread(mean)
    deviation = (variance + op.epsilon).apply(ops.Sqrt())
    normal = centred / features.spread(deviation)
    if isinstance(op, ops.BatchNormGrad):
        dy = rest[2]
        dscale, doffset = features.sum(dy * normal), features.sum(dy)
        drift = features.spread(doffset / features.count) + normal * features.spread(dscale / features.count)
        results = [(dy - drift) * features.spread(scale / deviation), dscale, doffset]
    else:
        results = [normal * features.spread(scale) + features.spread(rest[0]), mean, variance]
    if not instr.shape.is_tuple:
        return results[0].to(instr.shape.dtype).instr
    return pack(b, [result.to(shape.dtype) for result, shape in zip(results, instr.shape.elements, strict=True)])


def expand_stochastic_convert(b: Builder, instr: Instr) -> Instr:
    x, random = arrays(b, instr.operands)
    dtype = instr.shape.dtype
    if not dtype.is_integer:
        raise UnsupportedError(f"stochastic-convert rounds only to integers, not to {dtype}")
    x = x if x.dtype is F64 else x.to(F32)
    size = x.apply(ops.Abs())
    whole = size.apply(ops.Floor())
    threshold = ((size - whole) * 2.0**random.dtype.bits).to(random.dtype)
    rounded = where(random < threshold, whole + 1, whole)
    return where(x < 0, -rounded, rounded).to(dtype).instr  # the conversion saturates


def expand_bitcast_convert(b: Builder, instr: Instr) -> Instr | None:
    """The narrow elements are the wide one's bits, lowest first."""
    x, dtype = Array(b, instr.operands[0]), instr.shape.dtype
    if x.dtype.bits == dtype.bits:
        return None
    if x.dtype.is_complex or dtype.is_complex:
        parts = stack([x.apply(ops.Real()), x.apply(ops.Imag())], -1) if x.dtype.is_complex else x
        ratio = dtype.real.bits // parts.dtype.bits
        parts = parts.reshape([parts.shape.size // ratio, ratio] if ratio > 1 else parts.dims).view(dtype.real)
        if not dtype.is_complex:
            return parts.reshape(instr.shape.dims).instr
        pairs = parts.reshape([*instr.shape.dims, 2])
        return pairs[..., 0].apply(ops.Complex(), pairs[..., 1]).instr
    source, word = dtypes.unsigned(x.dtype.bits), dtypes.unsigned(dtype.bits)
    wide = dtypes.unsigned(max(source.bits, word.bits, 8))
    bits = (x.to(source) if x.dtype is dtypes.PRED else x.view(source)).to(wide)
    if word.bits < source.bits:
        repeated = bits.broadcast(instr.shape.dims, range(x.rank))
        bits = repeated >> repeated.iota(-1, wide) * word.bits
    else:
        pieces = [bits[..., i] << i * source.bits for i in range(x.dims[-1])]
        bits = functools.reduce(operator.or_, pieces)
    return (bits.to(word).to(dtype) if dtype is dtypes.PRED else bits.to(word).view(dtype)).instr


def drop_backend_config(b: Builder, instr: Instr) -> Instr | None:
    """A module that was compiled before may say how another back end ran this op."""
    if "backend_config" not in instr.attributes:
        return None
    instr.attributes = {key: text for key, text in instr.attributes.items() if key != "backend_config"}
    return instr
