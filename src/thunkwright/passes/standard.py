"""The optimisations that every target runs."""

from thunkwright.options import Options
from thunkwright.passes.algebra import simplify
from thunkwright.passes.algebra.arithmetic import relax_arithmetic
from thunkwright.passes.base import PassLike
from thunkwright.passes.calls import inline_calls, merge_reducers, privatise_control_flow
from thunkwright.passes.cleanup import cse, dce
from thunkwright.passes.folding import fold_constants
from thunkwright.passes.hoisting import hoist_invariants
from thunkwright.passes.loops import record_trip_counts, simplify_loops, unroll_short_loop
from thunkwright.passes.pipeline import Fixpoint, Pipeline
from thunkwright.passes.registry import lookup
from thunkwright.passes.updates import narrow_updates

_ITERATION_LIMIT = 100  # a loop whose trip count comes from an earlier loop's result takes one more iteration


def optimisations(options: Options | None = None) -> list[PassLike]:
    """The user's own `options.passes` run among them, after inlining and a first simplification."""
    options = options or Options()
    local: list[PassLike] = [dce, simplify, *([relax_arithmetic] if options.fast_math else []), fold_constants, cse]
    users: list[PassLike] = []
    if options.passes:
        users = [Fixpoint(*local, name="prepare"), Pipeline("user", map(lookup, options.passes)), inline_calls]
    loops = simplify_loops.without(unroll_short_loop) if options.watches_thunks else simplify_loops  # they count turns
    return [
        inline_calls,
        merge_reducers,  # before cse, which tells reducers apart by identity
        *users,
        Fixpoint(*local, loops, hoist_invariants, narrow_updates, name="optimise", limit=_ITERATION_LIMIT),
        privatise_control_flow,  # after unrolling, which repeats inner loops
        record_trip_counts,
    ]
