"""Reads an op out of the attributes of an instruction that stands for it, which the parser keeps as text."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from thunkwright.errors import ParseError, ShapeError, Source
from thunkwright.ir import ops
from thunkwright.ir.spelling import fields_of
from thunkwright.text.attributes import READERS
from thunkwright.text.scanner import Scanner

OpT = TypeVar("OpT", bound=ops.Op)


def read_op(cls: type[OpT], attributes: Mapping[str, str], **given: Any) -> OpT:
    values, fields = {}, fields_of(cast(Any, cls))
    for name, field in fields.items():
        if name in given:
            values[name] = given[name]
        elif field.syntax and name in attributes:
            try:
                values[name] = READERS[field.syntax](Scanner(Source(name, attributes[name])))
            except ParseError as error:
                raise ShapeError(f"{name} cannot be read: {error.message}", at=name) from None
        elif field.is_required:
            raise ShapeError(f"{cls.opcode} needs the attribute {name}")
    return cls(**values)
