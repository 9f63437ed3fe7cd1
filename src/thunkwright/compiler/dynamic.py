"""Programs whose parameters or results have bounded dynamic dimensions. Backends only see their padded form."""

from typing import Any

from thunkwright import text
from thunkwright.compiler.request import Request, parameter_names
from thunkwright.passes.expand.dynamic import from_static, is_dynamic, to_static
from thunkwright.runtime.arguments import Signature
from thunkwright.runtime.executable import Executable


def with_true_sizes(padded: Executable, request: Request) -> Executable:
    """An executable that pads the arguments of `padded`, and cuts its results to size."""
    module = text.parse(request.program) if isinstance(request.program, str) else request.program
    shapes, result = [parameter.shape for parameter in module.entry.parameters], module.entry.root.shape
    if not any(map(is_dynamic, [*shapes, result])):
        return padded
    signature = Signature(parameter_names(module), shapes)

    def call(*arguments: Any) -> Any:
        if len(arguments) != len(shapes):
            return padded(*arguments)  # which says what is missing
        places = (f"parameter {number} ({name})" for number, name in enumerate(signature.names))
        return from_static(result, padded(*map(to_static, shapes, arguments, places)))

    return Executable(call, signature, padded.temp_bytes, lambda: (padded.module, padded.thunks))
