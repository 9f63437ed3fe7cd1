"""Starting the script on each backend."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from thunkwright.support import files
from thunkwright.tools.trial import records
from thunkwright.tools.trial.records import OURS, XLA, Tally

NAMES = {XLA: "XLA", OURS: "thunkwright"}

_NO_CACHES = {"THUNKWRIGHT_CACHE": "off", "JAX_ENABLE_COMPILATION_CACHE": "false"}  # so that both really compile
_STDIN, _STDERR = 0, 2
_POLL_SECONDS = 0.1


class Run(NamedTuple):
    status: int
    tallies: dict[str, Tally]


def run_on_both(arguments: Sequence[str]) -> tuple[Run, Run]:
    """`arguments` are Python's. XLA goes first, since it leaves the samples."""
    with files.termination_deferred() as signals, tempfile.TemporaryDirectory(prefix="thunkwright-try-") as folder:
        input_start = _seek_input(0, os.SEEK_CUR)
        xla = _run(arguments, XLA, Path(folder), signals)
        _seek_input(input_start, os.SEEK_SET)
        return xla, _run(arguments, OURS, Path(folder), signals)


def _seek_input(offset: int, whence: int) -> int:
    with contextlib.suppress(OSError):  # only a file can be read twice
        return os.lseek(_STDIN, offset, whence)
    return 0


def _run(arguments: Sequence[str], platform: str, folder: Path, signals: Sequence[int]) -> Run:
    print(f"thunkwright try: running on {NAMES[platform]}", file=sys.stderr, flush=True)
    environment = os.environ | _NO_CACHES | {"JAX_PLATFORMS": platform, records.VARIABLE: f"{platform}:{folder}"}
    with subprocess.Popen([sys.executable, *arguments], env=environment, stdout=_STDERR) as process:
        try:
            while process.poll() is None:
                if signals:
                    raise SystemExit(1)  # the signal itself ends this process, once the folder is gone
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        finally:
            process.kill()
    return Run(process.returncode, records.read_tallies(folder, platform))
