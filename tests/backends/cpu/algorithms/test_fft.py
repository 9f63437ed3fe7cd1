import numpy as np
import pytest
from support.library import X86, module_of, run, target_for

from thunkwright.ir import ops

KINDS = ["FFT", "IFFT", "RFFT", "IRFFT"]


def transform(kind, lengths, x, target):
    return run(module_of(lambda b, x: b.add(ops.Fft(kind, lengths), x), x), [x], target)


def check(kind, batch, lengths, real, target):
    rng = np.random.default_rng(0)
    dims = (*batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    x = rng.normal(size=dims).astype(real)
    x = x if kind == "RFFT" else x + 1j * rng.normal(size=dims).astype(real)
    wide = x.astype(np.result_type(x, np.float64))
    expected = getattr(np.fft, kind.lower() + "n")(wide, lengths, range(-len(lengths), 0))
    error = np.abs(transform(kind, lengths, x, target) - expected).max() / np.abs(expected).max()
    assert error < 12 * np.finfo(real).eps, (kind, batch, lengths)


@pytest.mark.parametrize("cpu", X86)
@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_lengths(kind, real, cpu):
    for rows, length in [(3, 1), (1, 2), (17, 6), (9, 17), (33, 64), (1, 34), (2, 66), (2, 910), (1, 4096)]:
        check(kind, (rows,), (length,), real, target_for(cpu))


@pytest.mark.parametrize("kind", KINDS)
def test_several_dimensions(kind):
    for batch, lengths in [((), (12, 40)), ((2,), (3, 5, 4)), ((2,), (17, 9)), ((), (1, 1)), ((), (2, 70000))]:
        check(kind, batch, lengths, np.float32, target_for(threads=4))


@pytest.mark.parametrize("kind", KINDS)
def test_threads_share_rows_and_one_long_row(kind):
    check(kind, (), (162000,), np.float64, target_for(threads=3))
    check(kind, (7, 301), (30,), np.float32, target_for(threads=3))


@pytest.mark.parametrize("length", [8, 9, 34])
def test_inverse_real_ignores_imaginary_parts_without_a_mirror_image(length):
    x = np.ones(length // 2 + 1, np.complex64)
    x.imag[[0] if length % 2 else [0, -1]] = np.nan
    np.testing.assert_allclose(transform("IRFFT", (length,), x, target_for()), np.eye(length)[0], atol=1e-6)


def test_nan_stays_in_its_row():
    x = np.ones((4, 8), np.float32)
    x[1, 3] = np.nan
    assert np.isnan(transform("RFFT", (8,), x, target_for())).any(axis=1).tolist() == [False, True, False, False]


def test_empty():
    assert transform("FFT", (0,), np.ones((2, 0), np.complex64), target_for()).shape == (2, 0)
    assert transform("RFFT", (4,), np.ones((0, 4), np.float32), target_for()).shape == (0, 3)
