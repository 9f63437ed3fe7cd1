"""Several devices in one process, beside JAX's CPU backend: a small call, an all-reduce and sharded training steps."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any

MOST_DEVICES = 64
os.environ.setdefault("JAX_PLATFORMS", "thunkwright")
os.environ.setdefault("THUNKWRIGHT_DEVICES", str(MOST_DEVICES))

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax.sharding import Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from jaxlib import xla_client  # noqa: E402

from benchmarks.timing import median_times  # noqa: E402

BATCH, WIDTH, LAYERS = 256, 512, 4
_ALL_REDUCE_BYTES = 4 << 20

Call = Callable[[], Any]


def _placed(mesh: Mesh, spec: P, *dims: int, seed: int = 0) -> jax.Array:
    return jax.device_put(np.random.default_rng(seed).standard_normal(dims, np.float32), NamedSharding(mesh, spec))


def _sum_over_devices(mesh: Mesh, elements: int) -> Call:
    x = _placed(mesh, P("i"), mesh.size * elements)
    total = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P()))
    return lambda: total(x).block_until_ready()


def _loss(weights: Sequence[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean((x - y) ** 2)


def _training_step(mesh: Mesh, weight_spec: P) -> Call:
    """Of a multi-layer perceptron, with the batch split over the devices."""
    weights = [_placed(mesh, weight_spec, WIDTH, WIDTH, seed=n) / WIDTH**0.5 for n in range(LAYERS)]
    batch = [_placed(mesh, P("i"), BATCH, WIDTH, seed=LAYERS + n) for n in range(2)]

    @jax.jit(donate_argnums=0, out_shardings=NamedSharding(mesh, weight_spec))
    def step(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> list[jax.Array]:
        return [w - 0.1 * g for w, g in zip(weights, jax.grad(_loss)(weights, x, y), strict=True)]

    def call() -> jax.Array:
        weights[:] = jax.block_until_ready(step(weights, *batch))
        return weights[0]

    return call


PROGRAMS: dict[str, Callable[[Mesh], Call]] = {
    "All-reduce of 32 bytes": lambda mesh: _sum_over_devices(mesh, 8),
    "All-reduce of 4 MB": lambda mesh: _sum_over_devices(mesh, _ALL_REDUCE_BYTES // 4),
    "Training step, data parallel": lambda mesh: _training_step(mesh, P()),
    "Training step, sharded weights": lambda mesh: _training_step(mesh, P("i")),
}


def contestants(name: str, count: int) -> list[Call]:
    """Ours and XLA's. Raises if they disagree."""
    sides = jax.devices()[:count], xla_client.make_cpu_client(num_devices=count).devices()
    calls = [PROGRAMS[name](Mesh(devices, ["i"])) for devices in sides]
    np.testing.assert_allclose(*(np.array(call()) for call in calls), rtol=1e-3, atol=1e-4)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[2, 4], help=f"of devices, up to {MOST_DEVICES}")
    counts = parser.parse_args().counts
    print("| Program | Devices | Ours (ms) | XLA (ms) | Speed-up |\n|---|--:|--:|--:|--:|")
    for name in PROGRAMS:
        for count in counts:
            ours, xla = median_times(contestants(name, count), rounds=7, seconds=0.15)
            print(f"| {name} | {count} | {ours * 1e3:.3g} | {xla * 1e3:.3g} | {xla / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
