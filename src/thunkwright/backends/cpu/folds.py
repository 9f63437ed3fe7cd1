"""The arithmetic of a reduction among devices that share memory."""

from thunkwright.codegen import elements
from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir import DType, ops
from thunkwright.runtime.core.language import Procedure, memory

_VECTORS_AT_ONCE = 2


def fold_procedure(combine: ops.Op, stored: DType, accumulated: DType) -> Procedure:
    """It combines `size` bytes of each source, first to last, and writes the outcome to each target."""

    def body(
        fn: Function, sources: Value, source_count: Value, targets: Value, target_count: Value, size: Value
    ) -> None:
        def load(member: Value | int, at: Value, lanes: int) -> Value:
            loaded = (memory(memory(sources)[member], stored) + at).load(lanes)
            return elements.apply(ops.Convert(), [loaded], accumulated)

        count, lanes = size / stored.size, _VECTORS_AT_ONCE * fn.target.vector_bytes // accumulated.size
        in_vectors = count - count % lanes
        for first, end, step in (fn.index(0), in_vectors, lanes), (in_vectors, count, 1):
            with fn.loop(first, end, step) as at:
                total = fn.variable(load(0, at, step))
                with fn.loop(1, source_count) as member:
                    total.set(elements.apply(combine, [total.get(), load(member, at, step)], accumulated))
                outcome = elements.apply(ops.Convert(), [total.get()], stored)
                with fn.loop(0, target_count) as member:
                    (memory(memory(targets)[member], stored) + at).store(outcome)

    return Procedure(body, f"fold_{combine.opcode}_{stored}_in_{accumulated}")
