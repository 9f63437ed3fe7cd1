"""The interface to an operating system."""

import abc
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class System(abc.ABC):
    """All that differs between systems. The defaults use nothing beyond POSIX.

    The attributes describe the system that code is compiled for, which need not be this one. `runtime/core/system.py`
    makes native code from them. The methods under "This machine" only work on the system itself.
    """

    # The numbers and names of its C library

    clock: ClassVar[int]  # the one behind Python's `time.monotonic`
    coarse_clock: ClassVar[int]
    private_anonymous_map: ClassVar[int]  # flags for `mmap`
    online_cores_setting: ClassVar[int]  # for `sysconf`
    once_signature: ClassVar[int]  # the first word of PTHREAD_ONCE_INIT
    context_stack_words: ClassVar[tuple[int, int]]  # where a `ucontext_t` has the start and the size of its stack
    at_fork_function: ClassVar[str] = "pthread_atfork"
    thread_stack_bytes: ClassVar[int | None] = 8 << 20  # None takes its default, which on macOS is too small

    # What it has beyond POSIX

    futex_calls: ClassVar[Mapping[str, int]] = {}  # by architecture
    has_affinity: ClassVar[bool] = False
    huge_page_advice: ClassVar[int | None] = None  # for `madvise`
    may_have_malloc_trim: ClassVar[bool] = False
    # It reports Arm's features in one of these ways. They go by LLVM's names.
    arm_feature_bits: ClassVar[Mapping[int, Mapping[str, int]]] = {}  # by the entry of `getauxval`
    arm_feature_settings: ClassVar[Mapping[str, str]] = {}  # for `sysctlbyname`

    @property
    def arm_feature_names(self) -> list[str]:
        return [*self.arm_feature_settings, *(name for bits in self.arm_feature_bits.values() for name in bits)]

    # Objects and shared libraries

    library_suffix: ClassVar[str]

    @abc.abstractmethod
    def triple(self, architecture: str) -> str: ...

    @abc.abstractmethod
    def library_file(self, name: str, version: int | None = None) -> str: ...

    @abc.abstractmethod
    def c_compiler(self, architecture: str, is_cross: bool) -> list[str]:
        """The usual command."""

    @abc.abstractmethod
    def link_flags(self, file_name: str) -> list[str]:
        """For a shared library."""

    # This machine

    def core_numbers(self) -> frozenset[int]:
        """Those that this process may run on."""
        return frozenset(range(os.cpu_count() or 1))

    def usable_cores(self) -> int:
        """How many threads this process can keep busy."""
        return len(self.core_numbers())

    def memory_bytes(self) -> int:
        """The most memory that this process can have."""
        import resource  # Windows has none, and must get as far as `require_supported_system`

        limits = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, resource.getrlimit(resource.RLIMIT_AS)[0]
        return min(limit for limit in limits if limit > 0)

    def private_cache_bytes(self) -> int | None:
        """The largest cache that a core has to itself, if that is known."""
        return None

    @abc.abstractmethod
    def arm_features(self) -> frozenset[str]:
        """Those of an Arm processor. LLVM's own look at the host misses most of them."""
