"""A thread that waits for the GPUs, and tells the client of each call that has ended."""

import atexit
import queue
import threading
from collections.abc import Callable, Sequence

from thunkwright.backends.gpu.runtime.device import Gpu
from thunkwright.backends.gpu.runtime.driver import Handle


class Completions:
    """`conclude(event, error)` makes one of the client's events happen."""

    def __init__(self, conclude: Callable[[int, Exception | None], None]) -> None:
        self._conclude = conclude
        self._pending: queue.Queue[tuple[int, list[tuple[Gpu, Handle]]]] = queue.Queue()
        threading.Thread(target=self._watch, name="thunkwright-completions", daemon=True).start()
        atexit.register(self._pending.join)  # or Python might end the thread within the client's code

    def after_all_so_far(self, gpus: Sequence[Gpu], event: Callable[[], int]) -> None:
        """`event` gives a share of the event that is to happen once the GPUs have done what they have been given."""
        marks = []
        for gpu in gpus:
            with gpu.in_use():
                marks.append((gpu, gpu.driver.record(gpu.main)))
        self._pending.put((event(), marks))

    def _watch(self) -> None:
        while True:
            event, marks = self._pending.get()
            try:
                for gpu, mark in marks:
                    gpu.driver.wait_on_host(mark)
            except Exception as error:  # a kernel has faulted
                self._conclude(event, error)
            else:
                self._conclude(event, None)
            self._pending.task_done()
