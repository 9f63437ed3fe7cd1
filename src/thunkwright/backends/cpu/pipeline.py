"""Every pass of the `cpu` backend, in order."""

from thunkwright.backends.cpu import custom_calls
from thunkwright.backends.cpu.algorithms import prepare_algorithms, prepare_concatenations
from thunkwright.backends.cpu.cores.resident import KeepArraysOnOneCore
from thunkwright.backends.cpu.cores.rows import GiveCoresRows
from thunkwright.backends.cpu.cores.serial_ops import ShareSerialOps
from thunkwright.backends.cpu.matmul.banded import multiply_bands
from thunkwright.backends.cpu.matmul.one_hot import index_by_labels
from thunkwright.backends.cpu.matmul.operands import is_matmul
from thunkwright.backends.cpu.matmul.phases import split_dilated_inputs
from thunkwright.backends.cpu.matmul.prepare import PrepareMatmuls
from thunkwright.backends.cpu.matmul.weights import PackOnce
from thunkwright.backends.cpu.matmul.winograd import winograd
from thunkwright.backends.shared import tidy_tuples
from thunkwright.fusion import Fuse
from thunkwright.fusion.prepare.prefixes import rewrite_prefixes
from thunkwright.fusion.prepare.reductions import rewrite_reductions
from thunkwright.fusion.prepare.scatters import widen_scatters
from thunkwright.options import Options
from thunkwright.passes import PassLike, cse, dce, expand, hoist_invariants, standard
from thunkwright.passes.overwritten import skip_first_values
from thunkwright.scheduling import Overlap
from thunkwright.scheduling.buffers.alternate import alternate_loop_buffers
from thunkwright.scheduling.buffers.schedule import schedule
from thunkwright.target import Target


def passes(target: Target, options: Options, overlap: Overlap, library_rewriter: PassLike) -> list[PassLike]:
    """Each step of `overlap` is empty unless the module communicates or has scheduling annotations."""
    return [
        *overlap.legalize_annotations,  # on the module as it was written, so that errors speak of the user's lines
        *expand.for_native(options),
        *standard.optimisations(options),
        *overlap.arrange_collectives,  # before anything that depends on the machine, so that all ranks agree
        custom_calls.prepare,
        index_by_labels,
        multiply_bands,  # after one-hots, which are the narrowest bands
        rewrite_prefixes,
        rewrite_reductions,
        widen_scatters,  # after the rewrite of select-and-scatter, and before that of the sorts that it may add
        prepare_algorithms,
        split_dilated_inputs,
        *[winograd] * options.fast_math,
        prepare_concatenations,
        *overlap.fenced(library_rewriter),  # before dots take the forms that our kernels want
        GiveCoresRows(target),  # before that too, since it changes their sizes
        ShareSerialOps(target),  # which leaves the loops alone that one thread runs
        *to_kernels(target, options, overlap),
        *overlap.hide_latency,  # it reorders the schedule
    ]


def to_kernels(target: Target, options: Options, overlap: Overlap) -> list[PassLike]:
    """The library rewriter also runs these by themselves, to time a subgraph on our kernels."""
    return [
        PrepareMatmuls(target, options),
        cse,  # of packed operands
        hoist_invariants,  # so that a loop does not pack its weights in every turn
        tidy_tuples,  # not all of simplify, which would undo the forms that matmuls were given
        PackOnce(options),
        dce,
        *[skip_first_values] * (not options.watches_thunks),  # they would look at the rows that are yet to be written
        *overlap.fenced(Fuse(target, is_matmul, assigns_layouts=True)),
        KeepArraysOnOneCore(target),
        alternate_loop_buffers,  # after fusion, which decides what can be updated in place
        schedule,
    ]
