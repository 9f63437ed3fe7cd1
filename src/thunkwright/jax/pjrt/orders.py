"""The layouts that buffers can have. Each is made once, so native code compares them by address."""

import functools
from collections.abc import Sequence

from thunkwright.ir import Layout
from thunkwright.jax.pjrt.core.handles import Order
from thunkwright.jax.pjrt.records import Arena
from thunkwright.runtime.host import add_reference

_arena = Arena()
add_reference(_arena)  # buffers outlive the interpreter's modules


@functools.cache
def record(layout: Layout) -> int:
    return _arena.record(
        Order, minor_to_major=_arena.array(layout.minor_to_major), **_arena.sized(text=str(layout))
    ).address


def of_buffer(minor_to_major: Sequence[int]) -> int:
    """Null for row-major."""
    layout = Layout(tuple(minor_to_major))
    return 0 if layout == Layout.row_major(len(minor_to_major)) else record(layout)
