"""The special functions against mpmath, in units of the last place."""

import math

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest

import thunkwright as tw

TYPES = {np.float32: "f32", np.float64: "f64", np.float16: "f16", ml_dtypes.bfloat16: "bf16"}
INF, NAN = math.inf, math.nan
COUNT = 150


def evaluate(name, backend, *arrays):
    kind = f"tensor<{arrays[0].size}x{TYPES[arrays[0].dtype.type]}>"
    names = [f"%x{i}" for i in range(len(arrays))]
    text = f"""func.func @main({", ".join(f"{x}: {kind}" for x in names)}) -> {kind} {{
      %y = chlo.{name} {", ".join(names)} : {", ".join([kind] * len(names))} -> {kind}
      return %y : {kind}
    }}"""
    return tw.compile(text, backend=backend)(*arrays)


def worst_ulps(name, reference, backend, dtype, *points, floor=0):
    """Errors count against `floor` where the result is smaller than that."""
    arrays = [np.asarray(x).astype(dtype) for x in points]
    info, worst = ml_dtypes.finfo(dtype), 0
    with mp.workdps(60):
        for got, *args in zip(evaluate(name, backend, *arrays), *arrays, strict=True):
            exact = reference(*(mp.mpf(float(x)) for x in args))
            size = max(abs(exact), floor, float(info.tiny))
            if size > float(info.max):
                assert float(got) == math.copysign(INF, mp.sign(exact))
                continue
            assert math.isfinite(got), args
            worst = max(worst, abs(float(got) - exact) / (float(info.eps) * 2 ** mp.floor(mp.log(size, 2))))
    return float(worst)


def draw(low, high, seed=0):
    return np.random.default_rng(seed).uniform(low, high, COUNT)


def lgamma(x):
    return mp.re(mp.loggamma(x))


def zeta(s, q):
    """Scaled first, since mpmath's tolerance is absolute."""
    with mp.workdps(40 + int(s * mp.log10(abs(q) + 2))):
        return +mp.zeta(s, q) if q > 0 else mp.fsum((q + k) ** -s for k in range(50)) + mp.zeta(s, q + 50)


def polygamma(n, x):
    return (-1) ** (n + 1) * mp.factorial(n) * zeta(n + 1, x) if n else mp.digamma(x)


def points(dtype):
    info = np.finfo(dtype)
    everywhere = 2.0 ** draw(info.minexp, info.maxexp - 1)
    positive = np.r_[draw(0, 3), draw(1.45, 1.47), draw(3, 12), everywhere]
    return {
        "erfc": (mp.erfc, np.r_[draw(-6, 1), draw(0, 3), draw(3, 28), 2.0 ** draw(-100, 0)]),
        "erf_inv": (mp.erfinv, np.r_[draw(-1, 1), 1 - 2.0 ** draw(-info.nmant - 1, -1), 2.0 ** draw(-100, -1)]),
        "bessel_i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), np.r_[draw(-20, 20), draw(0, 9), everywhere]),
        "lgamma": (lgamma, positive),
        "digamma": (mp.digamma, positive),
    }


backends = pytest.mark.parametrize("backend", ["interpreter", "cpu"])
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@backends
@dtypes
@pytest.mark.parametrize("name", ["erfc", "erf_inv", "bessel_i1e", "lgamma", "digamma"])
def test_one_argument(name, dtype, backend):
    reference, x = points(dtype)[name]
    assert worst_ulps(name, reference, backend, dtype, x) <= 6


@backends
@dtypes
@pytest.mark.parametrize(("name", "reference"), [("lgamma", lgamma), ("digamma", mp.digamma)])
def test_reflection_has_a_small_absolute_error_near_its_roots(name, reference, dtype, backend):
    x = np.r_[draw(-1, 0), draw(-12, 0), draw(-200, -12), -(2.0 ** draw(-100, 0))]
    assert worst_ulps(name, reference, backend, dtype, x, floor=4) <= 6


@backends
@dtypes
def test_zeta(dtype, backend):
    s = np.r_[draw(1.01, 12), draw(2, 9).round()]
    q = np.r_[2.0 ** draw(-6, 10, seed=1), np.floor(draw(-30, 0, seed=2)) + draw(0.05, 0.3, seed=3)]
    assert worst_ulps("zeta", zeta, backend, dtype, s, q) <= 12


@backends
@dtypes
def test_polygamma(dtype, backend):
    assert worst_ulps("polygamma", polygamma, backend, dtype, draw(0, 12).round(), 2.0 ** draw(-4, 7, seed=1)) <= 12


@backends
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_once(dtype, backend):
    assert worst_ulps("lgamma", lgamma, backend, dtype, draw(0.01, 30)) <= 0.51


@backends
@dtypes
@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("erfc", [(0, 1), (INF, 0), (-INF, 2), (NAN, NAN)]),
        ("erf_inv", [(0.0, 0.0), (-0.0, -0.0), (1, INF), (-1, -INF), (1.5, NAN), (INF, NAN), (NAN, NAN)]),
        ("bessel_i1e", [(0.0, 0.0), (-0.0, -0.0), (INF, 0.0), (-INF, -0.0), (NAN, NAN)]),
        ("lgamma", [(1, 0), (2, 0), (0, INF), (-0.0, INF), (-3, INF), (INF, INF), (-INF, INF), (NAN, NAN)]),
        ("digamma", [(0.0, -INF), (-0.0, INF), (-2, NAN), (INF, INF), (-INF, NAN), (NAN, NAN)]),
        ("zeta", [(1, 2, INF), (0.5, 2, NAN), (2, -1, INF), (3, -1, NAN), (2.5, -0.5, NAN), (1e30, 1, 1), (2, INF, 0)]),
        ("polygamma", [(-1, 2, NAN), (1.5, 2, NAN), (1, 0, INF), (1, INF, 0), (NAN, 1, NAN), (1, NAN, NAN)]),
    ],
)  # fmt: skip
def test_special_values(name, cases, dtype, backend):
    *arguments, expected = (np.array(column, dtype) for column in zip(*cases, strict=True))
    got = evaluate(name, backend, *arguments)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


@backends
@pytest.mark.parametrize("dtype", TYPES)
def test_next_after(dtype, backend):
    info = ml_dtypes.finfo(dtype)
    values = np.array([0.0, -0.0, 1, -1, info.smallest_subnormal, -info.smallest_subnormal, info.max, INF, -INF], dtype)
    x, y = (grid.flatten() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = np.where(x == y, y, np.nextafter(x, y))
    assert evaluate("next_after", backend, x, y).tobytes() == expected.tobytes()
    nan, one = np.array([NAN, 1], dtype), np.array([1, NAN], dtype)
    assert np.isnan(evaluate("next_after", backend, nan, one)).all()


def test_a_call_with_the_wrong_operands_is_refused():
    text = 'ENTRY e { x = s32[2] parameter(0)  ROOT y = f32[2] custom-call(x), custom_call_target="cpu_lgamma_ffi" }'
    with pytest.raises(tw.Error, match="cpu_lgamma_ffi takes 1 array"):
        tw.compile(text, backend="interpreter")
