"""A GPU as JAX's backend, and under `thunkwright.jax.jit`."""

import contextlib
import gc
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.plugin import on_plugin

import thunkwright as tw
from thunkwright.backends.gpu.runtime.arrays import DeviceArray
from thunkwright.backends.gpu.runtime.device import find_gpu
from thunkwright.errors import DeviceError
from thunkwright.jax import jit

X = np.arange(12, dtype=np.float32).reshape(3, 4)
increment_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)


@contextlib.contextmanager
def never_calling(backend, *methods):
    driver = find_gpu(backend).driver
    with mock.patch.multiple(driver, **{name: mock.Mock(side_effect=AssertionError(name)) for name in methods}):
        yield


@on_plugin
def test_libraries_see_a_gpu_and_a_cpu(gpu_backend):
    device, x = jax.devices()[0], jnp.asarray(X) * 2
    assert (jax.default_backend(), device.platform, repr(device)) == ("gpu", "gpu", "CudaDevice(id=0)")
    assert x.device == device == jax.devices("cuda")[0] and "thunkwright" in device.client.platform_version
    assert device.device_kind == find_gpu(gpu_backend).driver.model and float(device.compute_capability) >= 7.5
    assert jax.jit(lambda: jax.lax.platform_dependent(cuda=lambda: 1, default=lambda: 0))() == 1
    on_cpu = jax.device_put(x, jax.devices("cpu")[0])
    with never_calling(gpu_backend, "launch"):
        np.testing.assert_array_equal(on_cpu + 1, 2 * X + 1)
    np.testing.assert_array_equal(jax.device_put(on_cpu, device) - 1, 2 * X - 1)


@on_plugin
def test_arrays_of_any_form_make_the_round_trip(gpu_backend):
    whole = np.arange(60).reshape(3, 4, 5)
    for dtype in bool, ml_dtypes.int4, ml_dtypes.bfloat16, np.complex64:
        for array in (x := whole.astype(dtype)), x.transpose(2, 0, 1), x[::-1, 1::2], x[:0], x[1, 1, 1, ...]:
            np.testing.assert_array_equal(jax.device_put(jax.device_put(array), may_alias=False), array, strict=True)
    turned = Format(Layout((1, 0)), jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    y = jax.jit(lambda x: 2 * x, in_shardings=turned, out_shardings=turned)(jax.device_put(X, turned))
    assert y.format.layout.major_to_minor == (1, 0) and np.array_equal(y, 2 * X)


def training_losses(device, between_steps):
    def loss(weights, key, x):
        hidden = jax.nn.gelu(x @ weights[0]) * jax.random.bernoulli(key, 0.9, (16, 32))
        return jnp.mean((hidden @ weights[1] - x) ** 2)

    @jax.jit(donate_argnums=(0, 1))
    def step(weights, key, x):
        key, used = jax.random.split(key)
        value, gradients = jax.value_and_grad(loss)(weights, used, x)
        return jax.tree.map(lambda w, g: w - 0.5 * g, weights, gradients), key, value

    with jax.default_device(device):
        key, losses = jax.random.key(0), []
        x, *weights = (0.3 * jax.random.normal(key, dims) for dims in ((16, 16), (16, 32), (32, 16)))
        for turn in range(6):
            with between_steps() if turn else contextlib.nullcontext():
                weights, key, value = step(weights, key, x)
            losses.append(value)
    return np.array(losses)


@on_plugin
def test_training_gives_the_cpus_losses_and_never_touches_the_host(gpu_backend):
    losses = training_losses(jax.devices()[0], lambda: never_calling(gpu_backend, "upload", "download", "synchronize"))
    np.testing.assert_allclose(losses, training_losses(jax.devices("cpu")[0], contextlib.nullcontext), 1e-5)
    assert losses[-1] < losses[0]


@on_plugin
def test_linear_algebra_and_new_arrays_stay_on_the_device(gpu_backend):
    with never_calling(gpu_backend, "download"):
        a = jnp.eye(8) * 4 + jnp.ones((8, 8))
        results = jnp.linalg.solve(a, a), jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a), jnp.linalg.cholesky(a)[0, 0]
    for got, expected in zip(results, (np.eye(8), [4] * 7 + [12], [12] + [4] * 7, 5**0.5), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@on_plugin
def test_a_result_is_ready_when_the_device_says_so(gpu_backend):
    x, gate = increment_in_place(jnp.asarray(X)).block_until_ready(), threading.Event()
    driver = find_gpu(gpu_backend).driver
    with mock.patch.object(driver, "wait_on_host", lambda event: gate.wait(60)):
        y = increment_in_place(increment_in_place(x))
        assert not y.is_ready()
        gate.set()
        np.testing.assert_array_equal(y.block_until_ready(), X + 3)
    with mock.patch.object(driver, "wait_on_host", side_effect=DeviceError("a kernel has faulted")):
        y = increment_in_place(y)
        for read in y.block_until_ready, lambda: np.asarray(y), lambda: y + 1:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="a kernel has faulted"):
                read()


