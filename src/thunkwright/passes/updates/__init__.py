"""A step that changes part of an array costs what it changes. No value changes, nor the sign of a zero."""

from thunkwright.passes.updates.table import narrow_updates

# isort: off
from thunkwright.passes.updates import guards, sparse, signed_zeros

__all__ = ["guards", "narrow_updates", "signed_zeros", "sparse"]
