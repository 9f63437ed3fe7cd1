"""The passes that a backend adds for a module that communicates or is annotated."""

from collections.abc import Callable

from thunkwright.ir import Module
from thunkwright.options import Options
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
        legalize_annotations=[survival.annotate_glue_in_gaps, legalize, survival.hand_down_annotations],
        arrange_collectives=[
            collectives.combine_collectives,
            collectives.order_collectives,
            collectives.keep_groups_together,
        ],
        fence=[survival.fence_collectives, survival.fence_groups],
        unfence=[survival.remove_fences],
        hide_latency=[
            survival.annotate_fusions,
            _name_for_profiles,
            collectives.make_collectives_asynchronous,
            LatencyHidingScheduler(scratch_bytes),
        ],
        spending_memory=[collectives.combine_collectives, collectives.order_collectives, survival.fence_collectives],
    )


class _AsWritten(LegalizeSchedulingAnnotations):
    name = LegalizeSchedulingAnnotations.name

    def _ways_out(self) -> str:
        return "annotation_gaps=fill to fill gaps, or annotation_gaps=dissolve to dissolve such groups"


def _name_for_profiles(module: Module) -> bool:
    module.make_names_unique()
    return False  # names do not count as a change
