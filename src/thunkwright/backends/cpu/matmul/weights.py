"""Packs what does not change only once: a constant while compiling, and a parameter in a program of its own.

The packed form of a parameter becomes one more parameter. Its `backend_config` says how to make it, and from which.
"""

import json
from dataclasses import dataclass

from thunkwright import interpreter
from thunkwright.fusion.loops import storage
from thunkwright.fusion.loops.views import STRIDED_VIEWS
from thunkwright.ir import Builder, Computation, Instr, Layout, Module, Shape, define, ops
from thunkwright.options import Options
from thunkwright.runtime.limits import most_packed_bytes

_MARK = '"once"'
_FEWEST_BYTES = 2048  # less is packed in no time
_STEPS = (*STRIDED_VIEWS, ops.Convert, ops.Real, ops.Imag, ops.Pad, ops.Copy)


def _steps_to(x: Instr) -> list[Instr]:
    """The chain of rearrangements that ends in `x`, starting with the array that it rearranges."""
    chain = [x]
    while isinstance(x.op, _STEPS) and all(isinstance(other.op, ops.Constant) for other in x.operands[1:]):
        chain.append(x := x.operands[0])
    return chain[::-1]


def mark_as_unchanging(copy: Instr) -> None:
    copy.attributes = {**copy.attributes, "backend_config": _MARK}


@dataclass(frozen=True)
class Weights:
    """The parameters of the entry that are expected to be the same in the next call."""

    parameters: frozenset[Instr] = frozenset()

    @staticmethod
    def of(module: Module, options: Options) -> "Weights":
        """A guess leaves out whatever has the shape of a result, as trained weights have that of their gradients."""
        parameters = dict(enumerate(module.entry.parameters))
        if options.weights == "guess":
            results = {leaf.dims for _, leaf in module.entry.root.shape.leaves()}
            numbers = [number for number, x in parameters.items() if x.shape.dims not in results]
        else:
            numbers = [number for number in parameters if options.weights != "auto" and number in options.weights]
        chosen = [parameters[number] for number in numbers if number not in options.donate]
        fits = sum(x.shape.bytes for x in chosen) <= most_packed_bytes()
        return Weights(frozenset(chosen if fits else ()))

    def holds(self, x: Instr) -> bool:
        source = _steps_to(x)[0]
        is_fixed = source in self.parameters or isinstance(source.op, ops.Constant)
        return is_fixed and source.shape.bytes >= _FEWEST_BYTES


@dataclass
class PackOnce:
    options: Options
    name = "pack_once"

    def __call__(self, module: Module) -> bool:
        weights, entry = Weights.of(module, self.options), module.entry
        marked = [x for x in entry.instructions if x.attributes.get("backend_config") == _MARK and weights.holds(x)]
        for copy in reversed(marked):
            if copy in entry:
                entry.replace(copy, _packed_ahead(Builder(entry, copy), copy))
        return bool(marked)


def _packed_ahead(b: Builder, copy: Instr) -> Instr:
    source, *steps = _steps_to(copy)
    if isinstance(source.op, ops.Constant):
        value = interpreter.evaluate(_packing(source.shape, steps, None), [source.op.literal.array])
        return b.add(ops.Constant(ops.Literal(value)), shape=copy.shape)
    assert isinstance(source.op, ops.Parameter)
    packing = _packing(source.shape, steps, copy.shape.layout)
    stored = b.parameter(packing.root.shape, f"{source.name}.packed")
    recipe = {"prepared_from": source.op.number, "by": str(Module("pack", packing))}
    stored.attributes = {"backend_config": json.dumps(recipe)}
    return b.add(ops.Bitcast(), stored, shape=copy.shape) if copy.shape.layout else stored


def _packing(source: Shape, steps: list[Instr], layout: Layout | None) -> Computation:
    """It gives a row-major array with the bytes of the last step's value in `layout`. Equal steps give equal text."""

    def body(b: Builder, x: Instr) -> Instr:
        for step in (step for step in steps if not isinstance(step.op, ops.Copy)):
            constants = [b.add(other.op, shape=other.shape) for other in step.operands[1:]]
            x = b.add(step.op, x, *constants, shape=step.shape)
        return storage.as_stored(b, x, layout)

    return define("pack", [source], body)
