"""A custom call as its expansion sees it, and the table of expansions."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Builder, DType, Instr, Shape, ops
from thunkwright.ir.arrays import Array, arrays
from thunkwright.ir.dtypes import F32, S32
from thunkwright.support import provenance

_MLIR_ENTRY = re.compile(r"(\w+) = (true|false|-?\d+) *(?=[:,}])")


class Config:
    """One level of a `backend_config`. As in protobuf's JSON, absent means zero and integers may be quoted."""

    def __init__(self, fields: Any) -> None:
        self.fields: dict[str, Any] = dict(fields)

    @staticmethod
    def parse(text: str) -> Config:
        """From JSON, bare or in a string, or from the integers and flags of an MLIR dictionary."""
        if text.startswith('"'):
            text = codecs.decode(text[1:-1], "unicode_escape")
        if re.match(r'\{\s*["}]', text):
            return Config(json.loads(text))
        return Config((key, json.loads(value)) for key, value in _MLIR_ENTRY.findall(text))

    def section(self, key: str) -> Config:
        """Older dumps have the same fields at the top level."""
        return Config(self.fields.get(key, self.fields))

    def number(self, key: str) -> float:
        return float(self.fields.get(key, 0))

    def text(self, key: str, default: str = "") -> str:
        return str(self.fields.get(key, default))

    def dot(self, key: str) -> ops.Dot:
        numbers = Config(self.fields[key]).fields
        roles = ("lhs_contracting", "rhs_contracting", "lhs_batch", "rhs_batch")
        return ops.Dot(*(tuple(map(int, numbers.get(f"{role}_dimensions", ()))) for role in roles))


class LibraryCall:
    def __init__(self, instr: Instr, target: str) -> None:
        self.instr, self.target = instr, target
        self.b = Builder(instr.parent, instr)
        self.operands = arrays(self.b, instr.operands)
        self.results: Sequence[Shape] = instr.shape.elements if instr.shape.is_tuple else [instr.shape]

    @property
    def config(self) -> Config:
        return Config.parse(self.instr.attributes.get("backend_config", "{}"))

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.target} with {what} cannot be run (in {self.instr.name})")


# Gives the results in order, in any type. Scratch space at the end of the result tuple is left out.
Expansion = Callable[[LibraryCall], Sequence[Array]]
EXPANSIONS: dict[str, Expansion] = provenance.Table()


def expands(*targets: str) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(targets, expansion))
        return expansion

    return register


def accumulator(dtype: DType) -> DType:
    """The type in which the libraries sum products of `dtype`."""
    return dtype if dtype.bits >= 32 else F32 if dtype.is_float else S32


def product(op: ops.Dot | ops.Convolution, x: Array, y: Array) -> Array:
    wide = accumulator(x.dtype)
    if x.dtype is not y.dtype or (x.dtype.is_float and x.dtype.bits <= 8):
        x, y = x.to(wide), y.to(wide)
    return x.build(op, y, shape=Shape(wide))


def scaled(x: Array, factor: complex) -> Array:
    return x if factor == 1 else x * (factor if x.dtype.is_complex else factor.real)


def largest_magnitude(x: Array) -> Array:
    return x.apply(ops.Abs()).reduce(ops.Maximum(), 0, range(x.rank))
