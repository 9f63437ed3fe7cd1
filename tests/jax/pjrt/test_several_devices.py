"""Native code starts the devices of a program, and Python only hears of long waits and failures."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.plugin import DEVICES, on_plugin

from thunkwright.jax.pjrt.loaded import LoadedProgram


def on_each(function, **options):
    mesh = Mesh(jax.devices(), ["i"])
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False), **options)


def spread(numbers):
    return jax.device_put(np.float32(numbers), NamedSharding(Mesh(jax.devices(), ["i"]), P("i")))


def total(x):
    return jax.lax.psum(x, "i")


@on_plugin
def test_a_call_enters_no_python_and_updates_donations_in_place():
    step, x = on_each(lambda x: x + total(x[:1]), donate_argnums=0), spread(np.ones(DEVICES * 100))
    places = [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
    with mock.patch.object(LoadedProgram, "execute", side_effect=AssertionError):
        for _ in range(3):
            x = step(x).block_until_ready()
    assert [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards] == places
    assert np.asarray(x).tolist() == [(1 + DEVICES) ** 3] * DEVICES * 100


@pytest.mark.parametrize(("other", "message"), [("nothing", "device 0 has finished"), ("pmax", "but device . is in")])
@on_plugin
def test_devices_that_disagree_fail_and_can_be_used_again(other, message):
    branch = jnp.negative if other == "nothing" else lambda x: jax.lax.pmax(x, "i")
    function = on_each(lambda x: jax.lax.cond(x[0] > 0, total, branch, x))
    for _ in range(2):  # a program's first call is queued, and a short one after it is not
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):  # as jaxlib reports each
            function(spread([0, 1, 1, 1])).block_until_ready()
        for _ in range(3):
            assert function(spread([1, 2, 3, 4])).tolist() == [10] * DEVICES


@on_plugin
def test_threads_call_one_program_at_once():
    function = on_each(total)

    def sums(number):
        return {float(np.asarray(function(spread([number] * DEVICES)))[0]) for _ in range(50)}

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(sums, [1, 2, 3])) == [{DEVICES}, {2 * DEVICES}, {3 * DEVICES}]


@on_plugin
def test_a_forked_child_starts_threads_of_its_own():
    function, x = on_each(total), spread([1, 2, 3, 4])
    assert function(x).tolist() == [10] * DEVICES
    with warnings.catch_warnings(action="ignore"):  # JAX's, about its threads
        child = os.fork()
    if not child:
        os._exit(int(np.asarray(function(x))[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 10
