"""Runs a module on the interpreter, before and after the expansions that native backends need."""

import numpy as np

import thunkwright as tw
from thunkwright.interpreter import evaluate
from thunkwright.ir import Module, Shape, dtypes, verify
from thunkwright.ir.arrays import function
from thunkwright.options import Options
from thunkwright.passes import Pipeline, expand


def shape_of(array):
    return Shape(dtypes.from_numpy(array.dtype), array.shape)


def module_of(body, *arguments):
    """A module that gives the arrays that `body` lists, for parameters like `arguments`."""
    return Module("test", function("main", [shape_of(x) for x in arguments], body))


def expanded(program):
    module = tw.parse(program) if isinstance(program, str) else program.clone()
    verify(module)
    Pipeline("expand", expand.for_native(Options())).run(module, Options())
    verify(module)
    return module


def run_expanded(program, *arguments):
    return evaluate(expanded(program).entry, list(arguments))


def run_unexpanded(program, *arguments):
    return evaluate((tw.parse(program) if isinstance(program, str) else program).entry, list(arguments))


def assert_same(got, expected, tolerance=0.0):
    if isinstance(expected, tuple | list):
        for part, wanted in zip(got, expected, strict=True):
            assert_same(part, wanted, tolerance)
        return
    assert got.shape == expected.shape
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    if tolerance:
        np.testing.assert_allclose(got.astype(wide), expected.astype(wide), rtol=tolerance, atol=tolerance)
    elif expected.dtype.kind in "iub":
        np.testing.assert_array_equal(got, expected, strict=True)
    else:
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got.astype(wide), expected.astype(wide))


def check_expansion(program, *arguments, tolerance=0.0, removes=()):
    """The expanded program holds no op of `removes`, and gives what the interpreter's own rules give."""
    module = expanded(program)
    assert not [instr for instr in module.instructions() if isinstance(instr.op, removes)]
    assert_same(evaluate(module.entry, list(arguments)), run_unexpanded(program, *arguments), tolerance)
