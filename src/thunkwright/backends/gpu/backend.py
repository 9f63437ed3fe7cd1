"""The `cuda` and `cuda-sim` backends, which differ only in their driver."""

from collections.abc import Sequence
from typing import Any, Protocol

from thunkwright.backends.gpu import graphs, merging, pipeline, streams
from thunkwright.backends.gpu.emitter import GpuEmitter
from thunkwright.backends.gpu.kernels import ptx
from thunkwright.backends.gpu.kernels.fusions import DeviceLowering
from thunkwright.backends.gpu.runtime.device import Gpu
from thunkwright.backends.gpu.vendor import Descriptor, Libraries
from thunkwright.errors import DeviceError, OptionError
from thunkwright.fusion.loops.nodes import Grid
from thunkwright.ir import Instr, Module
from thunkwright.options import Options
from thunkwright.passes import Pipeline
from thunkwright.scheduling import Overlap
from thunkwright.target import gpu_target
from thunkwright.thunks.emitter import HostFunction
from thunkwright.thunks.passes import ThunkPass

ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
_USUAL_ARCHITECTURE = 90


class HostCompiler(Protocol):
    """A pass that sets computations aside for the CPU, and then gives the function for each."""

    def __call__(self, module: Module) -> bool: ...
    def function(self, instr: Instr) -> HostFunction | None: ...


class GpuBackend:
    """With `probes`, a library only gets the calls that it accepts on `gpu`."""

    def __init__(self, options: Options, gpu: Gpu | None, probes: bool, offload: HostCompiler) -> None:
        def probe(descriptor: Descriptor) -> None:
            assert gpu
            with gpu.in_use():
                gpu.try_out(descriptor)

        architecture = _architecture(options, gpu)
        self.options, self.target = options, gpu_target(architecture)
        self.libraries, self._offload = Libraries(options, architecture, probe if probes else None), offload

    def pipeline(self, overlap: Overlap) -> Pipeline:
        return Pipeline("cuda", pipeline.passes(self.target, self.options, overlap, self.libraries, self._offload))

    def emitter(self, module: Module) -> GpuEmitter:
        return GpuEmitter(module, self.target, self.options, self.libraries, self._offload.function)

    def thunk_passes(self) -> Sequence[ThunkPass]:
        return [streams.assign_streams, merging.merge_small_thunks, graphs.convert_to_command_buffers]

    def local_bytes(self, kernels: Sequence[Any]) -> int:
        return 0  # a kernel's own scratch is shared memory

    def grids(self, fusion: Instr) -> Sequence[Grid]:
        return DeviceLowering(fusion).grids[:1]

    def code_text(self, kernels: Sequence[Any], stage: str) -> str:
        if stage == "ptx":
            return "\n".join(dict.fromkeys(each.text for each in ptx.compile_kernels(kernels, self.target)))
        return "\n".join(dict.fromkeys(ptx.llvm_text(kernel, self.target) for kernel in kernels))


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
