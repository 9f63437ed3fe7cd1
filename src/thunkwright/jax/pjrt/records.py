"""C data from Python: reading the client's structs, and making ours."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from thunkwright.jax.pjrt.api import NamedValue, ValueKind
from thunkwright.runtime.core.language import Struct

_Words = ctypes.c_int64 * (1 << 32)


class Record:
    """The words of a struct at an address, by the names of its fields."""

    def __init__(self, kind: type[Struct], address: int) -> None:
        self.address = address
        self._positions = kind.words
        self._words = words_at(address)

    def __getitem__(self, field: str) -> int:
        return int(self._words[self._positions[field]])

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._words[self._positions[name]] = value

    def bytes(self, field: str) -> bytes:
        """What a pointer points to, whose size is the field of the same name with `_size`."""
        return ctypes.string_at(self[field], self[f"{field}_size"])


def words_at(address: int) -> Any:
    """Indexing it reads and writes memory, and checks no bounds."""
    return _Words.from_address(address)


def object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


class Arena:
    """Makes C data, which lasts as long as the arena does. Its methods give addresses."""

    def __init__(self) -> None:
        self._kept: list[bytearray] = []

    def data(self, contents: bytes) -> int:
        self._kept.append(copy := bytearray(contents or b"\0"))
        return ctypes.addressof(ctypes.c_char.from_buffer(copy))

    def array(self, numbers: Iterable[int], dtype: Any = np.int64) -> int:
        return self.data(np.array(list(numbers), dtype).tobytes())

    def record(self, kind: type[Struct], /, **fields: int) -> Record:
        return Record(kind, self.array(kind.pack(**fields)))

    def sized(self, **strings: str | bytes) -> dict[str, int]:
        """The fields for strings: a pointer and a size for each."""
        fields = {}
        for name, string in strings.items():
            contents = string.encode(errors="replace") if isinstance(string, str) else string
            fields[name], fields[f"{name}_size"] = self.data(contents), len(contents)
        return fields

    def named_value(self, name: str, value: float | str | list[int]) -> list[int]:
        """The words of one."""
        if isinstance(value, list):
            fields = {"kind": ValueKind.INTEGERS, "value": self.array(value), "count": len(value)}
        elif isinstance(value, str):
            fields = {"kind": ValueKind.STRING, "value": self.data(value.encode()), "count": len(value.encode())}
        else:
            fields = {"kind": ValueKind.FLOAT, "value": int(np.float32(value).view(np.uint32)), "count": 1}
        return NamedValue.pack(own_size=NamedValue.size, **self.sized(name=name), **fields)
