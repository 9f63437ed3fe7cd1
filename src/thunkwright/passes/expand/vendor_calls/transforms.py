"""cuFFT's inverse transforms, which are not divided by their size. XLA has no name for one."""

import math

from thunkwright.ir import ops
from thunkwright.ir.arrays import Array
from thunkwright.passes.expand.vendor_calls.call import LibraryCall, expands

UNSCALED_INVERSE = "__thunkwright$unscaledInverseFft"


def divided(x: Array, divisor: float) -> Array:
    """A complex number is divided part by part, which keeps an infinity in one out of the other."""
    if not x.dtype.is_complex:
        return x / divisor
    return (x.apply(ops.Real()) / divisor).apply(ops.Complex(), x.apply(ops.Imag()) / divisor)


@expands(UNSCALED_INVERSE)
def _unscaled_inverse(call: LibraryCall) -> list[Array]:
    (x,), (result,) = call.operands, call.results
    lengths = result.dims[-int(call.config.number("rank")) :]
    return [divided(x.build(ops.Fft("IFFT" if result.dtype.is_complex else "IRFFT", lengths)), 1 / math.prod(lengths))]
