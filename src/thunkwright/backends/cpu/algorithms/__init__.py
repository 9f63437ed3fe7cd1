"""Ops that need an algorithm of their own: sort, top-k, FFT, and some concatenations and scatters."""

from collections.abc import Callable

from thunkwright.backends.cpu.algorithms.concatenate import implement_concatenate, prepare_concatenations
from thunkwright.backends.cpu.algorithms.fft import implement_fft
from thunkwright.backends.cpu.algorithms.prepare import prepare_algorithms
from thunkwright.backends.cpu.algorithms.scatter import implement_scatter
from thunkwright.backends.cpu.algorithms.sort import implement_sort
from thunkwright.backends.cpu.algorithms.top_k import implement_top_k
from thunkwright.codegen.kernel import Implementation
from thunkwright.ir import Instr, ops
from thunkwright.target import Target

__all__ = ["HANDLES", "implement", "prepare_algorithms", "prepare_concatenations"]


_IMPLEMENTATIONS: dict[type[ops.Op], Callable[[Instr, Target], Implementation]] = {
    ops.Sort: implement_sort,
    ops.TopK: implement_top_k,
    ops.Fft: implement_fft,
    ops.Concatenate: implement_concatenate,
    ops.Scatter: implement_scatter,
}
HANDLES = tuple(_IMPLEMENTATIONS)


def implement(instr: Instr, target: Target) -> Implementation:
    """The kernels for one of `HANDLES`, in a module that `prepare` has been run on."""
    return _IMPLEMENTATIONS[type(instr.op)](instr, target)
