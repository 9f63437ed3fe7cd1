"""thunkwright for JAX programs."""

from importlib.util import find_spec

if find_spec("jax") is None:
    raise ModuleNotFoundError("thunkwright.jax needs JAX: pip install 'thunkwright[jax]'", name="jax")

from thunkwright.jax.dispatch import jit

__all__ = ["jit"]
