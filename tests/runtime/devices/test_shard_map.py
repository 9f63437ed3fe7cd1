"""`shard_map` through `jit`. JAX fixes its number of devices when it starts, so these run in processes of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.devices import mpiexec, needs_mpi

pytest.importorskip("jax")
EXAMPLE = Path(__file__).parents[3] / "examples/shard_map_training.py"
AGAINST_JAX = """
import jax, numpy as np, thunkwright as tw
from jax import lax
from jax.sharding import PartitionSpec as P
from thunkwright.jax import jit

jax.config.update("jax_num_cpu_devices", 6)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 3)), ("a", "b"))

@jax.shard_map(mesh=mesh, in_specs=(P(("b", "a")), P("a", "b")), out_specs=(P(None, ("a", "b")), P("b", "a")))
def body(x, y):
    x = lax.ppermute(x, "b", [(0, 1), (1, 2)]) + lax.axis_index("a") + lax.pmax(x, "a")
    y = lax.all_gather(y, "b", tiled=True)
    return lax.all_to_all(x, "b", 1, 0, tiled=True), lax.psum_scatter(y, "a", tiled=True)

x = np.arange(144, dtype=np.float32).reshape(12, 12)
np.testing.assert_equal(*(jax.device_get(compiler(body)(x, -x)) for compiler in (jit, jax.jit)))
from_text = tw.compile(str(tw.parse(jax.jit(body).lower(x, -x).as_text())))
np.testing.assert_equal(from_text.run_replicated([(x, -x)] * 6), [jax.device_get(jax.jit(body)(x, -x))] * 6)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240)


def test_collectives_give_what_jax_gives():
    ended = python("-c", AGAINST_JAX)
    assert ended.returncode == 0, ended.stderr


def test_training_on_four_devices_in_one_process():
    ended = python(EXAMPLE)
    assert "2 x 2 devices" in ended.stdout, ended.stderr


@needs_mpi
@pytest.mark.parametrize("mesh", [("2", "1"), ("1", "2")])
def test_training_on_two_ranks(mesh):
    ended = mpiexec(2, EXAMPLE, *mesh)
    assert (ended.returncode, ended.stdout.count("as on one device")) == (0, 2), ended.stderr
