"""What Python does for the profiler extension. The client runs one session of its profiler at a time."""

import warnings

from thunkwright.debugging.live_trace import MOST_SPANS, LiveTrace
from thunkwright.jax.pjrt import api, xplane
from thunkwright.jax.pjrt.records import Arena, Record


class Tracer:
    def __init__(self) -> None:
        self.trace = LiveTrace()
        self._arena = Arena()  # the client reads what it has collected after the call

    def collect(self, address: int) -> None:
        if self.trace.is_cut_short:
            warnings.warn(f"the trace has only thunkwright's first {MOST_SPANS:,} events", stacklevel=1)
        Record(api.CollectArgs, address).set(**self._arena.sized(data=xplane.encode(self.trace.spans())))
