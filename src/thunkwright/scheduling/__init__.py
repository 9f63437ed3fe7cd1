"""Scheduling annotations, and the scheduler that hides communication behind compute.

A module that neither communicates nor is annotated gets none of these passes, and does not pay for their import.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from thunkwright.ir import Module, ops
from thunkwright.options import Options
from thunkwright.passes import Pass, PassLike

KEY = "_scheduling_group_id"  # the frontend attribute


class Overlap(NamedTuple):
    """The passes that hide communication, in the steps that a back end's pipeline lists."""

    legalize_annotations: Sequence[PassLike] = ()
    arrange_collectives: Sequence[PassLike] = ()
    fence: Sequence[PassLike] = ()  # before each pass that joins instructions
    unfence: Sequence[PassLike] = ()  # and after it
    hide_latency: Sequence[PassLike] = ()
    spending_memory: Sequence[PassLike] = ()  # those of the above that may raise the peak for good

    def frugal(self) -> "Overlap":
        return Overlap(*([each for each in passes if each not in self.spending_memory] for passes in self))

    def fenced(self, *passes: PassLike) -> list[PassLike]:
        return [*self.fence, *passes, *self.unfence] if passes else []


NO_OVERLAP = Overlap()


def overlap_passes(module: Module, options: Options, scratch_bytes: Callable[[Module], int]) -> Overlap:
    """`scratch_bytes` gives the memory that a scheduled module needs."""
    wanted = options.latency_hiding and _communicates_or_is_annotated(module)
    if not (wanted or options.passes or options.disable_passes or options.enable_only_passes):
        return NO_OVERLAP
    from thunkwright.scheduling import overlap  # which also registers the passes by name

    return overlap.passes(options, scratch_bytes) if wanted else NO_OVERLAP


def overlapping_pipeline(
    module: Module, options: Options, pipeline: Callable[[Overlap], Pass], scratch_bytes: Callable[[Module], int]
) -> Pass:
    """A backend's `pipeline`, with as much overlap as a trial run finds room for within `memory_limit`."""
    overlap = overlap_passes(module, options, scratch_bytes)
    if overlap.spending_memory and options.memory_limit is not None:
        pipeline(overlap).run(trial := module.clone(), dataclasses.replace(options, dump_to=""))
        if scratch_bytes(trial) > options.memory_limit:
            overlap = overlap.frugal()
    return pipeline(overlap)


def predicted_waits(module: Module) -> tuple[float, float] | None:
    """The exposed communication, in seconds, before and after a compiled module was scheduled. None if it was not."""
    for record in reversed(module.pass_records):
        if "exposed_ns_after" in record.metrics:
            return record.metrics["exposed_ns_before"] * 1e-9, record.metrics["exposed_ns_after"] * 1e-9
    return None


def _communicates_or_is_annotated(module: Module) -> bool:
    kinds = ops.Collective, ops.Transfer, ops.Start
    return any(
        isinstance(instr.op, kinds) or KEY in instr.attributes.get("frontend_attributes", "")
        for instr in module.instructions()
    )
