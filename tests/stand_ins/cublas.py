"""libcublas and libcublasLt."""

import ctypes

import numpy as np

from stand_ins import cusolver, device
from stand_ins.device import CUDA_TYPES, Session, behind, matrices, new_handle, session_of, widened
from stand_ins.shared_objects import SharedObject, constant_text, i32, put

INVALID_VALUE, NOT_SUPPORTED = 7, 15
SCALE_TYPES = {68: np.float32, 77: np.float32, 70: np.float64, 72: np.int32}  # by the type of the computation
PRECISIONS = {"S": np.float32, "D": np.float64, "C": np.complex64, "Z": np.complex128}

blas, light = SharedObject("libcublas.so.13", INVALID_VALUE), SharedObject("libcublasLt.so.13", INVALID_VALUE)


def install():
    for library, prefix in (light, "cublasLt"), (blas, "cublas"):
        text = lambda status: constant_text(f"status {status & 0xFF}")  # noqa: E731
        library.export(text, f"{prefix}GetStatusString", f"{prefix}GetStatusName")
        library.load()


def _scalar(address, compute, matrix_type):
    dtype = matrix_type if np.dtype(matrix_type).kind == "c" else SCALE_TYPES[compute]
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0].item()


def _used(stored, operation):
    return widened(stored if operation == 0 else stored.mT if operation == 1 else stored.mT.conj())


def _create(handle):
    put(handle, new_handle(Session()))


blas.export(_create, "cublasCreate_v2")
light.export(_create, "cublasLtCreate")


@blas.export
def cublasSetMathMode(handle, mode: i32):
    session_of(handle)


@blas.export
def cublasSetStream_v2(handle, stream):
    session = session_of(handle)
    session.stream, session.workspace = stream, (0, 0)


@blas.export
def cublasSetWorkspace_v2(handle, address, size):
    assert address % 256 == 0
    device.span(address, size)
    session_of(handle).workspace = address, size


@blas.export
def cublasGemmStridedBatchedEx(
    handle, op_a: i32, op_b: i32, m: i32, n: i32, k: i32, alpha, a, a_type: i32, lda: i32, a_stride,
    b, b_type: i32, ldb: i32, b_stride, beta, c, c_type: i32, ldc: i32, c_stride, batch: i32, compute: i32, algo: i32,
):  # fmt: skip
    session = session_of(handle)
    assert session.workspace[1], "it would allocate a workspace, which a graph cannot record"
    a = matrices(a, CUDA_TYPES[a_type], *((k, m) if op_a else (m, k)), lda, a_stride, batch)
    b = matrices(b, CUDA_TYPES[b_type], *((n, k) if op_b else (k, n)), ldb, b_stride, batch)
    c = matrices(c, CUDA_TYPES[c_type], m, n, ldc, c_stride, batch)
    alpha, beta = (_scalar(x, compute, c.dtype) for x in (alpha, beta))

    @np.errstate(all="ignore")
    def run():
        c[...] = alpha * (_used(a, op_a) @ _used(b, op_b)) + (beta * widened(c) if beta else 0)

    device.submit(session.stream, run)


def _export_solves(letter, dtype):
    def solve(handle, side: i32, fill: i32, op: i32, unit: i32, m: i32, n: i32, alpha, a, lda: i32, b, ldb: i32):
        from scipy.linalg import get_blas_funcs  # it is slow to import

        device.outside_capture(session_of(handle).stream)
        [a], [b] = matrices(a, dtype, *[n if side else m] * 2, lda), matrices(b, dtype, m, n, ldb)
        triangle, is_lower = _used(a, op), (fill == 0) == (op == 0)
        if side:
            triangle, b, is_lower = triangle.T, b.T, not is_lower
        [scale] = np.frombuffer(ctypes.string_at(alpha, a.itemsize), dtype)
        with np.errstate(all="ignore"):
            b[...] = get_blas_funcs("trsm", [triangle])(scale, triangle, b, lower=is_lower, diag=unit)

    def solve_each(
        handle, side: i32, fill: i32, op: i32, unit: i32, m: i32, n: i32, alpha, a, lda: i32, b, ldb: i32, batch: i32
    ):
        for one_a, one_b in zip(*(device.array(x, np.int64, (batch,)).tolist() for x in (a, b)), strict=True):
            solve(handle, side, fill, op, unit, m, n, alpha, one_a, lda, one_b, ldb)

    def factor_each(handle, n: i32, table, lda: i32, pivots, infos, batch: i32):
        for number, a in enumerate(device.array(table, np.int64, (batch,)).tolist()):
            cusolver.lu(handle, letter, n, n, a, lda, pivots + 4 * n * number, infos + 4 * number)

    blas.export(solve, f"cublas{letter}trsm_v2")
    blas.export(solve_each, f"cublas{letter}trsmBatched")
    blas.export(factor_each, f"cublas{letter}getrfBatched")


