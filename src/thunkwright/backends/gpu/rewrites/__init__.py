"""Rewrites that give an op a form with enough independent work for a GPU."""

from thunkwright.backends.gpu.rewrites.scatters import order_scatters
from thunkwright.backends.gpu.rewrites.sorts import prepare_sorts
from thunkwright.backends.gpu.rewrites.splits import split_long_loops

__all__ = ["order_scatters", "prepare_sorts", "split_long_loops"]
