"""The table that the rules of `simplify` enter, and the patterns that they share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.ir import Builder, Computation, DType, Instr, dtypes, ops
from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules, is_replaceable

IEEE_FLOATS = (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64)

simplify = register(Rules("simplify", may_replace=is_replaceable))


def uniform(instr: Instr) -> NDArray[Any] | None:
    """The one value that every element of `instr` is known to have."""
    op = instr.op
    if type(op) is ops.Broadcast:
        op = instr.operands[0].op
    if type(op) is ops.Constant and op.literal.array.size == 1:
        return op.literal.array.reshape(())
    return None


def as_broadcast(instr: Instr) -> tuple[Instr, ops.Dims] | None:
    """The source and its dimensions' places, for a broadcast or a reshape that only adds dimensions of size 1."""
    op = instr.op
    if type(op) is ops.Broadcast:
        x = instr.operands[0]
        stretches = 1 in x.shape.dims and x.shape.dims != tuple(instr.shape.dims[d] for d in op.dimensions)
        return None if stretches else (x, op.dimensions)
    if type(op) is ops.Reshape and 1 in instr.shape.dims:
        x = instr.operands[0]
        source, places = x.shape.dims, list[int]()
        for d, size in enumerate(instr.shape.dims):
            if len(places) < len(source) and size == source[len(places)]:
                places.append(d)
            elif size != 1:
                return None
        return (x, tuple(places)) if len(places) == len(source) else None
    return None


def as_rearranged(instr: Instr) -> tuple[Instr, dict[int, int]]:
    """What lies under any broadcasts, transposes and reshapes that only add or drop dimensions of size 1.

    With it comes the place in `instr` of each of its dimensions that is longer than 1.
    """
    places = {d: d for d in _long_dimensions(instr)}
    while isinstance(instr.op, ops.Broadcast | ops.Transpose | ops.Reshape):
        x = instr.operands[0]
        inner, outer = _long_dimensions(x), _long_dimensions(instr)
        if isinstance(instr.op, ops.Broadcast):
            outer = [instr.op.dimensions[d] for d in inner]
        elif isinstance(instr.op, ops.Transpose):
            outer = [instr.op.dimensions.index(d) for d in inner]
        elif [x.shape.dims[d] for d in inner] != [instr.shape.dims[d] for d in outer]:
            break
        instr, places = x, {d: places[through] for d, through in zip(inner, outer, strict=True)}
    return instr, places


def _long_dimensions(instr: Instr) -> list[int]:
    return [d for d, size in enumerate(instr.shape.dims) if size != 1]


def iota_dimension(instr: Instr) -> int | None:
    """The dimension along which the elements count up from 0, if they vary along no other."""
    source, places = as_rearranged(instr)
    match source.op, list(places.values()):
        case ops.Iota(d), _:
            return places.get(d)
        case ops.Constant(literal), [place] if np.array_equal(literal.array.ravel(), np.arange(source.shape.size)):
            return place
    return None


def integer_range(dtype: DType) -> tuple[int, int]:
    least = -(1 << dtype.bits - 1) if dtype.kind == "signed" else 0
    return least, 1 if dtype is dtypes.PRED else least + (1 << dtype.bits) - 1


def holds_every_value(wide: DType, narrow: DType) -> bool:
    if wide.is_float:
        return wide is narrow or (narrow in IEEE_FLOATS and wide.bits > narrow.bits)
    if wide.is_integer and (narrow.is_integer or narrow is dtypes.PRED):
        (low, high), (least, most) = integer_range(wide), integer_range(narrow)
        return low <= least and most <= high
    return wide is narrow


def is_elementwise(computation: Computation) -> bool:
    """Whether `results_on_arrays` can take this reducer."""
    kinds = (ops.Parameter, ops.Constant, ops.Elementwise)
    return all(
        (isinstance(instr.op, kinds) and not instr.shape.dims)
        or (isinstance(instr.op, ops.Tuple) and instr is computation.root)
        for instr in computation.instructions
    )


def one_or_tuple(b: Builder, results: Sequence[Instr]) -> Instr:
    return results[0] if len(results) == 1 else b.pack(results)


def zeros(b: Builder, like: Instr) -> Instr:
    return b.full(like.shape, 0)
