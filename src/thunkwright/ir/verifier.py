"""Checks that a module is well-formed."""

from thunkwright.errors import Error, ShapeError
from thunkwright.ir import ops
from thunkwright.ir.graph import Computation, Instr, Module


def verify(module: Module) -> None:
    for computation in module.computations():
        _verify_parameters(computation)
        for instr in computation.instructions:
            try:
                _verify_instr(computation, instr)
            except Error as error:
                error.location = error.location or instr.location
                error.message += f" (in {instr.name})"
                raise


def _verify_parameters(computation: Computation) -> None:
    parameters = [instr for instr in computation.instructions if isinstance(instr.op, ops.Parameter)]
    numbers = sorted(instr.op.number for instr in parameters if isinstance(instr.op, ops.Parameter))
    if numbers != list(range(len(numbers))):
        raise ShapeError(
            f"{computation.name} has parameters {numbers}",
            location=parameters[-1].location,
            remedy="number them from 0, each once",
        )


def _verify_instr(computation: Computation, instr: Instr) -> None:
    op = instr.op
    if op.arity is not None and op.arity != len(instr.operands):
        raise ShapeError(f"{op.opcode} takes {op.arity} operands, not {len(instr.operands)}")
    for operand in instr.operands:
        if operand not in computation or instr not in operand.users:
            raise Error(f"operand {operand.name} is not part of {computation.name}", cause="graph")
    inferred = op.infer([operand.shape for operand in instr.operands], instr.shape)
    if not inferred.compatible(instr.shape):
        raise ShapeError(f"{op.opcode} gives {inferred}, but is declared as {instr.shape}")
