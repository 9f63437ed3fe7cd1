"""LAPACK's calls run on the host, unless they are small enough to unroll."""

from thunkwright.custom_calls import LapackPlan, resolve
from thunkwright.fusion.prepare import tiny_linalg
from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes import Rules

unroll_tiny_lapack = Rules("unroll_tiny_lapack")


@unroll_tiny_lapack.rule(ops.CustomCall)
def _unroll(b: Builder, instr: Instr) -> Instr | None:
    """Spares a trip to the host."""
    assert isinstance(instr.op, ops.CustomCall)
    plan = resolve(instr) if instr.op.custom_call_target.startswith("lapack_") else None
    if (
        isinstance(plan, LapackPlan)
        and not plan.transposed
        and (results := tiny_linalg.unroll(b, plan, instr.operands))
    ):
        return b.pack(results) if instr.shape.is_tuple else results[0]
    return None
