"""Values between JAX and NumPy, without copies."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from thunkwright.jax import internals

Array = NDArray[Any]


def _is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def reader(aval: Any, dtype: np.dtype[Any]) -> Callable[[Any], Array]:
    """From an argument of type `aval` to an array of `dtype`, which is 32 bits wide where JAX narrows."""
    if _is_key(aval):
        return lambda key: np.asarray(jax.random.key_data(key))
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, dtype)
    return lambda value: np.asarray(value, dtype)


def writer(aval: Any, may_be_donated: bool) -> Callable[[Array], Any]:
    """From a result to the value of type `aval` that `jax.jit` would give."""
    if _is_key(aval):
        return lambda data: jax.random.wrap_key_data(data, impl=aval.dtype._impl)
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
    """Delete a donated JAX array, as JAX does. `arrays[position]` is left writable only if nobody else can see it."""
    loan = _loans.pop(id(donated), None)
    arrays[position] = _read_only(loan.memory if loan else arrays[position])
    if isinstance(donated, internals.ArrayImpl) and not donated.is_deleted():
        donated.delete()
    if loan:
        internals.release_dropped_buffers()
        if loan.view() is None:
            arrays[position] = loan.memory


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
