"""Threads that generate machine code while the calling thread writes more IR."""

import contextlib
import threading
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from thunkwright.codegen.native.llvm import Translation
from thunkwright.systems import this_system


class Workers:
    """The caller joins in when it has to wait. So a small compile starts no thread, and none needs one to start."""

    def __init__(self) -> None:
        self.cores = this_system().usable_cores()
        self._waiting: SimpleQueue[Translation | None] = SimpleQueue()
        self._finished: SimpleQueue[Translation] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._outstanding = 0

    def submit(self, translation: Translation, more_to_come: bool) -> None:
        self._waiting.put(translation)
        self._outstanding += 1
        if more_to_come and len(self._threads) < min(self.cores - 1, self._outstanding):
            with contextlib.suppress(RuntimeError):  # as while the interpreter shuts down
                thread = threading.Thread(target=self._work, name="thunkwright-llvm", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _work(self) -> None:
        while translation := self._waiting.get():
            try:
                translation.generate()
            finally:
                self._finished.put(translation)

    def collect(self, leaving: int = 0) -> Iterator[Translation]:
        """Those that are finished, and then more until at most `leaving` are not."""
        while self._outstanding > leaving or not self._finished.empty():
            self._outstanding -= 1
            if self._finished.empty() and (translation := self._take()):
                translation.generate()
                yield translation
            else:
                yield self._finished.get()

    def _take(self) -> Translation | None:
        try:
            return self._waiting.get_nowait()
        except Empty:
            return None

    def close(self) -> None:
        while self._take():
            pass
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()
