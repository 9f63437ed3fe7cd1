"""Reads `backend_config`. With XLA's typed FFI it is an MLIR dictionary, such as `{side = 76 : ui8}`."""

import codecs
import re
import struct
from typing import Any

import numpy as np

from thunkwright.errors import ParseError
from thunkwright.ir import Instr

_STRING = r'"(?:[^"\\]|\\.)*"'
_DICTIONARY = re.compile(rf"\s*\{{\s*(?:\}}|(?:{_STRING}|[\w.$]+)\s*=)")
_TOKEN = re.compile(rf"{_STRING}|[\w.$+-]+|\S")
_FLOAT_CODES = {"f16": ">e", "f32": ">f", "f64": ">d"}
_MAX_DEPTH = 64


def config_bytes(instr: Instr) -> bytes:
    """The configuration as the target sees it, without the quotes and escapes of HLO text."""
    text = instr.attributes.get("backend_config", "")
    try:
        return codecs.escape_decode(text[1:-1].encode())[0] if text.startswith('"') else text.encode()
    except ValueError as error:
        raise ParseError(f"the backend_config of {instr.name} cannot be read: {error}") from None


def read_config(instr: Instr) -> dict[str, Any]:
    """A dictionary's entries. Any other configuration is one entry, `backend_config`, of bytes."""
    return parse_config(config_bytes(instr), instr.name)


def parse_config(raw: bytes, owner: str, numpy_scalars: bool = False) -> dict[str, Any]:
    """`owner` is the name of the instruction. With `numpy_scalars`, numbers keep their types."""
    text = raw.decode(errors="replace")
    if not _DICTIONARY.match(text):
        return {"backend_config": raw} if raw else {}
    try:
        entries: dict[str, Any] = _Reader(text, numpy_scalars).value(0)
    except (ValueError, TypeError, OverflowError, struct.error) as error:
        raise ParseError(f"the backend_config of {owner} cannot be read: {error}") from None
    return entries


class _Reader:
    def __init__(self, text: str, numpy_scalars: bool) -> None:
        self._tokens, self._numpy_scalars = _TOKEN.findall(text)[::-1], numpy_scalars

    def value(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"it nests more than {_MAX_DEPTH} deep")
        token = self._take()
        if token == "{":
            return dict(self._entry(depth) for _ in self._until("}"))
        if token == "[":
            return [self.value(depth + 1) for _ in self._until("]")]
        if token == "array":
            self._expect("<")
            element = self._take()
            self._accept(":")
            return np.array([_scalar(self._take(), element) for _ in self._until(">")], _numpy_type(element))
        if token == "dense":
            return self._dense(depth)
        scalar = _scalar(token, type_name := self._take() if self._accept(":") else "")
        return _numpy_type(type_name).type(scalar) if type_name and self._numpy_scalars else scalar

    def _entry(self, depth: int) -> tuple[str, Any]:
        key = self._take()
        self._expect("=")
        return _unquoted(key) if key.startswith('"') else key, self.value(depth + 1)

    def _dense(self, depth: int) -> Any:
        self._expect("<")
        values = [self.value(depth + 1) for _ in self._until(">")]
        self._expect(":", "tensor", "<")
        *dims, element = self._take().split("x")
        self._expect(">")
        shape, dtype = tuple(map(int, dims)), _numpy_type(element)
        if values and isinstance(values[0], str):
            return np.frombuffer(bytes.fromhex(values[0].removeprefix("0x")), dtype).reshape(shape)
        return np.broadcast_to(np.array(values[0], dtype), shape) if values else np.zeros(shape, dtype)

    def _until(self, closer: str) -> Any:
        """Yields before each item of a list."""
        while not self._accept(closer):
            yield
            if self._tokens[-1:] != [closer]:
                self._expect(",")

    def _take(self) -> str:
        if not self._tokens:
            raise ValueError("it ends too soon")
        return str(self._tokens.pop())

    def _accept(self, token: str) -> bool:
        return self._tokens[-1:] == [token] and bool(self._take())

    def _expect(self, *tokens: str) -> None:
        for token in tokens:
            if (found := self._take()) != token:
                raise ValueError(f"expected {token!r}, found {found!r}")


def _scalar(token: str, type_name: str) -> Any:
    if token.startswith('"'):
        return _unquoted(token)
    if token in ("true", "false"):
        return token == "true"
    if token.startswith("0x") and type_name in _FLOAT_CODES:  # how MLIR spells infinities and NaN
        return struct.unpack(_FLOAT_CODES[type_name], bytes.fromhex(token[2:]))[0]
    return float(token) if "." in token or type_name.startswith(("f", "bf")) else int(token, 0)


def _unquoted(token: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if match[1] else {b"n": b"\n", b"t": b"\t"}.get(match[2], match[2])

    return re.sub(rb"\\(?:([0-9A-Fa-f]{2})|(.))", unescape, token[1:-1].encode()).decode(errors="surrogateescape")


def _numpy_type(name: str) -> np.dtype[Any]:
    """From MLIR's names, such as i64, ui8 and f32."""
    return np.dtype("bool" if name == "i1" else re.sub(r"^(u?)s?i", r"\1int", name).replace("f", "float"))
