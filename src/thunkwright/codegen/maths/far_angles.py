"""Payne and Hanek's reduction of any f64 by pi / 2. Only the bits of 2 / pi near the number's exponent matter."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from thunkwright.codegen.maths import coefficients
from thunkwright.codegen.maths.floats import BIAS, bits_of, exact_product, exact_sum, is_finite, pieces
from thunkwright.codegen.maths.integers import multiply_high
from thunkwright.codegen.values import Value, intrinsic, pair, select
from thunkwright.ir.dtypes import F64, S64, U64

_WORDS = 21  # of 2 / pi, of which the first two are the zeros before the point


@functools.cache
def _two_over_pi() -> NDArray[np.uint64]:
    """Most significant word first. Machin's formula gives pi."""
    bits = 64 * _WORDS

    def arccot(x: int) -> int:
        return sum((-1) ** k * ((1 << bits) // ((2 * k + 1) * x ** (2 * k + 1))) for k in range(bits // 4))

    number = (2 << bits + 64 * (_WORDS - 2)) // (16 * arccot(5) - 4 * arccot(239))
    return np.frombuffer(number.to_bytes(8 * _WORDS), ">u8").astype(np.uint64)


def reduce(x: Value) -> Value:
    """With x = n pi / 2 + r, for x >= 1: the pair of r and a float whose low bits are those of n."""
    exponent = intrinsic("smax", bits_of(x) >> 52, BIAS[F64])  # a lane with a smaller number must stay in the table
    mantissa = (bits_of(x) - ((exponent - 1) << 52)).bitcast(U64)
    first = exponent - 1075 + 126  # earlier bits only add whole turns
    words = x.fn.table(_two_over_pi()) + (first >> 6)
    high, middle, low = (intrinsic("fshl", words[k], words[k + 1], first.bitcast(U64)) for k in range(3))
    second = mantissa * middle + multiply_high(64, mantissa, low)
    top = mantissa * high + multiply_high(64, mantissa, middle) + (second < mantissa * middle).to(U64)
    n = (top + (1 << 61)) >> 62
    fraction = (top - (n << 62)).bitcast(S64)
    total, error = exact_sum((fraction & -2048).to(F64), (fraction & 2047).to(F64))
    total, error = exact_sum(total, error + (second >> 11).to(F64) * 2.0**-53)
    error = error + (second & 2047).to(F64) * 2.0**-64
    unit, unit_low = (piece * 2.0**-62 for piece in pieces(coefficients.HALF_PI, 53, 53))
    r, r_low = exact_product(total, x.like(unit))
    return pair(select(is_finite(x), r + (r_low + total * unit_low + error * unit), math.nan), n.bitcast(F64))
