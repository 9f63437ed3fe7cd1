"""Writing files whole or not at all, however the process is asked to end."""

import contextlib
import itertools
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO

from thunkwright.errors import Error

_REQUESTS_TO_END = (signal.SIGTERM, signal.SIGHUP)
_drafts = itertools.count()


@contextlib.contextmanager
def termination_deferred() -> Iterator[Sequence[int]]:
    """A signal that would end the process at once ends it after the block, which is given those received.

    The block should be short, or else watch them.
    A handler for the whole run would not do: Python runs it only once a kernel or LLVM has returned.
    """
    received: list[int] = []
    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [number for number in _REQUESTS_TO_END if may_handle and signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda caught, _: received.append(caught))
    try:
        yield received
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextlib.contextmanager
def replacing(path: str, keep: Collection[str] = ()) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block ends well. It may replace none of the inputs `keep`."""
    with replacing_together([path], keep) as (file,):
        yield file


@contextlib.contextmanager
def replacing_together(paths: Sequence[str], keep: Collection[str] = ()) -> Iterator[list[IO[bytes]]]:
    """The same for several files. They have no names during the block, so even a kill leaves nothing behind."""
    targets = [_writable(path, keep) for path in paths]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(_nameless(path, target)) for path, target in zip(paths, targets, strict=True)]
        yield files
        with termination_deferred():
            _publish(files, targets)


def require_no_input(path: str | Path, inputs: Collection[str]) -> None:
    for other in inputs:
        if os.path.exists(path) and os.path.exists(other) and os.path.samefile(path, other):
            raise Error(f"writing {path} would overwrite an input, {other}", cause="file", remedy="name another file")


def _writable(path: str, keep: Collection[str]) -> Path:
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and (not target.is_file() or not os.access(target, os.W_OK)):
        raise Error(f"cannot write {path}: it is not a file that may be written", cause="file")
    require_no_input(path, keep)
    return target


def _nameless(path: str, target: Path) -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(dir=target.parent)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", cause="file") from None


def _publish(files: Sequence[IO[bytes]], targets: Sequence[Path]) -> None:
    drafts = [target.with_name(f".thunkwright-{os.getpid()}-{next(_drafts)}.partial") for target in targets]
    try:
        for file, draft, target in zip(files, drafts, targets, strict=True):
            file.seek(0)
            with draft.open("wb") as named:
                shutil.copyfileobj(file, named)
            if os.path.exists(target):
                shutil.copymode(target, draft)
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
