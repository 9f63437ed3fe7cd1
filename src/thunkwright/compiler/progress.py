"""A line on the terminal while a long compile runs."""

import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from thunkwright.ir import Module

_QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """It shows nothing for a short compile, or if standard error is not a terminal."""

    def __init__(self) -> None:
        self._activity: Callable[[], str] = lambda: "reading"
        self._finished = threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="thunkwright-progress", daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr and sys.stderr.isatty():
            self._ticker.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finished.set()
        if self._ticker.is_alive():
            self._ticker.join()

    def _tick(self) -> None:
        start = time.monotonic()
        if self._finished.wait(_QUIET_SECONDS):
            return
        while not self._finished.is_set():
            line = f"thunkwright: compiling for {time.monotonic() - start:.0f} s: {self._activity()}"
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
            self._finished.wait(_TICK_SECONDS)
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def show(self, activity: str) -> None:
        self._activity = lambda: activity

    def follow_passes(self, module: Module) -> None:
        self._activity = lambda: module.pass_records[-1].name if module.pass_records else "passes"
