"""The programs to time: those of `benchmarks/programs.py`, or of a file of the user's."""

import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks import programs, timing


class Source(NamedTuple):
    build: Callable[[], programs.Program]
    x64: bool


def load(workloads: Path | None) -> dict[str, Source]:
    """A file defines `WORKLOADS`: by name, objects with `x64`, and a `build()` that gives a function and arguments."""
    if workloads is None:
        return {name: Source(build, name in programs.NEED_X64) for name, build in programs.PROGRAMS.items()}
    found = runpy.run_path(str(workloads)).get("WORKLOADS")
    if not found:
        raise SystemExit(f"{workloads} defines no WORKLOADS")
    return {name: Source(workload.build, workload.x64) for name, workload in found.items()}


def time_beside_xla(workloads: Path | None, names: Sequence[str]) -> list[list[float]]:
    """Our seconds and XLA's for each program, on the cores that this process may use."""
    found, times = load(workloads), []
    for name in names:
        with jax.enable_x64(found[name].x64):
            contest = timing.prepare(*found[name].build(), must_agree=workloads is None)
            times.append(timing.median_times([contest.ours, contest.xla]))
    return times
