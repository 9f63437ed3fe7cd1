"""JAX calls `initialize` in every process, so this imports nothing of thunkwright until it is asked for."""

import sys
from typing import NoReturn

_PLATFORM = "thunkwright"


def initialize() -> None:
    if _PLATFORM not in (sys.modules["jax"].config.jax_platforms or "").split(","):
        return
    try:
        from thunkwright.jax import plugin

        plugin.register()
    except Exception as error:
        _refuse(error)


def _refuse(error: Exception) -> None:
    """JAX would only log the error, and then say that it knows no such backend."""
    from jax.extend.backend import register_backend_factory

    def fail() -> NoReturn:
        raise error

    register_backend_factory(_PLATFORM, fail, fail_quietly=False)
