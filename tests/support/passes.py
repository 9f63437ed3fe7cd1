"""Running passes under every check, and comparing a module with its rewrite on the interpreter."""

import warnings

import numpy as np

from thunkwright import interpreter, passes
from thunkwright.ir import ops
from thunkwright.options import Options

CHECKED = Options(verify_passes=True, check_silent_change=True, check_noop_change=True, fail_at_iteration_limit=True)
AWKWARD = [0.0, -0.0, np.inf, -np.inf, np.nan]


def run(module, *steps):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return passes.Pipeline("test", steps).run(module, CHECKED)


def opcodes(module):
    return [instr.op.opcode for instr in module.instructions()]


def random_value(rng, shape, awkward):
    """Small whole numbers, so that a sum is exact in any order and an index is often in range."""
    if shape.is_tuple:
        return tuple(random_value(rng, element, awkward) for element in shape.elements)
    values = rng.integers(0, 2, shape.dims) if shape.dtype.kind == "pred" else rng.integers(-3, 7, shape.dims)
    if shape.dtype.is_float and awkward:
        values = np.where(rng.random(shape.dims) < 0.3, rng.choice(AWKWARD, shape.dims), values)
    return np.asarray(values).astype(shape.dtype.numpy)


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple) else [np.asarray(value)]


def assert_same_values(before, after, rounds=6):
    """Bit for bit, but for a NaN's payload, the last bits of a power, and the sign of a dot that is zero."""
    kinds = {type(instr.op) for instr in before.instructions()}
    rng = np.random.default_rng(0)
    for number in range(rounds):
        args = [random_value(rng, parameter.shape, number % 2) for parameter in before.entry.parameters]
        results = [leaves(interpreter.Interpreter(module).run(args)) for module in (before, after)]
        for expected, actual in zip(*results, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biuc":
                np.testing.assert_array_equal(actual, expected)
                continue
            expected, actual = expected.astype(np.float64), actual.astype(np.float64)
            np.testing.assert_allclose(actual, expected, rtol=5e-7 if ops.Power in kinds else 0)
            if not kinds & {ops.Dot, ops.Convolution}:
                np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
