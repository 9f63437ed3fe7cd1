"""Our kernels in the traces of `jax.profiler`."""

import collections
import contextlib
import gzip
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.plugin import DEVICES, on_plugin

jax = pytest.importorskip("jax")
jnp = jax.numpy


@contextlib.contextmanager
def tracing():
    """Gives a list, which afterwards holds the events of the Perfetto JSON."""
    events = []
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            yield events
        (path,) = Path(folder).rglob("perfetto_trace.json.gz")
        events += json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def kernels(events, module):
    return [x for x in events if x.get("args", {}).get("hlo_module") == module and "hlo_op" in x["args"]]


def ordered(x):
    return jnp.sort(jnp.tanh(x @ x))


@pytest.mark.parametrize("size", [4, 400], ids=["inline", "queued"])
@on_plugin
def test_every_call_of_a_loaded_program_lies_within_its_annotation(size):
    function, x = jax.jit(ordered), jnp.eye(size)
    expected = np.asarray(function(x))
    for calls in (3, 5):
        refusing = mock.patch("thunkwright.compiler.compile", side_effect=AssertionError)
        with refusing, tracing() as events, jax.profiler.TraceAnnotation("steps"):
            results = jax.block_until_ready([function(x) for _ in range(calls)])
        function(x).block_until_ready()  # between traces, and in neither
        found, (steps,) = kernels(events, "jit_ordered"), [x for x in events if x.get("name") == "steps"]
        assert {*collections.Counter(x["name"] for x in found).values()} == {calls}
        assert any("sort" in x["name"] for x in found)
        assert all(steps["ts"] <= x["ts"] <= x["ts"] + x["dur"] <= steps["ts"] + steps["dur"] for x in found)
        np.testing.assert_array_equal(results[-1], expected)


@on_plugin
def test_a_program_that_is_compiled_and_dropped_during_the_trace():
    with tracing() as events:
        jax.jit(ordered)(jnp.eye(7)).block_until_ready()
        jax.clear_caches()
        jnp.cumsum(jnp.ones(9)).block_until_ready()
    assert kernels(events, "jit_ordered")


@on_plugin
def test_a_callback_is_between_the_kernels_round_it():
    @jax.jit
    def calling(x):
        return jnp.cos(jax.pure_callback(np.sin, x, jnp.exp(x)))

    calling(x := jnp.ones(5)).block_until_ready()
    with tracing() as events:
        calling(x).block_until_ready()
    found = sorted(kernels(events, "jit_calling"), key=lambda event: event["ts"])
    assert ["callback" in event["name"] for event in found] == [False, True, False]
    assert len({event["tid"] for event in found}) == 1


@on_plugin
def test_each_device_has_a_thread():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["rows"]), jax.sharding.PartitionSpec("rows"))

    @jax.jit
    def total(x):
        return jnp.sin(x).sum()

    total(x := jax.device_put(np.ones((8, 3), np.float32), rows)).block_until_ready()
    with tracing() as events:
        total(x).block_until_ready()
    places = {(int(event["args"]["device_ordinal"]), event["tid"]) for event in kernels(events, "jit_total")}
    assert sorted(device for device, _ in places) == list(range(DEVICES))
    assert len({thread for _, thread in places}) == DEVICES


@on_plugin
def test_traces_start_and_stop_under_running_calls():
    function, x, done, results = jax.jit(ordered), jnp.eye(200), threading.Event(), set()

    def keep_calling():
        while not done.is_set():
            results.add(np.asarray(function(x)).tobytes())

    (thread := threading.Thread(target=keep_calling)).start()
    for _ in range(5):
        with tracing() as events:
            results.add(np.asarray(function(x)).tobytes())
        assert kernels(events, "jit_ordered")
    done.set()
    thread.join()
    assert len(results) == 1


_TRACED_TO_THE_END = """
import glob, sys, jax, numpy as np
from unittest import mock
def cached(x): return jax.numpy.sort(x)
jax.devices()
if sys.argv[2] == "again":
    mock.patch("thunkwright.compiler.cpu.build_image", side_effect=AssertionError).start()
with jax.profiler.trace(sys.argv[1]):
    jax.jit(cached)(np.ones(99, "f")).block_until_ready()
data = jax.profiler.ProfileData.from_file(*glob.glob(sys.argv[1] + "/**/*.xplane.pb", recursive=True))
stats = [dict(x.stats) for line in data.find_plane_with_name("/host:CPU").lines for x in line.events]
print([x["hlo_op"] for x in stats if x.get("hlo_module") == "jit_cached" and "hlo_op" in x])
jax.profiler.start_trace(sys.argv[1])
"""


def test_a_cached_program_has_the_same_names_and_a_trace_may_run_at_exit(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "thunkwright", "THUNKWRIGHT_CACHE": str(tmp_path / "cache")}
    first, again = (
        subprocess.check_output([sys.executable, "-c", _TRACED_TO_THE_END, tmp_path / run, run], env=environment)
        for run in ("first", "again")
    )
    assert b"sort" in first
    assert again == first
