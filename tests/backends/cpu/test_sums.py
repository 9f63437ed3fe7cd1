"""Long sums stay within the documented bound, on every backend."""

import importlib
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import devices
from support.native import agrees, as_hlo, whole_numbers
from support.skeletons import reduction, running_sum

import thunkwright as tw
from thunkwright.compiler import emit
from thunkwright.fusion import groups
from thunkwright.fusion.tiling import Tiling
from thunkwright.systems import this_architecture

BOUNDS = {"float32": 1e-5, "complex64": 1e-5, "float64": 2e-14}
GPU = {"backend": "cuda-sim", "gpu_libraries": "none"}
SETTINGS = {
    "one thread": {"threads": 1},
    "many threads": {"threads": 64, "cpu": {"x86_64": "x86-64-v2", "aarch64": "cortex-a72"}[this_architecture()]},
    "interpreter": {"backend": "interpreter"},
}


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def filter_gradient(x, weights):
    return jax.vjp(lambda w: convolve(x, w), jnp.zeros((2, 2, 4, 8), x.dtype))[1](weights)[0]


def two_sums(x):
    zero = np.zeros((), x.dtype)
    return lax.reduce((x, x), (zero, zero), lambda a, b: (a[0] + b[0], b[1] + a[1]), [0])[1]


# The function, the dimensions of its arguments, and how many terms each result has.
SUMS = {
    "total": (jnp.sum, [(600_001,)], 600_001),
    "columns": (lambda x: x.sum(0), [(20_001, 24)], 20_001),
    "short rows": (lambda x: x.sum((0, 2)), [(9001, 5, 3)], 27_003),
    "two at once": (two_sums, [(20_000,)], 20_000),
    "window": (lambda x: lax.reduce_window(x, 0.0, lax.add, (9000, 1), (7, 1), "VALID"), [(9010, 16)], 9000),
    "vectors": (jnp.dot, [(300_000,), (300_000,)], 300_000),
    "shallow matmul": (jnp.dot, [(17, 4000), (4000, 18)], 4000),
    "deep matmul": (lambda x, y: x.T @ y, [(150_001, 5), (150_001, 4)], 150_001),
    "convolution": (convolve, [(1, 4, 6, 700), (3, 3, 700, 8)], 6300),
    "filter gradient": (filter_gradient, [(3, 61, 91, 4), (3, 60, 90, 8)], 16_200),
    "running": (jnp.cumsum, [(100_001,)], np.arange(1, 100_002)),
    "running down": (lambda x: jnp.cumsum(x, 0), [(20_001, 3)], np.arange(1, 20_002)[:, None]),
}


def assert_accurate(name, dtype, **options):
    function, shapes, terms = SUMS[name]
    arguments = [np.full(dims, 0.1 if number == 0 else 1, dtype) for number, dims in enumerate(shapes)]
    got = tw.compile(as_hlo(function, *arguments), **options)(*arguments)
    expected = np.broadcast_to(terms * np.float64(dtype(0.1).real), got.shape)
    np.testing.assert_allclose(got, expected, rtol=BOUNDS[got.dtype.name])


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize(
    ("setting", "dtype"), [("one thread", np.float32), ("many threads", np.float64), ("interpreter", np.float64)]
)
def test_equal_terms(name, setting, dtype):
    assert_accurate(name, dtype, **SETTINGS[setting])


@pytest.mark.parametrize("name", ["columns", "running down", "shallow matmul"])
def test_complex_terms(name):
    assert_accurate(name, np.complex64)


@pytest.mark.parametrize("name", ["columns", "window", "shallow matmul", "convolution", "running", "running down"])
def test_on_the_gpu(name, monkeypatch):
    """As if other rows filled the device, which leaves each to a few threads."""
    importlib.import_module("thunkwright.backends.gpu.backend")  # or its modules would keep the patched values
    monkeypatch.setattr("thunkwright.backends.gpu.kernels.teams.MOST_THREADS", 2)
    monkeypatch.setattr("thunkwright.backends.gpu.kernels.teams.BUSY", 2)
    assert_accurate(name, np.float32, **GPU, disable_passes=["split_long_loops"])


@pytest.mark.parametrize("name", ["columns", "deep matmul"])
@pytest.mark.parametrize("tasks", [1, 3, 1000])
def test_many_small_blocks(name, tasks, monkeypatch):
    def tiling(work, threads, cache_bytes):
        return Tiling(1, tuple(8 if axis.partial_bytes else axis.extent for axis in work.axes), tasks)

    monkeypatch.setattr(groups, "best_tiling", tiling)
    assert_accurate(name, np.float32)


