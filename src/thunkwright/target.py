"""What the compiler knows about the machine that it compiles for."""

import functools
import math
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from thunkwright.errors import OptionError

_V2 = frozenset({"sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_NAMED_CPUS = {
    "x86-64-v2": ("x86_64", _V2),
    "x86-64-v3": ("x86_64", _V3),
    "x86-64-v4": ("x86_64", _V4),
    "neoverse-n1": ("aarch64", frozenset({"neon"})),
    "cortex-a72": ("aarch64", frozenset({"neon"})),
}


@dataclass(frozen=True)
class Target:
    architecture: str
    cpu: str
    features: frozenset[str]
    threads: int = 1
    cache_bytes: int = 512 << 10  # the largest cache that a core has to itself

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda" if self.is_gpu else f"{self.architecture}-unknown-linux-gnu"

    @property
    def is_gpu(self) -> bool:
        return self.architecture == "nvptx64"

    @property
    def has_masks(self) -> bool:
        """Whether a masked load or store costs no more than a plain one."""
        return "avx512bw" in self.features

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or "neon" in self.features or self.is_gpu

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_masks else 32 if "avx2" in self.features else 16

    @property
    def panel_bytes(self) -> int:
        """The widest row of a matmul's register tile."""
        return self.vector_bytes * self.vector_registers // 8

    @property
    def vector_registers(self) -> int:
        return 32 if self.has_masks or "neon" in self.features else 16


@functools.cache
def _host() -> tuple[str, frozenset[str]]:
    import llvmlite.binding as llvm  # slow to import, and parsing or interpreting never needs it

    return llvm.get_host_cpu_name(), frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)


@functools.cache
def _private_cache_bytes() -> int:
    try:
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return Target.cache_bytes


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):  # no cgroup, or the quota is "max"
        return cores


def find_target(cpu: str = "host", threads: int | None = None) -> Target:
    threads = threads or usable_cores()
    if cpu == "host":
        return Target(platform.machine(), *_host(), threads, _private_cache_bytes())
    if cpu not in _NAMED_CPUS:
        raise OptionError(f"unknown cpu {cpu!r}", remedy=f"use host, {', '.join(_NAMED_CPUS)}")
    architecture, features = _NAMED_CPUS[cpu]
    return Target(architecture, cpu, features, threads, _private_cache_bytes())


def gpu_target(architecture: int) -> Target:
    """`architecture` is 90 for sm_90."""
    return Target("nvptx64", f"sm_{architecture}", frozenset(), cache_bytes=0)


def runs_here(target: Target) -> bool:
    return target.architecture == platform.machine() and target.features <= _host()[1]
