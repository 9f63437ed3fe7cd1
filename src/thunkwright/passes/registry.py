"""Passes by name, for `thunkwright opt --passes` and the `passes` option."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from thunkwright.errors import OptionError
from thunkwright.options import Options, PassOrName, field_kinds, parse_fields, unknown
from thunkwright.passes.base import Pass, as_pass, canonical, name_of

_REGISTERED: dict[str, Any] = {}
Registered = TypeVar("Registered")


def register(thing: Registered) -> Registered:
    """Decorates a pass, or a class of passes, to make it known by name. It replaces an earlier one of that name."""
    _REGISTERED[canonical(name_of(thing))] = thing
    return thing


def registered() -> list[str]:
    return sorted(_REGISTERED)


def lookup(wanted: PassOrName) -> Pass:
    """The registered pass of this name. A pass stands for itself."""
    return as_pass(_configured(_entry(wanted), {}) if isinstance(wanted, str) else wanted)


def configure(names: Sequence[str], settings: Mapping[str, str]) -> tuple[list[Pass], dict[str, Any]]:
    """The named passes with their fields filled from `settings`, and the remaining settings read as options."""
    entries = [_entry(name) for name in names]
    of_passes = [name for entry in entries for name in _fields(entry)]
    of_options = field_kinds(Options)
    for name in settings:
        if name not in of_passes and name not in of_options:
            raise unknown("option or field of a pass", name, [*of_passes, *of_options])
    options = parse_fields(Options, {name: text for name, text in settings.items() if name not in of_passes})
    return [as_pass(_configured(entry, settings)) for entry in entries], options


def _entry(name: str) -> Any:
    if canonical(name) not in _REGISTERED:
        raise unknown("pass", name, _REGISTERED)
    return _REGISTERED[canonical(name)]


def _class_of(entry: Any) -> type:
    return entry if isinstance(entry, type) else type(entry)


def _fields(entry: Any) -> dict[str, Any]:
    return field_kinds(_class_of(entry))


def _configured(entry: Any, settings: Mapping[str, str]) -> Any:
    if not (fields := _fields(entry)):
        return entry
    values = parse_fields(_class_of(entry), {name: text for name, text in settings.items() if name in fields})
    if not isinstance(entry, type):
        return dataclasses.replace(entry, **values)
    for field in dataclasses.fields(entry):
        if field.name in fields and field.name not in values and field.default is field.default_factory:
            raise OptionError(f"{name_of(entry)} needs a value for {field.name}", remedy=f"--set {field.name}=VALUE")
    return entry(**values)
