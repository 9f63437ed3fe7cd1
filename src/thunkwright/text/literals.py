"""The values of constants, read and written so that every bit survives."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.ir import dtypes
from thunkwright.ir.dtypes import DType
from thunkwright.ir.literal_text import BARE_MINUS_ZERO, WithBareMinusZero, payload_mask
from thunkwright.ir.ops import Literal
from thunkwright.ir.shapes import Shape
from thunkwright.text.scanner import COMMENT, Scanner

_NUMBER = re.compile(r"[-+]?(?:nan\(0x[0-9a-fA-F]+\)|[\w.]+(?:(?<=[eE])[-+]\d+)?)")
_UP_TO_PARENTHESIS = re.compile(r"[^()]*+")
_COMMENT = re.compile(COMMENT)
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b"{},"))
_LONGEST_IMPLIED = 2**20
_TRUTH = {"true": 1, "false": 0, "1": 1, "0": 0}


def read_literal(scanner: Scanner, shape: Shape) -> Literal:
    start = scanner.skip()
    array = _read_array(scanner, shape)
    return (WithBareMinusZero if BARE_MINUS_ZERO.search(scanner.text, start, scanner.pos) else Literal)(array)


def _read_array(scanner: Scanner, shape: Shape) -> NDArray[Any]:
    start = scanner.skip()
    if not shape.is_array:
        scanner.fail(f"{shape} cannot be a constant", start)
    is_bare = scanner.at("(") if shape.dtype.is_complex else _NUMBER.match(scanner.text, start)
    if is_bare and shape.rank and 0 < shape.size <= _LONGEST_IMPLIED:
        first = _read_array(scanner, Shape(shape.dtype))  # XLA takes a bare number as the first element
        return np.concatenate([first.reshape(1), np.zeros(shape.size - 1, first.dtype)]).reshape(shape.dims)
    if shape.size > 16 and not shape.dtype.is_complex and (array := _read_regular(scanner, shape)) is not None:
        return array
    scanner.pos = start
    numbers: list[re.Match[str]] = []
    _read_nested(scanner, shape, 0, numbers)
    try:
        return _from_words([number[0] for number in numbers], shape.dtype).reshape(shape.dims)
    except ValueError:
        wrong = next(number for number in numbers if not _is_value(number[0], shape.dtype.real))
        scanner.pos = wrong.end()
        scanner.fail(f"{wrong[0][:40]} is not a value of {shape.dtype.real}", wrong.start())


def _read_regular(scanner: Scanner, shape: Shape) -> NDArray[Any] | None:
    """Read a large, faultless constant in bulk. Anything unusual is left to `_read_nested`."""
    body = _COMMENT.sub("", scanner.need(_UP_TO_PARENTHESIS, "values")[0])
    if body.count(",") != shape.size - 1 or not scanner.at(")"):
        return None
    punctuation = b""
    for size in reversed(shape.dims):
        punctuation = b"{" + b",".join([punctuation] * size) + b"}"
    if body.encode(errors="replace").translate(None, _NOT_PUNCTUATION) != punctuation:
        return None
    try:
        return _from_words(body.replace("{", " ").replace("}", " ").split(","), shape.dtype).reshape(shape.dims)
    except ValueError:
        return None


def _read_nested(scanner: Scanner, shape: Shape, depth: int, numbers: list[re.Match[str]]) -> None:
    if depth < shape.rank:
        start, count = scanner.skip(), 0
        scanner.expect("{")
        while not scanner.accept("}"):
            _read_nested(scanner, shape, depth + 1, numbers)
            scanner.accept(",")
            count += 1
        if count != shape.dims[depth]:
            scanner.fail(f"dimension {depth} of {shape} needs {shape.dims[depth]} entries, not {count}", start)
    elif shape.dtype.is_complex:
        scanner.expect("(")
        for closer in ",)":
            numbers.append(scanner.need(_NUMBER, "a number"))
            scanner.expect(closer)
    else:
        numbers.append(scanner.need(_NUMBER, "a number"))


def _is_value(word: str, dtype: DType) -> bool:
    try:
        _from_words([word], dtype)
    except ValueError:
        return False
    return True


def _from_words(words: Sequence[str], dtype: DType) -> NDArray[Any]:
    """Raises ValueError if a word is no number, or does not fit."""
    if dtype.is_complex:
        return _from_words(words, dtype.real).view(dtype.numpy)
    if dtype.is_float:
        return _floats(words, dtype)
    if dtype is dtypes.PRED:
        integers, low, high = [_TRUTH.get(word.strip(), 2) for word in words], 0, 1
    else:
        low = -(1 << dtype.bits - 1) if dtype.kind == "signed" else 0
        integers, high = list(map(int, words)), low + (1 << dtype.bits) - 1
    if dtype is dtypes.U64:  # XLA lets only this type wrap
        integers = [value + 2**64 if -(2**63) <= value < 0 else value for value in integers]
    if integers and not low <= min(integers) <= max(integers) <= high:
        raise ValueError
    return np.array(integers, np.int64 if low else np.uint64).astype(dtype.numpy)


def _floats(words: Sequence[str], dtype: DType) -> NDArray[Any]:
    payloads: dict[int, int] = {}
    try:
        wide = np.array(list(map(float, words)))
    except ValueError:
        payloads = {i: int(word[word.index("(") + 1 : -1], 16) for i, word in enumerate(words) if "nan(" in word}
        wide = np.array([float(word.partition("(")[0]) for word in words])
    with np.errstate(all="ignore"):
        values: NDArray[Any] = wide.astype(dtype.numpy)
        if (np.isfinite(wide) > np.isfinite(values)).any():
            raise ValueError
    for i, payload in payloads.items():
        if not 0 < payload <= (mask := payload_mask(dtype)):
            raise ValueError
        bits = values.view(f"u{dtype.size}")
        bits[i] = int(bits[i]) & ~mask | payload
    return values
