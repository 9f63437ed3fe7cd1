"""All that belongs to one operating system. A port adds a `System` here."""

import functools
import os
import platform
import sys

from thunkwright.errors import OptionError, UnsupportedError
from thunkwright.systems.base import System
from thunkwright.systems.linux import Linux, PosixOnLinux
from thunkwright.systems.macos import MacOS

__all__ = ["System", "require_supported_system", "this_architecture", "this_system"]

_SYSTEMS: dict[str, dict[str, System]] = {  # by Python's name for the platform, then by THUNKWRIGHT_SYSTEM
    "linux": {"": Linux(), "posix": PosixOnLinux()},
    "darwin": {"": MacOS(), "posix": MacOS()},
}
_ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


def require_supported_system() -> None:
    if sys.platform not in _SYSTEMS:
        raise UnsupportedError(
            f"thunkwright runs on Linux and macOS, and this system is {sys.platform}",
            remedy="use Linux, in a container, a virtual machine or WSL",
        )


@functools.cache
def this_system() -> System:
    choice = os.environ.get("THUNKWRIGHT_SYSTEM", "")
    if choice not in _SYSTEMS[sys.platform]:
        raise OptionError(f"THUNKWRIGHT_SYSTEM is {choice!r}", remedy="set it to posix, or unset it")
    return _SYSTEMS[sys.platform][choice]


def this_architecture() -> str:
    if platform.machine() not in _ARCHITECTURES or sys.maxsize < 1 << 32:
        raise UnsupportedError(
            f"native code needs a 64-bit Python on x86-64 or AArch64, and this machine is {platform.machine()}",
            remedy='use backend="interpreter"',
        )
    return _ARCHITECTURES[platform.machine()]