@pytest.mark.parametrize("function", [lambda x: x.sum(0), lambda x: jnp.cumsum(x, 0)[-1], lambda x: x.T**0 @ x])
def test_small_terms_after_a_large_one(function):
    x = np.full((9000, 16), 2.0**-24, np.float32)
    x[0] = 1
    np.testing.assert_allclose(tw.compile(as_hlo(function, x), threads=1)(x), 1 + 8999 * 2.0**-24, rtol=1e-5)


@pytest.mark.parametrize("text", [reduction([1000, 5], 0), running_sum([1000, 5], 0)], ids=["sum", "running sum"])
def test_carrying_keeps_infinities_and_negative_zeros(text):
    x = np.full((1000, 5), -0.0, np.float32)
    x[5, 1:4], x[900, 2], x[:, 4] = (np.inf, np.inf, np.nan), -np.inf, 2.0**125
    got = tw.compile(text.replace("constant(0)", "constant(-0)"))(x).reshape(-1, 5)[-1]
    np.testing.assert_array_equal(got, [0, np.inf, np.nan, np.nan, np.inf])
    assert np.signbit(got[0])


def test_cublas_gets_a_deep_dot_in_pieces():
    arguments = whole_numbers(9001, 17), whole_numbers(9001, 18)
    executable = agrees(lambda x, y: x.T @ y, *arguments, backend="cuda-sim")
    assert int(re.search(r"cublas gemm a=f32\[\d+x(\d+)", str(executable.thunks))[1]) in range(100, 161)


def test_a_short_sum_carries_nothing():
    texts = [emit(as_hlo(lambda x: x.sum(0), np.ones((n, 64), np.float32)), "llvm") for n in (128, 5000)]
    assert ["fsub" in text for text in texts] == [False, True]


def test_a_reducer_that_adds_in_a_wider_type():
    lines = "x = f32[] convert(a)", "y = f32[] convert(b)", "s = f32[] add(x, y)", "ROOT r = bf16[] convert(s)"
    body = (
        "p = bf16[1024] parameter(0)",
        "z = bf16[] constant(0)",
        "ROOT t = reduce(p, z), dimensions={0}, to_apply=combine",
    )
    text = devices.program(*body, before=devices.reducer("bf16", *lines))
    assert tw.compile(text)(np.ones(1024, ml_dtypes.bfloat16)) == 1024


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 4}, GPU, GPU | {"deterministic": True}], ids=str)
@pytest.mark.parametrize("rows", [4, 50_000])
def test_narrow_scatter_adds_accumulate_in_f32(rows, options):
    x, places = np.full((rows, 2), 8, ml_dtypes.bfloat16), np.int32([3, 1, rows, 3] * 300)
    updates, expected = np.ones((1200, 2), x.dtype), x.copy()
    expected[1], expected[3] = 308, 608
    got = tw.compile(as_hlo(lambda x, i, y: x.at[i].add(y), x, places, updates), **options)(x, places, updates)
    np.testing.assert_array_equal(got, expected)


def test_a_few_narrow_updates_leave_a_large_operand_in_place():
    x, updates = whole_numbers(300, 3, 200, dtype=np.float16), whole_numbers(4, 2, 5, dtype=np.float16)
    numbers = lax.ScatterDimensionNumbers((1, 2), (0,), (2, 0))
    starts = np.int32([[0, 7], [2, 7], [196, 7], [2, 7]])  # the windows overlap, and one does not fit
    executable = agrees(lambda *xs: lax.scatter_add(*xs, numbers, mode="drop"), x, starts, updates, donate=[0])
    assert executable.temp_bytes < x.nbytes


@pytest.mark.parametrize("backend", ["interpreter", "cpu", "cuda-sim"])
def test_narrow_sums_across_devices_accumulate_in_f32(backend):
    body = "x = bf16[2] parameter(0)", "ROOT r = bf16[2] all-reduce(x), to_apply=combine"
    executable = tw.compile(devices.program(*body, replicas=3, before=devices.reducer("bf16")), backend)
    results = executable.run_replicated([(np.full(2, n, ml_dtypes.bfloat16),) for n in (256, 1, 1)])
    np.testing.assert_array_equal(np.float32(results), 258)
