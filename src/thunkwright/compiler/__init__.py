"""From a module or its text to an executable."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

from thunkwright.compiler import weights
from thunkwright.compiler.request import Request
from thunkwright.errors import ArgumentError, UnsupportedError
from thunkwright.ir import Module
from thunkwright.options import Options, unknown
from thunkwright.runtime.executable import Executable
from thunkwright.support import forking

__all__ = ["BACKENDS", "GPU_BACKENDS", "STAGES", "compile", "emit", "to_device"]

GPU_BACKENDS = ("cuda", "cuda-sim")
BACKENDS = ("cpu", "interpreter", *GPU_BACKENDS)
STAGES = ("hlo", "buffers", "thunks", "loops", "llvm", "asm")


# Each import within a function is of code that most programs never need, and that start-up should not pay for.


class _Driver(Protocol):
    """A module of this package that serves requests for a backend."""

    def compile(self, request: Request) -> Executable: ...
    def emit(self, request: Request, stage: str) -> str: ...


def compile(
    program: Module | str, backend: str | None = None, *, bind: Mapping[int, Any] | None = None, **options: Any
) -> Executable:
    """Verify and compile a module, which is left as it was, or the text of one. `Options` lists the options.

    `bind` gives some parameters, by number, a value for good. Calls leave those out.
    """
    if bind is not None:
        options["weights"] = weights.bound_numbers(bind)
        return weights.bind(compile(program, backend, **options), bind)
    with forking.compiling():
        request = _request(program, backend, options)
        if not request.may_involve_devices:
            return _for_one_device(request)
        from thunkwright.compiler import devices

        request = devices.with_device_count(request)
        return devices.OnDevices(_for_one_device(request), request)


def _for_one_device(request: Request) -> Executable:
    build = _driver(request.options.backend).compile
    if request.options.dump_to:
        from thunkwright.compiler.pages import with_page

        executable = with_page(build, request)
    else:
        executable = build(request)
    if request.may_be_dynamic:
        from thunkwright.compiler.dynamic import with_true_sizes

        return with_true_sizes(executable, request)
    return executable


def emit(program: Module | str, stage: str, backend: str | None = None, **options: Any) -> str:
    """The text of one of the `STAGES` of a compile. The target need not be one that this machine can run."""
    with forking.compiling():
        request = _request(program, backend, options)
        if request.may_involve_devices:
            from thunkwright.compiler.devices import with_device_count

            request = with_device_count(request)
        driver = _driver(request.options.backend)
        if stage == "ptx" and request.options.backend not in GPU_BACKENDS:
            raise UnsupportedError("only the cuda backend emits ptx", remedy=f"choose from {', '.join(STAGES)}")
        if stage not in (*STAGES, "ptx"):
            raise unknown("stage", stage, STAGES)
        return driver.emit(request, stage)


def to_device(value: Any, backend: str = "cuda", device: int = 0) -> Any:
    """An array, or nested tuples of them, on a GPU. A call that is given such an array leaves its results there."""
    from thunkwright.backends.gpu.runtime.arrays import place
    from thunkwright.backends.gpu.runtime.device import find_gpu

    if backend not in GPU_BACKENDS:
        raise unknown("GPU backend", backend, GPU_BACKENDS)
    if type(device) is not int or device < 0:
        raise ArgumentError(f"device cannot be {device!r}", remedy="give the number of a GPU, counted from 0")
    return place(value, find_gpu(backend, device))


def _request(program: Module | str, backend: str | None, options: dict[str, Any]) -> Request:
    request = Request(program, Options.resolve(**options if backend is None else options | {"backend": backend}))
    chosen = request.options
    if chosen.has_weights and (chosen.watches_thunks or request.may_involve_devices or request.may_be_dynamic):
        return Request(program, dataclasses.replace(chosen, weights=()))  # these hand on only the user's arguments
    return request


def _driver(backend: str) -> _Driver:
    if backend == "cpu":
        from thunkwright.compiler import cpu

        return cpu
    if backend == "interpreter":
        from thunkwright.compiler import interpreter

        return interpreter
    if backend in GPU_BACKENDS:
        from thunkwright.compiler import cuda

        return cuda
    raise unknown("backend", backend, BACKENDS)
