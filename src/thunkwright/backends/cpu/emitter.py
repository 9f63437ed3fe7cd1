"""What runs each instruction on the CPU."""

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from thunkwright.analysis.cost import instr_cost
from thunkwright.analysis.parts import runs_in_parts
from thunkwright.backends.cpu import algorithms, custom_calls, serial
from thunkwright.backends.cpu.algorithms.rng import implement_rng_state
from thunkwright.backends.cpu.effort import Effort
from thunkwright.backends.cpu.loops.grids import GridEmitter
from thunkwright.backends.shared import fingerprint, no_code_for, rng_state, with_workspace
from thunkwright.codegen.kernel import Implementation, Kernel
from thunkwright.fusion import costs
from thunkwright.fusion.loops.lower import Lowering
from thunkwright.fusion.loops.nodes import Grid
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import Instr, Module, ops
from thunkwright.ir.groups import DeviceGrid
from thunkwright.ir.ops.control import UNDEFINED
from thunkwright.options import Options
from thunkwright.scheduling.buffers.steps import Compute, Loop, walk
from thunkwright.target import Target
from thunkwright.thunks.emitter import Call

if TYPE_CHECKING:
    from thunkwright.backends.cpu.collectives import DeviceEmitter

_OFTEN = 10_000  # launches, past which more earn a kernel no more code


def _kernel(name: str, grid: Grid, launches: int) -> Kernel:
    """With no `launches`, it does not matter how fast it runs."""
    return Kernel(name, lambda frame: GridEmitter(grid, frame, launches).emit(), grid.task.extent, is_cold=not launches)


class CpuEmitter:
    def __init__(self, module: Module, target: Target, options: Options) -> None:
        self._module, self._target, self._options = module, target, options
        self._effort = Effort(module)
        self._implementations: dict[Hashable, Implementation] = {}
        self._grid = DeviceGrid.of(module.attributes)
        self._device_count = self._grid.devices
        self._rng_state = rng_state(self._device_count)

    def calls(self, run: Compute) -> Sequence[Call]:
        instr = run.instr
        if isinstance(instr.op, ops.DeviceOp):
            return self._devices.calls(run)
        if instr.op == UNDEFINED:
            return [Call(None, run.inputs, run.outputs)]
        is_custom = isinstance(instr.op, ops.CustomCall)
        found = custom_calls.implement(instr, self._target, self._grid) if is_custom else self._find(instr)
        if not isinstance(found, Implementation):
            return [Call(found, run.inputs, run.outputs)]
        calls = with_workspace(found, run, self._rng_state)
        if has_plan(instr) or isinstance(instr.op, algorithms.HANDLES):  # they touch nothing but their buffers
            return [call._replace(cycles=self._cycles(instr, n, found.kernels[n])) for n, call in enumerate(calls)]
        return calls

    def _cycles(self, instr: Instr, number: int, kernel: Kernel) -> float:
        """Of an instruction's kernel of that number."""
        if has_plan(instr) and number == 0:
            return plan_of(instr).cycles
        threads = min(kernel.tasks, self._target.threads)
        return costs.launch(threads) + instr.shape.bytes / threads  # a rough guess will do

    @functools.cached_property
    def _devices(self) -> "DeviceEmitter":
        from thunkwright.backends.cpu.collectives import (
            DeviceEmitter,  # only a program that uses it pays for the import
        )

        return DeviceEmitter(self._module)

    def loop_as_call(self, loop: Loop) -> Call | None:
        if self._options.watches_thunks or any(runs_in_parts(step.instr) for step in walk([loop])):
            return None
        call = serial.loop_as_call(loop, self.calls)
        is_weighed = self._target.threads >= costs.MANY_THREADS
        return call._replace(cycles=instr_cost(loop.instr).flops) if call and is_weighed else call

    def _find(self, instr: Instr) -> Implementation:
        launches = 0 if instr in self._effort.cold else min(_OFTEN, self._effort.runs.get(instr.parent, 1))
        key = fingerprint(instr), launches
        if (found := self._implementations.get(key)) is None:
            found = self._implementations[key] = self._implement(instr, launches)
        return found

    def _implement(self, instr: Instr, launches: int) -> Implementation:
        if has_plan(instr):
            lowering = Lowering(instr)
            name = "_".join(dict.fromkeys(stage.kind for stage in lowering.plan.stages))
            return Implementation([_kernel(name, grid, launches) for grid in lowering.grids], lowering.workspace_bytes)
        if isinstance(instr.op, ops.Fusion):
            from thunkwright import libraries  # only a program that uses one pays for the import

            return libraries.implement(instr, self._target, self._options)
        if isinstance(instr.op, ops.RngGetAndUpdateState):
            number = self._devices.number if self._device_count > 1 else lambda frame: frame.fn.index(0)
            return implement_rng_state(instr.op.delta, number)
        if isinstance(instr.op, algorithms.HANDLES):
            return algorithms.implement(instr, self._target)
        raise no_code_for(instr, "cpu")
