"""libcusolver. Each routine has its documented parameters, and hands them to LAPACK."""

import ctypes
import inspect

import numpy as np

from stand_ins import device
from stand_ins.device import Session, session_of
from stand_ins.shared_objects import SharedObject, i32, put
from thunkwright.custom_calls.lapack import library as lapack

INVALID_VALUE, NOT_SUPPORTED = 3, 9
WORK_LENGTH = 4096
SIZES = {"S": 4, "D": 8, "C": 8, "Z": 16}
LETTERS = {"uplo": "LU", "side": "LR", "trans": "NTC", "jobz": "NV"}

# The parameters of each routine after its handle, and how many the question for its workspace takes. Capitals point
# to the device.
ROUTINES = {
    "potrf": ("uplo n A lda WORK lwork INFO", 4),
    "getrf": ("m n A lda WORK PIVOTS INFO", 4),
    "geqrf": ("m n A lda TAU WORK lwork INFO", 4),
    "orgqr": ("m n k A lda TAU WORK lwork INFO", 6),
    "ormqr": ("side trans m n k A lda TAU C ldc WORK lwork INFO", 10),
    "syevd": ("jobz uplo n A lda W WORK lwork INFO", 6),
    "sytrd": ("uplo n A lda D E TAU WORK lwork INFO", 7),
    "gesvd": ("jobu jobvt m n A lda S U ldu VT ldvt WORK lwork RWORK INFO", 2),
}
COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}

library = SharedObject("libcusolver.so.12", INVALID_VALUE)
export = library.export


def install():
    for name in "libcusparse.so.12", "libnvJitLink.so.13":  # which it needs
        SharedObject(name).load()
    library.load()


@export
def cusolverDnCreate(handle):
    put(handle, device.new_handle(Session()))


@export
def cusolverDnSetStream(handle, stream):
    session_of(handle).stream = stream


def _for_lapack(name, value):
    if name.isupper():
        return device.span(value, 1)
    if name in LETTERS or name.startswith("job"):
        return np.array(ord(LETTERS[name][value]) if name in LETTERS else value & 0xFF, np.uint8)
    return np.array(value, np.int32)


def _run(handle, routine, given, scratch=()):
    device.outside_capture(session_of(handle).stream)
    *arguments, info = (_for_lapack(*each) for each in given.items())
    lapack.call(routine.lower(), [*arguments, *scratch, info])
    assert device.array(given["INFO"], np.int32, (1,))[0] >= 0, "LAPACK refuses an argument"


def lu(handle, letter, m, n, a, lda, pivots, info):
    _run(handle, f"{letter}getrf", {"m": m, "n": n, "A": a, "lda": lda, "PIVOTS": pivots, "INFO": info})


def _scratch(kind, is_complex):
    """What LAPACK takes in place of the library's workspace."""
    work = [np.zeros(WORK_LENGTH, np.complex128), np.array(WORK_LENGTH, np.int32)]
    if kind == "syevd":
        return [x.copy() for x in work * (2 + is_complex)]
    return [] if kind in ("potrf", "getrf") else work + [work[0].copy()] * (kind == "gesvd" and is_complex)


def _with_parameters(function, names):
    kinds = [ctypes.c_int64, *(ctypes.c_int64 if name.isupper() else i32 for name in names)]
    parameters = [
        inspect.Parameter(f"p{n}", inspect.Parameter.POSITIONAL_ONLY, annotation=x) for n, x in enumerate(kinds)
    ]
    function.__signature__ = inspect.Signature(parameters)
    return function


def _export_routine(letter, kind):
    names, asked = ROUTINES[kind][0].split(), ROUTINES[kind][1]
    routine = letter + (COMPLEX_NAMES.get(kind, kind) if letter in "CZ" else kind)

    def ask(handle, *arguments):
        session_of(handle)
        put(arguments[-1], WORK_LENGTH, i32)

    def run(handle, *arguments):
        given = dict(zip(names, arguments, strict=True))
        assert given.pop("lwork", WORK_LENGTH) == WORK_LENGTH and (kind != "gesvd" or given["m"] >= given["n"])
        device.span(given.pop("WORK"), WORK_LENGTH * SIZES[letter]).fill(0xFF)
        given.pop("RWORK", None)
        _run(handle, routine, given, _scratch(kind, letter in "CZ"))

    question = ["m", "n"] if kind == "gesvd" else names[:asked]
    export(_with_parameters(ask, [*question, "LENGTH"]), f"cusolverDn{routine}_bufferSize")
    export(_with_parameters(run, names), f"cusolverDn{routine}")


def _export_batched_cholesky(letter):
    def run(handle, uplo: i32, n: i32, table, lda: i32, infos, batch: i32):
        for number, a in enumerate(device.array(table, np.int64, (batch,)).tolist()):
            _run(handle, f"{letter}potrf", {"uplo": uplo, "n": n, "A": a, "lda": lda, "INFO": infos + 4 * number})

    export(run, f"cusolverDn{letter}potrfBatched")


for _letter in SIZES:
    _export_batched_cholesky(_letter)
    for _kind in ROUTINES:
        _export_routine(_letter, _kind)
