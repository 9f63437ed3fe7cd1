import json

import jax
import jax.numpy as jnp
import numpy as np
from support.gpu_libraries import arguments_for, traced

import thunkwright as tw
from thunkwright.compiler.profiling import Measurement


def layers(x, w):
    return jax.lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w), x)


def test_each_thunk_is_timed_and_counted(gpu_backend, tmp_path):
    module = traced(layers, (32, 32), (32, 32))
    arguments = arguments_for(module)
    with Measurement(0, {"backend": gpu_backend}) as measurement:
        executable = tw.compile(module, gpu_backend)
    profile = measurement.repeat(lambda: executable(*arguments))
    assert profile.calls == 1 and 0 < sum(x.work.seconds for x in profile.thunks) <= profile.seconds * 1.001
    [product] = (x for x in profile.thunks if "cublas gemm" in str(x.thunk))
    assert (product.runs, round(product.work.flops)) == (3, 3 * 2 * 32**3)
    assert "tanh" in profile.by_op and "tanh" in profile.table()

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == product.thunk.annotation for event in events) == 3
    np.testing.assert_array_equal(executable(*arguments), tw.compile(module, gpu_backend)(*arguments))
