"""The thunk cases in ../shared, against what their headers expect."""

from pathlib import Path

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.tools.values import arguments, flatten, require_agreement

CASES = Path(__file__).parents[4] / "shared/spec/thunk-cases"
NAMES = sorted(path.stem for path in CASES.glob("*.hlo") if ".plain" not in path.name)
pytestmark = pytest.mark.skipif(not NAMES, reason="../shared/spec/thunk-cases is absent")
backends = pytest.mark.parametrize("backend", ["interpreter", "cpu"])

X, Y = (np.random.default_rng(seed).standard_normal((3, 8), np.float32) for seed in (0, 1))
ZEROS, SUM = np.zeros(8, np.float32), X[0] + X[1]
EXPECTED = {
    "all_gather": [X[:2].ravel()] * 2,
    "all_reduce": [SUM] * 2,
    "all_reduce_sync": [SUM] * 2,
    "all_to_all": [X[:2, :4].ravel(), X[:2, 4:].ravel()],
    "async_computation": [-abs(X[0])],
    "async_fusion": [(-X[0], abs(X[0]))],
    "collective_broadcast": [X[1]] * 2,
    "collective_group": [(SUM, np.maximum(Y[0], Y[1]))] * 2,
    "collective_permute": [X[2], X[0], ZEROS],
    "command_buffer": [-abs(X[0])],
    "copy_start_done": [X[0]],
    "degenerate_collective": [X[0], X[1]],
    "degenerate_permute": [X[0], X[1]],
    "nvshmem_all_reduce": [SUM] * 2,
    "nvshmem_permute": [X[1], X[0]],
    "partition_id": [np.uint32(0), np.uint32(1)],
    "reduce_scatter": [SUM[:4], SUM[4:]],
    "replica_id": [np.uint32(0), np.uint32(1)],
    "send_recv": [ZEROS, X[0]],
}
GPU_ONLY = ("ptx_kernel", "triton_kernel")
TESTED_ALONE = ("collective_metadata", "host_send_recv", "infeed", "outfeed", "ragged_all_to_all", "custom_call")


def load(name):
    return tw.load(CASES / f"{name}.hlo")


@backends
@pytest.mark.parametrize("name", EXPECTED)
def test_case_with_a_formula(name, backend):
    module = load(name)
    executable, count = tw.compile(module, backend), len(module.entry.parameters)
    assert f"// devices: {executable.devices}" in (CASES / f"{name}.hlo").read_text()
    results = executable.run_replicated([(X[d], Y[d])[:count] for d in range(executable.devices)])
    np.testing.assert_array_equal(results, EXPECTED[name], strict=True)


@pytest.mark.parametrize("name", [n for n in NAMES if n not in (*EXPECTED, *GPU_ONLY, *TESTED_ALONE)])
def test_case_against_its_twin_or_the_interpreter(name):
    module = load(name)
    given = arguments(module, [], 0)
    twin = load(f"{name}.plain") if (CASES / f"{name}.plain.hlo").exists() else module
    expected = flatten(tw.compile(twin, "interpreter")(*given))
    results = flatten(tw.compile(module, "cpu")(*given))
    count = len(results) if twin is module else 1
    require_agreement(results[:count], expected[:count], "the interpreter")


@pytest.mark.parametrize("name", GPU_ONLY)
def test_gpu_kernels_are_refused(name):
    with pytest.raises(tw.Error, match=name.split("_")[0]):
        tw.compile(load(name), "cpu")


def test_custom_call():
    text = (CASES / "custom_call.hlo").read_text().replace("test_scale", "thunk_case_scale")
    with pytest.raises(tw.Error, match="thunk_case_scale"):
        tw.compile(text, "cpu")
    tw.register_custom_call("thunk_case_scale", lambda x, factor: x * np.float32(factor))
    np.testing.assert_array_equal(tw.compile(text, "cpu")(X[0]), X[0] * 1.5)


@backends
def test_ragged_all_to_all(backend):
    lists = np.int64([[[0, 1], [1, 3], [0, 0], [1, 2]], [[0, 2], [2, 1], [1, 3], [3, 1]]])
    executable = tw.compile(load("ragged_all_to_all"), backend)
    results = executable.run_replicated([(X[d], Y[d], *lists[d]) for d in range(2)])
    np.testing.assert_array_equal(results, [[X[0, 0], *X[1, :2], *Y[0, 3:]], [*X[0, 1:4], X[1, 2], *Y[1, 4:]]])


@backends
def test_collective_metadata(backend):
    tables = tw.compile(load("collective_metadata"), backend).run_replicated([(X[0],), (X[1],)])
    for rank, table in enumerate(tables):
        assert table[[0, 2, 3, 4]].tolist() == [rank, 0, X[0].ctypes.data, X[1].ctypes.data]


@backends
def test_feeds(backend):
    entry, taken = (X[0], np.int32([1, 2])), []
    infeed, outfeed = (tw.compile(load(name), backend) for name in ("infeed", "outfeed"))
    infeed.handlers["infeed"] = lambda device: entry
    outfeed.handlers["outfeed"] = lambda device, value: taken.append(value)
    outfeed(*infeed())
    np.testing.assert_equal(taken, [entry])


@backends
def test_host_send_and_recv(backend):
    executable, sent = tw.compile(load("host_send_recv"), backend), []
    with pytest.raises(tw.Error, match=r"send s has no handler"):
        executable(X[0])
    executable.handlers.update({1: lambda device, x: sent.append(x), 2: lambda device: sent[0] * 2})
    np.testing.assert_array_equal(executable(X[0]), X[0] * 2)
