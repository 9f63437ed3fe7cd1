"""DLPack for device memory.

NumPy makes and takes the capsules, so their destructors are native code. It is told that the memory is the host's
and holds plain words, and must never be made to read it.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from thunkwright.ir import DType, dtypes
from thunkwright.runtime.arguments import Array
from thunkwright.support import capsules

HOST = (1, 0)
CUDA = 2  # the kind of device
_VERSIONED, _VERSIONED_HEADER = b"dltensor_versioned", 32
_KINDS = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}
_F8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NAMED = {"bf16": 4} | {f"f8{name}": code for code, name in enumerate(_F8, 7)}
_CODES = {
    dtype: (_NAMED.get(dtype.name, _KINDS[dtype.kind]), dtype.bits, 1)
    for dtype in dtypes.BY_NAME.values()
    if dtype.kind in _KINDS and dtype.bits >= 8
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )

    @staticmethod
    def inside(capsule: object) -> "_Tensor":
        name = capsules.name(capsule)
        if name not in (b"dltensor", _VERSIONED):
            raise BufferError("its __dlpack__ gave no unused DLPack capsule")
        return _Tensor.from_address(capsules.address(capsule) + _VERSIONED_HEADER * (name == _VERSIONED))

    def label(self, device: tuple[int, int], dtype: DType) -> None:
        self.device[:] = device
        self.code, self.bits, self.lanes = _CODES[dtype]


def _plain(dtype: DType) -> DType:
    return dtype if dtype.is_complex else dtypes.unsigned(dtype.bits)


def export(
    address: int, dims: tuple[int, ...], dtype: DType, device: tuple[int, int], owner: object, max_version: Any
) -> object:
    """A capsule of a row-major array, which keeps `owner` alive."""
    if dtype not in _CODES:
        raise BufferError(f"DLPack cannot describe {dtype} with one element in each byte")
    interface = {"version": 3, "data": (address, False), "shape": dims, "typestr": _plain(dtype).numpy.str}
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = stand_in.__dlpack__(max_version=max_version) if max_version else stand_in.__dlpack__()
    _Tensor.inside(capsule).label(device, dtype)
    return capsule


def take(capsule: object) -> tuple[Array, DType]:
    """A stand-in that has the address, the dimensions and the strides, and keeps the memory alive; and the type."""
    tensor = _Tensor.inside(capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise BufferError(f"DLPack's type {tensor.code} of {tensor.lanes} x {tensor.bits} bits is not supported")
    device = tuple(tensor.device)
    tensor.label(HOST, _plain(dtype))
    try:
        giver: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
        return np.from_dlpack(giver), dtype
    finally:
        tensor.label(device, dtype)
