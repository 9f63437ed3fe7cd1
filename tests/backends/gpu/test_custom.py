"""Users' kernels and handlers, and what runs on the host."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gpu import computation, entry

import thunkwright as tw
from thunkwright.backends.gpu.runtime.device import find_gpu
from thunkwright.backends.gpu.runtime.driver import Region
from thunkwright.backends.gpu.sim.driver import SimulatedDriver

X = np.arange(8, dtype=np.float32)
LAUNCH = {"name": '"k"', "kernel_type": '"ptx"', "kernel_data": '""', "shared_mem_bytes": 0}
LAUNCH |= {f"{what}_{axis}": 1 for what in ("grid", "block") for axis in "xyz"}


def calling(target, config="", result="f32[8]"):
    call = f'ROOT y = {result} custom-call(a, b), custom_call_target="{target}"'
    lines = "a = f32[8] parameter(0)", "b = f32[4] parameter(1)"
    return entry(*lines, f"{call}, api_version=API_VERSION_TYPED_FFI, backend_config={{{config}}}")


def ptx_call(**changes):
    config = ", ".join(f"{key} = {value}" for key, value in (LAUNCH | changes).items() if value is not None)
    return calling("__gpu$xla.gpu.ptx", config, "(f32[1], f32[2])")


def test_output_indices_place_the_results_among_the_operands(monkeypatch):
    with pytest.raises(tw.Error, match="cuda-sim cannot run the PTX"):
        tw.compile(ptx_call(), "cuda-sim")(X, X[:4])
    sizes = []
    monkeypatch.setattr(SimulatedDriver, "run_binary", lambda _, binary, spans: sizes.append([n for _, n in spans]))
    for places in None, "[3, 1]", "array<i32: 0, 2>":
        tw.compile(ptx_call(output_indices=places), "cuda-sim")(X, X[:4])
    assert sizes == [[32, 16, 4, 8], [32, 8, 16, 4], [4, 32, 8, 16]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": None}, "the string name"),
        ({"grid_y": 0}, "grid_y, an integer from 1 to 65535"),
        ({"block_x": 64, "block_y": 64}, "at most 1024 threads"),
        ({"kernel_type": '"sass"'}, "ptx or cubin"),
        ({"output_indices": "[1, 1]"}, "2 different places below 4"),
        ({"output_indices": 3}, "a list"),
    ],
)
def test_a_bad_configuration(changes, message, gpu_backend):
    with pytest.raises(tw.Error, match=message):
        tw.compile(ptx_call(**changes), gpu_backend)


def test_a_python_handler_with_the_stream(gpu_backend):
    driver, kept = find_gpu(gpu_backend).driver, []

    def splice(stream, operands, results, at):
        (a, b), [y] = operands, results
        kept.append(y)
        driver.copy(y.address, Region(a.address, 32), stream)
        driver.copy(y.address + at * y.dtype.itemsize, Region(b.address, 16), stream)

    tw.register_custom_call("gpu_splice", splice, on_stream=True)
    executable = tw.compile(text := calling("gpu_splice", "at = 2 : i32"), gpu_backend)
    assert executable(X, -X[:4]).tolist() == [0, 1, 0, -1, -2, -3, 6, 7]
    with pytest.raises(tw.Error, match="only lent to a handler"):
        np.asarray(kept[0])
    with pytest.raises(tw.Error, match="unknown target"):
        tw.compile(text, "cpu")


def test_a_native_handler_with_the_stream(gpu_backend):
    driver, words = find_gpu(gpu_backend).driver, ctypes.POINTER(ctypes.c_uint64)
    seen = []

    @ctypes.CFUNCTYPE(None, words, words, words, ctypes.c_char_p, ctypes.c_uint64)
    def first(operands, results, shapes, config, stream):
        seen.append((shapes[:6], config))
        driver.copy(results[0], Region(operands[0], 32), stream)

    tw.register_custom_call("gpu_first", first, on_stream=True)
    np.testing.assert_array_equal(tw.compile(calling("gpu_first", "n = 1"), gpu_backend)(X, X[:4]), X)
    assert seen == [([1, 8, 1, 4, 1, 8], b"{n = 1}")]


def test_a_handler_that_raises_or_waits_for_another_program(gpu_backend):
    negate = tw.compile(entry("x = f32[8] parameter(0)", "ROOT y = f32[8] negate(x)"), gpu_backend)
    other = ThreadPoolExecutor()
    tw.register_custom_call("gpu_nested", lambda a, b: other.submit(negate, a).result(30) if b[0] else 1 / 0)
    executable = tw.compile(calling("gpu_nested"), gpu_backend)
    with pytest.raises(ZeroDivisionError):
        executable(X, X[:4])
    np.testing.assert_array_equal(executable(X, X[4:]), -X)


def test_host_execute_runs_on_the_cpu(gpu_backend):
    body = (
        "p = (f32[8], s32[]) parameter(0)",
        "v = get-tuple-element(p), index=0",
        "w = negate(v)",
        "ROOT r = tuple(w, p)",
    )
    call = 'ROOT y = (f32[8], (f32[8], s32[])) custom-call(p), custom_call_target="HostExecute"'
    lines = "p = (f32[8], s32[]) parameter(0)", f"{call}, called_computations={{there}}"
    executable = tw.compile(entry(*lines, before=computation("there", *body)), gpu_backend)
    assert "HostCall" in str(executable.thunks) and "Launch" not in str(executable.thunks)
    np.testing.assert_equal(executable((X, 3)), (-X, (X, 3)))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (".entry k(.param .u64 a) { nonsense; }", "cannot load the kernel 'k'(.|\\n)*nonsense"),
        (".entry other(.param .u64 a) { ret; }", "cannot load the kernel 'k'.*NOT_FOUND"),
        (".entry k(.param .u32 a) { ret; }", r"parameters of \[4\] bytes, but is given 4 addresses"),
    ],
)
def test_ptx_that_does_not_fit_fails_the_compile(code, message, gpu_backend, no_stand_ins):
    if gpu_backend != "cuda":
        pytest.skip("only a driver reads PTX")
    data = f'".version 7.0\\0A.target sm_75\\0A.address_size 64\\0A.visible {code}"'
    with pytest.raises(tw.Error, match=message):
        tw.compile(ptx_call(kernel_data=data, shared_mem_bytes=64), gpu_backend)


def test_the_debugging_passes(gpu_backend):
    text = entry("x = f32[8] parameter(0)", "ROOT culprit = f32[8] log(x)")
    executable = tw.compile(text, gpu_backend, check_nan="fail")
    np.testing.assert_allclose(executable(X + 1), np.log1p(X), 1e-6)
    with pytest.raises(tw.Error, match="culprit"):
        executable(X - 1)
