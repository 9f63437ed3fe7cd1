"""From a request to an executable on `cpu`, through the disk cache."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thunkwright.codegen.native import jit
from thunkwright.compiler import cache, profiling
from thunkwright.compiler.identity import program_key, routine_key, runtime_key
from thunkwright.compiler.progress import Progress
from thunkwright.compiler.request import Request, custom_targets, parameter_names
from thunkwright.compiler.weights import Preparation, WithPreparations
from thunkwright.custom_calls.registry import is_registered
from thunkwright.errors import Error
from thunkwright.ir import Module
from thunkwright.ir.groups import DeviceGrid
from thunkwright.options import Options
from thunkwright.runtime import host, loader
from thunkwright.runtime.executable import Executable
from thunkwright.runtime.image import Image, build_image
from thunkwright.target import Target, find_target
from thunkwright.thunks.tree import Program, Sequential


def compile(request: Request) -> Executable:
    options = request.options
    target = find_target(options.cpu, options.threads)
    host.start(lambda: cache.code(runtime_key(), host.build_code))
    with Progress() as progress:
        # A module is copied even on a hit, since the caller may edit it before asking for `.module`.
        source = request.program if isinstance(request.program, str) else request.verified_module()
        is_profiled = profiling.is_profiled(options)
        key = None if is_profiled or options.watches_thunks else program_key(source, options, target)
        if key and (stored := cache.read_image(key)) and not any(map(is_registered, stored[1])):
            try:
                explain = functools.partial(_explain, source, options, target)
                return _with_preparations(loader.load(stored[0], target, options, explain), stored[0], options)
            except Error as error:
                if error.cause != "library":  # one that no longer loads only costs a recompile
                    raise

        module = request.verified_module() if isinstance(source, str) else source
        names, targets = parameter_names(module), custom_targets(module) if key else []
        program = lower(module, options, target, progress)
        added = parameter_names(module)[len(names) :] if options.has_weights else []
        build = functools.partial(jit.build, store=_StoredRoutines(target) if key else None)
        image = build_image(program, target, names + added, options.verify_passes, progress.show, build)
        image.preparations = _preparations(module, len(names)) if added else []
        image.name, image.devices = module.name, DeviceGrid.of(module.attributes).devices
        if key and _stands_alone(image, targets):
            cache.write_image(key, image, targets)
        attach = functools.partial(profiling.attach_profiler, module, image, options) if is_profiled else None
        executable = loader.load(image, target, options, lambda: (module, program.root), attach)
    return _with_preparations(executable, image, options)


@dataclass
class _StoredRoutines:
    """Micro-kernels and the like, which most programs have in common."""

    target: Target

    def read(self, name: str) -> tuple[Any, bytes] | None:
        entry = cache.read(routine_key(name, self.target))
        return (entry[0], bytes(entry[1][0])) if entry else None

    def write(self, name: str, needs: Any, image: bytes) -> None:
        cache.write(routine_key(name, self.target), needs, [image])


def _preparations(module: Module, given: int) -> list[tuple[int, str]]:
    recipes = (json.loads(x.attributes["backend_config"]) for x in module.entry.parameters[given:])
    return [(recipe["prepared_from"], recipe["by"]) for recipe in recipes]


def _with_preparations(core: Executable, image: Image, options: Options) -> Executable:
    if not image.preparations:
        return core
    with profiling.left_out():
        found = [Preparation(n, text, _packer(text, options.cpu, options.threads)) for n, text in image.preparations]
    return WithPreparations(core, found)


@functools.lru_cache(maxsize=256)  # layers repeat
def _packer(text: str, cpu: str, threads: int | None) -> Executable:
    return compile(Request(text, Options(cpu=cpu, threads=threads, libraries="none")))


def emit(request: Request, stage: str) -> str:
    from thunkwright.compiler import library_choice, lowering  # importing the passes takes longer than a cache hit

    backend = library_choice.cpu_backend(request.options, find_target(request.options.cpu, request.options.threads))
    return lowering.stage_text(backend, request.verified_module(), stage)


def lower(module: Module, options: Options, target: Target, progress: Progress) -> Program:
    from thunkwright.compiler import library_choice, lowering

    return lowering.lower(library_choice.cpu_backend(options, target), module, progress)


def _explain(source: Module | str, options: Options, target: Target) -> tuple[Module, Sequential]:
    with Progress() as progress:
        module = Request(source, options).verified_module()
        return module, lower(module, options, target, progress).root


def _stands_alone(image: Image, targets: Sequence[str]) -> bool:
    """Whether another process could run it: it holds none of the user's code, and calls Python only by name."""
    ours = all(provider.startswith("thunkwright.") for provider in image.code.provided.values())
    return ours and all(map(cache.can_store, image.host_calls.values())) and not any(map(is_registered, targets))
