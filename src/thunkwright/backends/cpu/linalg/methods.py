"""An algorithm as steps on one group of problems, and the kernels that run those on a whole batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thunkwright.backends.cpu.algorithms.support import ceil_div, share, smaller, task_count
from thunkwright.backends.cpu.linalg.tiles import Group, Scratch
from thunkwright.codegen.kernel import MAX_TASKS, Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value
from thunkwright.custom_calls import LapackPlan
from thunkwright.ir.dtypes import U8
from thunkwright.target import Target

_CYCLES_PER_NANOSECOND = 3


@dataclass(frozen=True)
class Step:
    """`run(group, item)` for each of `items`, which are independent."""

    run: Callable[[Group, Value], None]
    items: int = 1


@dataclass(frozen=True)
class Method:
    """Steps that share scratch. A method of one step only has scratch for each item."""

    scratch: Scratch
    steps: Sequence[Step]
    cycles: float  # about how long one group takes

    def groups(self, plan: LapackPlan) -> int:
        return ceil_div(math.prod(plan.batch), self.scratch.form.problems)


def to_kernels(method: Method, plan: LapackPlan, target: Target) -> Implementation:
    """Threads share the groups where there are several, and otherwise each step's items."""
    form, size, steps = method.scratch.form, method.scratch.size, method.steps
    count, groups = math.prod(plan.batch), method.groups(plan)
    workspace = sum((buffer.operand is not None) + (buffer.result is not None) for buffer in plan.buffers)

    def group(frame: Frame, scratch: Pointer, number: Value) -> Group:
        first = number * form.problems
        present = smaller(count - first, form.problems) if count % form.problems else form.problems
        return Group(frame, form, scratch, first, present)

    def one_step(step: Step) -> Kernel:
        def body(frame: Frame) -> None:
            with share(frame, step.items, tasks) as item:
                step.run(group(frame, frame.argument(workspace, U8), frame.fn.index(0)), item)

        tasks = min(step.items, MAX_TASKS)
        return Kernel(plan.routine, body, tasks)

    if groups == 1 and len(steps) > 1 and target.threads > 1:
        return Implementation([one_step(step) for step in steps], size)
    items = steps[0].items if len(steps) == 1 else 1
    tasks = task_count(target, groups * items, groups * method.cycles / _CYCLES_PER_NANOSECOND)

    def all_steps(frame: Frame) -> None:
        scratch = frame.local(U8, size) if tasks > 1 else frame.argument(workspace, U8)
        with share(frame, groups * items, tasks) as number:
            here = group(frame, scratch, number / items)
            if len(steps) == 1:
                steps[0].run(here, number % items)
                return
            for step in steps:
                with frame.fn.loop(0, step.items) as item:
                    step.run(here, item)

    return Implementation([Kernel(plan.routine, all_steps, tasks)], 0 if tasks > 1 else size)
