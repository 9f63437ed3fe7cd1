"""Tells the input formats apart, and hands each to its parser."""

import os
import re

from thunkwright.errors import Error, LimitError, Location, ParseError, Source
from thunkwright.ir.graph import Module
from thunkwright.text import limits
from thunkwright.text.parser import parse_hlo
from thunkwright.text.scanner import SPACE

# An HLO computation may be named `module` too, but its body starts with an instruction.
_MLIR = re.compile(
    rf'\ufeff?{SPACE}(?:[#!]\w|"\w+\.\w+"|func\.func\b|vhlo\.func_v\d|(?:builtin\.)?module\s*+'
    rf"(?:@|attributes\b|\{{(?!{SPACE}(?:ROOT\s+)?%?[\w.-]+\s*=)))"
)
_VHLO = re.compile(r'(?:^|\{)[ \t]*+(?:vhlo\.func_v\d++\s*+@|"vhlo\.func_v\d++"\s*+\()', re.MULTILINE)
_BYTECODE_MAGIC = b"ML\xefR"
# Field 1 is the module's name and field 2 the entry's. A dump's HloProto wraps the module in a field 1 of its own.
_PROTO = re.compile(rb"(?:\n(?P<length>[\x80-\xff]{0,4}[\x00-\x7f]))?\n[\x00-\xff]\x01?[ -~]*?\x12")


def load(path: str | os.PathLike[str], *, entry: str | None = None) -> Module:
    """Read a file of HLO or StableHLO text, StableHLO bytecode or an HloModuleProto, whatever its extension."""
    return parse(read_text(path), os.fspath(path), entry=entry)


def parse(text: str, name: str = "<text>", *, entry: str | None = None) -> Module:
    """Read HLO or StableHLO text, checking only its syntax. Errors call the text `name`.

    `entry` names the function or computation to run, in place of the text's own entry.
    """
    if not isinstance(text, str):
        remedy = "use thunkwright.load to read a file"
        raise Error(f"parse takes text, not {type(text).__name__}", cause="argument", remedy=remedy)
    if not isinstance(entry, str | None):
        raise Error(f"entry is a name, not {type(entry).__name__}", cause="argument")
    _check_size(len(text), name)
    source = Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    if not source.text or source.text.isspace():
        raise ParseError("the text is empty", location=Location(source, 0), remedy="give HLO or StableHLO text")
    if is_stablehlo(source.text):
        from thunkwright.text.stablehlo import parse_stablehlo  # large, and HLO does not need it

        if "vhlo.func_v" in source.text and _VHLO.search(source.text):
            source = Source(name, _translate("VHLO text", source.text, name))
        return parse_stablehlo(source, entry and entry.removeprefix("@"))
    return parse_hlo(source, entry and entry.removeprefix("%"))


def is_stablehlo(text: str) -> bool:
    return bool(_MLIR.match(text))


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of the program in a file."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"load takes a path, not {type(path).__name__}", cause="argument")
    name = os.fspath(path)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            _check_size(size, name)
            data = file.read(size or limits.TEXT_SIZE + 1)  # a pipe has no size, and may have no end
    except (OSError, ValueError) as error:
        remedy = "use thunkwright.parse for text" if "\n" in name else ""
        reason = getattr(error, "strerror", error)
        raise Error(f"cannot read {name[:200]}: {reason}", cause="file", remedy=remedy) from None
    return decode(data, name)


def decode(data: bytes, name: str) -> str:
    """The text of the program that a file's bytes hold."""
    _check_size(len(data), name)
    if data.startswith(_BYTECODE_MAGIC):
        return _translate("StableHLO bytecode", data, name)
    if proto := _PROTO.match(data):
        if varint := proto["length"]:
            data = data[proto.end("length") :][: sum((byte & 0x7F) << 7 * i for i, byte in enumerate(varint))]
        return _translate("an HloModuleProto", data, name)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        read = Source(name, data[: error.start].decode())
        remedy = "save it as UTF-8, and check that it is not compressed or cut off"
        raise ParseError("this is not UTF-8 text", location=Location(read, len(read.text)), remedy=remedy) from None


def _check_size(size: int, name: str) -> None:
    if size > limits.TEXT_SIZE:
        remedy = "pass large constants as parameters"
        raise LimitError(f"{name} has {size} characters, over the limit of {limits.TEXT_SIZE}", remedy=remedy)


def _translate(kind: str, data: bytes | str, name: str) -> str:
    try:
        from thunkwright.text import binary  # it imports JAX, which is optional
    except ImportError:
        remedy = "pip install '.[jax]' in the checkout"
        raise Error(f"{name} is {kind}, and reading that needs JAX", cause="dependency", remedy=remedy) from None
    try:
        if isinstance(data, str):
            return binary.unversioned_text(data)
        return binary.stablehlo_text(data) if data.startswith(_BYTECODE_MAGIC) else binary.hlo_text(data)
    except Exception as error:  # jaxlib has no one class for its errors
        remedy = "check that the file is whole, and that JAX is as new as what wrote it"
        raise ParseError(f"{name} starts like {kind}, but JAX cannot read it: {error}", remedy=remedy) from None
