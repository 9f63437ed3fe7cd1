"""`HostExecute`: a computation that a program for a GPU leaves to the CPU."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from thunkwright.compiler import cpu
from thunkwright.compiler.request import Request
from thunkwright.ir import Instr, Module, Shape, ops
from thunkwright.options import Options
from thunkwright.runtime.arguments import Array, nest
from thunkwright.runtime.devices.in_python import flattened
from thunkwright.thunks.emitter import HostFunction

_PREFIX = "thunkwright.host."  # followed by a number
_SHARED_OPTIONS = ("cpu", "threads", "libraries", "fast_math", "flush_subnormals", "random_constants")


class Offload:
    """A pass that takes each such computation out of the module, to be compiled when it is first called."""

    name = "offload_to_host"

    def __init__(self, options: Options) -> None:
        self._options = Options(**{name: getattr(options, name) for name in _SHARED_OPTIONS})
        self._modules: dict[str, Module] = {}

    def __call__(self, module: Module) -> bool:
        before = len(self._modules)
        for instr in [instr for computation in module.computations() for instr in computation.callers]:
            if isinstance(op := instr.op, ops.CustomCall) and op.custom_call_target == "HostExecute" and _fits(instr):
                own = self._modules[target := f"{_PREFIX}{len(self._modules)}"] = Module("host", op.called[0]).clone()
                for computation in own.computations():
                    computation.execution_thread = "main"
                instr.parent.update(
                    instr, op=dataclasses.replace(op, custom_call_target=target, called_computations=())
                )
        return len(self._modules) > before

    def function(self, instr: Instr) -> HostFunction | None:
        if (module := self._modules.get(getattr(instr.op, "custom_call_target", ""))) is None:
            return None
        operands = Shape.tuple_of(x.shape for x in instr.operands)
        compiled: Callable[[], Any] = functools.cache(lambda: cpu.compile(Request(module, self._options)))

        def function(inputs: list[Array], outputs: list[Array]) -> None:
            for output, leaf in zip(outputs, flattened(compiled()(*nest(operands, iter(inputs)))), strict=True):
                output[...] = leaf

        return function


def _fits(call: Instr) -> bool:
    """Any other is left to the expansion, which inlines it or says what is wrong."""
    if len(call.op.called) != 1 or (body := call.op.called[0]).has_side_effect:
        return False
    given, taken = (
        Shape.tuple_of(x.shape for x in xs) for xs in ([*call.operands, call], [*body.parameters, body.root])
    )
    return given.compatible(taken) and not any(leaf.dynamic for _, leaf in given.leaves())
