"""The `cpu` backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from thunkwright.backends.cpu import pipeline
from thunkwright.backends.cpu.emitter import CpuEmitter
from thunkwright.codegen.function import module_text
from thunkwright.codegen.kernel import Kernel
from thunkwright.codegen.native import jit
from thunkwright.fusion.loops.lower import Lowering
from thunkwright.fusion.loops.nodes import Grid
from thunkwright.ir import Instr, Module
from thunkwright.options import Options
from thunkwright.passes import PassLike, Pipeline
from thunkwright.scheduling import Overlap
from thunkwright.target import Target
from thunkwright.thunks.passes import ThunkPass, convert_to_command_buffers

_THREADS_IN_FIXED_PLANS = 16


def planning_target(target: Target, options: Options) -> Target:
    """The order of a sum follows from how it is cut into tasks, and not from which threads run those."""
    return replace(target, threads=_THREADS_IN_FIXED_PLANS, fixed_plans=True) if options.deterministic else target


@dataclass
class CpuBackend:
    options: Options
    target: Target
    library_rewriter: PassLike  # it keeps its measurements in the compiler's cache

    def pipeline(self, overlap: Overlap) -> Pipeline:
        target = planning_target(self.target, self.options)
        return Pipeline("cpu", pipeline.passes(target, self.options, overlap, self.library_rewriter))

    def emitter(self, module: Module) -> CpuEmitter:
        return CpuEmitter(module, planning_target(self.target, self.options), self.options)

    def thunk_passes(self) -> Sequence[ThunkPass]:
        return [convert_to_command_buffers]

    def local_bytes(self, kernels: Sequence[Kernel]) -> int:
        return self.target.threads * max((x.define(x.name, self.target).local_bytes for x in kernels), default=0)

    def grids(self, fusion: Instr) -> Sequence[Grid]:
        return Lowering(fusion).grids

    def code_text(self, kernels: Sequence[Kernel], stage: str) -> str:
        functions = [function for function, _ in jit.with_routines(jit.KernelSet(kernels, self.target).define())]
        text = module_text(functions) if functions else f'target triple = "{self.target.triple}"\n'
        return text if stage == "llvm" else jit.compile_object(text, self.target, assembly=True).decode()
