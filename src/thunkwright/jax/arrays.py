"""Values between JAX and NumPy, without copies."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from thunkwright.jax import internals

Array = NDArray[Any]
_ALIGNMENT = 64  # JAX copies any memory that is less aligned


def is_key(value: Any) -> bool:
    """Of an array, or of its type."""
    return hasattr(value, "dtype") and bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def reader(aval: Any, dtype: np.dtype[Any]) -> Callable[[Any], Array]:
    """From an argument of type `aval` to an array of `dtype`, which is 32 bits wide where JAX narrows."""
    if is_key(aval):
        return lambda key: np.asarray(jax.random.key_data(key))
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, dtype)
    return lambda value: np.asarray(value, dtype)


def writer(aval: Any, may_be_donated: bool) -> Callable[[Array], Any]:
    """From a result to the value of type `aval` that `jax.jit` would give."""
    if is_key(aval):
        return lambda data: jax.random.wrap_key_data(data, impl=internals.key_implementation(aval))
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, aval.dtype)
    make = internals.array_maker(aval)
    return (lambda result: _lend(result, make)) if may_be_donated else make


class _Loan(NamedTuple):
    """Memory of ours that a JAX array wraps. JAX holds it through `view`, so once that is gone nobody can see it."""

    memory: Array
    view: weakref.ref[Array]
    borrower: weakref.ref[Any]


_loans: dict[int, _Loan] = {}  # by the id of the borrower


def _lend(memory: Array, make: Callable[[Array], Any]) -> Any:
    borrower = make(view := memory.view())
    key, forget = id(borrower), _loans.pop
    _loans[key] = _Loan(memory, weakref.ref(view), weakref.ref(borrower, lambda _: forget(key, None)))
    return borrower


def take(donated: Any, arrays: list[Array], position: int) -> None:
    """Delete a donated JAX array, as JAX does, and put memory that nobody else can see in `arrays[position]`."""
    if loan := _loans.pop(id(donated), None):
        arrays[position] = loan.memory
    if isinstance(donated, internals.ArrayImpl) and not donated.is_deleted():
        donated.delete()
    internals.release_dropped_buffers()
    if loan is None or loan.view() is not None:
        arrays[position] = _aligned_copy(arrays[position])


def _aligned_copy(array: Array) -> Array:
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return copy
