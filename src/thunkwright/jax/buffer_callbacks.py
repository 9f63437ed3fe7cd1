"""JAX's `buffer_callback`, whose function fills its results where they lie."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from thunkwright import text
from thunkwright.custom_calls.config import read_config
from thunkwright.custom_calls.foreign import declared_aliases
from thunkwright.ir import Instr, Module, Shape, ops
from thunkwright.jax import internals
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.host import aligned_zeros

_TARGET = "xla_buffer_python_cpu_callback"

Function = Callable[..., Any]


def bind(source: str, define: Callable[[str, Function], str], callback: Callable[[int], Function]) -> Module:
    """The module, in which each buffer callback calls a Python function that `define` has named."""
    module = text.parse(source)
    for instr in module.instructions():
        if isinstance(op := instr.op, ops.CustomCall) and op.custom_call_target == _TARGET:
            function = _returning_results(instr, callback(read_config(instr)["index"]))
            instr.parent.update(instr, op=replace(op, custom_call_target=define(_TARGET, function)))
            instr.attributes = {key: value for key, value in instr.attributes.items() if key == "metadata"}
    return module


def _returning_results(instr: Instr, fill: Function) -> Function:
    shapes, results = [x.shape for x in instr.operands], [leaf for _, leaf in instr.shape.leaves()]
    aliases, context = dict(declared_aliases(instr)), SimpleNamespace(stage=internals.EXECUTE_STAGE)

    def function(*arrays: Array) -> list[Array]:
        inputs = [_zeros(shape) for shape in shapes]
        for memory, array in zip((x for x, s in zip(inputs, shapes, strict=True) if s.is_array), arrays, strict=True):
            memory[...] = array
        outputs = [inputs[aliases[n]] if n in aliases else _zeros(shape) for n, shape in enumerate(results)]
        fill(context, *inputs, *outputs)
        return [memory for shape, memory in zip(results, outputs, strict=True) if shape.is_array]

    return function


def _zeros(shape: Shape) -> Array:
    """Aligned, since DLPack's consumers ask for that."""
    return np.ndarray(shape.dims, shape.dtype.numpy, aligned_zeros(shape.bytes)) if shape.is_array else aligned_zeros(0)
