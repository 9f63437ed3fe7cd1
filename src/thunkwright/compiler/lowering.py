"""From a module to thunks on any back end, and the text of each stage on the way."""

from collections.abc import Iterator

from thunkwright.backends.protocol import Backend
from thunkwright.codegen.kernel import Kernel
from thunkwright.compiler.progress import Progress
from thunkwright.fusion.loops.plan import has_plan
from thunkwright.fusion.loops.printer import print_grid
from thunkwright.ir import Module
from thunkwright.scheduling import overlapping_pipeline
from thunkwright.scheduling.buffers.assign import assign_buffers
from thunkwright.thunks import passes as thunk_passes
from thunkwright.thunks.emitter import emit_program
from thunkwright.thunks.tree import Launch, Program


def lower(backend: Backend, module: Module, progress: Progress) -> Program:
    """Run every pass on `module`, in place, and emit its thunks."""
    options = backend.options
    pipeline = overlapping_pipeline(module, options, backend.pipeline, lambda trial: _temp_bytes(backend, trial))
    progress.follow_passes(module)
    pipeline.run(module, options)
    progress.show("emitting thunks")
    module.make_names_unique()  # since thunks are known by them
    return to_thunks(backend, module)


def to_thunks(backend: Backend, module: Module) -> Program:
    """For a scheduled module. The user's thunk passes come first, so that they see plain thunks."""
    options, program = backend.options, _emit(backend, module)
    watchers: list[thunk_passes.ThunkPass] = []
    if options.watches_thunks:
        from thunkwright.debugging.watching import debug_passes  # only these options pay for the import

        watchers += debug_passes(options)
    passes = thunk_passes.Pipeline(*options.thunk_passes, *watchers, *backend.thunk_passes())
    passes(program, thunk_passes.Context(options, backend.target, module))
    return program


def _emit(backend: Backend, module: Module) -> Program:
    options = backend.options
    assignment = assign_buffers(module, options.donate)
    threads = 1 if thunk_passes.needs_plain_thunks(options) else backend.target.threads
    return emit_program(module, assignment, backend.emitter(module), options.guard_pages, threads)


def _kernels(program: Program) -> list[Kernel]:
    return list(dict.fromkeys(thunk.kernel for thunk in program.root.walk() if isinstance(thunk, Launch)))


def _temp_bytes(backend: Backend, module: Module) -> int:
    """What an executable of the scheduled module would report."""
    program = _emit(backend, module)
    return sum(x.size for x in program.allocations if x.kind == "temp") + backend.local_bytes(_kernels(program))


def stage_text(backend: Backend, module: Module, stage: str) -> str:
    with Progress() as progress:
        program = lower(backend, module, progress)
    if stage == "hlo":
        return str(module)
    if stage == "loops":
        fusions = [instr for instr in module.instructions() if has_plan(instr)]
        return "\n".join(f"// {instr}\n{print_grid(grid)}\n" for instr in fusions for grid in backend.grids(instr))
    if stage == "buffers":
        return "\n".join(_buffer_lines(program))
    if stage == "thunks":
        return str(program.root)
    return backend.code_text(_kernels(program), stage)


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
