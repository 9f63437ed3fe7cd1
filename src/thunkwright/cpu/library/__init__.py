"""Ops that need an algorithm of their own: sort, top-k and FFT, and the counter behind stateful random numbers."""

from collections.abc import Callable

from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.cpu.library.fft import implement_fft
from thunkwright.cpu.library.prepare import prepare
from thunkwright.cpu.library.sort import implement_sort
from thunkwright.cpu.library.top_k import implement_top_k
from thunkwright.ir import Instr, ops
from thunkwright.ir.dtypes import U64
from thunkwright.target import Target

__all__ = ["HANDLES", "advance_rng_state", "implement", "prepare"]


def advance_rng_state(result: Pointer, counter: Pointer, delta: int) -> None:
    high_step, low_step = divmod(delta, 1 << 64)
    low, high = counter[0], counter[1]
    result[0], result[1] = low, high
    counter[0], counter[1] = low + low_step, high + high_step + (low + low_step < low).to(U64)


def _implement_rng_state(instr: Instr, target: Target) -> Implementation:
    """The caller passes the 128-bit counter, which outlives the call, in the place of the workspace."""
    assert isinstance(instr.op, ops.RngGetAndUpdateState)
    delta = instr.op.delta

    def body(frame: Frame) -> None:
        advance_rng_state(frame.argument(0, U64), frame.argument(1, U64), delta)

    return Implementation([Kernel("rng_state", body)])


_IMPLEMENTATIONS: dict[type[ops.Op], Callable[[Instr, Target], Implementation]] = {
    ops.Sort: implement_sort,
    ops.TopK: implement_top_k,
    ops.Fft: implement_fft,
    ops.RngGetAndUpdateState: _implement_rng_state,
}
HANDLES = tuple(_IMPLEMENTATIONS)


def implement(instr: Instr, target: Target) -> Implementation:
    """The kernels for one of `HANDLES`, in a module that `prepare` has been run on."""
    return _IMPLEMENTATIONS[type(instr.op)](instr, target)
