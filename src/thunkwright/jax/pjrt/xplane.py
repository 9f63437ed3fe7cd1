"""A trace of our kernels as an XSpace, the protocol buffer in which the client's profiler collects events."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable

from thunkwright.debugging.live_trace import Span
from thunkwright.jax.pjrt.protos import message

# The profiler merges planes of this name into that of the host's threads, where XLA's own CPU kernels are. Its JSON
# leaves out a plane whose name it does not know.
_PLANE = "/host:python-tracer"
_OP, _MODULE, _DEVICE = 1, 2, 3
_STATS = {_OP: "hlo_op", _MODULE: "hlo_module", _DEVICE: "device_ordinal"}
_PICOSECONDS = 1000  # in a nanosecond
_LINE_ID_MASK = (1 << 63) - 1


def encode(spans: Iterable[Span]) -> bytes:
    names: dict[str, int] = {}

    @functools.cache
    def description(module: str, kernel: str, device: int, is_task: bool) -> bytes:
        """The fields of an XEvent other than its times. Tools add up what has an op, so a task has none."""
        stats = [message(f1=_MODULE, f5=module), message(f1=_DEVICE, f4=device)]
        if kernel and not is_task:
            stats.append(message(f1=_OP, f5=kernel))
        return message(f1=names.setdefault(kernel or module, len(names) + 1), f4=stats)

    by_thread = defaultdict(list)
    for span in spans:
        by_thread[span.thread].append(span)
    to_wall_clock, lines = time.time_ns() - time.monotonic_ns(), []
    for thread, own in by_thread.items():
        origin = min(span.start for span in own)
        events = [
            description(x.module, x.kernel, x.device, x.is_task)
            + message(f2=(x.start - origin) * _PICOSECONDS, f3=(x.end - x.start) * _PICOSECONDS)
            for x in own
        ]
        role = "worker" if all(span.is_task for span in own) else "caller"
        lines.append(message(f1=thread & _LINE_ID_MASK, f2=f"thunkwright {role}", f3=origin + to_wall_clock, f4=events))
    event_names = _metadata((number, name) for name, number in names.items())
    return message(f1=message(f2=_PLANE, f3=lines, f4=event_names, f5=_metadata(_STATS.items())))


def _metadata(names: Iterable[tuple[int, str]]) -> list[bytes]:
    """The entries of a map from an id to the metadata that has it and a name."""
    return [message(f1=number, f2=message(f1=number, f2=name)) for number, name in names]
