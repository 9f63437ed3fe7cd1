"""What the compiler asks of a back end on the way from a module to thunks."""

from collections.abc import Sequence
from typing import Protocol

from thunkwright.codegen.kernel import Kernel
from thunkwright.fusion.loops.nodes import Grid
from thunkwright.ir import Instr, Module
from thunkwright.options import Options
from thunkwright.passes import Pipeline
from thunkwright.scheduling import Overlap
from thunkwright.target import Target
from thunkwright.thunks.emitter import Emitter
from thunkwright.thunks.passes import ThunkPass


class Backend(Protocol):
    """One is made for each compile."""

    options: Options
    target: Target

    def pipeline(self, overlap: Overlap) -> Pipeline:
        """Every pass, from the module as it was written to one that is fused and scheduled."""

    def emitter(self, module: Module) -> Emitter:
        """What runs each instruction."""

    def thunk_passes(self) -> Sequence[ThunkPass]:
        """They run after the user's."""

    def local_bytes(self, kernels: Sequence[Kernel]) -> int:
        """The scratch that the kernels need beside the program's allocations."""

    def grids(self, fusion: Instr) -> Sequence[Grid]:
        """The loop IR of a fusion."""

    def code_text(self, kernels: Sequence[Kernel], stage: str) -> str:
        """The kernels as `llvm`, or as the target's own `asm` or `ptx`."""
