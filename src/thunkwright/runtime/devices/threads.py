"""The threads that devices run on. They are kept for the next run, since starting one costs more than a small run."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

_Inbox = SimpleQueue[tuple[Callable[[], None], SimpleQueue[None]]]

_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(job: Callable[[], None], ended: SimpleQueue[None]) -> None:
    """Give a job, which must not raise, a thread to itself. `ended` gets an item when it returns."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="thunkwright-device", daemon=True).start()
    inbox.put((job, ended))


def _serve(inbox: _Inbox) -> None:
    while True:
        job, ended = inbox.get()
        job()
        del job  # it holds the run's arrays
        _idle.append(inbox)
        ended.put(None)
