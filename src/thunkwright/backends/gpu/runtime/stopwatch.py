"""Times the thunks of one call on the device's own clock."""

import contextlib
import time
from collections.abc import Callable, Iterator

from thunkwright.backends.gpu.runtime.driver import Driver, Handle
from thunkwright.thunks.tree import Thunk

_MOST_UNREAD = 1024  # so that a long loop does not use up the driver's events

# A thunk, or None for the whole call; its lane; and its start and end, in nanoseconds of the monotonic clock.
Report = Callable[[Thunk | None, int, int, int], None]


class Stopwatch:
    def __init__(self, driver: Driver, main: int, report: Report) -> None:
        self._driver, self._main, self._report = driver, main, report
        self._unread: list[tuple[Thunk | None, int, Handle, Handle]] = []
        driver.synchronize(main)  # so that the first mark is made at once, which ties the two clocks together
        self._first, self._started = driver.mark_time(main), time.monotonic_ns()

    @contextlib.contextmanager
    def timing(self, thunk: Thunk, lane: int, stream: int) -> Iterator[None]:
        start = self._driver.mark_time(stream)
        yield
        self._unread.append((thunk, lane, start, self._driver.mark_time(stream)))
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def stop(self) -> None:
        """Once the main stream has joined all others. It waits for the device."""
        self._unread.append((None, 0, self._first, self._driver.mark_time(self._main)))
        self._read()

    def _read(self) -> None:
        for thunk, lane, *marks in self._unread:
            start, end = (self._started + round(1e9 * self._driver.seconds_between(self._first, x)) for x in marks)
            self._report(thunk, lane, start, end)
        self._unread.clear()
