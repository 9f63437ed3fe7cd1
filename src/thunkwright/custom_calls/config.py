"""Reads `backend_config`. With XLA's typed FFI it is an MLIR dictionary, such as `{side = 76 : ui8}`."""

import codecs
import re
from typing import Any

from thunkwright.errors import Error, ParseError, Source
from thunkwright.ir import Instr

_STRING = r'"(?:[^"\\]|\\.)*"'
_DICTIONARY = re.compile(rf"\s*\{{\s*(?:\}}|(?:{_STRING}|[\w.$]+)\s*=)")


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
    from thunkwright.text.stablehlo.dictionary import parse_dictionary  # slow to import, and most programs need none

    try:
        return parse_dictionary(Source("backend_config", text), numpy_scalars)
    except Error as error:
        raise ParseError(f"the backend_config of {owner} cannot be read: {error.message}") from None
