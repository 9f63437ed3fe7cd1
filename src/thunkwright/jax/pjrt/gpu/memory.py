"""What ties a buffer of the client's to a block of device memory."""

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from thunkwright.backends.gpu.runtime.pool import Block
from thunkwright.jax.pjrt.core.handles import DeviceBuffer, Loaded, Order
from thunkwright.jax.pjrt.records import Record, object_at, words_at
from thunkwright.runtime import host
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.core.language import WORD

_Words = ctypes.c_int64 * (Loaded.size // WORD)
_GIVE_BACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


class Holder:
    """It has an executable's record, so that native code drops it as it does those: later, with no need of the GIL."""

    __slots__ = ("_record", "block")

    def __init__(self, buffer: Record, block: Block, give_back: int) -> None:
        self.block, self._record = block, _Words()
        self._record[Loaded.words["python_object"]], self._record[Loaded.words["owners"]] = id(self), 1
        host.add_reference(self)
        buffer.set(is_borrowed=1, data=block.address, lender=ctypes.addressof(self._record), give_back=give_back)


def block_of(buffer: Record) -> Block:
    holder: Holder = object_at(Record(Loaded, buffer["lender"])["python_object"])
    return holder.block


class Loan:
    """Another library's memory, which goes back when this is dropped."""

    def __init__(self, give_back: int, data: int, lender: int) -> None:
        self._give_back, self._arguments = give_back and _GIVE_BACK(give_back), (data, lender)

    def __del__(self) -> None:
        if self._give_back:
            self._give_back(*self._arguments)


def dims_of(buffer: Record) -> list[int]:
    return list(words_at(buffer.address + DeviceBuffer.size)[: buffer["rank"]])


def major_to_minor(buffer: Record, order: int) -> Sequence[int]:
    """`order` is an `Order`, or null for row-major."""
    rank = buffer["rank"]
    return words_at(Record(Order, order)["minor_to_major"])[:rank][::-1] if order else range(rank)


def on_host(buffer: Record, address: int, dims: Sequence[int], strides: Sequence[int] = ()) -> Array:
    """The client's memory, as opaque elements of the size of those of a buffer that is not empty."""
    size = buffer["bytes"] // math.prod(dims)
    interface = {"version": 3, "data": (address, False), "shape": tuple(dims), "strides": tuple(strides) or None}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{size}"}))
