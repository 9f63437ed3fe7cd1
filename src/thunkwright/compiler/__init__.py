"""From a module or its text to an executable. Each backend is a module here, imported on first use."""

import functools
import importlib
from typing import Any, Protocol

from thunkwright import forking
from thunkwright.compiler.request import Request
from thunkwright.errors import ArgumentError, UnsupportedError
from thunkwright.ir import Module
from thunkwright.options import Options, unknown
from thunkwright.runtime.executable import Executable

__all__ = ["BACKENDS", "STAGES", "compile", "emit", "to_device"]

_GPU_BACKENDS = ("cuda", "cuda-sim")
BACKENDS = ("cpu", "interpreter", *_GPU_BACKENDS)
STAGES = ("hlo", "buffers", "thunks", "loops", "llvm", "asm")


class _Backend(Protocol):
    def compile(self, request: Request) -> Executable: ...
    def emit(self, request: Request, stage: str) -> str: ...


def compile(program: Module | str, backend: str | None = None, **options: Any) -> Executable:
    """Verify and compile a module, which is left as it was, or the text of one. `Options` lists the options."""
    with forking.compiling():
        request = _request(program, backend, options)
        if devices := request.may_involve_devices and importlib.import_module(f"{__name__}.devices"):
            request = devices.settled(request)
        build = _backend(request.options.backend).compile
        if request.options.dump_to:
            build = functools.partial(importlib.import_module(f"{__name__}.pages").with_page, build)
        executable = build(request)
        if request.may_be_dynamic:
            executable = importlib.import_module(f"{__name__}.dynamic").with_true_sizes(executable, request)
        return devices.OnDevices(executable, request) if devices else executable


def emit(program: Module | str, stage: str, backend: str | None = None, **options: Any) -> str:
    """The text of one of the `STAGES` of a compile. The target need not be one that this machine can run."""
    with forking.compiling():
        request = _request(program, backend, options)
        if request.may_involve_devices:
            request = importlib.import_module(f"{__name__}.devices").settled(request)
        chosen = _backend(request.options.backend)
        if stage == "ptx" and request.options.backend not in _GPU_BACKENDS:
            raise UnsupportedError("only the cuda backend emits ptx", remedy=f"choose from {', '.join(STAGES)}")
        if stage not in (*STAGES, "ptx"):
            raise unknown("stage", stage, STAGES)
        return chosen.emit(request, stage)


def to_device(value: Any, backend: str = "cuda", device: int = 0) -> Any:
    """An array, or nested tuples of them, on a GPU. A call that is given such an array leaves its results there."""
    if backend not in _GPU_BACKENDS:
        raise unknown("GPU backend", backend, _GPU_BACKENDS)
    if type(device) is not int or device < 0:
        raise ArgumentError(f"device cannot be {device!r}", remedy="give the number of a GPU, counted from 0")
    arrays = importlib.import_module("thunkwright.gpu.runtime.arrays")  # only a user of GPUs pays for the import
    return arrays.place(value, arrays.find_gpu(backend, device))


def _request(program: Module | str, backend: str | None, options: dict[str, Any]) -> Request:
    return Request(program, Options.resolve(**options if backend is None else options | {"backend": backend}))


def _backend(name: str) -> _Backend:
    if name not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    return importlib.import_module(f"{__name__}.{'cuda' if name in _GPU_BACKENDS else name}")
