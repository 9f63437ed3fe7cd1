"""Arrays that stay on a device between calls."""

import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from thunkwright.backends.gpu.runtime import dlpack
from thunkwright.backends.gpu.runtime.device import Gpu, find_gpu
from thunkwright.backends.gpu.runtime.pool import Block
from thunkwright.backends.gpu.vendor.base import ALIGNMENT
from thunkwright.errors import ArgumentError
from thunkwright.ir import Shape, dtypes
from thunkwright.runtime.arguments import Array


class DeviceArray:
    """A row-major array on a GPU. `numpy.asarray` copies it to the host, and DLPack shares it with other libraries."""

    __slots__ = ("_block", "_gpu", "dtype", "shape")

    def __init__(self, gpu: Gpu, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._gpu, self.shape, self.dtype = gpu, shape, dtype
        self._block: Block | None = block

    @property
    def address(self) -> int:
        """Of its first element, on the device."""
        return block_of(self).address

    def block_until_ready(self) -> "DeviceArray":
        """Wait until the device has computed it."""
        self._gpu.wait()
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU can only reach the host as a copy")
        array = np.empty(self.shape, self.dtype)
        with self._gpu.in_use():
            self._gpu.driver.download(array, self.address, self._gpu.main)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._gpu.driver.dlpack_device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        """It waits for the device, so the consumer may use any stream."""
        device, dtype = self.__dlpack_device__(), dtypes.from_numpy(self.dtype)
        if dl_device is not None and tuple(dl_device) != device:
            if tuple(dl_device) != dlpack.HOST or copy is False:
                raise BufferError(f"the array is on {self._gpu.driver.name}, and can only be copied to the host")
            array = np.asarray(self)
            return dlpack.export(array.ctypes.data, self.shape, dtype, dlpack.HOST, array, max_version)
        block = block_of(self.__deepcopy__(None) if copy else self)
        self.block_until_ready()
        block.is_exported = True
        return dlpack.export(block.address, self.shape, dtype, device, block, max_version)

    def __deepcopy__(self, memo: object = None) -> "DeviceArray":
        with self._gpu.in_use():
            return DeviceArray(self._gpu, self._gpu.duplicate(block_of(self)), self.shape, self.dtype)

    __copy__ = __deepcopy__

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __repr__(self) -> str:
        place = f"on {self._gpu.backend}:{self._gpu.number}" if self._block else "given up"
        return f"<DeviceArray {Shape(dtypes.from_numpy(self.dtype), self.shape)} {place}>"


def block_of(array: DeviceArray) -> Block:
    if array._block is None:
        raise ArgumentError(
            "this array was donated to an earlier call, or only lent to a handler",
            remedy="use that call's results, or keep a copy",
        )
    return array._block


def give_up(array: DeviceArray) -> None:
    array._block = None


def home_of(value: object, like: Gpu) -> Gpu | None:
    """The device that holds `value`, if that is of the same backend as `like`."""
    if isinstance(value, DeviceArray):
        return value._gpu if value._gpu.backend == like.backend else None
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    try:
        kind, number = value.__dlpack_device__()
    except BufferError:  # it is spread over several devices
        return None
    return find_gpu(like.backend, number) if kind == like.driver.dlpack_device[0] else None


def borrow(value: Any, home: Gpu) -> DeviceArray:
    """An array of `home` as one of ours, with the same memory if its layout allows.

    The lender may write or free that memory at any time, so the borrower has to wait for the device before it returns.
    """
    if isinstance(value, DeviceArray):
        return value
    stand_in, dtype = dlpack.take(value.__dlpack__(stream=home.main))
    address, (low, high) = stand_in.ctypes.data, byte_bounds(stand_in)
    with home.in_use():
        if stand_in.flags.c_contiguous:
            block = Block(address, stand_in.nbytes, stand_in)
            if address % ALIGNMENT or not block.size:
                block = home.duplicate(block)
        else:
            span = np.empty(high - low, np.uint8)
            home.driver.download(span, low, home.main)
            block = home.upload(np.ndarray(stand_in.shape, stand_in.dtype, span, address - low, stand_in.strides))
        if block.is_ours_alone:
            home.driver.synchronize(home.main)
    return DeviceArray(home, block, stand_in.shape, dtype.numpy)


def place(value: Any, gpu: Gpu) -> Any:
    """An array on `gpu` for each in `value`, which may be nested tuples."""
    if isinstance(value, tuple):
        return tuple(place(element, gpu) for element in value)
    try:
        if home := home_of(value, gpu):
            value = borrow(value, home)
            if home is gpu:
                return value if block_of(value).owner is gpu.pool else value.__deepcopy__().block_until_ready()
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
        array = array.astype(array.dtype.newbyteorder(sys.byteorder)) if not array.dtype.isnative else array
        dtypes.from_numpy(array.dtype)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        problem = f"no element type is like {error}" if isinstance(error, KeyError) else error
        raise ArgumentError(f"this {type(value).__name__} cannot be put on a device: {problem}") from None
    with gpu.in_use():
        return DeviceArray(gpu, gpu.upload(array), array.shape, array.dtype)
