"""Checks that a module is well-formed."""

from thunkwright.errors import Error, ShapeError
from thunkwright.ir import ops
from thunkwright.ir.graph import Computation, Instr, Module
from thunkwright.ir.nesting import make_room


def verify(module: Module) -> None:
    computations = _without_recursion([*module.uncalled, module.entry])
    make_room(_call_depth(computations))
    for computation in computations:
        if computation.root not in computation:
            raise Error(f"the root of {computation.name} is not part of it", cause="graph")
        instructions = computation.instructions
        _verify_parameters(computation, instructions)
        for instr in instructions:
            try:
                _verify_instr(computation, instr)
            except Error as error:
                at = error.at if isinstance(error, ShapeError) else ""
                error.location = error.location or (instr.location and instr.location.narrowed(at))
                error.message += f" (in {instr.name})"
                raise


def _without_recursion(roots: list[Computation]) -> list[Computation]:
    """`roots` and all that they call, callees first."""
    done: dict[Computation, None] = {}
    entered: set[Computation] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        computation, leaving = stack.pop()
        if leaving:
            done[computation] = None
        elif computation not in entered:
            entered.add(computation)
            stack.append((computation, True))
            for caller in computation.callers:
                for callee in caller.op.called:
                    if callee in entered and callee not in done:
                        message = f"{callee.name} calls itself (through {caller.name})"
                        raise Error(message, location=caller.location, remedy="use a while loop", cause="cycle")
                    stack.append((callee, False))
    return list(done)


def _call_depth(callees_first: list[Computation]) -> int:
    depths: dict[Computation, int] = {}
    for computation in callees_first:
        callees = (callee for caller in computation.callers for callee in caller.op.called)
        depths[computation] = 1 + max(map(depths.__getitem__, callees), default=0)
    return max(depths.values())


def _verify_parameters(computation: Computation, instructions: list[Instr]) -> None:
    numbered = {instr: instr.op.number for instr in instructions if type(instr.op) is ops.Parameter}
    numbers = sorted(numbered.values())
    if numbers != list(range(len(numbers))):
        raise ShapeError(
            f"{computation.name} has parameters {numbers}",
            location=list(numbered)[-1].location,
            remedy="number them from 0, each once",
        )


def _verify_instr(computation: Computation, instr: Instr) -> None:
    op, shape = instr.op, instr.shape
    if op.arity is not None and op.arity != len(instr.operands):
        raise ShapeError(f"{op.opcode} takes {op.arity} operands, not {len(instr.operands)}")
    for operand in instr.operands:
        if operand not in computation or instr not in operand.users:
            raise Error(f"operand {operand.name} is not part of {computation.name}", cause="graph")
    for before in instr.control_predecessors:
        if before not in computation:
            raise Error(f"control predecessor {before.name} is not part of {computation.name}", cause="graph")
    if shape.dims and min(shape.dims) < 0:
        raise ShapeError(f"{shape} has a negative dimension")
    inferred = op.infer([operand.shape for operand in instr.operands], shape)
    if inferred is not shape and not inferred.compatible(shape):
        raise ShapeError(f"{op.opcode} gives {inferred}, but is declared as {shape}")
