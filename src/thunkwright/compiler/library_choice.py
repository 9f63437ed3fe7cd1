"""The pass that hands subgraphs to kernel libraries. With none installed, it imports nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thunkwright.backends.cpu import pipeline
from thunkwright.backends.cpu.backend import CpuBackend, planning_target
from thunkwright.codegen.native import installed
from thunkwright.compiler import cache, lowering
from thunkwright.compiler.identity import measurement_key
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.passes import Context, Pipeline, register
from thunkwright.runtime import loader
from thunkwright.runtime.executable import Executable
from thunkwright.runtime.image import build_image
from thunkwright.scheduling import NO_OVERLAP
from thunkwright.target import Target, find_target

_SHARED_OPTIONS = ("cpu", "libraries", "onednn_path", "xnnpack_path", "ynnpack_path", "fast_math", "flush_subnormals")
_measurements: dict[tuple[object, ...], Any] = {}  # so that one process makes one choice, even with the cache off


@register
def dot_library_rewriter(module: Module, context: Context) -> bool:
    """Make a custom fusion of each subgraph that a library should run."""
    options = context.options
    if not installed.candidates(options) or (
        options.deterministic and options.libraries == "auto"
    ):  # it goes by timings
        return False
    from thunkwright.libraries.choice import hand_over

    target = planning_target(find_target(options.cpu, options.threads), options)
    shared = Options(**{name: getattr(options, name) for name in _SHARED_OPTIONS})
    return hand_over(module, target, options, _Bench(target, shared))


def cpu_backend(options: Options, target: Target) -> CpuBackend:
    return CpuBackend(options, target, dot_library_rewriter)


@dataclass
class _Bench:
    target: Target
    options: Options

    def compile(self, module: Module) -> Executable:
        target, options = self.target, self.options
        Pipeline("sample", pipeline.to_kernels(target, options, NO_OVERLAP)).run(module, options)
        program = lowering.to_thunks(cpu_backend(options, target), module)
        return loader.load(build_image(program, target), target, options, lambda: (module, program.root))

    def remember(self, parts: Sequence[str], libraries: Sequence[str], measure: Callable[[], Any]) -> Any:
        key = measurement_key(parts, self.options, self.target)
        users = [installed.registered[name] for name in libraries if name in installed.registered]
        if (entry := (key, *users)) not in _measurements:
            stored = None if users else cache.read(key)  # nothing says when the user's code has changed
            _measurements[entry] = stored[0] if stored else measure()
            if not stored and not users:
                cache.write(key, _measurements[entry], [])
        return _measurements[entry]
