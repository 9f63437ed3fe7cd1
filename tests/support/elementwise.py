"""Running one elementwise op as native code, with no compiler in between."""

import ctypes

import numpy as np
import pytest

from thunkwright.codegen import elements
from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.native import jit
from thunkwright.codegen.values import ADDRESS
from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import S64
from thunkwright.target import find_target, runs_here

CPUS = ["host", "x86-64-v3", "x86-64-v2"]


def define(op, operands, result, lanes, cpu):
    """An operand that is a NumPy scalar becomes a constant."""
    fn = Function("test", [S64] + [ADDRESS] * (len(operands) + 1), find_target(cpu))
    count, output, *inputs = fn.parameters
    with fn.loop(0, count, lanes) as i:
        values = [
            (Pointer(address, dtypes.from_numpy(x.dtype)) + i).load(lanes) if x.ndim else fn.element(x)
            for address, x in zip(inputs, operands, strict=True)
        ]
        (Pointer(output, result) + i).store(elements.apply(op, values, result))
    return fn


def run_op(op, operands, result=None, lanes=8, cpu="host"):
    if not runs_here(find_target(cpu)):
        pytest.skip(f"this machine cannot run code for {cpu}")
    result = result or dtypes.from_numpy(operands[0].dtype)
    count = max(x.size for x in operands)
    padded = [np.resize(x, count + lanes) for x in operands]
    output = np.zeros(count + lanes, result.numpy)
    library = jit.load([define(op, operands, result, lanes, cpu)])
    entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(operands) + 1))(library["test"])
    entry(count, *(x.ctypes.data for x in [output, *padded]))
    return output[:count]
