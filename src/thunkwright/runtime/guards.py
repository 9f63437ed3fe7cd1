"""Buffers that lie against inaccessible pages, so that a stray access faults at once."""

import numpy as np

from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core import linux
from thunkwright.runtime.host import address_of
from thunkwright.runtime.linked import aligned

_POISON = 0xFF  # NaN or -1, so that reading what was never written shows


def guarded_rows(count: int, size: int) -> Array:
    """`count` rows of at least `size` bytes, each of whole pages and with a guard page on both sides."""
    stride = aligned(size, linux.PAGE) + linux.PAGE
    pages = np.frombuffer(linux.private_pages(linux.PAGE + count * stride), np.uint8)
    pages.fill(_POISON)
    for guard in range(count + 1):
        linux.protect(address_of(pages) + guard * stride, linux.PAGE)
    return pages[linux.PAGE :].reshape(count, stride)[:, : stride - linux.PAGE]


def guarded(size: int, at_start: bool, contents: Array | None = None, writable: bool = True) -> Array:
    """A buffer of bytes with a guard page just before it or just after it."""
    [row] = guarded_rows(1, size)
    buffer: Array = row[:size] if at_start else row[row.size - size :]
    if contents is not None:
        buffer[: contents.size] = contents
    if not writable and size:
        linux.protect(address_of(row), row.size, readable=True)
    return buffer
