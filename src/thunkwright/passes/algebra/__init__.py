"""Algebraic simplification. No rule changes a value."""

from thunkwright.passes.algebra.table import simplify

__all__ = ["simplify"]
