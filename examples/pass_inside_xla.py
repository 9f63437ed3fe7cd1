"""A pass written in Python edits what XLA itself compiles: it makes the small-angle approximation, sin(x) = x."""

import jax
import jax.numpy as jnp

from thunkwright.ir import ops
from thunkwright.jax import register_xla_pass
from thunkwright.passes import Rules

small_angles = Rules("small_angles")


@small_angles.rule(ops.Sin)
def drop_sine(builder, sine):
    return sine.operands[0]


@jax.jit
def acceleration(angle):
    return -9.81 * jnp.sin(angle)


if __name__ == "__main__":
    angles = jnp.array([0.1, 0.5, 1.0])
    print("without the pass:", acceleration(angles))

    undo = register_xla_pass(small_angles)
    jax.clear_caches()  # what is already compiled stays as it is
    print("with the pass:   ", acceleration(angles))
    print(acceleration.lower(angles).compile().as_text())
    undo()
