"""The option `profile_to`: one table and one trace for all that a process ran, written when it ends."""

import atexit
import os
import sys
from pathlib import Path
from typing import Protocol

from thunkwright.debugging import files
from thunkwright.debugging.profile import Profile
from thunkwright.debugging.tables import process_summary, process_tables
from thunkwright.debugging.traces import trace_text
from thunkwright.support.files import termination_deferred


class Recording(Protocol):
    """The times of one executable, on any backend."""

    def reset(self) -> None: ...
    def profile(self) -> Profile: ...


_recorders: dict[Path, list[Recording]] = {}
os.register_at_fork(after_in_child=_recorders.clear)


def report(recorder: Recording, folder: str) -> None:
    _recorders.setdefault(files.writable_folder(folder), []).append(recorder)


@atexit.register
def _write_reports() -> None:
    for folder, recorders in _recorders.items():
        profiles = [profile for recorder in recorders if (profile := recorder.profile()).calls]
        if not profiles:
            continue
        profiles.sort(key=lambda profile: -profile.total_seconds)
        print(process_summary(profiles), file=sys.stderr)
        try:
            with termination_deferred():
                table = files.numbered(folder, "profile", files.reserve(folder, "profile", ".txt"), ".txt")
                table.write_text(process_tables(profiles) + "\n", encoding="utf-8")
                with table.with_suffix(".trace.json").open("x", encoding="utf-8") as file:
                    file.write(trace_text(profiles))
            print(f"\nthunkwright: the whole profile is in {table}, with a trace beside it", file=sys.stderr)
        except OSError as error:
            print(f"\nthunkwright: cannot write the profile to {folder}: {error.strerror}", file=sys.stderr)
