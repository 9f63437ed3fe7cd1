"""What keeps a process sound across `fork`, whose child has only the thread that forked."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_PATIENCE_SECONDS = 5  # for the compiles of other threads, which may be waiting for the thread that forks


class Lock:
    """A re-entrant lock that is free in a child. It suits work that a child can do again from the start."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def held(self) -> AbstractContextManager[bool]:
        return self._lock


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_locks_over_fork: list[threading.RLock] = []
_compiles: Counter[int] = Counter()  # that are under way, by thread
_compiles_changed = threading.Condition()
_resumes_collector = False


def lock_that_delays_fork(existing: threading.RLock | None = None) -> threading.RLock:
    """For work that a child must not inherit half done. Whoever holds two takes the newer first."""
    _locks_over_fork.append(existing or threading.RLock())
    return _locks_over_fork[-1]


@contextmanager
def compiling() -> Iterator[None]:
    """Pause the collector, and make a fork wait.

    A compile makes many objects and frees few, so collections would only walk them again and again. It also imports
    modules, and a child would inherit their locks.
    """
    global _resumes_collector
    with _compiles_changed:
        if not _compiles:
            _resumes_collector = gc.isenabled()
            gc.disable()
        _compiles[threading.get_ident()] += 1
    try:
        yield
    finally:
        with _compiles_changed:
            _end_compiles(Counter([threading.get_ident()]))
            _compiles_changed.notify_all()


def _end_compiles(ended: Counter[int]) -> None:
    global _compiles
    _compiles -= ended
    if ended and not _compiles and _resumes_collector:
        gc.enable()


def _compiles_of_others() -> Counter[int]:
    return Counter({thread: count for thread, count in _compiles.items() if thread != threading.get_ident()})


def _before_fork() -> None:
    with _compiles_changed:
        _compiles_changed.wait_for(lambda: not _compiles_of_others(), _PATIENCE_SECONDS)
    for lock in reversed(_locks_over_fork):
        lock.acquire()


def _after_fork() -> None:
    for lock in _locks_over_fork:
        lock.release()


def _after_fork_in_child() -> None:
    global _compiles_changed
    _after_fork()
    _compiles_changed = threading.Condition()
    _end_compiles(_compiles_of_others())
    for lock in _locks:
        lock._lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
