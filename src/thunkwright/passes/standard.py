"""The optimisations that every target runs."""

from thunkwright.options import Options
from thunkwright.passes.algebra import simplify
from thunkwright.passes.base import PassLike
from thunkwright.passes.calls import inline_calls, merge_reducers, privatise_control_flow
from thunkwright.passes.cleanup import cse, dce
from thunkwright.passes.folding import fold_constants
from thunkwright.passes.pipeline import Fixpoint
from thunkwright.passes.registry import lookup


def optimisations(options: Options | None = None) -> list[PassLike]:
    """The user's own `options.passes` run among them, after inlining and a first simplification."""
    users = [lookup(wanted) for wanted in options.passes] if options else []
    return [
        inline_calls,
        merge_reducers,
        Fixpoint(dce, simplify, fold_constants, cse, name="optimise"),
        *users,
        privatise_control_flow,
    ]
