"""Our own kernels for LAPACK's routines give the library's results, in every form of vector."""

import functools
import itertools

import numpy as np
import pytest

import thunkwright as tw
from thunkwright import compiler
from thunkwright.backends.cpu.linalg.eigen import LARGEST_WITH_VECTORS
from thunkwright.target import find_target, runs_here

TYPES = {np.float32: ("f32", "s"), np.float64: ("f64", "d"), np.int32: ("s32", "")}
CPUS = ["host", *(cpu for cpu in ["x86-64-v3", "x86-64-v2"] if runs_here(find_target(cpu)))]
MACHINES = list(zip(itertools.cycle([np.float64, np.float32]), ["host", *CPUS]))

machines = pytest.mark.parametrize(("dtype", "cpu"), MACHINES)


def random(dtype, *dims):
    return np.random.default_rng(sum(dims)).standard_normal(dims).astype(dtype)


def definite(dtype, *dims):
    """In either triangle. The two differ, so that reading the wrong one shows."""
    order = dims[-1]
    return random(dtype, *dims, order) / dtype(4 * order**0.5) + np.eye(order, dtype=dtype) * 2


def program(routine, operands, results, **letters):
    """`results` are pairs of a type and dimensions."""

    def shape(dtype, dims):
        return f"{TYPES[dtype][0]}[{','.join(map(str, dims))}]"

    lines = [f"x{i} = {shape(x.dtype.type, x.shape)} parameter({i})" for i, x in enumerate(operands)]
    names = ", ".join(f"x{i}" for i in range(len(operands)))
    config = ", ".join(f"{key} = {ord(letter)} : ui8" for key, letter in letters.items())
    target = f"lapack_{TYPES[operands[0].dtype.type][1]}{routine}_ffi"
    shapes = ", ".join(itertools.starmap(shape, results))
    lines.append(
        f'ROOT r = ({shapes}) custom-call({names}), custom_call_target="{target}", backend_config={{{config}}}'
    )
    return "ENTRY main {\n" + "\n".join(lines) + "\n}"


def run_both(text, operands, **options):
    exe = tw.compile(text, **options)
    assert "_ffi" in str(exe.module), "the call was unrolled, or left to the library"
    return exe(*operands), tw.compile(text, backend="interpreter")(*operands)


