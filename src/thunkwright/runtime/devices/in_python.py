"""The ops that reach beyond their device and run in Python, on any backend."""

from thunkwright.interpreter import evaluate_instr
from thunkwright.ir import Instr, Shape, ops
from thunkwright.runtime.arguments import Array, nest
from thunkwright.thunks.emitter import HostFunction


def in_python(instr: Instr) -> HostFunction:
    """By the interpreter's rule. The outputs are the last leaves of its result."""
    operands = Shape.tuple_of(x.shape for x in instr.operands)
    if isinstance(instr.op, ops.Start):
        instr = Instr(instr.parent, instr.op.wrapped, instr.operands, instr.shape.elements[1], instr.name)

    def function(inputs: list[Array], outputs: list[Array]) -> None:
        leaves = flattened(evaluate_instr(instr, nest(operands, iter(inputs))))
        for output, leaf in zip(outputs, leaves[len(leaves) - len(outputs) :], strict=True):
            output[...] = leaf
        if isinstance(instr.op, ops.CollectiveMetadata):
            outputs[0][1] = outputs[0][3:].ctypes.data

    return function


def flattened(value: object) -> list[object]:
    return [leaf for element in value for leaf in flattened(element)] if isinstance(value, tuple) else [value]
