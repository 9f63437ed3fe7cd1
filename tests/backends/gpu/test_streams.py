"""Side streams, and the simulator's checks of their order."""

import numpy as np
import pytest
from support.gpu import APART, COUNTED_AT_RUN_TIME, computation, entry, loop, run_loop

import thunkwright as tw
from thunkwright.backends.gpu.runtime.driver import Region
from thunkwright.backends.gpu.sim.driver import SimulatedDriver
from thunkwright.thunks.tree import AsyncDone, AsyncStart, Sequential

X = np.arange(8, dtype=np.float32)
SIDE = computation("side", "v = f32[8] parameter(0)", "ROOT r = f32[8] reverse(v), dimensions={0}")


def overlapped(value, result):
    return (
        f"a = f32[8] add({value}, {value})",
        "start = ((f32[8]), f32[8], u32[]) async-start(a), calls=side",
        "b = f32[8] multiply(a, a)",
        "done = f32[8] async-done(start)",
        f"{result} = f32[8] subtract(done, b)",
    )


def in_a_loop():
    before = SIDE + loop("turns", *overlapped("value", "next"), limit=COUNTED_AT_RUN_TIME)
    lines = *overlapped("x", "y"), *run_loop("turns", "n", "y", "z")
    return entry("n = s32[] parameter(0)", "x = f32[8] parameter(1)", *lines, before=before)


@pytest.mark.parametrize("passes", [(), ("convert_to_command_buffers",)], ids=["graph", "stepped"])
def test_asynchronous_computations_inside_and_outside_a_loop(passes, gpu_backend):
    executable = tw.compile(in_a_loop(), gpu_backend, disable_passes=[*APART, *passes])
    assert sum(isinstance(thunk, AsyncStart) for thunk in executable.thunks.walk()) == 2
    np.testing.assert_array_equal(executable(2, X), tw.compile(in_a_loop(), "interpreter")(2, X))


def test_an_annotated_call_takes_a_side_stream(gpu_backend):
    call = 'ROOT y = f32[8] call(x), to_apply=side, frontend_attributes={_xla_stream_annotation="1"}'
    executable = tw.compile(entry("x = f32[8] parameter(0)", call, before=SIDE), gpu_backend)
    assert "AsyncStart" in str(executable.thunks)
    np.testing.assert_array_equal([executable(X), executable(X)], [X[::-1]] * 2)


@pytest.mark.parametrize(
    ("passes", "message"), [((), "no event has joined"), (("convert_to_command_buffers",), "races with the kernel")]
)
def test_a_missing_wait_fails_on_the_simulator(passes, message):
    executable = tw.compile(in_a_loop(), "cuda-sim", disable_passes=[*APART, *passes])
    for sequence in [thunk for thunk in executable.thunks.walk() if isinstance(thunk, Sequential)]:
        sequence.thunks = [thunk for thunk in sequence.thunks if not isinstance(thunk, AsyncDone)]
    with pytest.raises(tw.Error, match=message):
        executable(2, X)


def test_only_events_and_the_host_order_streams():
    driver = SimulatedDriver(0)
    one, two, three = (driver.new_stream() for _ in range(3))
    a, b, c = (Region(driver.allocate(256), 256) for _ in range(3))
    early = driver.record(one)
    driver.fill(a, 0, one)
    driver.wait(two, early)
    with pytest.raises(tw.Error, match="a copy on stream .* races with a fill"):
        driver.copy(b.address, a, two)
    driver.wait(three, driver.record(one))
    driver.wait(two, driver.record(three))
    driver.copy(b.address, a, two)
    driver.copy(c.address, a, one)  # two may read at once
    with pytest.raises(tw.Error, match="a fill on stream .* races with a copy"):
        driver.fill(a.part(252, 4), 1, one)
    driver.synchronize(two)
    driver.fill(a, 0, one)
    with pytest.raises(tw.Error, match="not within one allocation"):
        driver.fill(a.part(0, 257), 0, one)
    with pytest.raises(tw.Error, match="cannot record a download"):
        driver.capture(one, lambda: driver.download(X.copy(), a.address, one))