def assert_close(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        tolerance = 40 * max(y.shape[-2:], default=1) * np.finfo(y.dtype).eps if y.dtype.kind == "f" else 0
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


def lu(a):
    *batch, rows, columns = a.shape
    return program("getrf", [a], [(a.dtype.type, a.shape), (np.int32, (*batch, min(rows, columns))), (np.int32, batch)])


def cholesky(a, uplo):
    return program("potrf", [a], [(a.dtype.type, a.shape), (np.int32, a.shape[:-2])], uplo=uplo)


@machines
@pytest.mark.parametrize("dims", [(7, 7), (37, 16, 16), (3, 11, 9, 14), (19, 14, 7), (50, 21), (21, 50), (2, 150, 150)])
def test_lu(dims, dtype, cpu):
    a = random(dtype, *dims)
    assert_close(*run_both(lu(a), [a], cpu=cpu))


@pytest.mark.parametrize("dims", [(19, 9, 9), (4, 70, 70)])
def test_lu_reports_singular_matrices_and_takes_the_first_of_equal_pivots(dims):
    a = random(np.float64, *dims)
    a[0], a[1, :, 3], a[2, :, 0] = 0, 0, -1
    found, wanted = run_both(lu(a), [a])
    assert list(found[2][:3]) == [1, 4, 0]
    assert_close(found, wanted)


@machines
@pytest.mark.parametrize("uplo", "LU")
@pytest.mark.parametrize("dims", [(7,), (37, 13), (17, 32), (27,), (2, 150)])
def test_cholesky_leaves_the_other_triangle(dims, uplo, dtype, cpu):
    a = definite(dtype, *dims)
    assert_close(*run_both(cholesky(a, uplo), [a], cpu=cpu))


@pytest.mark.parametrize("dims", [(19, 9), (3, 70)])
def test_a_bad_matrix_spoils_only_its_own_cholesky_factor(dims):
    a = definite(np.float32, *dims)
    a[0, 5, 5], a[1, 0, 3] = -1, np.nan  # the second is in the triangle that is not read
    found, wanted = run_both(cholesky(a, "L"), [a])
    assert list(found[1][:2]) == [6, 0]
    assert_close([found[0][1:], found[1]], [wanted[0][1:], wanted[1]])


@machines
@pytest.mark.parametrize(("batch", "order", "count"), [((), 11, 1), ((21,), 9, 6), ((2,), 70, 53)])
def test_triangular_solves(batch, order, count, dtype, cpu):
    for side, uplo, trans_x, diag in itertools.product("LR", "LU", "NT", "NU"):
        kept = np.tri(order, k=-(diag == "U"), dtype=bool)
        a = np.where(kept if uplo == "L" else kept.T, definite(dtype, *batch, order), np.nan)
        b = random(dtype, *batch, *((order, count) if side == "L" else (count, order)))
        text = program("trsm", [a, b], [(dtype, b.shape)], side=side, uplo=uplo, trans_x=trans_x, diag=diag)
        assert_close(*run_both(text, [a, b], cpu=cpu))


@pytest.mark.parametrize("dims", [(300, 300), (270, 410), (410, 270), (2, 260, 260), (300,)])
def test_large_factorisations_give_the_same_bits_on_any_threads(dims):
    a = definite(np.float64, *dims) if len(dims) == 1 else random(np.float64, *dims)
    text = cholesky(a, "L") if len(dims) == 1 else lu(a)
    found, wanted = run_both(text, [a], threads=3)
    assert_close(found, wanted)
    for x, y in zip(found, tw.compile(text, threads=1)(a), strict=True):
        np.testing.assert_array_equal(x, y)


def qr(a):
    return program("geqrf", [a], [(a.dtype.type, a.shape), (a.dtype.type, (*a.shape[:-2], min(a.shape[-2:])))])


@machines
@pytest.mark.parametrize("dims", [(1, 1), (3, 2), (37, 5, 5), (19, 4, 16), (17, 31, 26), (101, 43), (2, 30, 50)])
def test_qr_and_its_q(dims, dtype, cpu):
    a = random(dtype, *dims)
    found, (reflectors, taus) = run_both(qr(a), [a], cpu=cpu)
    assert_close(found, (reflectors, taus))
    square = np.zeros((*dims[:-1], dims[-2]), dtype)  # more columns than reflectors, if it is tall
    square[..., : taus.shape[-1]] = reflectors[..., : taus.shape[-1]]
    assert_close(*run_both(program("orgqr", [square, taus], [(dtype, square.shape)]), [square, taus], cpu=cpu))


@pytest.mark.parametrize("dims", [(19, 6, 5), (5, 70, 5)])
def test_qr_of_huge_tiny_and_triangular_matrices(dims):
    scales = np.resize(np.float32([1e36, 1e-36, 1]), dims[0])[:, None, None]
    a = random(np.float32, *dims) * scales
    a[2], a[3] = np.triu(a[2]), 0
    found, wanted = run_both(qr(a), [a])
    scales = np.where(np.tri(*dims[1:], k=-1, dtype=bool), np.float32(1), scales)  # reflectors have no scale
    assert_close([found[0] / scales, found[1]], [wanted[0] / scales, wanted[1]])


def eigh(a, uplo="L", mode="V"):
    results = [(a.dtype.type, a.shape), (a.dtype.type, a.shape[:-1]), (np.int32, a.shape[:-2])]
    return program("syevd", [a], results, uplo=uplo, mode=mode)


@machines
@pytest.mark.parametrize("dims", [(1,), (35, 2), (3,), (50, 4), (21, 9), (25,)])
def test_eigenvectors_have_the_signs_of_the_library(dims, dtype, cpu):
    a = random(dtype if dims[-1] <= 4 else np.float64, *dims, dims[-1])  # rounding decides some larger signs in f32
    if dims[-1] == 2:
        a[:4] = [[[2, 0], [1, 2]], [[2, 0], [-1, 2]], [[0, 0], [1, 0]], [[-2, 0], [1, -2]]]  # ties
    assert_close(*run_both(eigh(a), [a], cpu=cpu))


def assert_diagonalises(a):
    """Where rounding decides the eigenvectors, each is checked by what it should do."""
    mode = "V" if a.shape[-1] <= LARGEST_WITH_VECTORS else "N"
    (vectors, values, info), wanted = run_both(eigh(a, mode=mode), [a])
    size = np.maximum(abs(wanted[1]).max(-1, keepdims=True), np.finfo(a.dtype).tiny)
    symmetric, values = (np.tril(a) + np.tril(a, -1).mT) / size[..., None], values / size
    assert_close([values, info], [wanted[1] / size, wanted[2]])
    if mode == "V":
        identity = np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape)
        assert_close([symmetric @ vectors, vectors.mT @ vectors], [vectors * values[..., None, :], identity])


@machines
@pytest.mark.parametrize("dims", [(21, 9), (2, 45)])
def test_eigenvalues_from_the_upper_triangle(dims, dtype, cpu):
    a = random(dtype, *dims, dims[-1])
    found, wanted = run_both(eigh(a, "U", "N"), [a], cpu=cpu)
    assert_close(found[1:], wanted[1:])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [4, 21, 90])
