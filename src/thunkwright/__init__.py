"""thunkwright: a compiler for HLO and StableHLO, in Python."""

from thunkwright.support import provenance  # first, to see the source files before any other is read
from thunkwright.systems import require_supported_system

require_supported_system()  # before the imports that would fail with no word of why

# ruff: noqa: E402
from thunkwright.compiler import compile, to_device
from thunkwright.custom_calls import register_custom_call
from thunkwright.errors import Error
from thunkwright.runtime.executable import Executable
from thunkwright.text import load, parse

__all__ = ["Error", "Executable", "compile", "load", "parse", "register_custom_call", "to_device"]
__version__ = provenance.VERSION
