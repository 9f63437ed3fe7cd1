"""Serialised executables, and JAX's persistent cache of them."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from support.plugin import on_plugin, xla_device
from support.programs import in_new_process

from thunkwright.compiler import identity

X = np.float32([1, 2, 3])


def serialized(device):
    return serialize(jax.jit(lambda x: jnp.cumsum(x) * 2).lower(jax.device_put(X, device)).compile())


def load(parts):
    return deserialize_and_load(*parts, execution_devices=jax.devices()[:1])


@on_plugin
def test_an_executable_loads_without_compiling_and_after_an_upgrade_by_compiling():
    parts = serialized(jax.devices()[0])
    with mock.patch("thunkwright.compiler.cpu.lower", side_effect=AssertionError):
        assert load(parts)(X).tolist() == [2, 6, 12]
    with mock.patch.object(identity, "_compiler_identity", lambda: "another"):
        assert load(parts)(X).tolist() == [2, 6, 12]


@on_plugin
def test_an_executable_of_xlas_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="serialised by XLA"):
        load(serialized(xla_device()))


def test_backends_that_share_jaxs_cache_keep_their_own_entries(tmp_path):
    script = """
        import jax
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
        print(float(jax.jit(lambda x: x * x)(np.float32(1e-20))) > 0, any(hits))  # XLA flushes subnormals
    """
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    runs = [in_new_process(script, JAX_PLATFORMS=name, **settings) for name in ("thunkwright", "cpu", "thunkwright")]
    assert [(run.stdout, run.stderr) for run in runs] == [
        (f"{x}\n", "") for x in ("True False", "False False", "True True")
    ]
