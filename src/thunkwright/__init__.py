"""thunkwright: a compiler for HLO and StableHLO, in Python."""

import importlib
from typing import TYPE_CHECKING, Any

from thunkwright.errors import Error

if TYPE_CHECKING:
    from thunkwright.compiler import compile
    from thunkwright.custom_calls import register_custom_call
    from thunkwright.runtime.executable import Executable
    from thunkwright.text import load, parse

__all__ = ["Error", "Executable", "compile", "load", "parse", "register_custom_call"]
__version__ = "0.1.0"

_HOMES = {
    "Executable": "runtime.executable",
    "compile": "compiler",
    "load": "text",
    "parse": "text",
    "register_custom_call": "custom_calls",
}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that importing one part of the package does not load the rest."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
