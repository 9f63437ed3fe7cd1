"""What a custom call's target means: a function that the user registered, a built-in routine, or a foreign handler."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.custom_calls import foreign, lapack, registry, sparse
from thunkwright.custom_calls.foreign import ForeignCall
from thunkwright.custom_calls.lapack import LapackPlan
from thunkwright.custom_calls.registry import NativeCall, PythonCall, register_custom_call
from thunkwright.custom_calls.sparse import SparseProduct
from thunkwright.errors import Error, UnsupportedError
from thunkwright.ir import Instr, Shape, ops

__all__ = [
    "ForeignCall",
    "NativeCall",
    "LapackPlan",
    "PythonCall",
    "foreign_call",
    "interpret",
    "register_custom_call",
    "resolve",
]

Call = PythonCall | NativeCall | LapackPlan | SparseProduct | ForeignCall

_BUILT_IN = ("lapack_", sparse.TARGET)  # how their names start. jaxlib has handlers for them, which we never call


def resolve(instr: Instr) -> Call:
    """The checked call. `call(operands, results)` runs it on contiguous arrays, one per leaf."""
    assert isinstance(instr.op, ops.CustomCall)
    target = instr.op.custom_call_target
    try:
        call = registry.bind(target, instr) or lapack.plan(target, instr) or sparse.bind(target, instr)
        if found := call or foreign_call(instr):
            return found
    except Error as error:
        error.location = error.location or instr.location
        raise
    raise UnsupportedError(
        f"custom-call {instr.name} has the unknown target {target!r}",
        location=instr.location,
        remedy=f"define it with thunkwright.register_custom_call({target!r}, function)",
    )


def foreign_call(instr: Instr) -> ForeignCall | None:
    """The call, if its target is a foreign handler. No other kind heeds the layouts and aliases that it declares."""
    assert isinstance(instr.op, ops.CustomCall)
    target = instr.op.custom_call_target
    return None if registry.is_registered(target) or target.startswith(_BUILT_IN) else foreign.bind(target, instr)


def interpret(instr: Instr, call: Call, operand_values: Sequence[Any]) -> Any:
    """Values are arrays, or nested tuples of them."""
    results = [np.zeros(leaf.dims if leaf.is_array else 0, leaf.dtype.numpy) for _, leaf in instr.shape.leaves()]
    call([np.require(x, requirements=["C", "A"]) for x in _flattened(tuple(operand_values))], results)
    return _nested(instr.shape, iter(results))


def _flattened(value: Any) -> list[NDArray[Any]]:
    return [leaf for element in value for leaf in _flattened(element)] if isinstance(value, tuple) else [value]


def _nested(shape: Shape, leaves: Iterator[NDArray[Any]]) -> Any:
    return tuple(_nested(element, leaves) for element in shape.elements) if shape.is_tuple else next(leaves)
