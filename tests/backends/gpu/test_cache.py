"""Programs for a GPU in the disk cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.devices import program
from support.gpu import entry
from support.gpu_libraries import arguments_for, traced

import thunkwright as tw
from thunkwright.compiler import lowering
from thunkwright.custom_calls import registry

X = np.arange(4, dtype=np.float32)
CALL = entry("x = f32[4] parameter(0)", 'ROOT y = f32[4] custom-call(x), custom_call_target="cached_on_a_gpu"')


@pytest.fixture
def lowerings(cache_folder, monkeypatch):
    """The modules that have gone through the passes."""
    seen, lower = [], lowering.lower
    monkeypatch.setattr(
        lowering, "lower", lambda backend, module, *rest: seen.append(module) or lower(backend, module, *rest)
    )
    yield seen
    registry.forget("cached_on_a_gpu")


def mixture(x, w):
    x = jax.lax.while_loop(lambda x: x.sum() < 100, lambda x: abs(x @ w) + 1, x)
    return jnp.linalg.cholesky(x @ x.T + jnp.eye(16)), jnp.fft.rfft(x), jnp.sort(jnp.linalg.eigvals(w).real)


def test_a_hit_runs_no_pass_and_gives_the_same(gpu_backend, lowerings):
    text = str(module := traced(mixture, (16, 16), (16, 16)))
    first, second = tw.compile(text, gpu_backend), tw.compile(text, gpu_backend)
    assert len(lowerings) == 1 and second.temp_bytes == first.temp_bytes
    np.testing.assert_equal(second(*arguments_for(module)), first(*arguments_for(module)))
    assert str(second.thunks) == str(first.thunks)
    tw.compile(text, gpu_backend, gpu_libraries="cublas")
    assert len(lowerings) == 3


def test_collectives_are_stored(gpu_backend, needs_gpus, lowerings):
    needs_gpus(2)
    text = program("x = f32[4] parameter(0)", "ROOT y = f32[4] all-reduce(x), to_apply=combine", replicas=2)
    for _ in range(2):
        np.testing.assert_array_equal(tw.compile(text, gpu_backend).run_replicated([(X,), (2 * X,)]), [3 * X] * 2)
    assert len(lowerings) == 1


def test_a_python_function_is_looked_up_at_each_load(gpu_backend, lowerings):
    for factor in 2, 3:
        tw.register_custom_call("cached_on_a_gpu", lambda x, factor=factor: factor * x)
        np.testing.assert_array_equal(tw.compile(CALL, gpu_backend)(X), factor * X)
    assert len(lowerings) == 1

    streams = []
    tw.register_custom_call("cached_on_a_gpu", lambda stream, *_: streams.append(stream), on_stream=True)
    for _ in range(2):
        tw.compile(CALL, gpu_backend)(X)
    assert len(streams) == 2 and len(lowerings) == 3
