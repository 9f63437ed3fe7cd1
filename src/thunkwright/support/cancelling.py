"""Ending the work of a thread from outside it. Signals only reach the main thread, so long loops ask here too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_watcher: ContextVar[Callable[[], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Callable[[], None]) -> Iterator[None]:
    """Within this, `check` on the calling thread calls `watcher`, which raises once the work is not wanted."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def check() -> None:
    if watcher := _watcher.get():
        watcher()
