"""How the fields of ops are spelled. A field's type picks its syntax, unless its name has one of its own."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

from thunkwright.ir import ops
from thunkwright.ir.groups import IdGroups
from thunkwright.text.scanner import Scanner

_TRUTH = re.compile(r"(true|false)\b")
_FLOAT = re.compile(r"-?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf|nan)")
_LABELS = re.compile(r"([0-9bf]+)_([0-9io]+)->([0-9bf]+)")
_GRID = re.compile(r"-?[0-9]{1,19}(?:[_x]-?[0-9]{1,19})*+(?!\w)")
_MESH_DEVICES = re.compile(r",\s*device_ids=\([^{}\n]*\{[^{}\n]*\}")
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))")
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
_WINDOW_KEYS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


class Syntax(NamedTuple):
    read: Callable[[Scanner], Any]
    write: Callable[[Any], str]


class Field(NamedTuple):
    syntax: Syntax | None  # None for computations, whose names only the parser and the printer know
    default: Any
    is_list: bool

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING


def _write_grid(rows: Iterable[Iterable[int]]) -> str:
    return "x".join("_".join(str(int(number)) for number in row) for row in rows)


def _read_grid(scanner: Scanner, lengths: tuple[int, ...], example: str) -> list[list[int]]:
    found = scanner.need(_GRID, f"a value such as {example}")
    rows = [list(map(int, row.split("_"))) for row in found[0].split("x")]
    if any(len(row) not in lengths for row in rows):
        scanner.fail(f"expected a value such as {example}", found.start())
    return rows


def _read_padding(scanner: Scanner) -> tuple[tuple[int, ...], ...]:
    return tuple((*row, 0)[:3] for row in _read_grid(scanner, (2, 3), "0_0x1_1_2"))


def _write_padding(padding: tuple[tuple[int, ...], ...]) -> str:
    return _write_grid(padding if any(gap for _, _, gap in padding) else [row[:2] for row in padding])


def _read_window(scanner: Scanner) -> ops.Window:
    scanner.expect("{")
    dims: list[dict[str, Any]] = []
    opening = scanner.pos - 1
    while not scanner.accept("}"):
        start = scanner.skip()
        if (key := scanner.name("a part of the window, or '}'")) not in _WINDOW_KEYS:
            scanner.fail(f"a window has no {key}", start, f"use {', '.join(_WINDOW_KEYS)}")
        scanner.expect("=")
        names = _WINDOW_KEYS[key]
        rows = _read_grid(scanner, (len(names),), "0_0x1_1" if key == "pad" else "2x2")
        dims = dims or [{} for _ in rows]
        if len(rows) != len(dims):
            scanner.fail(f"{key} has {len(rows)} dimensions, but the window has {len(dims)}", start)
        for dim, row in zip(dims, rows, strict=True):
            dim.update(zip(names, map(bool, row) if key == "rhs_reversal" else row, strict=True))
    if dims and "size" not in dims[0]:
        scanner.fail("this window has no size", opening, "add one, such as size=2x2")
    return tuple(ops.WindowDim(**dim) for dim in dims)


def _write_window(window: ops.Window) -> str:
    parts = []
    for key, names in _WINDOW_KEYS.items():
        rows = [[getattr(dim, name) for name in names] for dim in window]
        usual = [ops.WindowDim._field_defaults.get(name) for name in names]
        if any(row != usual for row in rows):
            parts.append(f"{key}={_write_grid(rows)}")
    return f"{{{' '.join(parts)}}}"


def _label_order(roles: str, rank: int) -> str:
    return roles + "0123456789"[: rank - 2]


def _read_labels(scanner: Scanner) -> ops.ConvLabels:
    found = scanner.need(_LABELS, "labels such as b01f_01io->b01f")
    places = []
    for labels, roles in zip(found.groups(), ("bf", "oi", "bf"), strict=True):
        order = _label_order(roles, len(labels))
        if sorted(labels) != sorted(order):
            scanner.fail(f"{labels} does not have each of {order} once", found.start())
        places.append(tuple(map(labels.index, order)))
    return ops.ConvLabels(*places)


def _write_labels(labels: ops.ConvLabels) -> str:
    return "{}_{}->{}".format(
        *(
            "".join(label for _, label in sorted(zip(places, _label_order(roles, len(places)), strict=True)))
            for places, roles in zip(labels, ("bf", "oi", "bf"), strict=True)
        )
    )


def _read_bounds(scanner: Scanner) -> tuple[int, int, int]:
    scanner.expect("[")
    start = scanner.integer()
    scanner.expect(":")
    bounds = start, scanner.integer(), scanner.integer() if scanner.accept(":") else 1
    scanner.expect("]")
    return bounds


def _write_slice(bounds: tuple[tuple[int, int, int], ...]) -> str:
    return "{" + ", ".join(f"[{a}:{b}]" if step == 1 else f"[{a}:{b}:{step}]" for a, b, step in bounds) + "}"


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


def _write_string(text: str) -> str:
    return '"' + _NEEDS_ESCAPE.sub(lambda found: b"\\%03o" % found[0][0], text.encode()).decode() + '"'


def _read_groups(scanner: Scanner) -> IdGroups:
    text = scanner.raw_value()
    if text.endswith("]") and (rest := scanner.match(_MESH_DEVICES)):
        text += rest[0]
    return IdGroups(text)


_DIMS = Syntax(lambda scanner: scanner.listed(scanner.integer), lambda dims: "{" + ",".join(map(str, dims)) + "}")
_BY_TYPE = {
    "int": Syntax(Scanner.integer, str),
    "float": Syntax(lambda scanner: float(scanner.need(_FLOAT, "a number")[0]), str),
    "bool": Syntax(lambda scanner: scanner.need(_TRUTH, "true or false")[0] == "true", lambda x: str(x).lower()),
    "str": Syntax(Scanner.name, str),
    "Dims": _DIMS,
    "IdGroups": Syntax(_read_groups, lambda groups: groups.text),
    "tuple[int, ...]": _DIMS,
}
_BY_NAME = {
    "custom_call_target": Syntax(_read_string, _write_string),
    "dim_labels": Syntax(_read_labels, _write_labels),
    "padding": Syntax(_read_padding, _write_padding),
    "slice": Syntax(lambda scanner: scanner.listed(lambda: _read_bounds(scanner)), _write_slice),
    "window": Syntax(_read_window, _write_window),
}
# These stand between the parentheses, or are spelled in a way that the parser and the printer see to themselves.
_NOT_ATTRIBUTES = {
    ops.Parameter: ("number",),
    ops.Constant: ("literal",),
    ops.ElidedConstant: ("identity",),
    ops.Compare: ("total_order",),
    ops.Update: ("started",),
    ops.Done: ("started",),
    ops.Uninterpreted: ("name", "roles", "callees"),
}

# The attributes that name computations, whatever the op, and whether each holds a list.
CALLEE_ROLES = {
    "to_apply": False, "calls": False, "condition": False, "body": False, "select": False, "scatter": False,
    "true_computation": False, "false_computation": False, "branch_computations": True, "called_computations": True,
}  # fmt: skip


def _fields_of(cls: type[ops.Op]) -> dict[str, Field]:
    """The fields of an op class that are written as `name=value`."""
    fields = {}
    for field in dataclasses.fields(cls):
        if field.name not in _NOT_ATTRIBUTES.get(cls, ()):
            kind = field.type.__name__ if type(field.type) is type else str(field.type)
            syntax = None if field.name in cls.callee_fields else _BY_NAME.get(field.name) or _BY_TYPE[kind]
            fields[field.name] = Field(syntax, field.default, kind.startswith("tuple"))
    return fields


fields_of = cast(Callable[[type[ops.Op]], dict[str, Field]], functools.cache(_fields_of))
