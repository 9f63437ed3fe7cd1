"""Fits a neural differential equation to a batch of spirals, through Diffrax's adaptive solver."""

import json
import statistics
import time

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

times_saved = jnp.linspace(0.0, 5.0, 50)


def solve(field, start):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, args: field(y)),
        diffrax.Tsit5(),
        t0=0.0,
        t1=5.0,
        dt0=0.1,
        y0=start,
        saveat=diffrax.SaveAt(ts=times_saved),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
    )
    return solution.ys


@eqx.filter_jit
def descend(field, paths):
    def loss_of(field):
        return jnp.mean((jax.vmap(lambda start: solve(field, start))(paths[:, 0]) - paths) ** 2)

    loss, gradients = eqx.filter_value_and_grad(loss_of)(field)
    return eqx.apply_updates(field, jax.tree.map(lambda x: -0.003 * x, gradients)), loss


data_key, model_key = jax.random.split(jax.random.key(0))
spiral = jnp.array([[-0.1, 1.0], [-1.0, -0.1]])
paths = jax.vmap(lambda start: solve(lambda y: spiral @ y, start))(jax.random.normal(data_key, (32, 2)))
field = eqx.nn.MLP(2, 2, 64, 2, activation=jnp.tanh, key=model_key)
losses, times = [], []
for _ in range(40):
    start = time.perf_counter()
    field, loss = descend(field, paths)
    losses.append(float(loss))
    times.append(time.perf_counter() - start)

print(json.dumps({"result": losses, "tolerance": 2e-3, "steady": statistics.median(times[5:])}))
