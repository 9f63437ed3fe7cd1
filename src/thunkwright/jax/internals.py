"""All that we use of JAX that is not public, in one place for the day that it moves."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import config, core
from jax._src.array import ArrayImpl
from jaxlib import _jax, xla_client

__all__ = ["ArrayImpl", "array_maker", "hoisted_constants", "is_eager", "release_dropped_buffers", "trace_context"]

is_eager: Callable[[], bool] = core.trace_state_clean  # no transformation is tracing
trace_context: Callable[[], Any] = config.trace_context  # every setting that tracing depends on, such as x64
release_dropped_buffers: Callable[[], None] = _jax.collect_garbage  # JAX lets go of NumPy memory late


def hoisted_constants(lowered: Any) -> list[Any]:
    """Large closed-over constants, which the lowered program takes before its arguments."""
    return list(lowered._lowering.const_args)


def array_maker(aval: Any) -> Callable[[Any], Any]:
    """Wraps NumPy arrays as `aval`, uncopied. `jax.device_put` takes ten times as long, and drops a weak type."""
    devices = jax.local_devices(backend="cpu")[:1]
    sharding, put = jax.device_put(False, devices[0]).sharding, xla_client.batched_device_put
    aval = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    semantics = xla_client.HostBufferSemantics.ZERO_COPY
    return lambda array: put(aval, sharding, [array], devices, False, False, semantics, True)
