"""The oracle: every op in plain NumPy, sharing nothing with the code generator."""

from thunkwright.interpreter import (
    control,
    devices,
    elementwise,
    indexed,
    linalg,
    movement,
    random,
    reductions,
    sorting,
)
from thunkwright.interpreter.machine import Interpreter, Value, check_supported, evaluate, evaluate_instr

_MODULES_WITH_RULES = (control, devices, elementwise, indexed, linalg, movement, random, reductions, sorting)

__all__ = ["Interpreter", "Value", "check_supported", "evaluate", "evaluate_instr"]
