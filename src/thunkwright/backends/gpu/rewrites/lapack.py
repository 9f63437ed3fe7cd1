"""LAPACK's calls that are small enough to unroll."""

from thunkwright.custom_calls import LapackPlan, resolve
from thunkwright.fusion.prepare import tiny_linalg
from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes import Rules

unroll_tiny_lapack = Rules("unroll_tiny_lapack")


def plan_of(instr: Instr) -> LapackPlan | None:
    """Of a custom call of LAPACK that is still as JAX wrote it."""
    assert isinstance(instr.op, ops.CustomCall)
    plan = resolve(instr) if instr.op.custom_call_target.startswith("lapack_") else None
    return plan if isinstance(plan, LapackPlan) and not plan.transposed else None


@unroll_tiny_lapack.rule(ops.CustomCall)
def _unroll(b: Builder, instr: Instr) -> Instr | None:
    """Spares a call of a library, and lets the work fuse with its neighbours."""
    if (plan := plan_of(instr)) and (results := tiny_linalg.unroll(b, plan, instr.operands)):
        return b.pack(results) if instr.shape.is_tuple else results[0]
    return None
