"""Linux."""

import ctypes
import os
from pathlib import Path

from thunkwright.systems import quotas
from thunkwright.systems.base import System

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class PosixOnLinux(System):
    """Linux without its extensions. It takes the paths that macOS does, so those can be tested here."""

    clock = coarse_clock = 1
    private_anonymous_map = 0x22
    online_cores_setting = 84
    once_signature = 0
    context_stack_words = 2, 4
    at_fork_function = "__register_atfork"  # `pthread_atfork` is in the static part of glibc, out of a loader's reach
    arm_feature_bits = {
        _AT_HWCAP: {
            "neon": 1, "crc": 7, "lse": 8, "fullfp16": 10, "rdm": 12, "rcpc": 15, "sha3": 17, "dotprod": 20, "sve": 22,
        },
        _AT_HWCAP2: {"sve2": 1, "i8mm": 13, "bf16": 14},
    }  # fmt: skip
    library_suffix = ".so"

    def triple(self, architecture: str) -> str:
        return f"{architecture}-unknown-linux-gnu"

    def library_file(self, name: str, version: int | None = None) -> str:
        return f"lib{name}.so" if version is None else f"lib{name}.so.{version}"

    def c_compiler(self, architecture: str, is_cross: bool) -> list[str]:
        return [f"{architecture}-linux-gnu-gcc" if is_cross else "cc"]

    def link_flags(self, file_name: str) -> list[str]:
        stays_loaded = "-Wl,-z,nodelete"  # workers outlive every call, so dlclose must leave their code where it is
        return ["-shared", "-pthread", "-lm", stays_loaded, "-Xlinker", f"-soname={file_name}"]

    def arm_features(self) -> frozenset[str]:
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        tables = self.arm_feature_bits.items()
        return frozenset(name for entry, bits in tables for name, bit in bits.items() if getauxval(entry) >> bit & 1)


class Linux(PosixOnLinux):
    coarse_clock = 6
    thread_stack_bytes = None
    futex_calls = {"x86_64": 202, "aarch64": 98}
    has_affinity = True
    huge_page_advice = 14
    may_have_malloc_trim = True

    def core_numbers(self) -> frozenset[int]:
        return frozenset(os.sched_getaffinity(0))

    def usable_cores(self) -> int:
        return min([super().usable_cores(), *quotas.core_limits(), *quotas.slurm_core_limits(os.environ)])

    def memory_bytes(self) -> int:
        return min([super().memory_bytes(), *quotas.memory_limits()])

    def private_cache_bytes(self) -> int | None:
        try:
            size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
            return int(size.strip().removesuffix("K")) << 10
        except (OSError, ValueError):
            return None
