"""Layout assignment: which dimension of each intermediate, and of each loop's state, lies last in memory.

A batch of 3-vectors wants its batch last, and a channels-first image between two convolutions its channels. Only the
layout in an instruction's shape changes, so no op needs a rule for this.
"""

from thunkwright.fusion.layouts.search import assign_layouts

__all__ = ["assign_layouts"]
