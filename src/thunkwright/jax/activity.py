"""Which compiler is behind JAX's `cpu` platform."""

import jax


def is_active() -> bool:
    """Whether thunkwright runs what JAX puts on the CPU. Asking starts JAX's backends."""
    try:
        return "thunkwright" in jax.devices("cpu")[0].client.platform_version
    except RuntimeError:
        if jax.default_backend() == "cpu":  # this raises again if no backend could start
            raise
        return False
