"""OpenBLAS's threads: how many a call may use, and whose they are."""

import ctypes
import functools
import re

from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.native import symbols
from thunkwright.codegen.values import select
from thunkwright.custom_calls.lapack import library
from thunkwright.ir.dtypes import S32
from thunkwright.runtime import host
from thunkwright.runtime.core import blas_jobs

_PREFIX = "openblas."  # of symbols
_FIRST_WITH_SPARE_SLOTS = 0, 3, 30  # it makes the buffer of a slot on first use


def _resolve(symbol: str) -> int:
    _lend_our_pool()
    return library.openblas_address(symbol.removeprefix(_PREFIX))


symbols.provide(_PREFIX, _resolve)


@functools.cache
def _lend_our_pool() -> None:
    """Only where our jobs and its own workers cannot meet in a slot. The user's own calls of SciPy then use it too."""
    config = ctypes.CFUNCTYPE(ctypes.c_char_p)(library.openblas_address("get_config"))().decode()
    found = re.match(r"OpenBLAS (\d+)\.(\d+)\.(\d+).* MAX_THREADS=(\d+)", config)
    hook = library.openblas_address("set_threads_callback_function")
    if not found or not hook or "OPENMP" in config:
        return
    *version, slots = map(int, found.groups())
    threads = ctypes.CFUNCTYPE(ctypes.c_int)(library.openblas_address("get_num_procs"))()
    if tuple(version) >= _FIRST_WITH_SPARE_SLOTS and slots == blas_jobs.SLOTS and 2 * threads <= slots:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(hook)(host.start().address(blas_jobs.run_blas_jobs))


def limit_threads(saved: Pointer, most: int) -> None:
    """The count belongs to the process. Only a caller that lowered it restores it, so that callers may overlap."""
    fn = saved.fn
    if library.openblas_address("set_num_threads"):
        before = fn.call(_PREFIX + "get_num_threads", S32)
        saved[0] = select(before > most, before, 0)
        with fn.when(before > most):
            fn.call(_PREFIX + "set_num_threads", None, before.like(most))


def restore_threads(saved: Pointer) -> None:
    if library.openblas_address("set_num_threads"):
        with saved.fn.when(saved[0] > saved.fn.call(_PREFIX + "get_num_threads", S32)):
            saved.fn.call(_PREFIX + "set_num_threads", None, saved[0])
