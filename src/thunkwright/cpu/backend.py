"""The CPU's part of the pipeline, and its choice of kernels."""

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from thunkwright.buffers.alternate import alternate_loop_buffers
from thunkwright.buffers.assign import assign_buffers
from thunkwright.buffers.schedule import schedule
from thunkwright.buffers.steps import Buffer, Loop, Run, View
from thunkwright.codegen.kernel import Implementation, Kernel
from thunkwright.cpu import custom_calls, library, serial
from thunkwright.cpu.library.rng import implement_rng_state
from thunkwright.cpu.loops.grids import GridEmitter
from thunkwright.cpu.matmul.convolutions import split_dilated_inputs
from thunkwright.cpu.matmul.operands import is_matmul
from thunkwright.cpu.matmul.prepare import PrepareMatmuls
from thunkwright.cpu.reductions import rewrite_reductions
from thunkwright.cpu.scatters import widen_scatters
from thunkwright.emit import Call, emit_program
from thunkwright.errors import UnsupportedError
from thunkwright.fusion import Fuse
from thunkwright.ir import Instr, Module, Shape, dtypes, ops
from thunkwright.ir.groups import DeviceGrid
from thunkwright.loops.lower import Lowering
from thunkwright.loops.nodes import Grid
from thunkwright.loops.plan import has_plan
from thunkwright.loops.printer import print_grid
from thunkwright.options import Options
from thunkwright.passes import PassLike, Rules, cse, dce
from thunkwright.passes.algebra.structure import element_of_tuple
from thunkwright.passes.hoisting import hoist_invariants
from thunkwright.scheduling import NO_OVERLAP, Overlap
from thunkwright.target import Target
from thunkwright.thunks.tree import Program

if TYPE_CHECKING:
    from thunkwright.cpu.collectives import DeviceEmitter

_LAUNCHES_IN_A_LOOP = 10_000  # a guess, which only decides how much code a kernel is worth
_FIRST_RNG_STATE = 0x7012395
tidy_tuples = Rules("tidy_tuples")
tidy_tuples.rule(ops.GetTupleElement)(element_of_tuple)


def passes(
    target: Target, options: Options, handover: Sequence[PassLike] = (), overlap: Overlap = NO_OVERLAP
) -> list[PassLike]:
    """`handover` gives subgraphs to libraries, before they take the forms that our kernels want."""
    return [
        *overlap.prepare,
        custom_calls.prepare,
        rewrite_reductions,
        widen_scatters,  # after the rewrite of select-and-scatter, and before that of the sorts that it may add
        library.prepare,
        split_dilated_inputs,
        *overlap.fenced(*handover),
        *fusion_passes(target, options, overlap),
        *overlap.last,
    ]


def fusion_passes(target: Target, options: Options, overlap: Overlap = NO_OVERLAP) -> list[PassLike]:
    return [
        PrepareMatmuls(target),
        cse,  # of packed operands
        hoist_invariants,
        tidy_tuples,  # not all of simplify, which would undo the forms that matmuls were given
        dce,
        *overlap.fenced(Fuse(target, is_matmul)),
        alternate_loop_buffers,  # after fusion, which decides what can be updated in place
        schedule,
    ]


def emit(module: Module, target: Target, options: Options) -> Program:
    emitter = _Emitter(module, target, options)
    return emit_program(module, assign_buffers(module, options.donate), emitter, options.guard_pages)


def print_loops(module: Module) -> str:
    """The loop IR of every fusion in an optimised module."""
    fusions = [instr for instr in module.instructions() if has_plan(instr)]
    return "\n".join(f"// {instr}\n{print_grid(grid)}\n" for instr in fusions for grid in Lowering(instr).grids)


def rng_state(devices: int = 1) -> Buffer:
    """A counter for each device. Its number is the high word, so no two draw the same."""
    counters = np.array([[_FIRST_RNG_STATE, device] for device in range(devices)], np.uint64).ravel()
    return Buffer(counters.nbytes, "state", counters)


def fingerprint(instr: Instr) -> Hashable:
    """Equal for instructions that the same kernels can run, as those of a model's layers."""
    if not isinstance(instr.op, ops.Fusion):
        return instr.op, instr.shape, *(operand.shape for operand in instr.operands)
    numbers = {inner: number for number, inner in enumerate(instr.op.calls.instructions)}
    # The opcode is there for the hash: ops with equal fields, such as add and multiply, hash alike.
    body = [(inner.op.opcode, inner.op, inner.shape, *map(numbers.__getitem__, inner.operands)) for inner in numbers]
    return instr.attributes["backend_config"], *body


def _kernel(name: str, grid: Grid, launches: int) -> Kernel:
    return Kernel(name, lambda frame: GridEmitter(grid, frame, launches).emit(), grid.task.extent)


class _Emitter:
    def __init__(self, module: Module, target: Target, options: Options) -> None:
        self._module, self._entry, self._target, self._options = module, module.entry, target, options
        self._implementations: dict[Hashable, Implementation] = {}
        self._grid = DeviceGrid.of(module.attributes)
        self._device_count = self._grid.devices
        self._rng_state = rng_state(self._device_count)

    def calls(self, run: Run) -> Sequence[Call]:
        instr, outputs = run.instr, run.outputs
        if isinstance(instr.op, ops.DeviceOp):
            return self._devices.calls(run)
        is_custom = isinstance(instr.op, ops.CustomCall)
        found = custom_calls.implement(instr, self._target, self._grid) if is_custom else self._find(instr)
        if not isinstance(found, Implementation):
            return [Call(found, run.inputs, outputs)]
        if isinstance(instr.op, ops.RngGetAndUpdateState):
            outputs = [*outputs, View(self._rng_state, Shape(dtypes.U64, (self._device_count, 2)))]
        elif size := found.workspace_bytes:
            outputs = [*outputs, View(Buffer(size), Shape(dtypes.U8, (size,)))]
        return [Call(kernel, run.inputs, outputs) for kernel in found.kernels]

    @functools.cached_property
    def _devices(self) -> "DeviceEmitter":
        from thunkwright.cpu.collectives import DeviceEmitter  # only a program that uses it pays for the import

        return DeviceEmitter(self._module)

    def loop_as_call(self, loop: Loop) -> Call | None:
        return None if self._options.watches_thunks else serial.loop_as_call(loop, self.calls)

    def _find(self, instr: Instr) -> Implementation:
        key = fingerprint(instr), instr.parent is self._entry
        if (found := self._implementations.get(key)) is None:
            found = self._implementations[key] = self._implement(instr)
        return found

    def _implement(self, instr: Instr) -> Implementation:
        if has_plan(instr):
            lowering = Lowering(instr)
            name = "_".join(dict.fromkeys(stage.kind for stage in lowering.plan.stages))
            launches = 1 if instr.parent is self._entry else _LAUNCHES_IN_A_LOOP
            return Implementation([_kernel(name, grid, launches) for grid in lowering.grids], lowering.workspace_bytes)
        if isinstance(instr.op, ops.Fusion):
            from thunkwright import libraries  # only a program that uses one pays for the import

            return libraries.implement(instr, self._target, self._options)
        if isinstance(instr.op, ops.RngGetAndUpdateState):
            number = self._devices.number if self._device_count > 1 else lambda frame: frame.fn.index(0)
            return implement_rng_state(instr.op.delta, number)
        if isinstance(instr.op, library.HANDLES):
            return library.implement(instr, self._target)
        raise UnsupportedError(
            f"the cpu backend has no code for {instr.op.opcode} ({instr.name})",
            location=instr.location,
            remedy="if passes are disabled, enable those that expand and fuse it",
        )
