"""SciPy's pointers to LAPACK and BLAS. Every argument of a routine is an address."""

import ctypes
import functools
import importlib
import re
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from thunkwright.errors import UnsupportedError
from thunkwright.support import capsules


@functools.cache
def address(routine: str) -> int:
    """Of a routine such as `dgetrf`. SciPy is slow to import, so this is the first place that does."""
    module = importlib.import_module("scipy.linalg." + ("cython_blas" if routine.endswith("trsm") else "cython_lapack"))
    capsule = module.__pyx_capi__[routine]
    signature = capsules.name(capsule)
    if not re.search(rb"[( ]int \*", signature):
        raise UnsupportedError(
            f"this SciPy's {routine} does not take 32-bit integers",
            remedy="install a SciPy that is not built with ILP64, such as one of its own wheels",
        )
    return capsules.address(capsule)


@functools.cache
def openblas_address(name: str) -> int:
    """Of `openblas_NAME`, or zero where SciPy is built on another library. Its wheels add a prefix."""
    linked = ctypes.CDLL(importlib.import_module("scipy.linalg.cython_blas").__file__)
    function = getattr(linked, f"scipy_openblas_{name}", None) or getattr(linked, f"openblas_{name}", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def call(routine: str, arguments: Sequence[NDArray[Any]]) -> None:
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(address(routine))(*(x.ctypes.data for x in arguments))
