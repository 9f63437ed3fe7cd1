"""A plugin for the PJRT C API, which is how JAX talks to a backend. It needs no C compiler, and imports no JAX."""

from thunkwright.jax.pjrt.client import Client
from thunkwright.jax.pjrt.program import MEMORY_KINDS, Program
from thunkwright.jax.pjrt.topology import Topology

__all__ = ["MEMORY_KINDS", "Program", "Topology", "Client"]
