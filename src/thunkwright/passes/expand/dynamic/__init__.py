"""Bounded dynamic shapes. Each dynamic array becomes one as large as its bounds, and its sizes become scalars."""

from thunkwright.passes.expand.dynamic.boundary import from_static, is_dynamic, static_shape, to_static
from thunkwright.passes.expand.dynamic.padding import pad_dynamic_shapes, pin_result_shape

__all__ = ["from_static", "is_dynamic", "pad_dynamic_shapes", "pin_result_shape", "static_shape", "to_static"]
