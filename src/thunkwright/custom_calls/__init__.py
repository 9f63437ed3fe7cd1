"""What a custom call's target means: a function that the user registered, or a LAPACK routine."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.custom_calls import lapack, registry
from thunkwright.custom_calls.lapack import Plan
from thunkwright.custom_calls.registry import NativeCall, PythonCall, register_custom_call
from thunkwright.errors import Error, UnsupportedError
from thunkwright.ir import Instr, Shape, ops

__all__ = ["NativeCall", "Plan", "PythonCall", "interpret", "register_custom_call", "resolve"]


def resolve(instr: Instr) -> PythonCall | NativeCall | Plan:
    """The checked call. `call(operands, results)` runs it on contiguous arrays, one per leaf."""
    assert isinstance(instr.op, ops.CustomCall)
    target = instr.op.custom_call_target
    try:
        if call := registry.bind(target, instr) or lapack.plan(target, instr):
            return call
    except Error as error:
        error.location = error.location or instr.location
        raise
    raise UnsupportedError(
        f"custom-call {instr.name} has the unknown target {target!r}",
        location=instr.location,
        remedy=f"define it with thunkwright.register_custom_call({target!r}, function)",
    )


def interpret(instr: Instr, operand_values: Sequence[Any]) -> Any:
    """Values are arrays, or nested tuples of them."""
    results = [np.zeros(leaf.dims if leaf.is_array else 0, leaf.dtype.numpy) for _, leaf in instr.shape.leaves()]
    resolve(instr)([np.require(x, requirements=["C", "A"]) for x in _flattened(tuple(operand_values))], results)
    return _nested(instr.shape, iter(results))


def _flattened(value: Any) -> list[NDArray[Any]]:
    return [leaf for element in value for leaf in _flattened(element)] if isinstance(value, tuple) else [value]


def _nested(shape: Shape, leaves: Iterator[NDArray[Any]]) -> Any:
    return tuple(_nested(element, leaves) for element in shape.elements) if shape.is_tuple else next(leaves)
