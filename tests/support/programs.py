"""Thunk programs built by hand, with no HLO behind them."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from thunkwright.codegen.kernel import Kernel
from thunkwright.ir import Shape, dtypes
from thunkwright.options import Options
from thunkwright.runtime import loader
from thunkwright.runtime.image import build_image
from thunkwright.target import find_target
from thunkwright.thunks import passes
from thunkwright.thunks.tree import Allocation, Launch, Program, Sequential, Slice


def shape(dtype, *dims):
    return Shape(dtypes.BY_NAME[dtype], dims)


class Sketch:
    """Collects allocations, then loads thunks over them."""

    def __init__(self):
        self.allocations, self.parameters = [], []

    def buffer(self, kind, of, contents=None):
        self.allocations.append(Allocation(len(self.allocations), kind, of.bytes, contents))
        return Slice(self.allocations[-1], 0, of, of.bytes)

    def parameter(self, of):
        self.parameters.append(self.buffer("parameter", of))
        return self.parameters[-1]

    def constant(self, array, kind="constant"):
        array = np.asarray(array)
        return self.buffer(kind, Shape(dtypes.from_numpy(array.dtype), array.shape), array)

    def program(self, thunks, results, parameter_shapes=None, result_shape=None):
        leaves = [results] if isinstance(results, Slice) else results
        flat = results.shape if isinstance(results, Slice) else Shape.tuple_of(x.shape for x in leaves)
        return Program(
            Sequential(list(thunks)),
            self.allocations,
            parameter_shapes or [x.shape for x in self.parameters],
            result_shape or flat,
            [x.allocation for x in self.parameters],
            [x.allocation for x in leaves],
        )

    def load(self, thunks, results, parameter_shapes=None, result_shape=None, **options):
        return load(self.program(thunks, results, parameter_shapes, result_shape), **options)


def load(program, **given):
    """An executable for a program, after the standard thunk passes."""
    options = Options(**given)
    target = find_target(options.cpu, options.threads)
    passes.Pipeline(*options.thunk_passes, passes.convert_to_command_buffers)(program, passes.Context(options, target))
    return loader.load(build_image(program, target, verify=True), target, options, lambda: (None, program.root))


def elementwise(formula, inputs, output, tasks=1):
    """A launch that stores `formula` of the inputs' elements, one element at a time."""
    count = output.shape.size

    def body(frame):
        *sources, result = (frame.argument(i, x.shape.dtype) for i, x in enumerate([*inputs, output]))
        with frame.fn.loop(frame.task * count / tasks, (frame.task + 1) * count / tasks) as i:
            result[i] = formula(*(source[i] for source in sources))

    return Launch(Kernel("elementwise", body, tasks), list(inputs), [output])


def in_new_process(code, **environment):
    """Run Python that can import these helpers. Returns the finished process."""
    tests = str(Path(__file__).parents[1])
    prelude = "import numpy as np\nfrom support.programs import *\nfrom thunkwright.thunks.tree import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([tests, *sys.path])} | environment
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)


def increment(count=8, tasks=1, **options):
    """An executable for x + 1 on f32[count]."""
    sketch = Sketch()
    x, y = sketch.parameter(shape("f32", count)), sketch.buffer("result", shape("f32", count))
    return sketch.load([elementwise(lambda a: a + 1, [x], y, tasks)], y, **options)
