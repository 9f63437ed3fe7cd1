"""Reading HLO and StableHLO, and writing HLO."""

from thunkwright.text.printer import print_computation, print_module
from thunkwright.text.reader import load, parse

__all__ = ["load", "parse", "print_computation", "print_module"]
