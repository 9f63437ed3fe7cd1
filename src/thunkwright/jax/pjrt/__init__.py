"""A plugin for the PJRT C API, which is how JAX talks to a backend. It needs no C compiler, and imports no JAX."""

from thunkwright.jax.pjrt.client import plugin
from thunkwright.jax.pjrt.program import MEMORY_KINDS, Program

__all__ = ["MEMORY_KINDS", "Program", "plugin"]
