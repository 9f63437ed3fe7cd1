"""Our calls of NVIDIA's packages, and their failures. `test_bindings.py` runs this over the stand-ins."""

import itertools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stand_ins import cub, cublas, cudnn, cufft, cusolver, shared_objects
from support.expansion import assert_same
from support.gpu_libraries import arguments_for, traced

import thunkwright as tw
from thunkwright.backends.gpu.vendor import LibraryWarning, cublaslt

_sizes = itertools.count(17)  # a plan is kept, so each test has sizes of its own


def convolve(x, w):
    return jax.lax.conv(x, w, (1, 1), "SAME")


# A function, its arguments for a size, what its thunks print, the call that plans it, and that library.
CALLS = {
    "gemm": (jnp.dot, lambda n: [(n, n)] * 2, "cublas gemm", "cublasGemmStridedBatchedEx", cublas),
    "solve": (jax.lax.linalg.triangular_solve, lambda n: [(n, n)] * 2, "cublas trsm", "cublasStrsm_v2", cublas),
    "bias": (lambda x, b: x @ x + b, lambda n: [(n, n), (n,)], "BIAS", "cublasLtMatmulAlgoGetHeuristic", cublas),
    "fft": (jnp.fft.rfft, lambda n: [(n,)], "cufft", "cufftXtMakePlanMany", cufft),
    "svd": (jnp.linalg.svdvals, lambda n: [(n, 3)], "cusolver", "cusolverDnSgesvd_bufferSize", cusolver),
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_faults():
    shared_objects.calls.clear()
    yield
    shared_objects.failing.clear()
    assert not shared_objects.faults


def compiled_and_checked(module, **options):
    """The text of its thunks."""
    executable, arguments = tw.compile(module, "cuda", **options), arguments_for(module)
    arguments[0] += 4 * np.eye(*arguments[0].shape, dtype=np.float32) if arguments[0].ndim == 2 else 0
    assert_same(executable(*arguments), tw.compile(module, "interpreter")(*arguments), 1e-4)
    return str(executable.thunks)


@pytest.mark.parametrize("name", CALLS)
def test_only_not_supported_is_quiet(name):
    function, shapes, printed, planner, library = CALLS[name]
    assert printed in compiled_and_checked(traced(function, *shapes(next(_sizes))))

    shared_objects.failing[planner] = library.NOT_SUPPORTED
    with warnings.catch_warnings(action="error"):
        assert printed not in compiled_and_checked(traced(function, *shapes(next(_sizes))))

    shared_objects.failing[planner] = library.INVALID_VALUE
    with pytest.warns(LibraryWarning, match="has failed with cu.*Error.*does that call without"):
        assert printed not in compiled_and_checked(traced(function, *shapes(next(_sizes))))


def test_a_wrong_call_of_a_binding_warns_and_is_not_cached(monkeypatch, cache_folder):
    text = str(traced(CALLS["bias"][0], (64, 64), (64,)))
    with monkeypatch.context() as patch, pytest.warns(LibraryWarning, match="TypeError"):
        patch.setattr(cublaslt, "_ALGORITHMS_TRIED", "eight")
        tw.compile(text, "cuda")
    tw.compile(text, "cuda")(np.eye(64, dtype=np.float32), np.ones(64, np.float32))
    assert "cublasLtMatmul" in dict(shared_objects.calls)


@pytest.mark.parametrize(("options", "engine"), [({}, 2), ({"fast_math": True}, 1)])
def test_cudnn_takes_the_first_engine_that_keeps_the_rules(options, engine):
    assert "cudnn" in compiled_and_checked(traced(convolve, (1, 8, 6, 6), (8, 8, 3, 3)), **options)
    assert cudnn.engines_run[-1] == engine


def test_cudnn_with_no_such_engine_is_quiet(monkeypatch):
    monkeypatch.setattr(cudnn, "ENGINE_NOTES", cudnn.ENGINE_NOTES[:2])
    with warnings.catch_warnings(action="error"):
        assert "cudnn" not in compiled_and_checked(traced(convolve, (1, 8, 7, 7), (8, 8, 3, 3)))


def test_two_cuda_runtimes_give_a_warning(tmp_path):
    (tmp_path / "attention.hlo").write_text(
        str(traced(jax.nn.dot_product_attention, *[(1, 16, 1, 16)] * 3, dtype="bfloat16"))
    )
    script = """
from stand_ins.shared_objects import SharedObject
import thunkwright as tw
SharedObject("libcudart.so.12").load()
print("cudnn" in str(tw.compile(tw.load("attention.hlo"), "cuda", fast_math=True).thunks))"""
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.stdout == "False\n" and "Multiple libcudart" in ended.stderr


def test_cub_is_built_once_for_all_lengths():
    before = len(cub.builds)
    for length in 1 << 16, 70_000:
        keys = np.random.default_rng(0).integers(0, 999, length, np.uint16)
        executable = tw.compile(traced(jnp.sort, keys.shape, dtype=keys.dtype), "cuda")
        assert "cub radix sort" in str(executable.thunks) and np.array_equal(executable(keys), np.sort(keys))
    assert len(cub.builds) == before + 1


def test_a_steady_call_is_one_graph_and_waits_for_nothing():
    executable = tw.compile(traced(lambda x: jnp.tanh(x @ x) @ x, (16, 16)), "cuda")
    x = tw.to_device(np.eye(16, dtype=np.float32))
    for _ in range(3):
        shared_objects.calls.clear()
        executable(x)
    assert [name for name, _ in shared_objects.calls if not name.startswith("cuCtxP")] == ["cuGraphLaunch"]
