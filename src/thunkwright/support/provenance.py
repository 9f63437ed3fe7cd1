"""Whether the compiler in this process is the one on disk, which is all that stored code can be keyed by.

It is not once a source file changes before its import, as in an upgrade under an open notebook, or once a user adds a
rule to one of our tables. This module is imported first, so that it sees the files as they were.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

VERSION = "0.1.0"

_Key = TypeVar("_Key")
_Rule = TypeVar("_Rule")
_PACKAGE = __name__.partition(".")[0]


def _stamps(directory: str) -> Iterator[tuple[str, int, int]]:
    with contextlib.suppress(OSError), os.scandir(directory) as items:  # an upgrade may be replacing the files
        for item in items:
            if item.name.endswith(".py"):
                yield item.path, item.stat().st_size, item.stat().st_mtime_ns
            elif item.is_dir() and item.name != "__pycache__":
                yield from _stamps(item.path)


def _source_stamps() -> list[tuple[str, int, int]]:
    return sorted(_stamps(os.path.dirname(os.path.dirname(__file__))))


SOURCE_AT_IMPORT = _source_stamps()

has_users_rules = False
_is_mixed = False
_checked_specs: dict[int, object] = {}  # each import or reload makes a new spec


def is_source_as_imported() -> bool:
    """Whether every loaded module was read from the files that `SOURCE_AT_IMPORT` describes."""
    global _is_mixed
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(_PACKAGE)]
    specs = {id(spec): spec for module in modules if (spec := getattr(module, "__spec__", None))}
    if specs.keys() - _checked_specs.keys():
        _is_mixed = _is_mixed or _source_stamps() != SOURCE_AT_IMPORT
        _checked_specs.update(specs)
    return not _is_mixed


def is_importing_ours() -> bool:
    """Whether the caller runs because a module of this package is being imported."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(f"{_PACKAGE}.")


def note_new_rule() -> None:
    """Our own tables are filled as their modules are imported, so any later rule is a user's."""
    global has_users_rules
    has_users_rules = has_users_rules or not is_importing_ours()


class Table(dict[_Key, _Rule]):
    """Rules that decide what code is generated."""

    def __setitem__(self, key: _Key, rule: _Rule) -> None:
        note_new_rule()
        super().__setitem__(key, rule)

    def update(self, *others: Any, **named: Any) -> None:
        note_new_rule()
        super().update(*others, **named)
