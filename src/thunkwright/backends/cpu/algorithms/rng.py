"""The counter behind stateful random numbers."""

from collections.abc import Callable

from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64, U64
from thunkwright.runtime.core.language import Atomic


def implement_rng_state(delta: int, device_number: Callable[[Frame], Value]) -> Implementation:
    """The caller passes each device's 128-bit counter, which outlives the call, in the place of the workspace."""
    high_step, low_step = divmod(delta % (1 << 128), 1 << 64)

    def body(frame: Frame) -> None:
        result, counter = frame.argument(0, U64), frame.argument(1, U64) + 2 * device_number(frame)

        def advance(word: int, step: Value) -> Value:
            """Atomic, since several threads may be calling the executable."""
            return Atomic((counter + word).address.to(S64)).add(step.to(S64)).to(U64) - step

        step = frame.fn.constant(U64, low_step)
        result[0] = low = advance(0, step)
        result[1] = advance(1, (low + step < low).to(U64) + high_step)

    return Implementation([Kernel("rng_state", body)])
