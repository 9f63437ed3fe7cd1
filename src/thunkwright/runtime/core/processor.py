"""The instructions that differ between x86-64 and AArch64."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S32, S64, U32
from thunkwright.target import Target

_MXCSR_DEFAULT, _MXCSR_FLUSH, _MXCSR_CONTROL = 0x1F80, 0x8040, 0xFFC0
_FPCR_FLUSH = 1 << 24


def float_mode(target: Target, flush_subnormals: bool) -> int:
    """The control word for IEEE 754's defaults: round to nearest, and no traps."""
    if target.architecture == "x86_64":
        return _MXCSR_DEFAULT | _MXCSR_FLUSH * flush_subnormals
    return _FPCR_FLUSH * flush_subnormals


def swap_float_mode(mode: Value) -> Value:
    """Set this thread's mode, and return what it was. Writing the register is slow, so it is only done if need be."""
    fn = mode.fn
    if fn.target.architecture == "x86_64":
        register = fn.stack(U32, 1)
        fn.call("llvm.x86.sse.stmxcsr", None, register.address)
        before = register[0].to(S64) & _MXCSR_CONTROL
        with fn.when(before.ne(mode), rare=True):
            register[0] = mode.to(U32)
            fn.call("llvm.x86.sse.ldmxcsr", None, register.address)
    else:
        before = fn.call("llvm.aarch64.get.fpcr", S64)
        with fn.when(before.ne(mode), rare=True):
            fn.call("llvm.aarch64.set.fpcr", None, mode)
    return before


def relax(fn: Function) -> None:
    """Tell the core that this is a spin loop."""
    if fn.target.architecture == "x86_64":
        fn.call("llvm.x86.sse2.pause", None)
    else:
        fn.call("llvm.aarch64.hint", None, fn.constant(S32, 1))
