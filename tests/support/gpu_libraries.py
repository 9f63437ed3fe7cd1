"""Runs the rewrites for NVIDIA's libraries, then each call from its descriptor and all else on the interpreter."""

import json
from unittest import mock

import numpy as np
from support.expansion import assert_same, run_expanded, run_unexpanded

import thunkwright as tw
from thunkwright.backends.gpu.vendor import Libraries
from thunkwright.interpreter import evaluate
from thunkwright.interpreter.machine import RULES
from thunkwright.ir import Module, define, ops, verify
from thunkwright.options import Options
from thunkwright.passes import Pipeline, standard

TOLERANCES = {"f16": 4e-3, "bf16": 3e-2, "f32": 2e-5, "c64": 2e-5, "f64": 1e-12, "c128": 1e-12}


class Rewritten:
    def __init__(self, program, architecture=90, probe=None, **options):
        options = Options(**options)
        self.module = tw.parse(program) if isinstance(program, str) else program.clone()
        self.libraries = Libraries(options, architecture, probe)
        verify(self.module)
        passes = [*self.libraries.expansions(), *standard.optimisations(options), *self.libraries.rewrites()]
        Pipeline("libraries", passes).run(self.module, options)
        verify(self.module)
        self.calls = [x for x in map(self.libraries.implement, self.module.instructions()) if x]

    def count(self, kind):
        return sum(isinstance(instr.op, kind) for instr in self.module.instructions())

    def __call__(self, *arguments):
        with mock.patch.dict(RULES, {ops.CustomCall: self._simulate, ops.Fft: self._simulate}):
            return evaluate(self.module.entry, list(arguments))

    def _simulate(self, op, step, *operands):
        shapes = [shape for _, shape in step.shape.leaves()]
        outputs = [np.full(shape.bytes, 0xFF, np.uint8) for shape in shapes]
        inputs = [np.frombuffer(x.tobytes(), np.uint8) for x in operands]
        self.libraries.implement(step.instr).simulate(inputs, outputs)
        results = [x.view(shape.dtype.numpy).reshape(shape.dims) for x, shape in zip(outputs, shapes, strict=True)]
        return tuple(results) if step.shape.is_tuple else results[0]


def arguments_for(program, seed=0, spread=0.5):
    generator, module = np.random.default_rng(seed), tw.parse(program) if isinstance(program, str) else program

    def draw(shape):
        x = generator.normal(0, 20 if shape.dtype.is_integer else spread, (2, *shape.dims))
        x = x[0] + 1j * x[1] if shape.dtype.is_complex else x[0].astype(int) if shape.dtype.is_integer else x[0]
        return np.asarray(x).astype(shape.dtype.numpy)

    return [draw(parameter.shape) for parameter in module.entry.parameters]


def check(program, *arguments, tolerance=2e-5, **options):
    """Both the descriptors and the text of the rewritten module give what the program gives."""
    arguments, rewritten = arguments or arguments_for(program), Rewritten(program, **options)
    has_calls = "custom-call" in str(program)
    expected = (run_expanded if has_calls else run_unexpanded)(program, *arguments)
    assert_same(rewritten(*arguments), expected, tolerance)
    assert_same(run_expanded(str(rewritten.module), *arguments), expected, tolerance)
    return rewritten


def traced(function, *shapes, dtype=np.float32):
    import jax

    return tw.parse(jax.jit(function).lower(*(jax.ShapeDtypeStruct(dims, dtype) for dims in shapes)).as_text())


def listed(numbers):
    return ",".join(map(str, numbers))


def program(parameters, *lines):
    """The parameters are p0, p1 and so on, and the last line is the root."""
    body = [f"p{n} = {shape} parameter({n})" for n, shape in enumerate(parameters)] + [*lines[:-1], f"ROOT {lines[-1]}"]
    return "ENTRY main {\n" + "\n".join(body) + "\n}"


def module_text(op, shapes):
    return str(Module("test", define("main", shapes, lambda b, *operands: b.add(op, *operands))))


def call_of(target, parameters, results, config, attributes=""):
    """A module that makes a call as a dump does, with scratch space."""
    operands, names = (", ".join(f"{c}{n}" for n in range(len(x))) for c, x in (("p", parameters), ("r", results)))
    attributes += f', custom_call_target="{target}", backend_config={json.dumps(config)}'
    lines = [f"c = ({', '.join(results)}, u8[16]) custom-call({operands}){attributes}"]
    lines += [f"r{n} = {shape} get-tuple-element(c), index={n}" for n, shape in enumerate(results)]
    return program(parameters, *lines, f"t = ({', '.join(results)}) tuple({names})")
