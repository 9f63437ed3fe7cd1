"""JAX calls `initialize` in every process, so this imports nothing of thunkwright until it is asked for."""

import os
import sys
from typing import NoReturn

_NAME = "thunkwright"


def initialize() -> None:
    config = sys.modules["jax"].config
    if trial := os.environ.get("THUNKWRIGHT_TRIAL"):  # `thunkwright try` chooses the backend, whatever the script does
        from thunkwright.jax.trial import watch

        platform, _, folder = trial.partition(":")
        config.update("jax_platforms", platform)
        watch(platform, folder)
    if _NAME not in (config.jax_platforms or "").split(","):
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

    register_backend_factory(_NAME, fail, fail_quietly=False)
