"""The JAX program that the README names."""

import jax
import jax.numpy as jnp

assert jax.grad(lambda w: jnp.sum(w * w))(3.0) == 6.0
