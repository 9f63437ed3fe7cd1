"""How the fields of ops are written. A field's type picks its syntax, unless its name has one of its own."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

from thunkwright.ir import ops

_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
WINDOW_KEYS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


class Field(NamedTuple):
    syntax: str | None  # a key of `WRITERS`. None for computations, whose names only the parser and the printer know
    default: Any
    is_list: bool

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING


def _write_grid(rows: Iterable[Iterable[int]]) -> str:
    return "x".join("_".join(str(int(number)) for number in row) for row in rows)


def _write_padding(padding: tuple[tuple[int, ...], ...]) -> str:
    return _write_grid(padding if any(gap for _, _, gap in padding) else [row[:2] for row in padding])


def _write_window(window: ops.Window) -> str:
    parts = []
    for key, names in WINDOW_KEYS.items():
        rows = [[getattr(dim, name) for name in names] for dim in window]
        usual = [ops.WindowDim._field_defaults.get(name) for name in names]
        if any(row != usual for row in rows):
            parts.append(f"{key}={_write_grid(rows)}")
    return f"{{{' '.join(parts)}}}"


def label_order(roles: str, rank: int) -> str:
    return roles + "0123456789"[: rank - 2]


def _write_labels(labels: ops.ConvLabels) -> str:
    return "{}_{}->{}".format(
        *(
            "".join(label for _, label in sorted(zip(places, label_order(roles, len(places)), strict=True)))
            for places, roles in zip(labels, ("bf", "oi", "bf"), strict=True)
        )
    )


def _write_slice(bounds: tuple[tuple[int, int, int], ...]) -> str:
    return "{" + ", ".join(f"[{a}:{b}]" if step == 1 else f"[{a}:{b}:{step}]" for a, b, step in bounds) + "}"


def _write_string(text: str) -> str:
    return '"' + _NEEDS_ESCAPE.sub(lambda found: b"\\%03o" % found[0][0], text.encode()).decode() + '"'


def _write_dims(dims: Iterable[int]) -> str:
    return "{" + ",".join(map(str, dims)) + "}"


WRITERS: dict[str, Callable[[Any], str]] = {
    "int": str,
    "float": str,
    "bool": lambda truth: str(truth).lower(),
    "str": str,
    "Dims": _write_dims,
    "IdGroups": lambda groups: groups.text,
    "tuple[int, ...]": _write_dims,
    "custom_call_target": _write_string,
    "dim_labels": _write_labels,
    "padding": _write_padding,
    "slice": _write_slice,
    "window": _write_window,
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
            syntax = None if field.name in cls.callee_fields else field.name if field.name in WRITERS else kind
            fields[field.name] = Field(syntax, field.default, kind.startswith("tuple"))
    return fields


fields_of = cast(Callable[[type[ops.Op]], dict[str, Field]], functools.cache(_fields_of))
