"""Runs a job in another process, so that a crash or a hang costs one answer."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

from thunkwright.errors import Error

Announce = Callable[[str], None]  # names the stage that begins, in case the process does not survive it

_GRACE_SECONDS = 5


class Failure(NamedTuple):
    stage: str
    kind: str  # two failures with the same stage and kind count as the same
    detail: str = ""

    @staticmethod
    def of(stage: str, error: BaseException) -> "Failure":
        """Its kind is the class of the error, and the innermost function of thunkwright's that it left."""
        frames = traceback.extract_tb(error.__traceback__)
        place = next((frame for frame in reversed(frames) if "/thunkwright/" in frame.filename), frames[-1])
        said = [str(error), *getattr(error, "__notes__", [])]
        detail = " ".join(said) if isinstance(error, Error) else "".join(traceback.format_exception(error, limit=-4))
        return Failure(stage, f"{type(error).__name__} in {Path(place.filename).stem} {place.name}", detail.strip())


class Worker:
    """A fork, which knows all that this process has defined, or with `fresh` a new interpreter, as XLA needs."""

    def __init__(self, job: Callable[..., Any], fresh: bool = False) -> None:
        self._job, self._fresh = job, fresh
        self._pid = 0
        self._interpreter: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, *arguments: Any, timeout: float = 120) -> Any:
        """What `job(*arguments, announce)` returns, or a `Failure` at the last stage that it announced."""
        stage = ""
        try:
            if not self._pid:
                self._start()
            deadline = time.monotonic() + timeout
            self._pipe.send((arguments, timeout))
            while self._pipe.poll(max(0, deadline - time.monotonic())):
                is_answer, message = self._pipe.recv()
                if is_answer:
                    return message
                stage = message
        except (EOFError, ConnectionError):
            status = self.close()
            ending = signal.Signals(-status).name if status < 0 else status
            return Failure(stage, f"crash {ending}", f"the process ended with {'status ' * (status >= 0)}{ending}")
        self.close()
        return Failure(stage, "hang", f"there was no answer in {timeout:g} s")

    def _start(self) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        if self._fresh:
            code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as w; w._serve_new({far_end.fileno()})"
            command = [sys.executable, "-c", code, *sys.path]
            self._interpreter = subprocess.Popen(command, pass_fds=[far_end.fileno()], start_new_session=True)
            self._pid = self._interpreter.pid
            far_end.close()
            self._pipe.send(self._job)
            self._pipe.recv()  # so that its imports do not count as the first job's time
            return
        sys.stdout.flush()  # or the fork could print it again
        with warnings.catch_warnings(action="ignore"):  # about threads, of which the child uses none
            self._pid = os.fork()
        if not self._pid:
            try:
                os.setsid()  # Ctrl-C is for the parent
                self._pipe.close()
                _serve(far_end, self._job)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)  # a fork must never return into its parent's code
        far_end.close()

    def close(self) -> int:
        """End the process, and return its status. The next `run` starts another."""
        if not self._pid:
            return 0
        pid, self._pid = self._pid, 0
        os.kill(pid, signal.SIGKILL)
        self._pipe.close()
        return self._interpreter.wait() if self._interpreter else os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve_new(descriptor: int) -> None:
    pipe = Connection(descriptor)
    job = pipe.recv()
    pipe.send(None)
    _serve(pipe, job)


def _serve(pipe: Connection, job: Callable[..., Any]) -> None:
    os.environ["THUNKWRIGHT_CACHE"] = "off"
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    stage = ""

    def announce(name: str) -> None:
        nonlocal stage
        pipe.send((False, stage := name))

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            arguments, timeout = pipe.recv()
            signal.setitimer(signal.ITIMER_REAL, timeout + _GRACE_SECONDS)  # ends a hang if the parent has gone
            try:
                answer = job(*arguments, announce)
            except (Exception, SystemExit) as error:
                answer = Failure.of(stage, error)
            signal.setitimer(signal.ITIMER_REAL, 0)
            pipe.send((True, answer))
