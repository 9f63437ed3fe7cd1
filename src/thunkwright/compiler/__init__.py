"""From a module or its text to an executable. Each backend is a module here, imported on first use."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from thunkwright.compiler.request import Request
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module
from thunkwright.options import Options, unknown
from thunkwright.runtime.executable import Executable

__all__ = ["BACKENDS", "STAGES", "compile", "emit"]

BACKENDS = ("cpu", "interpreter")
STAGES = ("hlo", "buffers", "thunks", "loops", "llvm", "asm")
_PLANNED = ("cuda", "cuda-sim")


class _Backend(Protocol):
    def compile(self, request: Request) -> Executable: ...
    def emit(self, request: Request, stage: str) -> str: ...


def compile(program: Module | str, backend: str | None = None, **options: Any) -> Executable:
    """Verify and compile a module, which is left as it was, or the text of one. `Options` lists the options."""
    with _collector_paused():
        request = _request(program, backend, options)
        if devices := request.may_involve_devices and importlib.import_module(f"{__name__}.devices"):
            request = devices.settled(request)
        executable = _backend(request.options.backend).compile(request)
        if request.may_be_dynamic:
            executable = importlib.import_module(f"{__name__}.dynamic").with_true_sizes(executable, request)
        return devices.OnDevices(executable, request) if devices else executable


def emit(program: Module | str, stage: str, backend: str | None = None, **options: Any) -> str:
    """The text of one of the `STAGES` of a compile. The target need not be one that this machine can run."""
    with _collector_paused():
        request = _request(program, backend, options)
        if request.may_involve_devices:
            request = importlib.import_module(f"{__name__}.devices").settled(request)
        chosen = _backend(request.options.backend)
        if stage == "ptx":
            raise UnsupportedError("only the cuda backend emits ptx", remedy=f"choose from {', '.join(STAGES)}")
        if stage not in STAGES:
            raise unknown("stage", stage, STAGES)
        return chosen.emit(request, stage)


def _request(program: Module | str, backend: str | None, options: dict[str, Any]) -> Request:
    return Request(program, Options.resolve(**options if backend is None else options | {"backend": backend}))


def _backend(name: str) -> _Backend:
    if name in _PLANNED:
        raise UnsupportedError(f"this version has no {name} backend", remedy=f"use {' or '.join(BACKENDS)}")
    if name not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    return importlib.import_module(f"{__name__}.{name}")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A compile makes many objects and frees few, so collections would only walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
