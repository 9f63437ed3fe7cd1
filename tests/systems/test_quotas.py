"""Control groups as real machines lay them out, in a folder that stands for the root."""

import os

import pytest

from thunkwright.systems import quotas
from thunkwright.systems.linux import Linux

GIB = 1 << 30
OTHER_MOUNT = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"
VERSION_2 = "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def version_1(controllers, top="/"):
    return f"31 22 0:27 {top} /sys/fs/cgroup/{controllers} rw,nosuid - cgroup cgroup rw,{controllers}"


@pytest.fixture
def limits(tmp_path):
    """The cores and the memory that are allowed, or None. `files` are named from /sys/fs/cgroup."""

    def read(groups, mounts, files):
        files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
        files |= {"proc/self/cgroup": "\n".join(groups), "proc/self/mountinfo": "\n".join([OTHER_MOUNT, *mounts])}
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        return min(quotas.core_limits(tmp_path), default=None), min(quotas.memory_limits(tmp_path), default=None)

    return read


def test_a_container_with_its_own_view_of_version_2(limits):
    assert limits(["0::/"], [VERSION_2], {"cpu.max": "250000 100000", "memory.max": GIB}) == (3, GIB)


def test_a_systemd_unit_is_bound_by_its_slice_and_not_by_its_neighbour(limits):
    files = {
        "work.slice/cpu.max": "400000 100000",
        "work.slice/memory.max": "max",
        "work.slice/ours.service/cpu.max": "800000 100000",
        "work.slice/ours.service/memory.max": 2 * GIB,
        "work.slice/theirs.service/cpu.max": "100000 100000",
    }
    assert limits(["0::/work.slice/ours.service"], [VERSION_2], files) == (4, 2 * GIB)


def test_a_container_on_version_1_has_its_own_group_at_the_top_of_the_mount(limits):
    groups = ["5:cpuset:/docker/ab", "4:cpu,cpuacct:/docker/ab/inner", "3:memory:/docker/ab", "1:name=systemd:/"]
    mounts = [version_1(controllers, "/docker/ab") for controllers in ("cpuset", "cpu,cpuacct", "memory")]
    files = {
        "cpu,cpuacct/inner/cpu.cfs_quota_us": 10_000,
        "cpu,cpuacct/inner/cpu.cfs_period_us": 50_000,
        "memory/memory.limit_in_bytes": GIB,
    }
    assert limits(groups, mounts, files) == (1, GIB)


def test_a_slurm_step_with_both_versions_mounted(limits):
    groups = ["4:cpu:/slurm/job_7/step_0", "3:memory:/slurm/job_7/step_0", "0::/system.slice/slurmd.service"]
    mounts = [version_1("cpu"), version_1("memory"), VERSION_2.replace("fs/cgroup", "fs/cgroup/unified")]
    files = {
        "cpu/slurm/job_7/cpu.cfs_quota_us": 600_000,
        "cpu/slurm/job_7/cpu.cfs_period_us": 100_000,
        "cpu/slurm/job_7/step_0/cpu.cfs_quota_us": -1,
        "cpu/slurm/job_7/step_0/cpu.cfs_period_us": 100_000,
        "memory/slurm/job_7/memory.limit_in_bytes": 4 * GIB,
        "memory/slurm/job_7/step_0/memory.limit_in_bytes": 9223372036854771712,
    }
    assert limits(groups, mounts, files) == (6, 4 * GIB)


def test_names_with_spaces_and_colons(limits):
    mount = VERSION_2.replace("fs/cgroup", r"fs/cgroup/all\040groups")
    assert limits(["0::/pod:1"], [mount], {"all groups/pod:1/cpu.max": "200000 100000"}) == (2, None)


@pytest.mark.parametrize("group", ["/", "/../outside"])
def test_no_limit(limits, group):
    files = {"cpu.max": "max 100000", "memory.max": "max", "../outside/cpu.max": "1 1"}
    assert limits([f"0::{group}"], [VERSION_2], files) == (None, None)


def test_a_machine_without_proc(tmp_path):
    assert quotas.core_limits(tmp_path) == quotas.memory_limits(tmp_path) == []


@pytest.mark.parametrize(
    ("quota", "per_task", "on_node", "expected"),
    [([], "", "", 64), ([12, 8], "", "", 8), ([8], "4", "16", 4), ([], "", "16", 16), ([100], "0", "2(x3)", 64)],
)
def test_the_tightest_limit_decides_the_threads(monkeypatch, quota, per_task, on_node, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(quotas, "core_limits", lambda: quota)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", per_task)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", on_node)
    assert Linux().usable_cores() == expected
