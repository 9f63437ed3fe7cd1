"""Every pass of the `cuda` backend, in order."""

import functools

from thunkwright.backends.gpu import rewrites, streams
from thunkwright.backends.gpu.fusion import DeviceGroup
from thunkwright.backends.gpu.operations.reductions import library_reduction
from thunkwright.backends.gpu.rewrites.lapack import unroll_tiny_lapack
from thunkwright.backends.gpu.vendor import Libraries
from thunkwright.backends.shared import tidy_tuples
from thunkwright.fusion import Fuse
from thunkwright.fusion.prepare.prefixes import rewrite_prefixes
from thunkwright.fusion.prepare.reductions import rewrite_reductions
from thunkwright.fusion.prepare.scatters import widen_scatters
from thunkwright.options import Options
from thunkwright.passes import PassLike, cse, dce, hoist_invariants, standard
from thunkwright.passes.expand.data_movement import expand_to_data_movement
from thunkwright.scheduling import Overlap
from thunkwright.scheduling.buffers.alternate import alternate_loop_buffers
from thunkwright.scheduling.buffers.schedule import schedule
from thunkwright.target import Target


def passes(
    target: Target, options: Options, overlap: Overlap, libraries: Libraries, offload: PassLike
) -> list[PassLike]:
    """Each step of `overlap` is empty unless the module communicates or has scheduling annotations."""
    return [
        *overlap.legalize_annotations,  # on the module as it was written, so that errors speak of the user's lines
        offload,  # before the expansions, which would inline what is meant for the host
        streams.mark_side_streams,  # before the expansions too, which make asynchronous calls plain
        *_expansions(options, libraries),
        *standard.optimisations(options),
        *overlap.arrange_collectives,  # before anything that depends on the machine, so that all ranks agree
        unroll_tiny_lapack,  # before a library would take them
        *overlap.fenced(*libraries.rewrites()),  # before ops take the forms that our kernels want
        rewrite_prefixes,
        rewrite_reductions,
        widen_scatters,  # after the rewrite of select-and-scatter, which makes scatters
        rewrites.order_scatters(options.deterministic),
        rewrites.prepare_sorts,  # after the passes on scatters, which add sorts
        rewrites.split_long_loops,
        cse,
        hoist_invariants,
        tidy_tuples,  # not all of simplify, which would undo the forms that ops were given
        dce,
        *overlap.fenced(Fuse(target, lambda instr: False, DeviceGroup)),
        alternate_loop_buffers,  # after fusion, which decides what can be updated in place
        schedule,
        *overlap.hide_latency,  # it reorders the schedule
    ]


def _expansions(options: Options, libraries: Libraries) -> list[PassLike]:
    """They leave reductions to NCCL, unless the order of its additions has to be the same from one run to the next."""
    for_nccl = functools.partial(expand_to_data_movement, kept=None if options.deterministic else library_reduction)
    return [for_nccl if each is expand_to_data_movement else each for each in libraries.expansions()]
