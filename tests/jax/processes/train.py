"""Data-parallel training as any JAX user writes it, for however many processes and devices there are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH, WIDTH, STEPS = 64, 160, 6


def loss_of(weights, x, y):
    hidden = jnp.tanh(x @ weights["in"] + weights["bias"])
    return jnp.mean((hidden @ weights["out"] - y) ** 2)


@jax.jit(donate_argnums=0)
def step(weights, x, y):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
    return jax.tree.map(lambda w, g: w - 0.05 * g, weights, gradients), loss


def losses():
    mesh, noise = Mesh(jax.devices(), ["batch"]), np.random.default_rng(0)
    rows, everywhere = NamedSharding(mesh, PartitionSpec("batch")), NamedSharding(mesh, PartitionSpec())
    shapes = {"in": (WIDTH, WIDTH), "bias": (WIDTH,), "out": (WIDTH, 1)}
    weights = {name: noise.standard_normal(shape, np.float32) / WIDTH**0.5 for name, shape in shapes.items()}
    weights = jax.device_put(weights, everywhere)
    x = noise.standard_normal((BATCH, WIDTH), np.float32)
    own_shares = (np.split(data, jax.process_count())[jax.process_index()] for data in (x, np.sin(x[:, :1])))
    batch = [jax.make_array_from_process_local_data(rows, share) for share in own_shares]
    for _ in range(STEPS):
        weights, loss = step(weights, *batch)
        yield float(loss)


if __name__ == "__main__":
    found = list(losses())
    if jax.process_index() == 0:
        print(found)
