"""Reading HLO and StableHLO."""

from thunkwright.text.reader import load, parse

__all__ = ["load", "parse"]
