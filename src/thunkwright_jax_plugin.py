"""JAX calls `initialize` in every process, so this imports nothing of thunkwright until it is asked for."""

import sys


def initialize() -> None:
    if "thunkwright" in (sys.modules["jax"].config.jax_platforms or "").split(","):
        from thunkwright.jax import plugin

        plugin.register()
