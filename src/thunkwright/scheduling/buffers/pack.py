"""Offsets for temporary buffers within one arena, so that those that are live together never overlap."""

import bisect
import heapq
from collections.abc import Mapping

from thunkwright.scheduling.buffers.steps import Buffer

_ALIGNMENT = 64
_MOST_SEARCHED = 1500  # the better packing is quadratic, so only this many buffers, the largest, get it

Lifetime = tuple[int, int]  # the first and the last step that need it


def pack(lifetimes: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size."""
    sizes = {buffer: -(-buffer.size // _ALIGNMENT) * _ALIGNMENT for buffer in lifetimes}
    ordered = sorted(lifetimes, key=lambda buffer: -sizes[buffer])
    offsets: dict[Buffer, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for buffer in ordered[:_MOST_SEARCHED]:
        (first, last), size, offset = lifetimes[buffer], sizes[buffer], 0
        for start, end, other_first, other_last in placed:
            if other_first <= last and first <= other_last:
                if start - offset >= size:
                    break
                offset = max(offset, end)
        offsets[buffer] = offset
        bisect.insort(placed, (offset, offset + size, first, last))

    total = max((end for _, end, _, _ in placed), default=0)
    slots: dict[int, list[tuple[int, int]]] = {}  # per size: when each slot falls free, and its offset
    for buffer in sorted(ordered[_MOST_SEARCHED:], key=lifetimes.__getitem__):
        (first, last), same_size = lifetimes[buffer], slots.setdefault(sizes[buffer], [])
        if same_size and same_size[0][0] < first:
            offsets[buffer] = heapq.heappop(same_size)[1]
        else:
            offsets[buffer], total = total, total + sizes[buffer]
        heapq.heappush(same_size, (last, offsets[buffer]))
    return offsets, total
