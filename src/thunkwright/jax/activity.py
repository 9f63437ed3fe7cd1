"""Which compiler is behind JAX's platforms."""

from typing import Any

import jax


def is_ours(device: Any) -> bool:
    return "thunkwright" in device.client.platform_version


def is_active() -> bool:
    """Whether thunkwright runs what JAX puts on the CPU. Asking starts JAX's backends."""
    try:
        return is_ours(jax.devices("cpu")[0])
    except RuntimeError:
        if jax.default_backend() == "cpu":  # this raises again if no backend could start
            raise
        return False


def is_on_gpus() -> bool:
    """Whether thunkwright runs what JAX puts on a GPU."""
    return jax.default_backend() == "gpu" and is_ours(jax.devices()[0])
