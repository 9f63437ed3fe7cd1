"""JAX's LAPACK calls give XLA's results."""

import ctypes
import functools
import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg

import thunkwright as tw
from thunkwright.custom_calls.lapack import library

jax = pytest.importorskip("jax")
linalg = jax.lax.linalg

BACKENDS = ["interpreter", "cpu"]


def matrices(dtype, *dims):
    parts = np.random.default_rng(sum(dims)).standard_normal((2, *dims))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def definite(dtype, *dims):
    a = matrices(dtype, *dims, dims[-1])
    return a @ a.conj().swapaxes(-1, -2) + np.eye(dims[-1], dtype=dtype) * dims[-1]


def check(function, args, backend, up_to_phase=False):
    with jax.enable_x64():
        lowered = jax.jit(lambda *xs: jax.tree.leaves(function(*xs))).lower(*args)
        expected = lowered.compile()(*args)
    exe = tw.compile(lowered.compiler_ir("hlo").as_hlo_text(), backend=backend)
    for found, wanted in zip(jax.tree.leaves(exe(*args)), map(np.asarray, expected), strict=True):
        tolerance = 2000 * np.finfo(wanted.dtype).eps if wanted.dtype.kind in "fc" else 0
        if up_to_phase:
            found, wanted = abs(found), abs(wanted)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, strict=True)
    return exe


def reflect(a, c):
    reflectors, taus = jax.numpy.linalg.qr(a, mode="raw")
    return linalg.ormqr(reflectors.mT, taus, c, left=True, transpose=True)


