"""thunkwright: a compiler for HLO and StableHLO, in Python."""

from thunkwright.errors import Error

__all__ = ["Error"]
