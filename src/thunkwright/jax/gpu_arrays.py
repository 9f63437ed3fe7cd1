"""What `jit` takes and gives for a program on a GPU. An array that is there stays there."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from thunkwright.backends.gpu.runtime.arrays import DeviceArray, home_of, place
from thunkwright.backends.gpu.runtime.calls import staying_on
from thunkwright.backends.gpu.runtime.device import Gpu, find_gpu
from thunkwright.ir import dtypes
from thunkwright.jax import arrays, internals

internals.register_array_type(DeviceArray)


class GpuCall:
    """Results are of the kind of the arguments that are on the GPU: ours, or JAX's. With none, they go to the host."""

    def __init__(
        self,
        executable: Callable[..., Any],
        backend: str,
        constants: Sequence[arrays.Array],
        readers: Sequence[Callable[[Any], arrays.Array]],
        results: Sequence[Any],
        donated: Sequence[int],
    ) -> None:
        self._executable, self._readers, self._results, self._donated = executable, readers, results, donated
        self._first = find_gpu(backend)
        self._constants = place(tuple(constants), self._first)
        self._writers = [arrays.writer(aval, may_be_donated=False) for aval in results]

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        plain = [internals.key_data(x) if arrays.is_key(x) else x for x in leaves]
        homes = [self._home(x) for x in plain]
        arguments = [x if home else read(leaf) for x, home, read, leaf in zip(plain, homes, self._readers, leaves)]  # noqa: B905
        with staying_on(next(filter(None, homes), self._first)):
            results = self._executable(*self._constants, *arguments)
        for position in self._donated:
            if isinstance(leaf := leaves[position], internals.ArrayImpl) and not leaf.is_deleted():
                leaf.delete()
        takes_ours = any(isinstance(x, DeviceArray) for x in plain)
        convert = _as_ours if takes_ours else _as_jaxs if any(homes) else _on_host
        return list(map(convert, results if type(results) is tuple else (results,), self._results, self._writers))

    def _home(self, value: Any) -> Gpu | None:
        is_shareable = isinstance(value, internals.ArrayImpl) and _fits_dlpack(value.dtype)
        return home_of(value, self._first) if is_shareable or isinstance(value, DeviceArray) else None


def _fits_dlpack(dtype: Any) -> bool:
    return bool(dtype != jax.dtypes.float0 and dtypes.from_numpy(dtype).bits >= 8)


def _on_host(result: Any, aval: Any, write: Callable[[Any], Any]) -> Any:
    return write(np.asarray(result))


def _as_ours(result: Any, aval: Any, write: Callable[[Any], Any]) -> Any:
    """Only JAX's arrays can be keys."""
    return _on_host(result, aval, write) if arrays.is_key(aval) or aval.dtype == jax.dtypes.float0 else result


def _as_jaxs(result: Any, aval: Any, write: Callable[[Any], Any]) -> Any:
    """DLPack has no weak types, and none narrower than a byte."""
    if arrays.is_key(aval):
        return write(jax.dlpack.from_dlpack(result))
    return (
        jax.dlpack.from_dlpack(result)
        if _fits_dlpack(aval.dtype) and not aval.weak_type
        else _on_host(result, aval, write)
    )
