"""The `cpu` backend."""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass
class CpuBackend:
    options: Options
    target: Target
    library_rewriter: PassLike  # it keeps its measurements in the compiler's cache

    def pipeline(self, overlap: Overlap) -> Pipeline:
        return Pipeline("cpu", pipeline.passes(self.target, self.options, overlap, self.library_rewriter))

    def emitter(self, module: Module) -> CpuEmitter:
        return CpuEmitter(module, self.target, self.options)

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
