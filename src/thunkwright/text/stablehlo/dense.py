"""The values of `dense<...>` constants."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.errors import Location, ParseError
from thunkwright.ir import DType, Shape, dtypes

_COMMENT = re.compile(r"//[^\n]*")
_ELEMENT = re.compile(r"[^][(),\s]+")
_PUNCTUATION = str.maketrans("[](),", "     ")
_NOT_IN_A_NUMBER = re.compile(r"[^][(),\s\da-fA-Fx.+-]", re.ASCII)
_TRUTH = {"true": True, "false": False, "1": True, "0": False, "-1": True}
_MOST_INTEGERS = 1 << 20  # in a list of dimensions or devices, which one repeated value could make endless


@dataclass(frozen=True)
class Dense:
    """A constant whose text is only converted if the program uses it."""

    shape: Shape
    location: Location  # of what stands between the angle brackets
    is_resource: bool = False

    @property
    def text(self) -> str:
        return _text_of(self.location)

    @cached_property
    def array(self) -> NDArray[Any]:
        """The elements, or one scalar if a single value stands for them all."""
        text = self.text.strip()
        if text.startswith('"'):
            return self.from_hex(self.location)
        if "//" in text:
            text = _COMMENT.sub("", text).strip()
        dims = self.shape.dims if text[:1] in ("[", "") else ()
        if text or self.shape.size:
            self._check_brackets(text, dims)
        return self._convert(text).reshape(dims)

    def integers(self) -> tuple[int, ...]:
        if self.is_resource or self.shape.dtype.kind not in ("pred", "signed", "unsigned"):
            raise ParseError(f"expected integers, found {self.shape}", location=self.location)
        if self.shape.size > _MOST_INTEGERS:
            raise ParseError(f"{self.shape} is too long for a list of sizes", location=self.location)
        return tuple(map(int, np.broadcast_to(self.array, self.shape.dims).reshape(-1).tolist()))

    def from_hex(self, string: Location, header_bytes: int = 0) -> NDArray[Any]:
        text, dtype, count = _text_of(string).strip(), self.shape.dtype, self.shape.size
        try:
            data = np.frombuffer(bytes.fromhex(text.removeprefix('"0x').removesuffix('"')), np.uint8)[header_bytes:]
        except ValueError:
            raise ParseError('expected "0x" and pairs of hexadecimal digits', location=string) from None
        if dtype is dtypes.PRED:
            is_splat = len(data) == 1 and data[0] in (0, 1, 255)
            if len(data) == (count + 7) // 8 and not is_splat:  # older MLIR packs eight to a byte
                data = np.unpackbits(data, count=count, bitorder="little")
            data = np.minimum(data, 1)
        elif dtype.bits < 8:
            data = data & np.uint8(2**dtype.bits - 1)
        if len(data) not in (count * dtype.size, dtype.size):
            raise ParseError(f"{self.shape} takes {self.shape.bytes} bytes, not {len(data)}", location=string)
        return data.view(dtype.numpy).reshape(self.shape.dims if len(data) == count * dtype.size else ())

    def _check_brackets(self, text: str, dims: Sequence[int]) -> None:
        """Compare the text's punctuation with what an array of `dims` has."""
        found = "".join(_ELEMENT.sub("x", text).split())
        wanted = "(x,x)" if self.shape.dtype.is_complex else "x"
        for size in reversed(dims):
            wanted = f"[{','.join([wanted] * size)}]" if len(wanted) * size <= len(found) else "?" * (len(found) + 1)
        if found != wanted:
            raise ParseError(f"these values do not have the shape {self.shape}", location=self.location)

    def _convert(self, text: str) -> NDArray[Any]:
        dtype, words = self.shape.dtype, text.translate(_PUNCTUATION).split()
        try:
            return _elements(words, dtype.real, text).view(dtype.numpy)
        except (ValueError, KeyError, OverflowError):
            pass
        for found in _ELEMENT.finditer(_COMMENT.sub(lambda comment: " " * len(comment[0]), self.text)):
            try:
                _elements([found[0]], dtype.real, found[0])
            except (ValueError, KeyError, OverflowError):
                location = Location(self.location.source, self.location.offset + found.start(), len(found[0]))
                raise ParseError(f"{found[0][:40]} is not a value of type {dtype}", location=location) from None
        raise ParseError(f"these are not values of type {dtype}", location=self.location)


def _text_of(location: Location) -> str:
    return location.source.text[location.offset : location.offset + location.length]


def _elements(words: list[str], dtype: DType, text: str) -> NDArray[Any]:
    if dtype is dtypes.PRED:
        return np.array([_TRUTH[word] for word in words], np.bool_)
    if _NOT_IN_A_NUMBER.search(text):  # Python would take `nan` and `1_0`
        raise ValueError
    if dtype.is_integer:
        values = [int(word, 16 if "x" in word else 10) for word in words]
        return _from_bits(values, dtype, least=-(2 ** (dtype.bits - 1)) if dtype.kind == "signed" else 0)
    with np.errstate(all="ignore"):
        array = np.array([0.0 if "x" in word else float(word) for word in words]).astype(dtype.numpy)
    if "x" in text:
        patterns = {place: int(word, 16) for place, word in enumerate(words) if "x" in word}
        array[list(patterns)] = _from_bits(list(patterns.values()), dtype, least=0)
    return array


def _from_bits(values: list[int], dtype: DType, least: int) -> NDArray[Any]:
    """MLIR's integers have no sign, so 255 and -1 are the same i8."""
    mask = 2**dtype.bits - 1
    if values and (min(values) < least or max(values) > mask):
        raise OverflowError
    return np.array([value & mask for value in values], f"u{dtype.size}").view(dtype.numpy)