def test_awkward_eigenproblems(order, dtype):
    a, limits = random(dtype, order, order), np.finfo(dtype)
    grades = np.geomspace(1, limits.tiny**0.45, order)
    beside = np.eye(order, k=-1)
    close_pairs = np.diag(abs(np.arange(order) - order // 2)) + beside
    graded = [a * np.outer(g, g) for g in (grades, grades[::-1], np.roll(grades, order // 2))]
    scaled = [a * (limits.max / (8 * order)), a * (limits.tiny * 64)]
    cases = [0 * a, np.eye(order), np.ones_like(a), a[:, :2] @ a[:, :2].T, beside, close_pairs, *graded, *scaled]
    assert_diagonalises(np.array(cases, dtype))


def test_unused_eigenvectors_are_not_computed():
    a = random(np.float32, 19, 8, 8)
    text = eigh(a).replace("ROOT r", "r").removesuffix("}") + "ROOT values = f32[19,8] get-tuple-element(r), index=1 }"
    exe = tw.compile(text)
    assert f"mode = {ord('N')}" in str(exe.module)
    np.testing.assert_array_equal(exe(a), tw.compile(eigh(a))(a)[1])


def test_a_matrix_that_is_not_finite_spoils_only_its_own_eigenvalues():
    a = random(np.float32, 19, 5, 5)
    clean = tw.compile(eigh(a))(a)
    a[0, 3, 1], a[1, 2, 2], a[2, 1, 3] = np.nan, np.inf, np.nan  # the last is in the triangle that is not read
    vectors, values, info = tw.compile(eigh(a))(a)
    assert np.isnan(values[:2]).all()
    assert list(info[:3]) == [1, 1, 0]
    assert_close([vectors[2:], values[2:]], [clean[0][2:], clean[1][2:]])


def singular_values(a):
    *batch, rows, columns = a.shape
    sizes = [(rows, columns), (min(rows, columns),), (rows, rows), (columns, columns)]
    return program("gesdd", [a], [*((a.dtype.type, (*batch, *dims)) for dims in sizes), (np.int32, batch)], mode="N")


@machines
@pytest.mark.parametrize("dims", [(1, 1), (3, 3), (2, 5, 40), (21, 9, 4), (9, 20, 32)])
def test_singular_values(dims, dtype, cpu):
    a, limits = random(dtype, *dims), np.finfo(dtype)
    if a.ndim == 3 and len(a) > 8:
        a[0], a[1], a[2, :, 1], a[3] = 0, 1, a[2, :, 0], a[3] * np.geomspace(1, limits.tiny, dims[-1])
        a[4], a[5], a[6] = a[4] * (limits.max / 64), a[5] * (limits.tiny * 64), np.eye(*dims[1:])
    found, wanted = run_both(singular_values(a), [a], cpu=cpu)
    size = np.maximum(wanted[1][..., :1], limits.tiny)
    assert_close([found[1] / size, *found[2:]], [wanted[1] / size, *wanted[2:]])


def test_a_matrix_that_is_not_finite_spoils_only_its_own_singular_values():
    a = random(np.float32, 19, 6, 5)
    a[0, 1, 1], a[1, 2, 3] = np.nan, np.inf
    found, wanted = run_both(singular_values(a), [a])
    assert_close([found[1][2:], found[4]], [wanted[1][2:], wanted[4]])


@machines
@pytest.mark.parametrize("dims", [(1, 1), (2, 3), (40, 1), (19, 16, 5), (2, 9, 83)])
def test_tridiagonal_solves(dims, dtype, cpu):
    operands = [*random(dtype, 3, *dims[:-1]), random(dtype, *dims)]
    text = program("gtsv", operands, [*((dtype, x.shape) for x in operands), (np.int32, dims[:-2])])
    found, wanted = run_both(text, operands, cpu=cpu)
    size = abs(wanted[3]).max(axis=(-2, -1), keepdims=True) ** 2  # it stands for the condition number
    assert_close([*found[:3], found[3] / size, found[4]], [*wanted[:3], wanted[3] / size, wanted[4]])
    operands[1][..., 0] = operands[0][..., 1:2] = 0
    assert (tw.compile(text, cpu=cpu)(*operands)[4] == 1).all()


@pytest.mark.parametrize("dims", [(40, 9, 9), (70, 70)])
def test_kernels_compile_for_arm(dims):
    for routine in (lu, qr, functools.partial(eigh, mode="N")):
        assert "fml" in compiler.emit(routine(random(np.float32, *dims)), "asm", cpu="neoverse-n1")
