"""Trains a small network with `shard_map`, data-parallel and tensor-parallel, and checks it against one device.

python examples/shard_map_training.py                    # 4 devices in this process
mpiexec -n 2 python examples/shard_map_training.py 2 1   # a device for each rank: 2 data by 1 tensor
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec as P

from thunkwright.jax import jit

BATCH, FEATURES, HIDDEN, STEPS, RATE = 64, 32, 128, 20, 0.05
DATA, TENSOR = map(int, sys.argv[1:] or (2, 2))

# JAX only traces, so these devices just give the mesh its shape.
jax.config.update("jax_num_cpu_devices", DATA * TENSOR)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (DATA, TENSOR)), ("data", "tensor"))
weight_specs = {"up": P(None, "tensor"), "down": P("tensor", None), "skip": P()}


def plain_loss(weights, x, y):
    prediction = jnp.tanh(x @ weights["up"]) @ weights["down"] + x @ weights["skip"]
    return jnp.mean((prediction - y) ** 2)


@jax.shard_map(mesh=mesh, in_specs=(weight_specs, P("data"), P("data")), out_specs=P())
def sharded_loss(weights, x, y):
    partial = jnp.tanh(x @ weights["up"]) @ weights["down"]
    deep, shallow = sum_beside_product(partial, x, weights["skip"])
    return jax.lax.pmean(jnp.mean((deep + shallow - y) ** 2), "data")


@jax.custom_jvp
def sum_beside_product(partial, x, skip):
    with set_xla_metadata(_scheduling_group_id=1):  # compute the product while the sum is in flight
        return jax.lax.psum(partial, "tensor"), x @ skip


@sum_beside_product.defjvp
def _keep_the_annotation_out_of_the_backward_pass(primals, tangents):
    """JAX would copy it to the gradients, and a group may not span the loss that lies between."""
    (_, x, skip), (d_partial, d_x, d_skip) = primals, tangents
    return sum_beside_product(*primals), (jax.lax.psum(d_partial, "tensor"), d_x @ skip + x @ d_skip)


def train(loss):
    @jit
    def step(weights, x, y):
        value, gradients = jax.value_and_grad(loss)(weights, x, y)
        return jax.tree.map(lambda w, g: w - RATE * g, weights, gradients), value

    random = np.random.default_rng(0)
    shapes = {"up": (FEATURES, HIDDEN), "down": (HIDDEN, FEATURES), "skip": (FEATURES, FEATURES)}
    weights = {name: random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    x = random.standard_normal((BATCH, FEATURES), np.float32)
    losses = []
    for _ in range(STEPS):
        weights, value = step(weights, x, np.sin(x))
        losses.append(float(value))
    return losses


single, sharded = train(plain_loss), train(sharded_loss)
np.testing.assert_allclose(sharded, single, rtol=1e-5)
print(f"{DATA} x {TENSOR} devices: the loss goes from {sharded[0]:.5f} to {sharded[-1]:.5f}, as on one device")
