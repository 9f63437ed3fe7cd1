"""Buffers that lie against inaccessible pages, so that a stray access faults at once."""

import ctypes
import mmap
import os

import numpy as np

from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core.system import PAGE
from thunkwright.runtime.host import address_of
from thunkwright.runtime.linked import aligned

_POISON = 0xFF  # NaN or -1, so that reading what was never written shows
_libc = ctypes.CDLL(None, use_errno=True)


def _protect(address: int, size: int, readable: bool = False) -> None:
    """Make whole pages read-only or inaccessible."""
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ if readable else 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def guarded_rows(count: int, size: int) -> Array:
    """`count` rows of at least `size` bytes, each of whole pages and with a guard page on both sides."""
    stride = aligned(size, PAGE) + PAGE
    pages = np.frombuffer(mmap.mmap(-1, PAGE + count * stride, mmap.MAP_PRIVATE), np.uint8)
    pages.fill(_POISON)
    for guard in range(count + 1):
        _protect(address_of(pages) + guard * stride, PAGE)
    return pages[PAGE:].reshape(count, stride)[:, : stride - PAGE]


def guarded(size: int, at_start: bool, contents: Array | None = None, writable: bool = True) -> Array:
    """A buffer of bytes with a guard page just before it or just after it."""
    [row] = guarded_rows(1, size)
    buffer: Array = row[:size] if at_start else row[row.size - size :]
    if contents is not None:
        buffer[: contents.size] = contents
    if not writable and size:
        _protect(address_of(row), row.size, readable=True)
    return buffer
