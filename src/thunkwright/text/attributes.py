"""Reads the fields of ops, in each syntax of `ir.spelling`."""

import re
from collections.abc import Callable
from typing import Any

from thunkwright.ir import ops
from thunkwright.ir.groups import IdGroups
from thunkwright.ir.spelling import WINDOW_KEYS, label_order
from thunkwright.text.scanner import Scanner

_TRUTH = re.compile(r"(true|false)\b")
_FLOAT = re.compile(r"-?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf|nan)")
_LABELS = re.compile(r"([0-9bf]+)_([0-9io]+)->([0-9bf]+)")
_GRID = re.compile(r"-?[0-9]{1,19}(?:[_x]-?[0-9]{1,19})*+(?!\w)")
_MESH_DEVICES = re.compile(r",\s*device_ids=\([^{}\n]*\{[^{}\n]*\}")
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))")


def _read_grid(scanner: Scanner, lengths: tuple[int, ...], example: str) -> list[list[int]]:
    found = scanner.need(_GRID, f"a value such as {example}")
    rows = [list(map(int, row.split("_"))) for row in found[0].split("x")]
    if any(len(row) not in lengths for row in rows):
        scanner.fail(f"expected a value such as {example}", found.start())
    return rows


def _read_padding(scanner: Scanner) -> tuple[tuple[int, ...], ...]:
    return tuple((*row, 0)[:3] for row in _read_grid(scanner, (2, 3), "0_0x1_1_2"))


def _read_window(scanner: Scanner) -> ops.Window:
    scanner.expect("{")
    dims: list[dict[str, Any]] = []
    opening = scanner.pos - 1
    while not scanner.accept("}"):
        start = scanner.skip()
        if (key := scanner.name("a part of the window, or '}'")) not in WINDOW_KEYS:
            scanner.fail(f"a window has no {key}", start, f"use {', '.join(WINDOW_KEYS)}")
        scanner.expect("=")
        names = WINDOW_KEYS[key]
        rows = _read_grid(scanner, (len(names),), "0_0x1_1" if key == "pad" else "2x2")
        dims = dims or [{} for _ in rows]
        if len(rows) != len(dims):
            scanner.fail(f"{key} has {len(rows)} dimensions, but the window has {len(dims)}", start)
        for dim, row in zip(dims, rows, strict=True):
            dim.update(zip(names, map(bool, row) if key == "rhs_reversal" else row, strict=True))
    if dims and "size" not in dims[0]:
        scanner.fail("this window has no size", opening, "add one, such as size=2x2")
    return tuple(ops.WindowDim(**dim) for dim in dims)


def _read_labels(scanner: Scanner) -> ops.ConvLabels:
    found = scanner.need(_LABELS, "labels such as b01f_01io->b01f")
    places = []
    for labels, roles in zip(found.groups(), ("bf", "oi", "bf"), strict=True):
        order = label_order(roles, len(labels))
        if sorted(labels) != sorted(order):
            scanner.fail(f"{labels} does not have each of {order} once", found.start())
        places.append(tuple(map(labels.index, order)))
    return ops.ConvLabels(*places)


def _read_bounds(scanner: Scanner) -> tuple[int, int, int]:
    scanner.expect("[")
    start = scanner.integer()
    scanner.expect(":")
    bounds = start, scanner.integer(), scanner.integer() if scanner.accept(":") else 1
    scanner.expect("]")
    return bounds


def _unescape(found: re.Match[bytes]) -> bytes:
    octal, hexadecimal, letter = found.groups()
    if letter:
        return letter.translate(bytes.maketrans(b"abfnrtv", b"\a\b\f\n\r\t\v"))
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])


def unescaped(quoted: str) -> bytes:
    return _ESCAPE.sub(_unescape, quoted[1:-1].encode())


def _read_string(scanner: Scanner) -> str:
    start = scanner.skip()
    try:
        return unescaped(scanner.string()).decode()
    except UnicodeError:
        scanner.fail("this string is not UTF-8", start)


def _read_groups(scanner: Scanner) -> IdGroups:
    text = scanner.raw_value()
    if text.endswith("]") and (rest := scanner.match(_MESH_DEVICES)):
        text += rest[0]
    return IdGroups(text)


def _read_dims(scanner: Scanner) -> tuple[int, ...]:
    return scanner.listed(scanner.integer)


READERS: dict[str, Callable[[Scanner], Any]] = {
    "int": Scanner.integer,
    "float": lambda scanner: float(scanner.need(_FLOAT, "a number")[0]),
    "bool": lambda scanner: scanner.need(_TRUTH, "true or false")[0] == "true",
    "str": Scanner.name,
    "Dims": _read_dims,
    "IdGroups": _read_groups,
    "tuple[int, ...]": _read_dims,
    "custom_call_target": _read_string,
    "dim_labels": _read_labels,
    "padding": _read_padding,
    "slice": lambda scanner: scanner.listed(lambda: _read_bounds(scanner)),
    "window": _read_window,
}
