"""Arguments and results on a device: who owns them, DLPack, donation and the pool."""

import ctypes
import gc
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from support.gpu import entry

import thunkwright as tw
from thunkwright import compiler
from thunkwright.backends.gpu.runtime import dlpack
from thunkwright.backends.gpu.runtime.device import find_gpu
from thunkwright.backends.gpu.runtime.pool import Pool
from thunkwright.backends.gpu.sim.driver import SimulatedDriver

X = np.arange(12, dtype=np.float32).reshape(3, 4)
ADD = entry("x = f32[3,4] parameter(0)", "y = f32[3,4] parameter(1)", "ROOT z = f32[3,4] add(x, y)")


@pytest.fixture(scope="module")
def add(gpu_backend):
    return tw.compile(ADD, gpu_backend)


@pytest.fixture(scope="module")
def add_in_place(gpu_backend):
    return tw.compile(ADD, gpu_backend, donate=[0])


class Foreign:
    """Another library's view of a device array, as NumPy would index it."""

    def __init__(self, array, index=lambda x: x):
        self.array, self.index = array, index

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream):
        stand_in, dtype = dlpack.take(self.array.__dlpack__())
        capsule = self.index(stand_in).__dlpack__(max_version=(1, 0))
        dlpack._Tensor.inside(capsule).label(self.__dlpack_device__(), dtype)
        return capsule


def test_results_stay_where_an_argument_is(add, gpu_backend):
    np.testing.assert_array_equal(add(X, X.T.copy().T), 2 * X, strict=True)
    on_device = add(x := tw.to_device(X, gpu_backend), X)
    assert not isinstance(on_device, np.ndarray)
    assert (on_device.shape, on_device.dtype, repr(on_device)) == (X.shape, X.dtype, repr(x))
    np.testing.assert_array_equal([add(on_device, x).block_until_ready(), on_device, x], [3 * X, 2 * X, X])
    np.testing.assert_array_equal(tw.compile(ADD, "cpu")(x, on_device), 3 * X)


def test_tuples_tokens_and_empty_arrays(gpu_backend):
    text = entry("p = (f32[0], (s4[], token[])) parameter(0)", "c = pred[2] constant({1,0})", "ROOT r = tuple(p, c, c)")
    given = np.zeros(0, np.float32), (np.array(-3, ml_dtypes.int4), np.zeros(0, bool))
    (empty, (nibble, token)), first, second = tw.compile(text, gpu_backend)(tw.to_device(given, gpu_backend))
    assert first.address != second.address
    assert [np.asarray(x).tolist() for x in (empty, nibble, token, second)] == [[], -3, [], [True, False]]


def test_dynamic_results_are_cut_to_size(gpu_backend):
    lines = "x = f32[3,4] parameter(0)", "n = s32[] parameter(1)"
    text = entry(*lines, "ROOT y = f32[<=3,4] set-dimension-size(x, n), dimensions={0}")
    np.testing.assert_array_equal(tw.compile(text, gpu_backend)(tw.to_device(X, gpu_backend), 2), X[:2])


def test_wrong_arguments(add, gpu_backend):
    with pytest.raises(tw.Error, match=r"parameter 1 \(y\) is f32\[3,4\], but was given s32\[4,3\]"):
        add(X, tw.to_device(X.T.astype(np.int32), gpu_backend))
    for value, message in ("text", "str cannot be put on a device"), ([[1], []], "list cannot be put"):
        with pytest.raises(tw.Error, match=message):
            tw.to_device(value, gpu_backend)
    with pytest.raises(tw.Error, match="no GPU backend named 'cpu'"):
        tw.to_device(X, "cpu")


def test_donation(add_in_place, gpu_backend):
    x, y = tw.to_device((X, X), gpu_backend)
    address, result = x.address, add_in_place(x, y)
    assert result.address == address
    with pytest.raises(tw.Error, match=r"parameter 1 \(y\).*donated"):
        add_in_place(result, x)
    np.testing.assert_array_equal([result, y], [2 * X, X])


def test_memory_that_others_can_see_is_not_written(add_in_place, gpu_backend):
    twice, lent = tw.to_device((X, X), gpu_backend)
    results = add_in_place(twice, twice), add_in_place(Foreign(lent), X), add_in_place(lent, X), add_in_place(X, X)
    np.testing.assert_array_equal([*results, twice, lent], [2 * X] * 4 + [X] * 2)


