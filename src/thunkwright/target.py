"""What the compiler knows about the machine that it compiles for."""

import functools
from dataclasses import dataclass, field

from thunkwright.errors import OptionError
from thunkwright.systems import System, this_architecture, this_system

_V2 = frozenset({"sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ARM = frozenset({"neon", "crc"})
_ARM_V8_2 = _ARM | {"lse", "fullfp16", "rdm", "rcpc", "dotprod"}
_NAMED_CPUS = {
    "x86-64-v2": ("x86_64", _V2),
    "x86-64-v3": ("x86_64", _V3),
    "x86-64-v4": ("x86_64", _V4),
    "cortex-a72": ("aarch64", _ARM),
    "neoverse-n1": ("aarch64", _ARM_V8_2),
    "neoverse-v1": ("aarch64", _ARM_V8_2 | {"i8mm", "bf16"}),
}


@dataclass(frozen=True)
class Target:
    architecture: str
    cpu: str
    features: frozenset[str]
    threads: int = 1
    cache_bytes: int = 512 << 10  # the largest cache that a core has to itself
    system: System = field(default_factory=this_system)
    fixed_plans: bool = False  # `threads` is only what kernels are planned for, whatever number will run them

    @property
    def triple(self) -> str:
        return "nvptx64-nvidia-cuda" if self.is_gpu else self.system.triple(self.architecture)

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
    def has_bf16_dots(self) -> bool:
        return not self.features.isdisjoint({"avx512bf16", "bf16"})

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

    if this_architecture() == "aarch64":
        return llvm.get_host_cpu_name(), this_system().arm_features()
    return llvm.get_host_cpu_name(), frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)


@functools.cache
def _private_cache_bytes() -> int:
    return this_system().private_cache_bytes() or Target.cache_bytes


def find_target(cpu: str = "host", threads: int | None = None) -> Target:
    threads = threads or this_system().usable_cores()
    if cpu == "host":
        return Target(this_architecture(), *_host(), threads, _private_cache_bytes())
    if cpu not in _NAMED_CPUS:
        raise OptionError(f"unknown cpu {cpu!r}", remedy=f"use host, {', '.join(_NAMED_CPUS)}")
    architecture, features = _NAMED_CPUS[cpu]
    return Target(architecture, cpu, features, threads, _private_cache_bytes())


def gpu_target(architecture: int) -> Target:
    """`architecture` is 90 for sm_90."""
    return Target("nvptx64", f"sm_{architecture}", frozenset(), cache_bytes=0)


def runs_here(target: Target) -> bool:
    is_like_this = target.system == this_system() and target.architecture == this_architecture()
    return is_like_this and target.features <= _host()[1]
