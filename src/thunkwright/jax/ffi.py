"""Custom calls that fill buffers: handlers registered for the CPU with `jax.ffi`, and `buffer_callback`."""

import re
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from thunkwright import text
from thunkwright.custom_calls.config import read_config
from thunkwright.errors import Error
from thunkwright.expand.library.call import EXPANSIONS
from thunkwright.ir import Instr, Module, Shape, ops
from thunkwright.jax import internals
from thunkwright.jax.handlers import Buffers, Handler
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.host import aligned_zeros

_BUFFER_CALLBACK = "xla_buffer_python_cpu_callback"
_KEEPS_ALIVE = "dce_sink"  # it only stops its operand from being optimised away
_CONSTRAINT = re.compile(r"\w+\[[^]]*\](?:\{([\d,]*))?")
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{\}\)")

Function = Callable[..., Any]


def bind(source: str, targets: set[str], define: Callable[..., str], callback: Callable[[int], Any]) -> Module:
    """The module, in which each call of one of `targets` calls a Python function that `define` has named."""
    module, handlers = text.parse(source), internals.cpu_handlers()
    for instr in module.instructions():
        if isinstance(op := instr.op, ops.CustomCall) and op.custom_call_target in targets - EXPANSIONS.keys():
            try:
                function = _as_function(instr, _filler(instr, op.custom_call_target, handlers, callback))
            except Error as error:
                error.location = instr.location
                raise
            instr.parent.update(instr, op=replace(op, custom_call_target=define(op.custom_call_target, function)))
            instr.attributes = {key: value for key, value in instr.attributes.items() if key == "metadata"}
    return module


def _filler(instr: Instr, target: str, handlers: Any, callback: Callable[[int], Any]) -> Function:
    attributes = read_config(instr, numpy_scalars=True)
    if target == _KEEPS_ALIVE:
        return lambda operands, results: None
    if target == _BUFFER_CALLBACK:
        function, context = callback(int(attributes["index"])), SimpleNamespace(stage=internals.EXECUTE_STAGE)
        return lambda operands, results: function(context, *(memory for _, memory in (*operands, *results)))
    shapes = [leaf for x in (instr, *instr.operands) for _, leaf in x.shape.leaves()]
    return Handler(target, handlers[target], attributes, shapes)


def _as_function(instr: Instr, fill: Callable[[Buffers, Buffers], None]) -> Function:
    """Our custom calls see logical values. These want the layouts and the aliases that the instruction declares."""
    shapes, results = [x.shape for x in instr.operands], [leaf for _, leaf in instr.shape.leaves()]
    constraints = _CONSTRAINT.findall(instr.attributes.get("operand_layout_constraints", ""))
    orders = [[int(d) for d in re.findall(r"\d+", x)] for x in constraints] or [_order(shape) for shape in shapes]
    pairs = _ALIAS.findall(instr.attributes.get("output_to_operand_aliasing", ""))
    aliases = {int(result or 0): int(operand) for result, operand in pairs}

    def function(*arrays: Array) -> list[Array]:
        inputs = [_laid_out(shape, order) for shape, order in zip(shapes, orders, strict=True)]
        for memory, array in zip((x for x, s in zip(inputs, shapes, strict=True) if s.is_array), arrays, strict=True):
            memory[...] = array
        outputs = [inputs[aliases[n]] if n in aliases else _laid_out(s, _order(s)) for n, s in enumerate(results)]
        fill(list(zip(shapes, inputs, strict=True)), list(zip(results, outputs, strict=True)))
        return [memory for shape, memory in zip(results, outputs, strict=True) if shape.is_array]

    return function


def _order(shape: Shape) -> list[int]:
    return list(shape.layout.minor_to_major if shape.layout else reversed(range(shape.rank)))


def _laid_out(shape: Shape, minor_to_major: list[int]) -> Array:
    if not shape.is_array:
        return aligned_zeros(0)
    major_first = minor_to_major[::-1]
    memory = np.ndarray([shape.dims[d] for d in major_first], shape.dtype.numpy, aligned_zeros(shape.bytes))
    return memory.transpose(np.argsort(major_first).astype(int))
