"""The `interpreter` backend: NumPy, one instruction at a time."""

from collections import defaultdict
from typing import Any

import numpy as np

from thunkwright.compiler.profiling import refuse_profiling
from thunkwright.compiler.request import Request, parameter_names
from thunkwright.errors import UnsupportedError
from thunkwright.interpreter import Interpreter, check_supported, devices
from thunkwright.ir import Module
from thunkwright.passes import Pipeline, expand, lookup
from thunkwright.runtime.arguments import Signature, nest
from thunkwright.runtime.executable import Executable
from thunkwright.runtime.limits import lack_of_memory, require_memory
from thunkwright.thunks.tree import Sequential


def compile(request: Request) -> Executable:
    refuse_profiling(request.options)
    if request.options.watches_thunks:
        message = "the interpreter has no thunks for check_nan, check_inf, checksums_to or save_buffers_to to watch"
        raise UnsupportedError(message, remedy="use the cpu backend")
    module = request.verified_module()
    names = parameter_names(module)
    _expand(module, request)
    signature = Signature(names, [parameter.shape for parameter in module.entry.parameters])
    check_supported(module)
    needed = _least_memory(module)
    require_memory(needed)
    interpreters: dict[int, Interpreter] = defaultdict(lambda: Interpreter(module))  # by device

    def call(*arguments: Any) -> Any:
        leaves = iter(signature.check(*arguments))
        interpreter = interpreters[devices.current_number()]
        try:
            return _owned(interpreter.run([nest(shape, leaves) for shape in signature.shapes]))
        except MemoryError:
            raise lack_of_memory(needed) from None

    return Executable(call, signature, 0, lambda: (module, Sequential([])))


def emit(request: Request, stage: str) -> str:
    if stage != "hlo":
        raise UnsupportedError(f"the interpreter has no {stage} stage", remedy="use the cpu backend")
    module = request.verified_module()
    _expand(module, request)
    return str(module)


def _expand(module: Module, request: Request) -> None:
    options = request.options
    Pipeline("interpreter", [*map(lookup, options.passes), *expand.for_interpreter(options)]).run(module, options)


def _least_memory(module: Module) -> int:
    """The arguments, and the largest value beside them. A broadcast counts in full, since its users may store it."""
    parameters = dict.fromkeys(module.entry.parameters)
    largest = max((x.shape.bytes for x in module.instructions() if x.shape.is_array and x not in parameters), default=0)
    return sum(x.shape.bytes for x in parameters) + max(largest, module.entry.root.shape.bytes)


def _owned(value: Any) -> Any:
    """A result may be an argument, a constant or a view, and the caller must be free to write it."""
    return tuple(map(_owned, value)) if isinstance(value, tuple) else np.array(value, order="C")
