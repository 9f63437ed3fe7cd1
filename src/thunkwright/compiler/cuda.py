"""The `cuda` and `cuda-sim` backends, which differ only in their driver."""

import functools
import importlib
from typing import Any

from thunkwright.buffers.assign import assign_buffers
from thunkwright.compiler.offload import Offload
from thunkwright.compiler.profiling import refuse_profiling
from thunkwright.compiler.progress import Progress
from thunkwright.compiler.request import Request, parameter_names
from thunkwright.devices import mpi
from thunkwright.emit import emit_program
from thunkwright.errors import DeviceError, OptionError, UnsupportedError
from thunkwright.expand.data_movement import expand_to_data_movement
from thunkwright.gpu import backend, graphs, merging, streams
from thunkwright.gpu.emitter import GpuEmitter
from thunkwright.gpu.kernels import ptx
from thunkwright.gpu.libraries import Descriptor, Libraries
from thunkwright.gpu.operations.reductions import library_reduction
from thunkwright.gpu.runtime.calls import Caller
from thunkwright.gpu.runtime.device import Gpu, find_gpu
from thunkwright.gpu.runtime.network import own_gpu
from thunkwright.ir import Module
from thunkwright.ir.groups import DeviceGrid
from thunkwright.options import Options
from thunkwright.passes import PassLike, Pipeline, standard
from thunkwright.runtime.arguments import Signature
from thunkwright.runtime.executable import Executable
from thunkwright.scheduling import Overlap, overlapping_pipeline
from thunkwright.target import gpu_target
from thunkwright.thunks import passes as thunk_passes
from thunkwright.thunks.tree import Launch, Program

ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
_USUAL_ARCHITECTURE = 90


def compile(request: Request) -> Executable:
    options, module = request.options, request.verified_module()
    _refuse_cpu_options(options)
    rank = DeviceGrid.of(module.attributes).devices > 1 and mpi.world()
    gpu = (rank and own_gpu(options.backend, rank)) or find_gpu(options.backend)
    names, stages = parameter_names(module), _Stages(options, gpu, probes=not gpu.driver.is_simulated)
    with Progress() as progress:
        program = stages.lower(module, progress)
        progress.show("compiling kernels")
        signature = Signature(names, program.parameter_shapes, options.donate, program.result_shape)
        caller = Caller(program, stages.target, signature, gpu)
    return Executable(caller, signature, caller.temp_bytes, lambda: (module, program.root))


def emit(request: Request, stage: str) -> str:
    options, module = request.options, request.verified_module()
    if stage == "asm":
        raise UnsupportedError("a GPU's machine code is made by its driver", remedy="emit ptx")
    try:
        gpu = find_gpu(options.backend) if options.gpu == "auto" else None
    except DeviceError:
        gpu = None
    stages = _Stages(options, gpu, probes=False)
    with Progress() as progress:
        program = stages.lower(module, progress)
    kernels: list[Any] = list(dict.fromkeys(x.kernel for x in program.root.walk() if isinstance(x, Launch)))
    if stage == "ptx":
        return "\n".join(dict.fromkeys(each.text for each in ptx.compile_kernels(kernels, stages.target)))
    if stage == "llvm":
        return "\n".join(dict.fromkeys(ptx.llvm_text(kernel, stages.target) for kernel in kernels))
    if stage == "loops":
        return backend.print_loops(module)
    text: str = importlib.import_module("thunkwright.compiler.stages").stage_text(module, program, stages.target, stage)
    return text


def _refuse_cpu_options(options: Options) -> None:
    refuse_profiling(options)
    if options.guard_pages:
        raise UnsupportedError(
            "guard_pages is for the cpu backend", remedy="leave it out: cuda-sim checks every access of every kernel"
        )


def _architecture(options: Options, gpu: Gpu | None) -> int:
    """A newer device than any that we know runs the PTX of the newest."""
    if options.gpu != "auto":
        if options.gpu not in (names := [f"sm_{number}" for number in ARCHITECTURES]):
            raise OptionError(f"unknown gpu {options.gpu!r}", remedy=f"use auto, {', '.join(names)}")
        return ARCHITECTURES[names.index(options.gpu)]
    own = gpu.driver.architecture if gpu else _USUAL_ARCHITECTURE
    if own < ARCHITECTURES[0]:
        raise DeviceError(f"the GPU is sm_{own}, and sm_{ARCHITECTURES[0]} or later is needed")
    return max(number for number in ARCHITECTURES if number <= own)


class _Stages:
    """With `probes`, a library only gets the calls that it accepts on `gpu`."""

    def __init__(self, options: Options, gpu: Gpu | None, probes: bool) -> None:
        def probe(descriptor: Descriptor) -> object:
            assert gpu
            with gpu.in_use():
                return gpu.driver.prepare(descriptor)

        architecture = _architecture(options, gpu)
        self._options, self.target = options, gpu_target(architecture)
        self._libraries, self._offload = Libraries(options, architecture, probe if probes else None), Offload(options)

    def lower(self, module: Module, progress: Progress) -> Program:
        """Run every pass on `module`, in place, and emit its thunks."""
        options = self._options
        pipeline = overlapping_pipeline(module, options, self._pipeline, self._temp_bytes)
        progress.follow_passes(module)
        pipeline.run(module, options)
        progress.show("emitting thunks")
        module.make_names_unique()
        program = self._emit(module)
        watchers = []
        if options.watches_thunks:
            watchers = importlib.import_module("thunkwright.debugging.watching").debug_passes(options)
        ours = streams.assign_streams, merging.merge_small_thunks, graphs.convert_to_command_buffers
        passes = thunk_passes.Pipeline(*options.thunk_passes, *watchers, *ours)
        passes(program, thunk_passes.Context(options, self.target, module))
        return program

    def _pipeline(self, overlap: Overlap) -> Pipeline:
        options = self._options
        # A library may add in another order from one run to the next. Our own folds do not.
        for_nccl = functools.partial(expand_to_data_movement, kept=None if options.deterministic else library_reduction)
        passes: list[PassLike] = [
            *overlap.first,
            self._offload,
            streams.mark_side_streams,
            *(for_nccl if each is expand_to_data_movement else each for each in self._libraries.expansions()),
            *standard.optimisations(options),
            *overlap.prepare,
            *overlap.fenced(*self._libraries.rewrites()),
            *backend.passes(self.target, options, overlap._replace(prepare=())),
        ]
        return Pipeline("cuda", passes)

    def _emit(self, module: Module) -> Program:
        emitter = GpuEmitter(module, self.target, self._options, self._libraries, self._offload.function)
        return emit_program(module, assign_buffers(module, self._options.donate), emitter)

    def _temp_bytes(self, module: Module) -> int:
        return sum(block.size for block in self._emit(module).allocations if block.kind == "temp")
