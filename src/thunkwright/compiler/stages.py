"""The stages of the `cpu` backend, from a module to thunks, and the text of each."""

import dataclasses
from collections.abc import Iterator

from thunkwright import expand
from thunkwright.codegen.function import module_text
from thunkwright.codegen.kernel import Kernel
from thunkwright.compiler.handover import dot_library_rewriter
from thunkwright.compiler.progress import Progress
from thunkwright.cpu import backend
from thunkwright.ir import Module
from thunkwright.native import jit
from thunkwright.options import Options
from thunkwright.passes import Pipeline, standard
from thunkwright.scheduling import Overlap, overlapping_pipeline
from thunkwright.target import Target
from thunkwright.thunks import passes as thunk_passes
from thunkwright.thunks.tree import Launch, Program


def lower(module: Module, options: Options, target: Target, progress: Progress) -> Program:
    """Run every pass on `module`, in place, and emit its thunks."""
    pipeline = overlapping_pipeline(
        module, options, lambda overlap: _pipeline(options, target, overlap), lambda m: _temp_bytes(m, options, target)
    )
    progress.follow_passes(module)
    pipeline.run(module, options)
    progress.show("emitting thunks")
    module.make_names_unique()  # since thunks are known by them
    program = backend.emit(module, target, options)
    if options.watches_thunks:
        from thunkwright.debugging.watching import debug_passes  # only these options pay for the import

        options = dataclasses.replace(options, thunk_passes=(*options.thunk_passes, *debug_passes(options)))
    thunk_passes.standard(options)(program, thunk_passes.Context(options, target, module))
    return program


def _pipeline(options: Options, target: Target, overlap: Overlap) -> Pipeline:
    passes = [*overlap.first, *expand.for_native(options), *standard.optimisations(options)]
    return Pipeline("cpu", passes + backend.passes(target, options, [dot_library_rewriter], overlap))


def _kernels(program: Program) -> list[Kernel]:
    return list(dict.fromkeys(thunk.kernel for thunk in program.root.walk() if isinstance(thunk, Launch)))


def _temp_bytes(module: Module, options: Options, target: Target) -> int:
    """What an executable of the scheduled module would report."""
    program = backend.emit(module, target, options)
    local = max((kernel.define(kernel.name, target).local_bytes for kernel in _kernels(program)), default=0)
    return sum(block.size for block in program.allocations if block.kind == "temp") + target.threads * local


def stage_text(module: Module, program: Program, target: Target, stage: str) -> str:
    if stage == "hlo":
        return str(module)
    if stage == "loops":
        return backend.print_loops(module)
    if stage == "buffers":
        return "\n".join(_buffer_lines(program))
    if stage == "thunks":
        return str(program.root)
    functions = [function for function, _ in jit.with_routines(jit.KernelSet(_kernels(program), target).define())]
    text = module_text(functions) if functions else f'target triple = "{target.triple}"\n'
    return text if stage == "llvm" else jit.compile_object(text, target, assembly=True).decode()


def _buffer_lines(program: Program) -> Iterator[str]:
    """Each allocation, and the arrays in it with the thunks that write them."""
    writers: dict[int, dict[tuple[int, int, str], dict[str, None]]] = {}
    for thunk in program.root.walk():
        for where in (*thunk.reads, *thunk.writes):
            arrays = writers.setdefault(where.allocation.index, {})
            names = arrays.setdefault((where.offset, where.size, str(where.shape)), {})
            if where in thunk.writes and thunk.annotation:
                names[thunk.annotation] = None
    for allocation in program.allocations:
        yield f"allocation {allocation.index}: {allocation.kind}, {allocation.size} bytes"
        for (offset, size, shape), names in sorted(writers.get(allocation.index, {}).items(), key=lambda x: x[0]):
            yield f"  {offset}..{offset + size} {shape} {', '.join(names)}".rstrip()
