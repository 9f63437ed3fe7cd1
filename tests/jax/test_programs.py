"""What JAX programs do on one device. JAX's CPU backend is the oracle."""

import os
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.plugin import on_plugin, xla_device

from thunkwright.ir import ops
from thunkwright.jax import is_active, jit, register_xla_pass
from thunkwright.passes import Rules

MATRIX = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


def _spd(x):
    return x @ x.T + jnp.eye(8)


def _decay(state, row):
    return lax.fori_loop(0, (row > 0).sum(), lambda _, x: x / 2, state) + row, state


PROGRAMS = {
    "eager": lambda x: jnp.cumsum(x[::2, 1:] + 1, axis=1).max(0),
    "grad": jax.jit(jax.grad(lambda x: jax.nn.logsumexp(jnp.tanh(x @ x)))),
    "vmap": jax.jit(jax.vmap(lambda row: lax.cond(row[0] > 0, jnp.sort, jnp.flip, row))),
    "loops": jax.jit(lambda x: lax.scan(_decay, x[0], x)),
    "random": jax.jit(lambda x: x + jax.random.normal(jax.random.key(7), x.shape)),
    "linalg": jax.jit(lambda x: (jnp.linalg.solve(_spd(x), x), jnp.linalg.eigvalsh(_spd(x)), jnp.linalg.svdvals(x))),
    "scipy": jax.jit(lambda x: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(_spd(x)), x)),
    "fft": jax.jit(jnp.fft.rfft2),
    "special": jax.jit(lambda x: (lax.lgamma(abs(x)), lax.digamma(abs(x) + 2))),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
@on_plugin
def test_results_are_those_of_the_cpu_backend(name):
    ours = jax.tree.leaves(PROGRAMS[name](jnp.asarray(MATRIX)))
    theirs = jax.tree.leaves(PROGRAMS[name](jax.device_put(MATRIX, xla_device())))
    for x, y in zip(ours, theirs, strict=True):
        assert (x.device, y.device) == (jax.devices()[0], xla_device())
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-5)


@on_plugin
def test_we_are_the_cpu_platform_by_every_name():
    ours, theirs = jax.devices()[0], xla_device()
    assert jax.default_backend() == "cpu" and jax.devices("cpu") == jax.devices()
    for describe in repr, str, lambda device: (device.platform, device.device_kind, str(device.default_memory())):
        assert describe(ours) == describe(theirs)
    assert is_active() and "thunkwright" in ours.client.platform_version
    assert jax.jit(lambda x: lax.platform_dependent(x, cpu=jnp.square, default=jnp.negative))(3.0) == 9


@on_plugin
def test_jit_and_passes_for_xla_work_while_we_are_the_backend():
    for options in {}, {"threads": 1}:
        assert jit(lambda x: x + 1, donate_argnums=0, **options)(jnp.ones(3)).tolist() == [2, 2, 2]
    small_angles = Rules("small_angles")
    small_angles.rule(ops.Sin)(lambda builder, sine: sine.operands[0])
    undo = register_xla_pass(small_angles)
    assert jax.jit(lambda x: 2 * jnp.sin(x))(1.0) == 2
    undo()
    assert jax.jit(lambda x: 2 * jnp.sin(x))(1.0) < 2


@on_plugin
def test_a_mistake_in_compiler_options_is_an_error():
    assert jax.jit(lambda x: x + 5, compiler_options={"xla_cpu_enable_fast_math": False})(1) == 6
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'xla_fats_math'"):
        jax.jit(lambda x: x + 5, compiler_options={"xla_fats_math": True})(1)


@on_plugin
def test_x64():
    with jax.enable_x64():
        assert float(jnp.float64(1) + 2.0**-40) == 1 + 2.0**-40


@on_plugin
def test_a_donated_array_is_updated_in_place():
    kept, donated = jnp.ones(1000), jnp.zeros(1000) + 1
    address = donated.unsafe_buffer_pointer()
    result = jax.jit(lambda x, y: x + y, donate_argnums=1)(kept, donated)
    assert donated.is_deleted() and not kept.is_deleted()
    assert result.unsafe_buffer_pointer() == address and result[999] == 2


@on_plugin
def test_a_result_goes_to_the_memory_that_is_asked_for():
    on_host = jnp.asarray(MATRIX).sharding.with_memory_kind("pinned_host")
    results = jax.jit(lambda x: (x + 1, x + 2), out_shardings=(on_host, None))(1.0)
    assert [(float(x), x.sharding.memory_kind) for x in results] == [(2, "pinned_host"), (3, "device")]


@on_plugin
def test_a_compiled_function_describes_itself():
    compiled = jax.jit(lambda x: jnp.sin(x) * x).lower(MATRIX).compile()
    assert "fusion(" in compiled.as_text() and "/sin" in compiled.as_text()
    assert compiled.cost_analysis() == {"flops": 128, "bytes accessed": 512}
    assert compiled.memory_analysis().argument_size_in_bytes == MATRIX.nbytes


@on_plugin
def test_exported_functions_run_on_either_backend():
    exported = jax.export.export(jax.jit(jnp.square))(MATRIX)
    assert exported.platforms == ("cpu",)
    for device in jax.devices()[0], xla_device():
        np.testing.assert_array_equal(jax.jit(exported.call)(jax.device_put(MATRIX, device)), MATRIX**2)


@on_plugin
def test_an_error_names_the_python_line():
    def model(x):
        y = jax.ffi.ffi_call("nowhere", jax.typeof(x))(jnp.sin(x))
        return y + 1

    with pytest.raises(jax.errors.JaxRuntimeError, match="unknown target 'nowhere'") as caught:
        jax.jit(model)(1.0)
    assert f"test_programs.py:{model.__code__.co_firstlineno + 1}:" in str(caught.value)
    assert "y = jax.ffi.ffi_call(" in str(caught.value)


@on_plugin
def test_options_and_dumps_come_from_the_environment():
    def named(x):
        return x + 1

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, THUNKWRIGHT_DUMP=folder):
        assert jax.jit(named)(1) == 2
        assert any("jit_named" in name for name in os.listdir(folder))
    with mock.patch.dict(os.environ, THUNKWRIGHT_OPTIONS="backend=interpreter"):
        assert jax.jit(lambda x: jax.pure_callback(abs, jax.typeof(x), x) + 2)(-1) == 3
    with (
        mock.patch.dict(os.environ, THUNKWRIGHT_OPTIONS="thread=1"),
        pytest.raises(jax.errors.JaxRuntimeError) as caught,
    ):
        jax.jit(lambda x: x + 3)(1)
    assert "did you mean threads?" in str(caught.value)
