"""Every thunk case in ../shared: the thunk that it becomes, and its results against the interpreter's."""

import ctypes
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support.gpu import APART

import thunkwright as tw
from thunkwright.backends.gpu.sim.driver import SimulatedDriver
from thunkwright.tools.values import arguments, flatten, require_agreement

CASES = Path(__file__).parents[4] / "shared/spec/thunk-cases"
NAMES = sorted(path.stem for path in CASES.glob("*.hlo") if ".plain" not in path.name)
pytestmark = pytest.mark.skipif(not NAMES, reason="../shared/spec/thunk-cases is absent")

TESTED_ALONE = ("collective_metadata", "custom_call", "ptx_kernel", "triton_kernel")
THUNKS = {  # a pattern in the printed tree, by the start of the name
    "all_gather": "AsyncStart.*nccl all-gather",
    "all_reduce": "AsyncStart.*nccl all-reduce sum",
    "all_to_all": "AsyncStart.*nccl all-to-all",
    "async_c": "AsyncStart.*AsyncDone",
    "async_fusion": "AsyncStart.*AsyncDone",
    "collective_broadcast": "nccl collective-broadcast",
    "collective_group": "nccl all-reduce sum",
    "collective_permute": "nccl collective-permute",
    "conditional": "CommandBuffer.*Conditional",
    "conv_b": "cudnn conv",
    "conv_forward": "cudnn conv_fprop",
    "cub_": "cub radix",
    "cublaslt": "cublaslt matmul",
    "cudnn": "cudnn sdpa",
    "fft": "cufft",
    "gemm": "cublas gemm",
    "host_": "HostCall",
    "infeed": "HostCall",
    "norm": "cudnn layernorm",
    "nvshmem_all_reduce": "AsyncStart.*nvshmem all-reduce",
    "nvshmem_permute": "AsyncStart.*nvshmem collective-permute",
    "outfeed": "HostCall",
    "ragged": "nccl ragged-all-to-all",
    "reduce_scatter": "nccl reduce-scatter sum",
    "send_recv": "nccl send.*nccl recv",
    "triangular_solve": "cublas trsm",
    "while": "CommandBuffer.*While",
}
X = np.arange(128, dtype=np.float32)


def load(name):
    return tw.load(CASES / f"{name}.hlo")


def inputs(name, module, device):
    given, random = arguments(module, [], device), np.random.default_rng(device)
    if name == "ragged_all_to_all":
        given[2:] = np.int64([[[0, 1], [1, 3], [0, 0], [1, 2]], [[0, 2], [2, 1], [1, 3], [3, 1]]][device])
    elif name in ("pad_to_static", "slice_to_dynamic") and len(given) == 3:
        given[1:] = np.int32(2), np.int32(3)
    elif name == "nondeterminism":
        given[1] = random.integers(0, 8, given[1].shape, np.int32)
    elif name == "triangular_solve":
        given[0] += np.eye(given[0].shape[-1], dtype=np.float32)
    return given


def outcome(executable, given):
    """The results of all devices, then what they gave to the host."""
    taken = []
    executable.handlers.update(infeed=lambda device: (X[:8], np.int32([1, 2])))
    executable.handlers.update({1: lambda device, x: taken.append(x), 2: lambda device: taken[0] * 2})
    executable.handlers.update(outfeed=executable.handlers[1])
    return flatten((*executable.run_replicated(given), *taken))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in TESTED_ALONE])
def test_case(name, gpu_backend, needs_gpus):
    module, has_twin = load(name), (CASES / f"{name}.plain.hlo").exists()
    oracle = tw.compile(load(f"{name}.plain") if has_twin else module, "interpreter")
    needs_gpus(oracle.devices)
    executable = tw.compile(module, gpu_backend, disable_passes=["simplify_loops", *APART])  # so that loops stay
    for start, pattern in THUNKS.items():
        assert not name.startswith(start) or re.search(pattern, str(executable.thunks), re.DOTALL)
    given = [inputs(name, module, device) for device in range(oracle.devices)]
    selectors = {"conditional": np.int32([-1, 0, 1, 2, 7]), "conditional_pred": [np.True_, np.False_]}
    for selector in selectors.get(name, [None] * 2):  # the second call goes through graphs
        if selector is not None:
            given[0][0] = selector
        count = 1 if has_twin else None
        require_agreement(outcome(executable, given)[:count], outcome(oracle, given)[:count], "the interpreter")


def test_collective_metadata(gpu_backend, needs_gpus):
    needs_gpus(2)
    placed = [tw.to_device(X[:8], gpu_backend, device) for device in range(2)]
    tables = tw.compile(load("collective_metadata"), gpu_backend).run_replicated([(x,) for x in placed])
    for rank, table in enumerate(tables):
        assert np.asarray(table)[[0, 2, 3, 4]].tolist() == [rank, 0, placed[0].address, placed[1].address]


def test_custom_call(gpu_backend):
    text = (CASES / "custom_call.hlo").read_text().replace("test_scale", "gpu_case_scale")
    with pytest.raises(tw.Error, match="gpu_case_scale"):
        tw.compile(text, gpu_backend)
    tw.register_custom_call("gpu_case_scale", lambda x, factor: x * np.float32(factor))
    np.testing.assert_array_equal(tw.compile(text, gpu_backend)(X[:8]), X[:8] * 1.5)


@pytest.mark.parametrize(
    ("name", "launch"), [("ptx_kernel", ((2, 1, 1), (64, 1, 1), 0)), ("triton_kernel", ((1, 1, 1), (128, 1, 1), 2))]
)
def test_a_kernel_of_the_user(name, launch, gpu_backend, monkeypatch, no_stand_ins):
    """The simulator goes as far as the launch, and this test stands in for the kernel."""
    if name == "triton_kernel" and not find_spec("triton"):
        pytest.skip("Triton is not installed")

    def add_one(driver, binary, arguments):
        assert (binary.entry, binary.grid, binary.block, arguments[2:].count((0, 0))) == ("add_one", *launch)
        assert binary.image.startswith(b".version" if name == "ptx_kernel" else b"\x7fELF")
        x, y = (np.ctypeslib.as_array((ctypes.c_float * 128).from_address(at)) for at, _ in arguments[:2])
        y[:] = x + 1

    monkeypatch.setattr(SimulatedDriver, "run_binary", add_one)
    np.testing.assert_array_equal(tw.compile(load(name), gpu_backend)(X), X + 1)
