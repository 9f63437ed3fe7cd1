"""What the emitters and the pipelines of all back ends use."""

from collections.abc import Hashable

import numpy as np

from thunkwright.codegen.kernel import Implementation
from thunkwright.errors import UnsupportedError
from thunkwright.interpreter.machine import INITIAL_RNG_COUNTER
from thunkwright.ir import Instr, Shape, dtypes, ops
from thunkwright.passes import Rules
from thunkwright.passes.algebra.structure import element_of_tuple
from thunkwright.scheduling.buffers.steps import Buffer, Compute, View
from thunkwright.thunks.emitter import Call

tidy_tuples = Rules("tidy_tuples")
tidy_tuples.rule(ops.GetTupleElement)(element_of_tuple)


def rng_state(devices: int = 1) -> Buffer:
    """A counter for each device. Its number is the high word, so no two draw the same."""
    counters = np.array([[INITIAL_RNG_COUNTER, device] for device in range(devices)], np.uint64).ravel()
    return Buffer(counters.nbytes, "state", counters)


def fingerprint(instr: Instr) -> Hashable:
    """Equal for instructions that the same kernels can run, as those of a model's layers."""
    if not isinstance(instr.op, ops.Fusion):
        return instr.op, instr.shape, *(operand.shape for operand in instr.operands)
    numbers = {inner: number for number, inner in enumerate(instr.op.calls.instructions)}
    # The opcode is there for the hash: ops with equal fields, such as add and multiply, hash alike.
    body = [(inner.op.opcode, inner.op, inner.shape, *map(numbers.__getitem__, inner.operands)) for inner in numbers]
    return instr.attributes["backend_config"], *body


def with_workspace(implementation: Implementation, step: Compute, state: Buffer) -> list[Call]:
    """Its launches. After the results comes its workspace, or for random numbers the counter that outlives the call."""
    outputs = step.outputs
    if isinstance(step.instr.op, ops.RngGetAndUpdateState):
        outputs = [*outputs, View(state, Shape(dtypes.U64, (state.size // dtypes.U64.size,)))]
    elif size := implementation.workspace_bytes:
        outputs = [*outputs, View(Buffer(size), Shape(dtypes.U8, (size,)))]
    return [Call(kernel, step.inputs, outputs) for kernel in implementation.kernels]


def no_code_for(instr: Instr, backend: str) -> UnsupportedError:
    return UnsupportedError(
        f"the {backend} backend has no code for {instr.op.opcode} ({instr.name})",
        location=instr.location,
        remedy="if passes are disabled, enable those that expand and fuse it",
    )
