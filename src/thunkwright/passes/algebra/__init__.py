"""Algebraic simplification. No rule changes a value. Each module enters its rules in the one table, in this order."""

from thunkwright.passes.algebra.table import simplify

# isort: off
from thunkwright.passes.algebra import empty, constants, structure, movement, arithmetic, powers, indexing, contractions

__all__ = [
    "arithmetic", "constants", "contractions", "empty", "indexing", "movement", "powers", "simplify", "structure",
]  # fmt: skip
