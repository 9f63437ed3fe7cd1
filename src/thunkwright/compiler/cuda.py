"""From a request to an executable on `cuda` or `cuda-sim`, through the disk cache."""

import contextlib
import functools

from thunkwright.backends.gpu.backend import GpuBackend
from thunkwright.backends.gpu.runtime.calls import Caller
from thunkwright.backends.gpu.runtime.device import Gpu, find_gpu
from thunkwright.backends.gpu.runtime.executor import Built
from thunkwright.backends.gpu.runtime.network import own_gpu
from thunkwright.backends.gpu.vendor import LibraryError
from thunkwright.compiler import gpu_cache, lowering, profiling
from thunkwright.compiler.identity import program_key, runtime_key
from thunkwright.compiler.offload import Offload
from thunkwright.compiler.progress import Progress
from thunkwright.compiler.request import Request, custom_targets, parameter_names
from thunkwright.errors import DeviceError, UnsupportedError
from thunkwright.ir import Module
from thunkwright.ir.groups import DeviceGrid
from thunkwright.options import Options
from thunkwright.runtime.arguments import Signature
from thunkwright.runtime.devices import mpi
from thunkwright.runtime.executable import Executable
from thunkwright.thunks.tree import Sequential


def compile(request: Request) -> Executable:
    options = request.options
    if options.guard_pages:
        raise UnsupportedError(
            "guard_pages is for the cpu backend", remedy="leave it out: cuda-sim checks every access of every kernel"
        )
    # A module is copied even on a hit, since the caller may edit it before asking for `.module`.
    source = request.program if isinstance(request.program, str) else request.verified_module()
    gpu = _first_gpu(source, options)
    backend = GpuBackend(options, gpu, not gpu.driver.is_simulated, Offload(options))
    key = _key(source, backend, gpu)
    if key and (stored := gpu_cache.read(key)):
        with contextlib.suppress(LibraryError):  # a library that has gone since only costs a recompile
            return _load(*stored, options, gpu).executable(functools.partial(_explain, source, backend))

    module = request.verified_module() if isinstance(source, str) else source
    names, targets = parameter_names(module), custom_targets(module) if key else []
    with Progress() as progress:
        program = lowering.lower(backend, module, progress)
        progress.show("compiling kernels")
        built = Built.of(program, backend.target, gpu.driver)
        caller = _load(built, names, options, gpu)
    if key and not backend.libraries.has_warned:  # or the warning would never come again, nor the library be used
        gpu_cache.write(key, built, names, targets)
    if profiling.is_profiled(options):
        profiling.attach_gpu_profiler(module, caller, options)
    return caller.executable(lambda: (module, program.root))


def emit(request: Request, stage: str) -> str:
    options, module = request.options, request.verified_module()
    if stage == "asm":
        raise UnsupportedError("a GPU's machine code is made by its driver", remedy="emit ptx")
    try:
        gpu = find_gpu(options.backend) if options.gpu == "auto" else None
    except DeviceError:
        gpu = None
    return lowering.stage_text(GpuBackend(options, gpu, False, Offload(options)), module, stage)


def _first_gpu(source: Module | str, options: Options) -> Gpu:
    """A text is for one device, since any other has been parsed by now."""
    rank = isinstance(source, Module) and DeviceGrid.of(source.attributes).devices > 1 and mpi.world()
    return (rank and own_gpu(options.backend, rank)) or find_gpu(options.backend)


def _key(source: Module | str, backend: GpuBackend, gpu: Gpu) -> str | None:
    """The card's model decides what the libraries accept, and the host's what the simulator runs."""
    options = backend.options
    if profiling.is_profiled(options) or options.watches_thunks:
        return None
    key = program_key(source, options, backend.target)
    return key and runtime_key(f"{key} on {gpu.driver.model}")


def _load(built: Built, names: list[str], options: Options, gpu: Gpu) -> Caller:
    program = built.program
    return Caller(built, Signature(names, program.parameter_shapes, options.donate, program.result_shape), gpu)


def _explain(source: Module | str, backend: GpuBackend) -> tuple[Module, Sequential]:
    with Progress() as progress:
        module = Request(source, backend.options).verified_module()
        return module, lowering.lower(backend, module, progress).root
