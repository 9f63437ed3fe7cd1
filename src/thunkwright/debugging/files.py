"""Where the tools write. Nothing that is already there is ever replaced."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from thunkwright.errors import Error

_LONGEST_STEM = 80

_next_numbers: dict[tuple[Path, str, str], "itertools.count[int]"] = {}


def writable_folder(name: str) -> Path:
    """Made now, so that a bad name fails before the run and a later change of directory does not move it."""
    folder = Path(name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = "a file has that name" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
        raise Error(f"cannot make the folder {name}: {reason}", cause="file") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise Error(f"cannot write in the folder {name}", cause="file")
    return folder


def plain(name: str) -> str:
    """A name from the program, as part of a file's."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_LONGEST_STEM].lstrip(".-")


def numbered(folder: Path, stem: str, number: int, suffix: str = "") -> Path:
    return folder / f"{stem}.{number}{suffix}"


def reserve(folder: Path, stem: str, suffix: str = "") -> int:
    """Make an empty `STEM.N.SUFFIX` with the next free N, and return N. With no suffix it is a folder."""
    numbers = _next_numbers.setdefault((folder, stem, suffix), itertools.count())
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        path = numbered(folder, stem, number := next(numbers), suffix)
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False) if suffix else path.mkdir()
            return number


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write in {folder}: {error.strerror}", cause="file") from None
