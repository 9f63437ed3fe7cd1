"""thunkwright for JAX programs."""

from importlib.util import find_spec

if find_spec("jax") is None:
    raise ModuleNotFoundError("thunkwright.jax needs JAX: pip install '.[jax]' in the checkout", name="jax")

from thunkwright.jax.activity import is_active
from thunkwright.jax.dispatch import jit
from thunkwright.jax.profiling import profile
from thunkwright.jax.xla_passes import register_xla_pass

__all__ = ["is_active", "jit", "profile", "register_xla_pass"]
