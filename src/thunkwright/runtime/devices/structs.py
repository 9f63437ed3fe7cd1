"""A struct that Python owns and native code uses."""

import ctypes

import numpy as np

from thunkwright.runtime.core.language import WORD, Struct
from thunkwright.runtime.host import address_of, aligned_zeros


class OwnedStruct:
    def __init__(self, kind: type[Struct], /, **fields: int) -> None:
        self._positions = kind.words
        self._words = aligned_zeros(kind.size).view(np.int64)
        self.address = address_of(self._words)
        self.set(**fields)

    def __getitem__(self, field: str) -> int:
        return int(self._words[self._positions[field]])

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._words[self._positions[name]] = ctypes.c_int64(value).value  # MPI's handles come unsigned


def read(kind: type[Struct], address: int, field: str) -> int:
    """A field of any struct."""
    return ctypes.c_int64.from_address(address + kind.words[field] * WORD).value
