"""Spares a loop the copy of state that it cannot update in place, as a stencil's."""

from thunkwright.analysis.control_flow import control_flow_computations
from thunkwright.analysis.loops import known_trip_count
from thunkwright.fusion.loops.plan import has_plan, plan_of
from thunkwright.ir import Module, ops
from thunkwright.passes import Context
from thunkwright.passes.loops import unroll
from thunkwright.scheduling.buffers.values import Values

_WORTH_SPARING = 16 << 10  # bytes


def alternate_loop_buffers(module: Module, context: Context | None = None) -> bool:
    """Two steps per turn write back and forth between two buffers."""
    if context and context.options.watches_thunks:  # those passes count turns
        return False
    loops = [i for c in control_flow_computations(module) for i in c.callers if isinstance(i.op, ops.While)]
    changed = False
    for loop in reversed(loops):
        assert isinstance(loop.op, ops.While)
        if (known_trip_count(loop) or 0) > 3 and _copies_state(Values(loop.op.body, {})):
            unroll(loop, 2)
            changed = True
    return changed


def _copies_state(body: Values) -> bool:
    for before, (instr, number) in zip(body.of[body.computation.parameters[0]], body.results, strict=True):
        if has_plan(instr):
            reuses = plan_of(instr).reuses
            for operand, value in enumerate(body.operands(instr)):
                large = instr.operands[operand].shape.bytes >= _WORTH_SPARING
                if value == before and large and (number, operand) not in reuses:
                    return True
    return False
