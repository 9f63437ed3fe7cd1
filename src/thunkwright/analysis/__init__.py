"""Questions about a computation that passes ask. An answer holds until the computation is edited."""

from thunkwright.analysis.cost import Cost, computation_cost, instr_cost
from thunkwright.analysis.liveness import LiveRange, live_ranges, peak_bytes
from thunkwright.analysis.loops import known_trip_count, trip_count
from thunkwright.analysis.reachability import Reachability

__all__ = [
    "Cost", "LiveRange", "Reachability", "computation_cost", "instr_cost", "known_trip_count", "live_ranges",
    "peak_bytes", "trip_count",
]  # fmt: skip
