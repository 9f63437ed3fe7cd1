"""The pass framework, and the optimisations that do not depend on a target."""

from thunkwright.passes import loops, rewrite, standard
from thunkwright.passes.algebra import simplify
from thunkwright.passes.base import ComputationPass, Context, GroupPass, ModuleGroup, Pass, PassLike, RunState
from thunkwright.passes.calls import inline_calls, merge_reducers, privatise_control_flow
from thunkwright.passes.cleanup import cse, dce
from thunkwright.passes.folding import fold_constants
from thunkwright.passes.hoisting import hoist_invariants
from thunkwright.passes.loops import record_trip_counts, simplify_loops
from thunkwright.passes.pipeline import Fixpoint, Pipeline
from thunkwright.passes.records import PassRecord, set_metric
from thunkwright.passes.registry import configure, lookup, register, registered
from thunkwright.passes.rewrite import Rules
from thunkwright.passes.updates import narrow_updates

__all__ = [
    "ComputationPass", "Context", "Fixpoint", "GroupPass", "ModuleGroup", "Pass", "PassLike", "PassRecord", "Pipeline",
    "Rules", "RunState", "configure", "cse", "dce", "fold_constants", "hoist_invariants", "inline_calls", "lookup",
    "loops", "merge_reducers", "narrow_updates", "privatise_control_flow", "record_trip_counts", "register",
    "registered", "rewrite", "set_metric", "simplify", "simplify_loops", "standard",
]  # fmt: skip
