"""The passes that a backend adds for a module that communicates or is annotated."""

from collections.abc import Callable

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.passes import Context, Pipeline
from thunkwright.scheduling import Overlap, collectives, survival
from thunkwright.scheduling.legalize import LegalizeSchedulingAnnotations
from thunkwright.scheduling.scheduler import LatencyHidingScheduler


def passes(options: Options, scratch_bytes: Callable[[Module], int]) -> Overlap:
    legalize = _AsWritten(
        run_verification=options.annotation_gaps == "error",
        propagate_annotation=options.annotation_gaps == "fill",
        deannotate_unsupported_groups=options.annotation_gaps == "dissolve",
    )
    return Overlap(
        first=[legalize, survival.hand_down_annotations],
        prepare=[
            _IfMemoryAllows("arrange_collectives", [collectives.combine_collectives, collectives.order_collectives]),
            collectives.keep_groups_together,
        ],
        fence=[_IfMemoryAllows("protect_overlap", [survival.fence_collectives]), survival.fence_groups],
        unfence=[survival.remove_fences],
        last=[
            survival.annotate_fusions,
            _name_for_profiles,
            collectives.make_collectives_asynchronous,
            LatencyHidingScheduler(scratch_bytes),
        ],
    )


class _AsWritten(LegalizeSchedulingAnnotations):
    name = LegalizeSchedulingAnnotations.name

    def _ways_out(self) -> str:
        return "annotation_gaps=fill to fill gaps, or annotation_gaps=dissolve to dissolve such groups"


class _IfMemoryAllows(Pipeline):
    """Passes that may raise the peak beyond what the scheduler can undo. They need room for every array twice."""

    def apply(self, module: Module, context: Context) -> bool:
        limit = context.options.memory_limit
        sizes = (instr.shape.bytes for c in control_flow_computations(module) for instr in c.instructions)
        return (limit is None or 2 * sum(sizes) <= limit) and super().apply(module, context)


def _name_for_profiles(module: Module) -> bool:
    module.make_names_unique()
    return False  # names do not count as a change
