"""Loops and branches, as conditional nodes and stepped by the host."""

import functools
import gc

import numpy as np
import pytest
from support.gpu import APART, COUNTED_AT_RUN_TIME, computation, entry, loop, run_loop

import thunkwright as tw
from thunkwright.backends.gpu.runtime.device import find_gpu
from thunkwright.errors import DeviceError

X = np.arange(8, dtype=np.float32)
PARAMETERS = "n = s32[] parameter(0)", "x = f32[8] parameter(1)"
BRANCHES = "".join(
    computation(name, "v = f32[8] parameter(0)", f"ROOT r = f32[8] {line}")
    for name, line in (("flip", "reverse(v), dimensions={0}"), ("keep", "copy(v)"), ("double", "add(v, v)"))
)
both_ways = pytest.mark.parametrize("passes", [(), ("convert_to_command_buffers",)], ids=["graph", "stepped"])


@pytest.fixture
def calls(gpu_backend, monkeypatch):
    """The names of some of the driver's methods, as they are called."""
    gpu, names = find_gpu(gpu_backend), []
    driver = gpu.driver
    gc.collect()
    with gpu.in_use():  # so that even a first call gets spare blocks, whose order is fixed
        list(map(gpu.pool.allocate, [1] * 32))

    def spy(name, method, *arguments):
        names.append(name)
        return method(*arguments)

    for name in "capture", "launch_graph", "launch", "download":
        monkeypatch.setattr(driver, name, functools.partial(spy, name, getattr(driver, name)))
    return names


@both_ways
def test_nested_loops_and_branches(passes, gpu_backend, calls):
    choice = "minus = s32[] constant(-1)", "k = s32[] add(i, minus)"
    choice += ("next = f32[8] conditional(k, value, value, value), branch_computations={flip, keep, double}",)
    before = BRANCHES + loop("inner", *choice, limit=COUNTED_AT_RUN_TIME)
    before += loop("outer", *run_loop("inner", "n", "value", "next"), limit="constant(11)")
    text = entry(*PARAMETERS, *run_loop("outer", "n", "x", "y"), before=before)
    executable, oracle = (
        tw.compile(text, gpu_backend, disable_passes=[*APART, *passes]),
        tw.compile(text, "interpreter"),
    )
    for count in 0, 2, 5:
        np.testing.assert_array_equal(executable(count, X), oracle(count, X))
    if not passes:
        assert [calls.count(name) for name in ("capture", "launch_graph", "download")] == [1, 3, 3]


@both_ways
def test_a_branch_that_writes_over_its_selector(passes, gpu_backend):
    yes = computation("yes", "v = pred[] parameter(0)", "ROOT r = pred[] not(v)")
    no = computation("no", "v = pred[] parameter(0)", "ROOT r = pred[] constant(true)")
    body = "next = pred[] conditional(value, value, value), true_computation=yes, false_computation=no"
    before = yes + no + loop("turns", body, limit=COUNTED_AT_RUN_TIME, state="pred[]")
    text = entry(PARAMETERS[0], "p = pred[] parameter(1)", *run_loop("turns", "n", "p", "y", "pred[]"), before=before)
    executable = tw.compile(text, gpu_backend, disable_passes=[*APART, *passes])
    assert [bool(executable(count, True)) for count in range(4)] == [True, False, True, False]


def test_a_plain_run_is_recorded_when_its_addresses_come_again(gpu_backend, calls):
    lines = "a = f32[8] negate(x)", "b = f32[8] opt-barrier(a)", "ROOT c = f32[8] add(b, x2)"
    executable = tw.compile(
        entry("x = f32[8] parameter(0)", "x2 = f32[8] parameter(1)", *lines), gpu_backend, disable_passes=APART
    )
    x, y, z = tw.to_device((X, 3 * X, 5 * X), gpu_backend)
    for _ in range(3):
        np.testing.assert_array_equal(executable(x, y), 2 * X)
    assert [name for name in calls if name != "download"] == [
        *("launch", "launch"),
        *("capture", "launch", "launch", "launch_graph"),
        "launch_graph",
    ]
    np.testing.assert_array_equal(executable(x, z), 4 * X)


def test_a_loop_that_calls_python_is_stepped_round_its_graphs(gpu_backend):
    seen = []
    tw.register_custom_call("gpu_note", lambda x: (seen.append(x[0]), x)[1])
    body = "a = f32[8] add(value, value)", "b = f32[8] opt-barrier(a)", "c = f32[8] reverse(b), dimensions={0}"
    before = loop("turns", *body, 'next = f32[8] custom-call(c), custom_call_target="gpu_note"')
    executable = tw.compile(
        entry(*PARAMETERS, *run_loop("turns", "n", "x", "y"), before=before), gpu_backend, disable_passes=APART
    )
    np.testing.assert_array_equal(executable(0, X), X * 2**20)
    assert seen == [0 if turn % 2 else 14 * 2**turn for turn in range(20)]
    assert "While" in (text := str(executable.thunks)) and text.index("While") < text.rindex("CommandBuffer")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), DeviceError("refused")], ids=["interrupt", "refusal"])
def test_a_failure_during_a_capture_leaves_the_device_usable(failure, gpu_backend, monkeypatch):
    before = loop("turns", "next = f32[8] add(value, value)", limit=COUNTED_AT_RUN_TIME)
    executable = tw.compile(
        entry(*PARAMETERS, *run_loop("turns", "n", "x", "y"), before=before), gpu_backend, disable_passes=APART
    )
    driver, given = find_gpu(gpu_backend).driver, []

    def fail_in_the_body(*arguments):
        given.append(arguments)
        if len(given) == 2:
            raise failure

    is_refusal = isinstance(failure, DeviceError)
    outcome = pytest.warns(match="one by one.*refused") if is_refusal else pytest.raises(KeyboardInterrupt)
    with monkeypatch.context() as patch, outcome:
        patch.setattr(driver, "set_condition", fail_in_the_body)
        np.testing.assert_array_equal(executable(3, X), 8 * X)
    np.testing.assert_array_equal(executable(3, X), 8 * X)
