"""Scaling by powers of two, which is exact, so that squares neither overflow nor underflow."""

import math

import numpy as np

from thunkwright.backends.cpu.algorithms.support import larger
from thunkwright.backends.cpu.linalg.matrices import Form, Matrix
from thunkwright.codegen.maths.floats import at_most, bits_of
from thunkwright.codegen.values import Value


def power_of_range(form: Form, share: float) -> float:
    """The power of two whose exponent is that share of the largest."""
    return 2.0 ** int(share * np.finfo(form.dtype.numpy).maxexp)


def epsilon(form: Form) -> float:
    return float(np.finfo(form.dtype.numpy).eps)


def rescale(a: Matrix, rows: int, columns: int, share: float) -> tuple[Value, Value]:
    """Brings the largest entry of a tile near `power_of_range`.

    Returns the factor, and the size of that entry before, rounded down to a power of two. NaN counts as infinite.
    """
    fn, form = a.start.fn, a.form
    bits = fn.variable(bits_of(fn.constant(form.dtype, 0, form.lanes)))
    with fn.loop(0, rows) as i, fn.loop(0, columns, form.columns) as j:
        bits.set(larger(bits.get(), bits_of(abs(a.vector(i, j)))))
    largest = (form.fold(larger, bits.get()) & bits_of(fn.constant(form.dtype, math.inf))).bitcast(form.dtype)
    factor = at_most(power_of_range(form, share) / largest, 1 / float(np.finfo(form.dtype.numpy).tiny))
    with fn.loop(0, rows) as i, fn.loop(0, columns, form.columns) as j:
        a.at(i, j).store(a.vector(i, j) * factor)
    return factor, largest
