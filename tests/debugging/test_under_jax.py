"""The tools on JAX programs, through `jit` and through the plugin."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

jax = pytest.importorskip("jax")
from thunkwright.jax import jit, profile  # noqa: E402

SCRIPT = """import jax, jax.numpy as jnp
def step(level, _):
    level = level - 1
    return level, jnp.sqrt(level)
simulate = jax.jit(lambda level: jax.lax.scan(step, level, length=100)[1])
simulate(jnp.float32([150, 160])).block_until_ready()
try:
    simulate(jnp.float32([50, 37.5])).block_until_ready()
except Exception as error:
    print(error)
"""


def model(x, w):
    h = x @ w
    return jax.nn.softmax(h)


def test_ops_from_a_library_count_for_the_line_that_called_it():
    found = profile(jax.jit(model), np.ones((8, 16), "f"), np.ones((16, 4), "f"), seconds=0, threads=1)
    lines = {share.op: share.source.code for thunk in found.thunks for share in thunk.shares}
    assert (lines["dot"], lines["exponential"]) == ("h = x @ w", "return jax.nn.softmax(h)")


def test_time_is_found_by_call_stack_and_by_named_scope():
    @jax.jit
    def inner(x):
        return jax.scipy.special.digamma(x)

    def step(x, _):
        return jax.numpy.sin(x), None

    def outer(x):
        with jax.named_scope("prior"):
            return inner(x), jax.lax.scan(step, x, length=9)[0]

    found = profile(outer, np.full(64, 2, "f"), seconds=0, threads=1)
    stacks = {tuple(name.rpartition(".")[2] for name in path) for path in found.by_stack}
    assert ("outer", "step", "sin") in stacks and ("inner", "digamma") in {path[-2:] for path in stacks}
    scopes = {"/".join(path) for path in found.by_scope}
    assert {"jit(outer)/prior/jit(inner)/digamma", "jit(outer)/prior/while/sin"} <= scopes
    assert re.search(r"(?s)call stack\n.*digamma.*named scope\n.*digamma.*kernel\n.*f32\[64\]  digamma", str(found))


def test_a_nan_in_a_gradient_names_the_forward_line():
    def norm(x):
        return jax.numpy.sqrt(jax.numpy.sum(x * x))

    with pytest.raises(FloatingPointError, match=r"(?s)multiply made a NaN.*return jax.numpy.sqrt.*made by divide"):
        jit(jax.grad(norm), check_nan="fail")(np.zeros(3, "f"))


def test_the_plugin_takes_the_options_from_the_environment(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    settings = {"JAX_PLATFORMS": "thunkwright", "THUNKWRIGHT_OPTIONS": "check_nan=fail profile_to=out threads=1"}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
    )
    assert "script.py:4:5: error[nan]: sqrt made a NaN, in turn 37 of the loop at script.py:5" in done.stdout, (
        done.stderr
    )
    assert "script.py:4  return level, jnp.sqrt(level)" in (tmp_path / "out" / "profile.0.txt").read_text()
    assert json.loads((tmp_path / "out" / "profile.0.trace.json").read_text())["traceEvents"]


def test_ops_from_a_librarys_unrolled_loop_keep_the_line():
    def noisy(key):
        noise = jax.random.uniform(key, (64,))
        return noise.sum()

    found = profile(noisy, jax.random.key(0), seconds=0, threads=1)
    lines = {share.source.code for thunk in found.thunks for share in thunk.shares if share.op == "xor"}
    assert lines == {"noise = jax.random.uniform(key, (64,))"}
