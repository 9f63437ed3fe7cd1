"""Constant folding."""

from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules

fold_constants = register(Rules("fold_constants"))