@on_plugin
def test_donation_reuses_memory_that_nobody_else_sees(gpu_backend):
    address = (x := jnp.asarray(X)).unsafe_buffer_pointer()
    y = increment_in_place(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    view = jax.dlpack.from_dlpack(y)
    assert view.unsafe_buffer_pointer() == address
    results = increment_in_place(y), increment_in_place(jax.dlpack.from_dlpack(view)), view
    np.testing.assert_array_equal(results, [X + 2, X + 2, X + 1])


@on_plugin
def test_dlpack_both_ways(gpu_backend):
    jax.devices()
    ours = tw.to_device(X, gpu_backend)
    with never_calling(gpu_backend, "upload", "download"):
        theirs = jax.dlpack.from_dlpack(ours)
        copy, back = jax.dlpack.from_dlpack(ours, copy=True), tw.to_device(theirs + theirs, gpu_backend)
    assert theirs.unsafe_buffer_pointer() == ours.address != copy.unsafe_buffer_pointer()
    del ours
    np.testing.assert_array_equal([theirs, copy, back, np.from_dlpack(theirs, device="cpu")], [X, X, 2 * X, X])
    pinned = jax.device_put(theirs, theirs.sharding.with_memory_kind("pinned_host"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="misdescribe"):
        pinned.__dlpack__()


@on_plugin
def test_dropped_arrays_go_back_to_the_pool(gpu_backend):
    def work():
        return np.asarray(jax.dlpack.from_dlpack(jnp.ones(1000) * 2) + 1)

    work(), gc.collect(), work()
    before = find_gpu(gpu_backend).pool._used_bytes
    for _ in range(20):
        work()
    assert find_gpu(gpu_backend).pool._used_bytes <= before + 2 * 4096


@on_plugin
def test_callbacks_errors_and_serialisation(gpu_backend):
    seen = []

    @jax.jit
    def talks(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x.sum(), ordered=True)
        return jax.pure_callback(lambda x: 2 * x, jax.typeof(x), x) + 1

    np.testing.assert_array_equal(talks(X), 2 * X + 1)
    assert seen == [66]
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.*no room"):
        jnp.zeros((1 << 20, 1 << 20))
    stored = serialize_executable.serialize(jax.jit(jnp.sin).lower(X).compile())
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
    np.testing.assert_allclose(loaded(X), np.sin(X), atol=1e-6)


@on_plugin
def test_several_gpus(gpu_backend):
    if len(jax.devices()) < 3:
        pytest.skip("it needs 3 GPUs")
    with never_calling(gpu_backend, "launch"):
        last = jax.device_put(jnp.asarray(X), jax.devices()[2]) + 1
    assert last.device == jax.devices()[2] and np.array_equal(last, X + 1)
    for devices in jax.devices()[:3], jax.devices()[2::-1]:
        x = jax.device_put(X, NamedSharding(Mesh(devices, ["rows"]), PartitionSpec("rows")))
        np.testing.assert_array_equal(jax.jit(lambda x: x - x.sum(0), donate_argnums=0)(x), X - X.sum(0))


@on_plugin
def test_jit_with_options_of_its_own_keeps_jaxs_arrays_there(gpu_backend):
    function = jit(lambda x, key: (x * x, jax.random.split(key)[0]), donate_argnums=0, deterministic=True)
    x, key = function(jnp.asarray(X), jax.random.key(1))
    with never_calling(gpu_backend, "upload", "download"):
        y, key = function(x, key)
    assert x.is_deleted() and y.device == key.device == jax.devices()[0] and np.array_equal(y, X**4)
    assert key == jax.random.split(jax.random.split(jax.random.key(1))[0])[0]


def test_jit_keeps_our_arrays_there(gpu_backend):
    function = jit(lambda state, x: {"sum": state["sum"] + x * X}, donate_argnums=0, backend=gpu_backend)
    on_host, (total, x) = function({"sum": X}, X)["sum"], tw.to_device((X, X), gpu_backend)
    assert isinstance(on_host, jax.Array) and np.array_equal(on_host, X + X * X)
    address = total.address
    with never_calling(gpu_backend, "upload", "download", "synchronize"):
        state = function(function({"sum": total}, x), x)
    assert isinstance(state["sum"], DeviceArray) and state["sum"].address == address
    np.testing.assert_array_equal(state["sum"], X + 2 * X * X)
