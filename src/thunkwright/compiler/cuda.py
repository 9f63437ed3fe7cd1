"""From a request to an executable, on `cuda` or `cuda-sim`."""

from thunkwright.backends.gpu.backend import GpuBackend
from thunkwright.backends.gpu.runtime.calls import Caller
from thunkwright.backends.gpu.runtime.device import find_gpu
from thunkwright.backends.gpu.runtime.network import own_gpu
from thunkwright.compiler import lowering
from thunkwright.compiler.offload import Offload
from thunkwright.compiler.profiling import refuse_profiling
from thunkwright.compiler.progress import Progress
from thunkwright.compiler.request import Request, parameter_names
from thunkwright.errors import DeviceError, UnsupportedError
from thunkwright.ir.groups import DeviceGrid
from thunkwright.options import Options
from thunkwright.runtime.arguments import Signature
from thunkwright.runtime.devices import mpi
from thunkwright.runtime.executable import Executable


def compile(request: Request) -> Executable:
    options, module = request.options, request.verified_module()
    _refuse_cpu_options(options)
    rank = DeviceGrid.of(module.attributes).devices > 1 and mpi.world()
    gpu = (rank and own_gpu(options.backend, rank)) or find_gpu(options.backend)
    names, backend = parameter_names(module), GpuBackend(options, gpu, not gpu.driver.is_simulated, Offload(options))
    with Progress() as progress:
        program = lowering.lower(backend, module, progress)
        progress.show("compiling kernels")
        signature = Signature(names, program.parameter_shapes, options.donate, program.result_shape)
        caller = Caller(program, backend.target, signature, gpu)
    return Executable(caller, signature, caller.temp_bytes, lambda: (module, program.root))


def emit(request: Request, stage: str) -> str:
    options, module = request.options, request.verified_module()
    if stage == "asm":
        raise UnsupportedError("a GPU's machine code is made by its driver", remedy="emit ptx")
    try:
        gpu = find_gpu(options.backend) if options.gpu == "auto" else None
    except DeviceError:
        gpu = None
    return lowering.stage_text(GpuBackend(options, gpu, False, Offload(options)), module, stage)


def _refuse_cpu_options(options: Options) -> None:
    refuse_profiling(options)
    if options.guard_pages:
        raise UnsupportedError(
            "guard_pages is for the cpu backend", remedy="leave it out: cuda-sim checks every access of every kernel"
        )
