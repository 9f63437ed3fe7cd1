import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.plugin import DEVICES, on_plugin

MATRIX = np.arange(64, dtype=np.float32).reshape(8, 8)


def _sharded(spec, devices=None):
    mesh = Mesh(np.reshape(devices or jax.devices(), (2, -1)), ("rows", "columns"))
    return jax.device_put(MATRIX, NamedSharding(mesh, spec))


@on_plugin
def test_jit_is_partitioned():
    x, function = _sharded(P("rows", "columns")), jax.jit(lambda x: (x * 2, x.sum(), jnp.cumsum(x @ x.T, axis=0)))
    doubled, total, sums = function(x)
    assert doubled.sharding == x.sharding and total.sharding.is_fully_replicated
    np.testing.assert_array_equal(doubled, MATRIX * 2)
    np.testing.assert_array_equal(sums, np.cumsum(MATRIX @ MATRIX.T, axis=0))
    assert total == MATRIX.sum()
    text = function.lower(x).compile().as_text()
    assert text.startswith("HloModule jit__lambda,")
    assert "f32[4,4]{1,0} parameter(0)" in text and "all-reduce(" in text


@on_plugin
def test_shard_map_on_devices_in_another_order():
    x = _sharded(P("rows"), jax.devices()[::-1])

    @jax.jit
    @jax.shard_map(mesh=x.sharding.mesh, in_specs=P("rows"), out_specs=P("rows"))
    def swap(block):
        return jax.lax.ppermute(block, "rows", [(0, 1), (1, 0)]) + jax.lax.axis_index("rows")

    np.testing.assert_array_equal(swap(x), np.concatenate([MATRIX[4:], MATRIX[:4] + 1]))


@on_plugin
def test_pmap():
    shares = jax.pmap(lambda x: x / jax.lax.psum(x, "devices"), "devices")(np.float32([1, 1, 2, 4]))
    assert shares.tolist() == [0.125, 0.125, 0.25, 0.5] and len(shares.devices()) == DEVICES


@on_plugin
def test_a_callback_runs_once_on_the_whole_array():
    shapes = []

    def negate(x):
        shapes.append(x.shape)
        return -x

    result = jax.jit(lambda x: jax.pure_callback(negate, jax.typeof(MATRIX), x) + x * 2)(_sharded(P("rows")))
    np.testing.assert_array_equal(result, MATRIX)
    assert shapes == [MATRIX.shape]


@on_plugin
def test_a_program_runs_on_the_device_of_its_argument():
    assert (jax.device_put(MATRIX, jax.devices()[2]) + 1).device == jax.devices()[2]


@on_plugin
def test_custom_partitioning():
    double = custom_partitioning(lambda x: x * 2)
    double.def_partition(
        partition=lambda mesh, arguments, result: (mesh, lambda x: x * 3, result.sharding, (arguments[0].sharding,)),
        sharding_rule="i j -> i j",
    )
    np.testing.assert_array_equal(jax.jit(double)(_sharded(P("rows"))), MATRIX * 3)  # the shards' own function ran