for _letter, _dtype in PRECISIONS.items():
    _export_solves(_letter, _dtype)


# cuBLASLt's descriptors are tables of integers, by the number of each attribute.

TYPE, ROWS, COLUMNS, LEADING, BATCH, STRIDE = 0, 2, 3, 4, 5, 6
COMPUTE, OP_A, OP_B, EPILOGUE, BIAS, BIAS_TYPE, MOST_WORKSPACE = 0, 3, 4, 7, 8, 26, 1
AUX, AUX_LEADING, AUX_STRIDE, A_SCALE, B_SCALE, D_SCALE, LARGEST = 11, 12, 13, 17, 18, 20, 21
RELU, ADDS_BIAS, GELU, WRITES_AUX = 2, 4, 32, 128
WORKSPACE_BYTES = 512


@light.export
def cublasLtMatmulDescCreate(found, compute: i32, scale_type: i32):
    put(found, new_handle({COMPUTE: compute}))


@light.export
def cublasLtMatrixLayoutCreate(found, kind: i32, rows, columns, leading):
    put(found, new_handle({TYPE: kind, ROWS: rows, COLUMNS: columns, LEADING: leading, BATCH: 1, STRIDE: 0}))


@light.export
def cublasLtMatmulPreferenceCreate(found):
    put(found, new_handle({}))


def _set_attribute(handle, attribute: i32, value, size):
    behind(handle, dict)[attribute] = int.from_bytes(ctypes.string_at(value, size), "little")


_KINDS = "MatmulDesc", "MatrixLayout", "MatmulPreference"
light.export(_set_attribute, *(f"cublasLt{kind}SetAttribute" for kind in _KINDS))
light.export(lambda handle: device.destroy(handle, dict), *(f"cublasLt{kind}Destroy" for kind in _KINDS))


@light.export
def cublasLtMatmulAlgoGetHeuristic(handle, operation, a, b, c, d, preference, wanted: i32, results, count):
    session_of(handle)
    assert behind(preference, dict)[MOST_WORKSPACE] >= WORKSPACE_BYTES
    ctypes.memset(results, 0, 96)  # an algorithm of 64 bytes, the size of its workspace, and its status
    put(results + 64, WORKSPACE_BYTES)
    put(count, 1, i32)


@light.export
def cublasLtMatmulAlgoCapGetAttribute(algorithm, attribute: i32, value, size, written):
    put(value, 1, i32)


def _laid_out(address, handle):
    layout = behind(handle, dict)
    return matrices(address, CUDA_TYPES[layout[TYPE]], *(layout[x] for x in (ROWS, COLUMNS, LEADING, STRIDE, BATCH)))


@light.export
def cublasLtMatmul(
    handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algo, workspace, size, stream
):
    session_of(handle)
    settings, epilogue = behind(operation, dict), behind(operation, dict)[EPILOGUE]
    assert size >= WORKSPACE_BYTES and workspace % 256 == 0
    device.span(workspace, size)
    a, b, d = map(_laid_out, (a, b, d), (a_layout, b_layout, d_layout))
    alpha, beta = (_scalar(x, settings[COMPUTE], d.dtype) for x in (alpha, beta))
    c, bias = _laid_out(c, c_layout) if beta else None, np.zeros(1)
    scalars = {
        x: device.array(settings[x], np.float32, ()) for x in (A_SCALE, B_SCALE, D_SCALE, LARGEST) if x in settings
    }
    if epilogue & ADDS_BIAS:
        bias = device.array(settings[BIAS], CUDA_TYPES[settings[BIAS_TYPE]], (d.shape[1], 1))

    if epilogue & WRITES_AUX:
        aux = matrices(settings[AUX], d.dtype, *d.shape[1:], settings[AUX_LEADING], settings[AUX_STRIDE], len(d))

    def run():
        scale = alpha * scalars.get(A_SCALE, 1) * scalars.get(B_SCALE, 1)
        z = scale * (_used(a, settings[OP_A]) @ _used(b, settings[OP_B])) + widened(bias)
        z = z + beta * widened(c) if beta else z
        if epilogue & WRITES_AUX:
            aux[...] = z
        z = np.fmax(z, 0) if epilogue & RELU else z
        z = z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2 if epilogue & GELU else z
        if LARGEST in scalars:
            scalars[LARGEST][...] = abs(z).max()
        d[...] = z * scalars.get(D_SCALE, 1)

    device.submit(stream, run)
