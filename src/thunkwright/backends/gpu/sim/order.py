"""Which work on a device is ordered before which. Only a stream, an event or a wait of the host orders any."""

from collections import defaultdict
from collections.abc import Iterable

from thunkwright.backends.gpu.runtime.driver import Region
from thunkwright.errors import Error

Clock = dict[int, int]  # how many steps of each stream lie in the past


class SimulatedFault(Error):
    """The host code has done what a GPU would refuse, or would get wrong now and then."""

    cause = "simulator"


def _merge(clock: Clock, other: Clock) -> None:
    for stream, steps in other.items():
        if steps > clock.get(stream, 0):
            clock[stream] = steps


class Order:
    def __init__(self) -> None:
        self._clocks: defaultdict[int, Clock] = defaultdict(dict)
        # For each stream, the last step that touched each region, and its name. The latest comes last.
        self._touched: dict[int, dict[Region, tuple[int, str]]] = {}

    def step(self, stream: int, name: str, regions: Iterable[Region] = ()) -> None:
        """It fails if work that may run at the same time touches the same bytes, and either writes them."""
        clock = self._clocks[stream]
        now = clock[stream] = clock.get(stream, 0) + 1
        own = self._touched.setdefault(stream, {})
        unordered = [other for other in self._touched if self._clocks[other][other] > clock.get(other, 0)]
        for region in regions:
            for other in unordered:
                for theirs, (then, their_name) in reversed(self._touched[other].items()):
                    if then <= clock.get(other, 0):
                        break
                    end = min(region.address + region.size, theirs.address + theirs.size)
                    if (region.is_written or theirs.is_written) and max(region.address, theirs.address) < end:
                        raise SimulatedFault(
                            f"{name} on stream {stream} races with {their_name} on stream {other}: no event orders them"
                        )
            own.pop(region, None)
            own[region] = now, name

    def now(self, stream: int) -> Clock:
        return dict(self._clocks[stream])

    def wait(self, stream: int, until: Clock) -> None:
        _merge(self._clocks[stream], until)

    def synchronize(self, stream: int) -> None:
        """What the host has waited for comes before all that it does next, so it can be forgotten."""
        clock = self._clocks[stream]
        for other, touched in list(self._touched.items()):
            if left := {region: last for region, last in touched.items() if last[0] > clock.get(other, 0)}:
                self._touched[other] = left
            else:
                del self._touched[other]

    def has_joined_all(self, stream: int) -> bool:
        clock = self._clocks[stream]
        return all(clock.get(other, 0) == own.get(other, 0) for other, own in self._clocks.items())
