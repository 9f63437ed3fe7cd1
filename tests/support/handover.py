"""Small programs for the tests of kernel libraries."""

import os

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.codegen.native import installed
from thunkwright.ir import ops
from thunkwright.options import Options

YNNPACK_PATH = os.environ.get("YNNPACK_PATH", "")
MATRIX = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


_WHY_SKIPPED = {
    "onednn": "oneDNN is not installed; `make test` installs it",
    "xnnpack": "XNNPACK is not installed; `make test` installs it",
    "ynnpack": "YNNPACK has no release: set YNNPACK_PATH to a shared build of your own",
}


def needs(*names):
    missing = [_WHY_SKIPPED[name] for name in names if not installed.path(name, Options(ynnpack_path=YNNPACK_PATH))]
    return pytest.mark.skipif(bool(missing), reason=". ".join(missing))


EACH_LIBRARY = [pytest.param(name, marks=needs(name)) for name in _WHY_SKIPPED]


def program(parameters, *lines, before=""):
    """`parameters` maps names to shapes. The last line is the root."""
    declared = [f"{name} = {shape} parameter({number})" for number, (name, shape) in enumerate(parameters.items())]
    return before + "\nENTRY main {\n" + "\n".join([*declared, *lines]) + "\n}"


def dense_layer(m=67, k=40, n=24):
    return program(
        {"x": f"f32[{m},{k}]", "w": f"f32[{k},{n}]", "b": f"f32[{n}]"},
        f"d = f32[{m},{n}] dot(x, w), {MATRIX}",
        f"bias = f32[{m},{n}] broadcast(b), dimensions={{1}}",
        f"sum = f32[{m},{n}] add(d, bias)",
        "zero = f32[] constant(0)",
        f"zeros = f32[{m},{n}] broadcast(zero), dimensions={{}}",
        f"y = f32[{m},{n}] maximum(sum, zeros)",
    )


def recurrence(n):
    """Five steps of x = dot(x, w) - x."""
    state = f"(s32[], f32[{n},{n}], f32[{n},{n}])"
    parts = f"s = {state} parameter(0)  i = s32[] get-tuple-element(s), index=0"
    before = f"""
      more {{ {parts}  n = s32[] constant(5)  ROOT c = pred[] compare(i, n), direction=LT }}
      step {{ {parts}  x = f32[{n},{n}] get-tuple-element(s), index=1  w = f32[{n},{n}] get-tuple-element(s), index=2
        one = s32[] constant(1)  j = s32[] add(i, one)
        d = f32[{n},{n}] dot(x, w), {MATRIX}  y = f32[{n},{n}] subtract(d, x)  ROOT t = {state} tuple(j, y, w) }}"""
    lines = ["z = s32[] constant(0)", f"t = {state} tuple(z, x, w)"]
    lines += [f"l = {state} while(t), condition=more, body=step", f"r = f32[{n},{n}] get-tuple-element(l), index=1"]
    return program({"x": f"f32[{n},{n}]", "w": f"f32[{n},{n}]"}, *lines, before=before)


def custom_fusions(module):
    return [x for x in module.instructions() if isinstance(x.op, ops.Fusion) and x.op.kind == "kCustom"]


def contents(module):
    """The opcodes in each custom fusion, root last, with its number of operands."""
    found = []
    for fusion in custom_fusions(module):
        body = fusion.op.calls
        inner = sorted(x.op.opcode for x in body.instructions if x is not body.root and x not in body.parameters)
        found.append((" ".join([*inner, body.root.op.opcode]), len(fusion.operands)))
    return sorted(found)


def whole_numbers(text, seed=0):
    """Arguments whose products add up exactly, in any order."""
    random = np.random.default_rng(seed)
    return [random.integers(-4, 5, x.shape.dims).astype(x.shape.dtype.numpy) for x in tw.parse(text).entry.parameters]


def check(text, arguments=None, **options):
    """Compiles, and compares two calls with the interpreter."""
    arguments = whole_numbers(text) if arguments is None else arguments
    executable, expected = tw.compile(text, **options), tw.compile(text, "interpreter")(*arguments)
    for _ in range(2):
        np.testing.assert_array_equal(executable(*arguments).astype(np.float64), expected.astype(np.float64), text)
    return executable
