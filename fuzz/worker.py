"""Runs checks in another process, so that a crash or a hang costs one case."""

import multiprocessing
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from fuzz.checks import Failure


class Worker:
    def __init__(self) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["fuzz.campaign"])
        self._stage = self._context.Array("c", 32, lock=False)
        self._process: Any = None

    def run(self, job: Callable[..., Any], *args: Any, timeout: float = 120) -> Any:
        """What `job(*args, announce)` returns, or a `Failure` at the last stage that it announced."""
        if self._process is None:
            self._pipe, far_end = self._context.Pipe()
            self._process = self._context.Process(target=_serve, args=(far_end, self._stage), daemon=True)
            self._process.start()
            far_end.close()
        try:
            self._pipe.send((job, args))
            if self._pipe.poll(timeout):
                return self._pipe.recv()
            kind = "hang"
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            kind = f"crash {signal.Signals(-code).name if code < 0 else code}"
        self.close()
        return Failure(self._stage.value.decode(), kind)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, stage: Any) -> None:
    warnings.simplefilter("error", RuntimeWarning)  # none of NumPy's may reach a user

    def announce(name: str) -> None:
        stage.value = name.encode()

    while True:
        job, args = pipe.recv()
        pipe.send(job(*args, announce))
