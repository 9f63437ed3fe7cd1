"""Rewrites of LAPACK's calls that every back end makes."""

from dataclasses import replace

from thunkwright.custom_calls import LapackPlan
from thunkwright.ir import Builder, Instr, Shape, ops


def drop_unused_eigenvectors(plan: LapackPlan, instr: Instr) -> bool:
    """JAX asks for them even in `eigvalsh`. Returns whether it changed the call."""
    only_values = all(isinstance(user.op, ops.GetTupleElement) and user.op.index > 0 for user in instr.users)
    if plan.letter("mode", "NV") == "N" or not only_values or instr.parent is None or instr is instr.parent.root:
        return False
    config = f"{{mode = {ord('N')} : ui8, uplo = {plan.config['uplo']} : ui8}}"
    instr.attributes = {**instr.attributes, "backend_config": config}
    return True


def transposed(b: Builder, plan: LapackPlan, x: Instr) -> Instr:
    """Each matrix of the batch, turned over."""
    rank = len(plan.batch)
    order = (*range(rank), *reversed(range(rank, x.shape.rank)))
    return x.operands[0] if x.op == ops.Transpose(order) else b.transpose(x, order)  # as between two calls


def call_twin(b: Builder, plan: LapackPlan, instr: Instr, operands: list[Instr], shape: Shape) -> Instr:
    """A call like `instr`, of the target that takes and gives its matrices transposed."""
    assert isinstance(instr.op, ops.CustomCall)
    op = replace(instr.op, custom_call_target=f"lapack_{plan.routine}_transposed")
    call = b.add(op, *operands, shape=shape, name=instr.name)
    call.attributes = {key: text for key, text in instr.attributes.items() if key in ("backend_config", "metadata")}
    return call


def transposed_call(b: Builder, plan: LapackPlan, instr: Instr) -> Instr:
    """A call whose results are the transposes of those of `instr`."""
    rank = len(plan.batch)
    shape = instr.shape.map_leaves(lambda leaf: leaf.with_dims(leaf.dims[:rank] + leaf.dims[rank:][::-1]))
    return call_twin(b, plan, instr, [transposed(b, plan, x) for x in instr.operands], shape)
