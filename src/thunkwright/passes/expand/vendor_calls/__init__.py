"""Custom calls that XLA and JAX put in a module, as plain HLO. Any other target is left to the backend."""

from collections.abc import Callable

import ml_dtypes

from thunkwright.errors import Error, ShapeError
from thunkwright.ir import Instr, Module, Shape, ops
from thunkwright.ir.arrays import Array, zeros
from thunkwright.passes.expand.vendor_calls import (
    attention,
    blas,
    convolutions,
    markers,
    sorting,
    transforms,
    tridiagonal,
)
from thunkwright.passes.expand.vendor_calls.call import EXPANSIONS, LibraryCall

__all__ = [
    "attention",
    "blas",
    "convolutions",
    "expand_library_calls",
    "markers",
    "sorting",
    "transforms",
    "tridiagonal",
]


def expand_library_calls(module: Module, kept: Callable[[Instr], object] | None = None) -> bool:
    """Replace markers and calls of GPU libraries by what they compute, but for those that are `kept`."""
    changed = False
    for computation in module.computations():
        for instr in computation.callers:
            if isinstance(instr.op, ops.CustomCall) and instr.op.custom_call_target in EXPANSIONS:
                if instr not in computation:
                    continue
                call = LibraryCall(instr, instr.op.custom_call_target)
                expanded = _expand(call)  # even for a call that is kept, since this is what refuses a malformed one
                if kept and kept(instr):
                    for unused in reversed(call.b.added):
                        computation.prune(unused)
                else:
                    computation.replace(instr, expanded)
                    changed = True
    return changed


def _expand(call: LibraryCall) -> Instr:
    instr = call.instr
    try:
        values = EXPANSIONS[call.target](call)
        if any(x.shape.dynamic for x in instr.operands) and values[0].instr not in instr.operands:
            raise call.refusal("a dynamic operand")
        if len(values) == 1 and values[0].shape.compatible(instr.shape):
            return values[0].instr
        results = [_stored(x, shape) for x, shape in zip(values, call.results[: len(values)], strict=True)]
    except (ShapeError, ValueError, TypeError, LookupError, ZeroDivisionError) as error:
        reason = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise ShapeError(
            f"the operands, results and configuration of {instr.name} do not fit {call.target} ({reason})",
            location=instr.location,
        ) from error
    except Error as error:
        error.location = instr.location
        raise
    results += [zeros(call.b, scratch) for scratch in call.results[len(results) :]]
    return call.b.pack(results) if instr.shape.is_tuple else results[0]


def _stored(x: Array, shape: Shape) -> Instr:
    """`x` as the libraries write it: they round to integers, and saturate the narrowest floats."""
    if x.dims != shape.dims and not x.shape.size == shape.size == 1:
        raise ShapeError(f"it gives {x.shape}, not {shape}")
    if x.dtype.is_float and shape.dtype.is_integer:
        x = x.apply(ops.RoundEven())
    elif x.dtype.is_float and shape.dtype.is_float and shape.dtype.bits <= 8 < x.dtype.bits:
        limit = float(ml_dtypes.finfo(shape.dtype.numpy).max)
        x = x.maximum(-limit).minimum(limit)
    return x.reshape(shape.dims).to(shape.dtype).instr
