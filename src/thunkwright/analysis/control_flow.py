"""The computations that become thunks."""

from thunkwright.ir import Computation, Module, ops


def control_flow_computations(module: Module) -> list[Computation]:
    """The entry and the parts of its loops and conditionals. Callers come first."""
    found = {module.entry: None}
    pending = [module.entry]
    while pending:
        for instr in pending.pop().callers:
            if isinstance(instr.op, ops.While | ops.Conditional):
                pending += [called for called in instr.op.called if called not in found]
                found |= dict.fromkeys(instr.op.called)
    return list(found)
