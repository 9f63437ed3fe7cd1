"""Reducers that are one NumPy ufunc, and so may run in any order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from thunkwright.interpreter import sums
from thunkwright.interpreter.numbers import Array, convert, flip_negatives, total_order_key, widen, widest
from thunkwright.ir import Computation, DType, ops

_UFUNCS: dict[type[ops.Op], np.ufunc] = {
    ops.Add: np.add,
    ops.Multiply: np.multiply,
    ops.Maximum: np.maximum,
    ops.Minimum: np.minimum,
    ops.And: np.bitwise_and,
    ops.Or: np.bitwise_or,
    ops.Xor: np.bitwise_xor,
}


class Monoid(NamedTuple):
    """`ufunc` and `identity` apply to values that have gone through `enter`. `leave` brings results back."""

    ufunc: np.ufunc
    identity: Array
    enter: Callable[[Array], Array]
    leave: Callable[[Array], Array]

    @property
    def _is_float_sum(self) -> bool:
        return self.ufunc is np.add and self.identity.dtype.kind in "fc"

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        if self._is_float_sum:
            return sums.total(x, axes)
        return self.ufunc.reduce(x, axes, self.identity.dtype, initial=self.identity[()])

    def accumulate(self, x: Array) -> Array:
        """Along the first dimension."""
        return sums.running_total(x) if self._is_float_sum else self.ufunc.accumulate(x, dtype=x.dtype)


def recognise(reducer: Computation) -> Monoid | None:
    root, dtype = reducer.root, reducer.root.shape.dtype
    ufunc = _UFUNCS.get(type(root.op))
    if ufunc is None or len(reducer) != 3 or set(root.operands) != set(reducer.parameters):
        return None
    if dtype.is_complex and ufunc is not np.add:
        return None
    if dtype.is_float and ufunc in (np.maximum, np.minimum):
        return _float_extremum(ufunc, dtype)
    zero = widest(np.zeros((), dtype.numpy))
    if ufunc is np.maximum or ufunc is np.minimum:
        limits = (False, True) if zero.dtype == bool else (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
        identity = np.array(limits[ufunc is np.minimum], zero.dtype)
    elif ufunc is np.add and zero.dtype.kind in "fc":
        identity = np.array(-np.zeros_like(zero))
    else:
        identity = np.array(ufunc.identity).astype(zero.dtype)
    return Monoid(ufunc, identity, widest, lambda x: convert(x, dtype))


def _float_extremum(ufunc: np.ufunc, dtype: DType) -> Monoid:
    """As integer keys, under which -0 is below +0 and NaN beats everything."""
    size = max(dtype.size, 4)
    limits = np.iinfo(f"i{size}")
    weakest, strongest = (limits.min, limits.max) if ufunc is np.maximum else (limits.max, limits.min)

    def enter(x: Array) -> Array:
        return np.where(np.isnan(x := widen(x)), strongest, total_order_key(x))

    def leave(keys: Array) -> Array:
        values = flip_negatives(keys, 8 * size).view(f"f{size}")
        return convert(np.where(keys == strongest, np.nan, values), dtype)

    return Monoid(ufunc, np.array(weakest, f"i{size}"), enter, leave)
