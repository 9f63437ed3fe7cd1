"""The cores and memory that Linux's control groups allow a process: those of a container, a systemd unit or a job.

A limit on any group above the process's own binds it too. Versions 1 and 2 may be mounted side by side.
"""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath


@functools.cache
def core_limits(root: Path = Path("/")) -> list[int]:
    """Each quota of CPU time, rounded up to whole cores."""
    limits = []
    for group in _groups(root, "cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(-(-quota // period))
    return limits


@functools.cache
def memory_limits(root: Path = Path("/")) -> list[int]:
    files = (group / name for group in _groups(root, "memory") for name in ("memory.max", "memory.limit_in_bytes"))
    return [limit for file in files for limit in _numbers(file)]


def slurm_core_limits(environment: Mapping[str, str]) -> list[int]:
    """What Slurm has allotted. It only enforces that on clusters that are set up to."""
    counts = (environment.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"))
    return [int(count) for count in counts if count.isdecimal() and int(count)]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _numbers(*files: Path) -> list[int]:
    """The positive ones. No limit is written as `max` or as -1."""
    return [int(word) for file in files for word in _read(file).split() if word.isdecimal() and int(word)]


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's own group and of those above it, as far as they are mounted."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 lists none
            continue
        for top, mount_point in _mounts(root, controller if controllers else None):
            # A container may see its own group as the top of the mount, under another name.
            is_below = PurePosixPath(group).is_relative_to(top) and ".." not in group.split("/")
            below = PurePosixPath(group).relative_to(top) if is_below else PurePosixPath()
            yield from (root / mount_point.lstrip("/") / level for level in (below, *below.parents))


def _mounts(root: Path, controller: str | None) -> Iterator[tuple[str, str]]:
    """The group at the top of each mount, and its folder: for a controller of version 1, or else for version 2."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        place, _, source = (part.split(" ") for part in line.partition(" - "))
        kind, options = source[0], source[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            yield _unescaped(place[3]), _unescaped(place[4])


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
