"""Keeps arrays in one core's cache where most of a program runs on that core.

Fusion plans each kernel alone. One that gains a little from other cores also leaves them a copy of what it touches,
and a kernel of one task then pays far more to write there again.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from thunkwright.analysis.parts import computations_within_parts
from thunkwright.backends.cpu.effort import most_runs
from thunkwright.fusion import costs
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import Instr, Module, Shape
from thunkwright.passes import Context
from thunkwright.target import Target


@dataclass
class KeepArraysOnOneCore:
    target: Target
    name = "keep_arrays_on_one_core"

    def __call__(self, module: Module, context: Context | None = None) -> bool:
        runs = {x: count for inside, count in most_runs(module).items() for x in inside.callers if has_plan(x)}
        in_parts = computations_within_parts(module)
        alone = {x: count for x, count in runs.items() if plan_of(x).tasks == 1 and x.parent not in in_parts}
        shared = {kernel: count for kernel, count in runs.items() if kernel not in alone}
        if not shared or _cycles(alone) <= _cycles(shared):
            return False
        # An array keeps its shape on its way through tuples, loops and branches, which is near enough to tell it by.
        writes = {
            array: alone[kernel]
            for kernel in sorted(alone, key=alone.__getitem__)
            for array in _arrays([kernel])
            if 2 * array.bytes <= self.target.cache_bytes
        }
        changed = False
        for kernel, count in shared.items():
            plan = plan_of(kernel)
            threads = min(plan.tasks, self.target.threads)
            cycles_alone = int(max(plan.cycles - costs.launch(threads), 0) * threads)
            moved = sum(x.bytes for x in _arrays([kernel, *kernel.operands]) if writes.get(x, 0) >= count)
            if threads > 1 and moved and cycles_alone < plan.cycles + moved * costs.BETWEEN_CORES:
                one_task = plan._replace(tasks=1, cycles=cycles_alone)
                kernel.attributes = {**kernel.attributes, "backend_config": one_task.encode()}
                changed = True
        return changed


def _cycles(runs: dict[Instr, int]) -> int:
    return sum(count * plan_of(kernel).cycles for kernel, count in runs.items())


def _arrays(instrs: Iterable[Instr]) -> set[Shape]:
    return {Shape(leaf.dtype, leaf.dims) for instr in instrs for _, leaf in instr.shape.leaves()}
