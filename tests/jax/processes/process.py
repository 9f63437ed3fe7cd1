"""What each process of `test_processes.py` runs: `process.py ADDRESS FUNCTION`, which names a function here."""

import os
import runpy
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def train():
    runpy.run_path(str(Path(__file__).with_name("train.py")), run_name="__main__")


def _sharded(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def _whole(array):
    return multihost_utils.process_allgather(array, tiled=True)


def one_mesh():
    """On two processes with two devices each, so that some groups lie in one process, some across, and some both."""
    process = jax.process_index()
    assert [(x.id, x.process_index) for x in jax.devices()] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert [x.id for x in jax.local_devices()] == [2 * process, 2 * process + 1]
    assert (jnp.arange(3) + process).tolist() == [process, process + 1, process + 2]

    assert multihost_utils.process_allgather(np.int32(process + 5)).tolist() == [5, 6]
    assert multihost_utils.broadcast_one_to_all(np.float32(process + 7)) == 7
    multihost_utils.sync_global_devices("halfway")

    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("across", "within"))
    matrix = np.random.default_rng(0).standard_normal((4, 20_000), np.float32)
    rows = P(("across", "within"))
    x = _sharded(matrix, mesh, rows)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    def collectives(row):
        both = "across", "within"
        ring = [(number, (number + 1) % 4) for number in range(4)]
        sums = [jax.lax.psum(row, axes) for axes in ("across", "within", both)]
        return *sums, jax.lax.ppermute(row, both, ring), jax.lax.all_to_all(row, "across", 1, 1, tiled=True)

    across, within, total, rolled, swapped = _whole(collectives(x))
    a, b, c, d = matrix
    np.testing.assert_array_equal(across, [a + c, b + d] * 2)
    np.testing.assert_array_equal(within, [a + b, a + b, c + d, c + d])
    np.testing.assert_array_equal(total, [a + b + c + d] * 4)  # in this order, to the last bit
    np.testing.assert_array_equal(rolled, [d, a, b, c])
    np.testing.assert_array_equal(swapped, matrix.reshape(2, 2, 2, -1).transpose(2, 1, 0, 3).reshape(4, -1))

    seen = []

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=P())
    def with_callback(row):
        jax.debug.callback(lambda number: seen.append(int(number)), jax.lax.axis_index(("across", "within")))
        return jax.lax.psum(row[0, 0], ("across", "within"))

    assert with_callback(x) == (a + b + c + d)[0]
    assert sorted(seen) == [2 * process, 2 * process + 1]

    first_only = NamedSharding(Mesh(jax.devices()[:2], ["x"]), P("x"))
    shards = [jax.device_put(np.float32([device.id + 1]), device) for device in first_only.addressable_devices]
    total = jax.jit(jnp.sum)(jax.make_array_from_single_device_arrays((2,), first_only, shards, dtype=np.float32))
    assert [float(shard.data) for shard in total.addressable_shards] == ([3, 3] if process == 0 else [])
    print("agreed")


def _before_a_sum(event):
    x = _sharded(np.ones(2, np.float32), Mesh(jax.devices(), ["x"]), P("x"))
    assert x.sum() == 2
    if jax.process_index() == 1:
        event()
    print("finished", x.sum())


def killed():
    _before_a_sum(lambda: os.kill(os.getpid(), signal.SIGKILL))


def raises():
    _before_a_sum(lambda: 1 / 0)


def exits():
    _before_a_sum(sys.exit)


if __name__ == "__main__":
    address, function = sys.argv[1:]
    count, rank = int(os.environ.get("PMI_SIZE", 1)), int(os.environ.get("PMI_RANK", 0))
    # JAX's numbers need not be MPI's. Everything is given, so that JAX looks for no cluster and stays on one address.
    jax.distributed.initialize(
        address, count, count - 1 - rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    globals()[function]()
