"""Sums whose error hardly grows with their length. NumPy's own are so only along a contiguous axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thunkwright.interpreter.numbers import Array

_RUN = 32  # terms that are added one after another
_LONG_ROW = 256  # elements


def by_halves(part: Callable[[int, int], Array], start: int, stop: int, longest: int) -> Any:
    """The sum over a range, of which `part(start, stop)` gives that over a short one."""
    if stop - start <= longest:
        return part(start, stop)
    middle = (start + stop) // 2
    return by_halves(part, start, middle, longest) + by_halves(part, middle, stop, longest)


def total(x: Array, axes: Sequence[int]) -> Any:
    """Of floats or complex numbers. A sum of negative zeros is one too."""
    for axis in sorted(axes, reverse=True):
        x = _total_of_rows(np.moveaxis(x, axis, 0))
    return x


def _total_of_rows(x: Array) -> Any:
    nothing: Any = -np.zeros((), x.dtype)[()]
    count = len(x) // _RUN
    if count > 1 and x[0].size < _LONG_ROW:  # all runs at once, to spare Python a step for each
        runs = x[: count * _RUN].reshape(_RUN, count, *x.shape[1:]).sum(0, initial=nothing)
        return _total_of_rows(np.concatenate([runs, x[count * _RUN :]]))
    return by_halves(lambda start, stop: x[start:stop].sum(0, initial=nothing), 0, len(x), _RUN)


def running_total(x: Array) -> Array:
    """Of floats or complex numbers, along the first dimension."""
    if len(x) <= _RUN:
        return x.cumsum(0)
    count = math.ceil(len(x) / _RUN)
    padded = np.concatenate([x, np.zeros((count * _RUN - len(x), *x.shape[1:]), x.dtype)])
    runs = padded.reshape(count, _RUN, *x.shape[1:]).cumsum(1)
    runs[1:] += running_total(runs[:-1, -1])[:, None]
    return runs.reshape(padded.shape)[: len(x)]
