"""Each skeleton against the CPU back end, and the choices that decide between them."""

import math

import numpy as np
import pytest
from support.gpu import APART, COUNTED_AT_RUN_TIME, entry, loop, run_loop
from support.skeletons import PROGRAMS, kernels, program, running_sum, scatter, small_integers

import thunkwright as tw
from thunkwright.errors import LimitError
from thunkwright.thunks.tree import While
from thunkwright.tools.values import flatten


def agreeing(text, backend, arguments=None, **options):
    arguments = arguments or small_integers(text)
    executable, expected = tw.compile(text, backend, gpu_libraries="none", **options), tw.compile(text)(*arguments)
    for found, wanted in zip(flatten(executable(*arguments)), flatten(expected), strict=True):
        np.testing.assert_array_equal(found, wanted)
    return executable


@pytest.mark.parametrize("name", PROGRAMS)
def test_skeleton(name, gpu_backend):
    text, names = PROGRAMS[name]
    found = iter(
        kernel.name for kernel in kernels(agreeing(text, gpu_backend, disable_passes=APART * (names != "loop")))
    )
    assert all(wanted in found for wanted in names.split())


def test_softmax_is_one_kernel_and_may_overwrite_its_argument(gpu_backend):
    for name in "softmax", "softmax through shared memory":
        assert len(kernels(agreeing(PROGRAMS[name][0], gpu_backend, donate=[0]))) == 1


@pytest.mark.parametrize(("dims", "dimension"), [([40001], 0), ([700, 9], 0)])
def test_a_long_running_sum_is_cut_into_pieces(dims, dimension, gpu_backend):
    assert max(kernel.tasks for kernel in kernels(agreeing(running_sum(dims, dimension, "s32"), gpu_backend))) > 1


def test_every_member_reads_the_true_end_of_a_running_sum(gpu_backend):
    lines = (
        "sums = reduce-window(p0, zero), window={size=1025 pad=1024_0}, to_apply=add",
        "end = slice(sums), slice={[1024:1025]}",
    )
    lines += "total = T[] reshape(end)", "totals = T[20] broadcast(total), dimensions={}", "ROOT r = add(totals, p1)"
    agreeing(program("T[1025]", "T[20]", *lines), gpu_backend, [np.ones(1025, np.float32), np.zeros(20, np.float32)])


def test_the_last_update_wins(gpu_backend):
    text = scatter("second", span=2)
    assert "sort_tiles" not in [kernel.name for kernel in kernels(agreeing(text, gpu_backend, disable_passes=APART))]


@pytest.mark.parametrize("span", [1, 2])
def test_a_deterministic_scatter_adds_in_order(span, gpu_backend):
    text, random = scatter("add", span=span), np.random.default_rng(0)
    x, indices, updates = small_integers(text)
    updates = random.normal(size=updates.shape).astype(np.float32)
    executable = tw.compile(text, gpu_backend, deterministic=True)
    assert all(kernel.repeatable for kernel in kernels(executable))
    assert not all(kernel.repeatable for kernel in kernels(tw.compile(text, gpu_backend)))
    found = executable(x, indices, updates)
    for index, update in zip(indices, updates, strict=True):
        if 0 <= index <= len(x) - span:
            x[index : index + span] += update
    np.testing.assert_array_equal(found, x)


def test_atomic_addition_keeps_subnormals(gpu_backend):
    x, indices, updates = small_integers(text := scatter("add"))
    tiny = np.float32(2.0**-149)
    agreeing(text, gpu_backend, [x * tiny, indices, updates * tiny])


def test_a_small_loop_is_one_launch(gpu_backend):
    executable = agreeing(PROGRAMS["small loop"][0], gpu_backend)
    assert len(kernels(executable)) == 1 and not any(isinstance(x, While) for x in executable.thunks.walk())


def test_a_narrow_loop_within_a_wide_one(gpu_backend):
    before = loop("inner", "next = add(value, value)", limit=COUNTED_AT_RUN_TIME, state="f32[3]")
    step = "head = slice(value), slice={[0:3]}", *run_loop("inner", "i", "head", "grown", "f32[3]")
    step += "rest = slice(value), slice={[3:300]}", "next = concatenate(rest, grown), dimensions={0}"
    before += loop("outer", *step, state="f32[300]")
    text = program("T[300]", "s32[]", *run_loop("outer", "p1", "p0", "y", "f32[300]"), before=before)
    assert [kernel.name for kernel in kernels(agreeing(text, gpu_backend))] == ["loop"]


def test_independent_kernels_share_a_launch_and_dependent_ones_do_not(gpu_backend):
    lines = "a = reduce(p0, zero), dimensions={1}, to_apply=add", "b = transpose(p1), dimensions={1,0}"
    lines += "c = opt-barrier(b)", "d = reverse(c), dimensions={0}", "ROOT r = tuple(a, d)"
    executable = agreeing(program("T[50,200]", "T[200,300]", *lines), gpu_backend)
    names = [kernel.name for kernel in kernels(executable)]
    assert len(names) == 2 and "several" in names


def test_too_many_arrays_for_one_kernel(gpu_backend, monkeypatch):
    monkeypatch.setattr("thunkwright.backends.gpu.kernels.device._MOST_PARAMETERS", 3)
    with pytest.raises(LimitError, match="more than 3 arrays"):
        tw.compile(program(*["T[9]"] * 4, "ROOT r = concatenate(p0, p1, p2, p3), dimensions={0}"), gpu_backend)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_far_angles_and_long_remainders_need_no_c_library(dtype, gpu_backend):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    bits = f"u{info.bits // 8}"
    x, y = random.integers(1, np.array(info.max).view(bits), (2, 4000), bits).view(dtype)
    x[::2] *= -1
    x[:4], y[4:7] = (np.inf, np.nan, info.max, 0), (0, np.inf, info.smallest_subnormal * 3)
    if dtype is np.float64:
        x[7] = math.ldexp(6381956970095103, 797)  # the f64 that is nearest to a multiple of pi / 2
    lines = [f"{name} = f{info.bits}[4000] parameter({n})" for n, name in enumerate("xy")]
    lines += "s = sine(x)", "c = cosine(x)", "t = tan(x)", "m = remainder(x, y)", "ROOT r = tuple(s, c, t, m)"
    *circular, remainder = tw.compile(entry(*lines), gpu_backend)(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(remainder, np.fmod(x, y))
        for found, function, ulps in zip(circular, (np.sin, np.cos, np.tan), (2.5, 2.5, 4.5), strict=True):
            exact = function(x.astype(np.longdouble))
            np.testing.assert_array_equal(np.isnan(found), np.isnan(exact))
            assert np.nanmax(abs(found - exact) / np.spacing(abs(exact).astype(dtype))) <= ulps
