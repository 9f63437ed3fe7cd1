"""Element types. Each exists once, so compare them with `is`."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from thunkwright.errors import UnsupportedError

Kind = Literal["pred", "signed", "unsigned", "float", "complex", "token", "tuple", "opaque"]

BY_NAME: dict[str, "DType"] = {}
_BY_NUMPY: dict[np.dtype[Any], "DType"] = {}


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class DType:
    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]

    @property
    def size(self) -> int:
        """Bytes in memory. Types below 8 bits take one."""
        return (self.bits + 7) // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def real(self) -> "DType":
        """The type of a complex number's parts; any other type is its own."""
        return BY_NAME[f"f{self.bits // 2}"] if self.is_complex else self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


def _define(name: str, kind: Kind, bits: int, scalar: Any) -> DType:
    dtype = BY_NAME[name] = DType(name, kind, bits, np.dtype(scalar))
    _BY_NUMPY.setdefault(dtype.numpy, dtype)
    return dtype


def from_numpy(dtype: Any) -> DType:
    return _BY_NUMPY[np.dtype(dtype)]


def signed(bits: int) -> DType:
    return BY_NAME[f"s{bits}"]


def unsigned(bits: int) -> DType:
    if f"u{bits}" not in BY_NAME:
        raise UnsupportedError(f"this needs an integer type of {bits} bits, and there is none")
    return BY_NAME[f"u{bits}"]


PRED = _define("pred", "pred", 8, np.bool_)
S2 = _define("s2", "signed", 2, ml_dtypes.int2)
S4 = _define("s4", "signed", 4, ml_dtypes.int4)
S8 = _define("s8", "signed", 8, np.int8)
S16 = _define("s16", "signed", 16, np.int16)
S32 = _define("s32", "signed", 32, np.int32)
S64 = _define("s64", "signed", 64, np.int64)
U2 = _define("u2", "unsigned", 2, ml_dtypes.uint2)
U4 = _define("u4", "unsigned", 4, ml_dtypes.uint4)
U8 = _define("u8", "unsigned", 8, np.uint8)
U16 = _define("u16", "unsigned", 16, np.uint16)
U32 = _define("u32", "unsigned", 32, np.uint32)
U64 = _define("u64", "unsigned", 64, np.uint64)
F4E2M1FN = _define("f4e2m1fn", "float", 4, ml_dtypes.float4_e2m1fn)
F6E2M3FN = _define("f6e2m3fn", "float", 6, ml_dtypes.float6_e2m3fn)
F6E3M2FN = _define("f6e3m2fn", "float", 6, ml_dtypes.float6_e3m2fn)
F8E3M4 = _define("f8e3m4", "float", 8, ml_dtypes.float8_e3m4)
F8E4M3 = _define("f8e4m3", "float", 8, ml_dtypes.float8_e4m3)
F8E4M3FN = _define("f8e4m3fn", "float", 8, ml_dtypes.float8_e4m3fn)
F8E4M3FNUZ = _define("f8e4m3fnuz", "float", 8, ml_dtypes.float8_e4m3fnuz)
F8E4M3B11FNUZ = _define("f8e4m3b11fnuz", "float", 8, ml_dtypes.float8_e4m3b11fnuz)
F8E5M2 = _define("f8e5m2", "float", 8, ml_dtypes.float8_e5m2)
F8E5M2FNUZ = _define("f8e5m2fnuz", "float", 8, ml_dtypes.float8_e5m2fnuz)
F8E8M0FNU = _define("f8e8m0fnu", "float", 8, ml_dtypes.float8_e8m0fnu)
F16 = _define("f16", "float", 16, np.float16)
BF16 = _define("bf16", "float", 16, ml_dtypes.bfloat16)
F32 = _define("f32", "float", 32, np.float32)
F64 = _define("f64", "float", 64, np.float64)
C64 = _define("c64", "complex", 64, np.complex64)
C128 = _define("c128", "complex", 128, np.complex128)
TOKEN = _define("token", "token", 0, np.bool_)  # crosses the API as an empty bool array
OPAQUE = _define("opaque", "opaque", 64, np.uint64)
TUPLE = _define("tuple", "tuple", 0, np.void)