CASES = {
    "getrf": lambda t: (linalg.lu, matrices(t, 2, 9, 7)),
    "potrf": lambda t: (linalg.cholesky, definite(t, 2, 8)),
    "trsm": lambda t: (
        functools.partial(linalg.triangular_solve, transpose_a=True, conjugate_a=True),
        definite(t, 2, 8),
        matrices(t, 2, 3, 8),
    ),
    "geqrf and orgqr": lambda t: (linalg.qr, matrices(t, 2, 7, 4)),
    "geqp3": lambda t: (functools.partial(linalg.qr, pivoting=True), matrices(t, 4, 7)),
    "ormqr": lambda t: (reflect, matrices(t, 2, 7, 4), matrices(t, 2, 7, 3)),
    "gesdd": lambda t: (functools.partial(linalg.svd, full_matrices=False), matrices(t, 2, 7, 4)),
    "gesdd for values": lambda t: (functools.partial(linalg.svd, compute_uv=False), matrices(t, 4, 7)),
    "gesvd": lambda t: (functools.partial(linalg.svd, algorithm=linalg.SvdAlgorithm.QR), matrices(t, 4, 7)),
    "syevd": lambda t: (linalg.eigh, definite(t, 2, 5)),
    "geev": lambda t: (linalg.eig, matrices(t, 2, 7, 7)),
    "gees": lambda t: (linalg.schur, matrices(t, 5, 5)),
    "gehrd": lambda t: (linalg.hessenberg, matrices(t, 2, 5, 5)),
    "sytrd": lambda t: (linalg.tridiagonal, definite(t, 2, 5)),
    "gtsv": lambda t: (linalg.tridiagonal_solve, *matrices(t, 3, 2, 6), matrices(t, 2, 6, 3)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("name", CASES)
def test_routines(name, dtype, backend):
    if name == "ormqr" and not hasattr(linalg, "ormqr"):
        pytest.skip("this JAX has no ormqr")
    function, *args = CASES[name](dtype)
    # Rounding decides the sign or phase of an eigenvector or a singular vector.
    check(function, args, backend, up_to_phase=name.startswith(("gesdd", "gesvd", "syevd", "gee")))


@pytest.mark.parametrize("backend", BACKENDS)
def test_eigenvectors_of_a_real_matrix_are_unpacked(backend):
    a = matrices(np.float32, 3, 7, 7)
    values, left, right = tw.compile(jax.jit(linalg.eig).lower(a).compiler_ir("hlo").as_hlo_text(), backend=backend)(a)
    assert values.imag.any()
    np.testing.assert_allclose(a @ right, right * values[:, None], atol=1e-4)
    np.testing.assert_allclose(a.mT @ left, left * values[:, None].conj(), atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [linalg.svd, linalg.eig, linalg.cholesky])
def test_a_bad_matrix_spoils_only_its_own_results(function, backend):
    a = definite(np.float64, 3, 7)
    a[1, 0, 0] = -1 if function is linalg.cholesky else np.nan
    check(function, [a], backend, up_to_phase=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_perturbed_tridiagonal_solve(backend):
    if "perturb_singular" not in inspect.signature(linalg.tridiagonal_solve).parameters:
        pytest.skip("this JAX has no perturbed solve")
    solve = functools.partial(linalg.tridiagonal_solve, perturb_singular=True)
    check(solve, [*matrices(np.complex128, 3, 2, 6), matrices(np.complex128, 2, 6, 3)], backend)
    singular = np.ones(2, np.float32)
    check(solve, [singular, singular, singular, np.array([[1], [2]], np.float32)], backend)


def test_a_large_batch_is_shared_between_threads():
    for dtype in (np.float64, np.complex128):  # by our own kernel, and by the library
        check(linalg.eigh, [definite(dtype, 301, 7)], "cpu", up_to_phase=True)


@pytest.mark.parametrize("batch", [1, 300])
def test_the_thread_count_of_the_library_is_put_back(batch):
    if not library.openblas_address("get_num_threads"):
        pytest.skip("SciPy is not built on OpenBLAS")
    threads = ctypes.CFUNCTYPE(ctypes.c_int)(library.openblas_address("get_num_threads"))
    before = threads()
    check(linalg.cholesky, [definite(np.complex64, batch, 20)], "cpu")
    assert threads() == before


@pytest.mark.parametrize("dims", [(1, 1), (37, 3, 3), (5, 2, 4), (2, 3, 5, 3), (6, 6)])
def test_tiny_lu_is_unrolled_with_the_same_pivots(dims):
    a = matrices(np.float64, *dims)
    if len(dims) == 3:
        a[0], a[1, :, 0], a[2, :, 0] = 0, 0, -1  # singular twice over, and a tie
    assert "custom-call" not in str(check(linalg.lu, [a], "cpu").module)


def test_one_library_call_feeds_the_next_without_a_copy():
    def solve(a, b):
        return jax.scipy.linalg.cho_solve((a, True), b)

    exe = check(solve, [definite(np.complex128, 9), matrices(np.complex128, 9, 4)], "cpu")
    first, second = (x for x in exe.module.entry.instructions if x.op.opcode == "custom-call")
    assert second.operands[1] is first


def test_tiny_cholesky_is_unrolled():
    a = definite(np.float32, 19, 4)
    a[3, 2, 2] = -1
    assert "custom-call" not in str(check(linalg.cholesky, [a], "cpu").module)


def test_tiny_solves_are_unrolled():
    def solve_every_way(a, b):
        names = ("left_side", "lower", "transpose_a", "unit_diagonal")
        ways = [dict(zip(names, way, strict=True)) for way in itertools.product([False, True], repeat=4)]
        return [linalg.triangular_solve(a, b if way["left_side"] else b.mT, **way) for way in ways]

    exe = check(solve_every_way, [definite(np.float64, 5, 3), matrices(np.float64, 5, 3, 2)], "cpu")
    assert "custom-call" not in str(exe.module)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("operand", "result", "config", "complaint"),
    [
        ("f32[8,8]", "(f32[8,7], s32[])", "{uplo = 76 : ui8}", r"result 0 should be f32\[8,8\]"),
        ("f64[8,8]", "(f32[8,8], s32[])", "{uplo = 76 : ui8}", r"operand 0 should be f32\[8,8\]"),
        ("f32[8]", "(f32[8], s32[])", "{uplo = 76 : ui8}", "should have rank 2"),
        ("f32[8,8]", "(f32[8,8], s32[], s32[])", "{uplo = 76 : ui8}", "2 results"),
        ("f32[8,8]", "(f32[8,8], s32[])", "{uplo = 1 : ui8}", "uplo"),
        ("f32[8,8]", "(f32[8,8], s32[])", "{uplo = }", "cannot be read"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(operand, result, config, complaint, backend):
    call = f'custom-call(a), custom_call_target="lapack_spotrf_ffi", backend_config={config}'
    with pytest.raises(tw.Error, match=complaint):
        tw.compile(f"ENTRY main {{\n a = {operand} parameter(0)\n ROOT r = {result} {call}\n}}", backend=backend)


def test_threaded_factorisations_of_several_callers_and_of_scipy_do_not_disturb_each_other():
    a = matrices(np.float64, 300, 300)
    a = a @ a.T + np.eye(300)
    with jax.enable_x64():
        eigh = tw.compile(jax.jit(linalg.eigh).lower(a).as_text(), threads=2)
    jobs = [lambda: eigh(a)[1], lambda: scipy.linalg.eigh(a)[0], lambda: scipy.linalg.lu_factor(a)[0]]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(pool.map(lambda job: job(), jobs * 4), expected * 4, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-8)


def test_a_scipy_with_64_bit_integers_is_refused(monkeypatch):
    monkeypatch.setattr(library.capsules, "name", lambda capsule: b"void (int64_t *, double *, int64_t *)")
    with pytest.raises(tw.Error, match="32-bit integers"):
        library.address.__wrapped__("dgetrf")