@pytest.mark.parametrize(
    "index", [lambda x: x[:12].reshape(3, 4), lambda x: x[1:13].reshape(3, 4), lambda x: x[:0:-2].reshape(4, 3).T]
)
def test_dlpack_in_with_any_strides_and_alignment(index, add, gpu_backend):
    whole = np.arange(25, dtype=np.float32)
    foreign = Foreign(tw.to_device(whole, gpu_backend), index)
    np.testing.assert_array_equal(add(foreign, X), index(whole) + X)
    np.testing.assert_array_equal(tw.to_device(foreign, gpu_backend), index(whole))


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.complex128, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dlpack_out_keeps_the_type_and_the_memory(dtype, gpu_backend):
    array = tw.to_device(X.astype(dtype), gpu_backend)
    np.testing.assert_array_equal(tw.to_device(Foreign(array), gpu_backend), X.astype(dtype), strict=True)
    address, capsule = array.address, array.__dlpack__(max_version=(1, 0))
    del array
    assert tw.to_device(X.astype(dtype), gpu_backend).address != address
    assert dlpack._Tensor.inside(capsule).data == address


def test_dlpack_to_the_host_is_only_a_copy(gpu_backend):
    array = tw.to_device(X, gpu_backend)
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), X)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(array)
    with pytest.raises(BufferError, match="s4"):
        tw.to_device(np.zeros(2, ml_dtypes.int4), gpu_backend).__dlpack__()


def test_dlpack_with_xla(gpu_backend, no_stand_ins):
    if gpu_backend != "cuda":
        pytest.skip("XLA cannot see a simulated device")
    script = """
import jax, numpy as np, thunkwright.jax
x = jax.numpy.arange(4.0)
y = thunkwright.jax.jit(lambda x: x + x, backend="cuda")(x)
assert y.device == x.device and y.device.platform == "gpu" and np.array_equal(y, 2 * x)"""
    subprocess.run(["env", "JAX_PLATFORMS=cuda", sys.executable, "-c", script], check=True)


def test_a_steady_loop_of_calls_allocates_nothing(add, gpu_backend, monkeypatch):
    total = x = tw.to_device(X, gpu_backend)
    for turn in range(6):
        if turn == 2:
            monkeypatch.setattr(find_gpu(gpu_backend).driver, "allocate", None)
        total = add(total, x)
    np.testing.assert_array_equal(total, 7 * X)


def test_callers_on_several_threads(add):
    results = {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: add(X, X * n)})) for n in range(4)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    np.testing.assert_array_equal([results[n] for n in range(4)], [X * (n + 1) for n in range(4)])


def test_no_room_is_an_error_that_loses_no_argument(gpu_backend):
    lines = "x = f32[3,4] parameter(0)", "y = f32[100000000,1000,3,4] broadcast(x), dimensions={2,3}"
    executable = tw.compile(entry(*lines, "ROOT r = tuple(x, y)"), gpu_backend, donate=[0])
    with pytest.raises(tw.Error, match=r"error\[limit\].* has no room for [\d,]+ more bytes"):
        executable(x := tw.to_device(X, gpu_backend))
    np.testing.assert_array_equal(x, X)


def test_the_pool_poisons_what_it_hands_out_and_gives_way_when_full():
    driver = SimulatedDriver(0)
    driver.storage.total, pool = 4096, Pool(driver, driver.new_stream())
    ctypes.memset(address := pool.allocate(3000).address, 0, 3000)
    assert pool.allocate(2990).address == address
    assert ctypes.string_at(address, 3000) == b"\xff" * 3000
    gc.collect()
    assert pool.allocate(2000).size == 2000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "sm_9"}, "unknown gpu"),
        ({"guard_pages": True}, "for the cpu backend"),
    ],
)
def test_options_that_are_refused(options, message, gpu_backend):
    with pytest.raises(tw.Error, match=message):
        tw.compile(ADD, gpu_backend, **options)


def test_emitting_needs_no_gpu_but_running_does():
    assert ".target sm_80" in compiler.emit(ADD, "ptx", "cuda", gpu="sm_80")
    assert "Launch" in compiler.emit(ADD, "thunks", "cuda")
    command = [sys.executable, "-m", "thunkwright", "run", "-", "--backend", "cuda"]
    ended = subprocess.run(["env", "CUDA_VISIBLE_DEVICES=", *command], input=ADD, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.startswith("<stdin>: error[device]: ") and "cuda-sim" in ended.stderr
