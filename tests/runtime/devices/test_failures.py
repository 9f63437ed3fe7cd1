"""Whatever goes wrong among devices ends in an error that names the op and the devices."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from support.devices import backends, branching, program

import thunkwright as tw
from thunkwright.runtime.devices import threads

X = np.arange(4, dtype=np.float32)
TOTAL = "total = f32[4] all-reduce(v), to_apply=combine"
SWAP = "swap = f32[4] collective-permute(v), source_target_pairs={{0,1},{1,0}}"
PAIRS = "channel_id=1, frontend_attributes={_xla_send_recv_source_target_pairs={{0,1},{1,0}}}"
ENDLESS = """HloModule m, replica_count=2
more { x = f32[] parameter(0)  zero = f32[] constant(0)  ROOT c = pred[] compare(x, zero), direction=GT }
step { x = f32[] parameter(0)  ROOT y = f32[] cosine(x) }
ENTRY e { x = f32[] parameter(0)  ROOT y = f32[] while(x), condition=more, body=step }"""
FED_SUM = program(
    "t = token[] after-all()",
    "fed = (f32[4], token[]) infeed(t)",
    "v = f32[4] get-tuple-element(fed), index=0",
    f"ROOT {TOTAL}",
    replicas=2,
)


@backends
def test_devices_in_different_collectives(backend):
    executable = tw.compile(branching(TOTAL, SWAP), backend)
    with pytest.raises(tw.Error, match=r"device \d is in .*, but device \d is in") as caught:
        executable.run_replicated([(True, X), (False, X)])
    assert "all-reduce total" in str(caught.value)
    assert "collective-permute swap" in str(caught.value)
    np.testing.assert_array_equal(executable.run_replicated([(True, X)] * 2), [2 * X] * 2)


@backends
def test_a_device_that_never_joins(backend):
    with pytest.raises(tw.Error, match="device 0 waits for device 1 in all-reduce total; device 1 has finished"):
        tw.compile(branching(TOTAL, "n = f32[4] negate(v)"), backend).run_replicated([(True, X), (False, X)])


@backends
def test_a_ring_that_receives_before_it_sends(backend):
    text = program(
        "t = token[] after-all()",
        f"r = (f32[4], u32[], token[]) recv(t), {PAIRS}",
        "got = (f32[4], token[]) recv-done(r), channel_id=1",
        "v = f32[4] get-tuple-element(got), index=0",
        f"s = (f32[4], u32[], token[]) send(v, t), {PAIRS}",
        "ROOT gone = token[] send-done(s), channel_id=1",
        partitions=2,
    )
    with pytest.raises(tw.Error, match="deadlocked: device 0 waits for device 1 in recv r; device 1 waits"):
        tw.compile(text, backend).run_replicated([(), ()])


@backends
def test_a_device_that_raises(backend):
    executable = tw.compile(FED_SUM, backend)
    executable.handlers["infeed"] = lambda device: [X][device]
    with pytest.raises(IndexError, match="on device 1"):
        executable.run_replicated([(), ()])
    executable.handlers["infeed"] = lambda device: X[device:]
    with pytest.raises(tw.Error, match=r"infeed fed is f32\[4\], but was given f32\[3\] \(on device 1\)"):
        executable.run_replicated([(), ()])


@backends
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_device_that_is_stuck(interrupted, backend):
    executable, release = (
        tw.compile(FED_SUM, backend, collective_timeout=60 if interrupted else 0.05),
        threading.Event(),
    )

    def feed(device):
        if device == 1 and interrupted:
            os.kill(os.getpid(), signal.SIGINT)
        if device == 1:
            release.wait()
        return X

    executable.handlers["infeed"] = feed
    timed_out = pytest.raises(tw.Error, match="device 0 waited 0.05 s for device 1 in all-reduce total")
    with pytest.raises(KeyboardInterrupt) if interrupted else timed_out:
        executable.run_replicated([(), ()])
    release.set()


def test_wrong_counts_of_devices():
    executable = tw.compile(FED_SUM)
    with pytest.raises(tw.Error, match="runs on 2 devices(.|\n)*mpiexec -n 2"):
        executable()
    with pytest.raises(tw.Error, match="list of 2 tuples"):
        executable.run_replicated([()])
    with pytest.raises(tw.Error, match="for 2 devices, not 3"):
        tw.compile(FED_SUM, devices=3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("f32[4] all-reduce(x), replica_groups={{0,0}}, to_apply=combine", "list each of 0..1 once"),
        ("f32[4] all-reduce(x), replica_groups={{0}}, to_apply=combine", "list each of 0..1 once"),
        ("f32[4] all-reduce(x), replica_groups=[3,2]<=[2], to_apply=combine", "does not list groups"),
        ("f32[4] all-reduce(x), use_global_device_ids=true, to_apply=combine", "no channel_id"),
        ("f32[12] all-gather(x), dimensions={0}", "does not fit groups of 2"),
        ("f32[1] reduce-scatter(x), dimensions={0}, to_apply=combine", "does not fit groups of 2"),
        ("(f32[4]) all-to-all(x)", "does not fit groups of 2"),
        ("f32[4] collective-permute(x), source_target_pairs={{0,1},{1,1}}", "at most once"),
        ("f32[4] all-gather-done(x)", "needs a start"),
        ("(f32[4], u32[], token[]) send(x, t)", "names no peers"),
    ],
)
def test_collectives_that_do_not_fit(line, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(program("x = f32[4] parameter(0)", "t = token[] after-all()", f"ROOT y = {line}", replicas=2))


@backends
def test_rows_out_of_range(backend):
    line = "ROOT y = f32[4] ragged-all-to-all(x, x, n, n, n, n)"
    executable = tw.compile(program("x = f32[4] parameter(0)", "n = s32[2] parameter(1)", line, replicas=2), backend)
    with pytest.raises(tw.Error, match="on device 1 sends 3 rows from 3 of 4"):
        executable.run_replicated([(X, np.int32([1, 1])), (X, np.int32([0, 3]))])


@backends
def test_ctrl_c_stops_devices_that_only_compute(backend):
    exe = tw.compile(ENDLESS, backend)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        exe.run_replicated([(np.float32(1),)] * 2)
    started = [thread for thread in threading.enumerate() if thread.name == "thunkwright-device"]
    deadline = time.monotonic() + 30
    while len(threads._idle) < len(started) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(threads._idle) == len(started)
